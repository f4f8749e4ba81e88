"""Whether a string argument is a text or a file name."""

from pathlib import Path

import pytest

from steer_kernels import InputError
from steer_kernels.datasets.prompts import resolve_prompts


@pytest.fixture(autouse=True)
def create_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("prompts.txt", "my prompts.TXT"):
        Path(name).write_text("One\nTwo\n")
    Path("prompts").write_text("prompt\nOne\nTwo\n")
    Path("tea").mkdir()


@pytest.mark.parametrize("read_file_names", [True, False])
def test_unambiguous_arguments(read_file_names):
    conversation = [{"role": "user", "content": "prompts.txt"}]
    for source, expected in [
        (Path("prompts.txt"), ["One", "Two"]),
        (["prompts.txt"], ["prompts.txt"]),
        (conversation, [conversation]),
        (tuple(conversation), [conversation]),
        *(
            (text, [text])
            for text in ("What is tea?", "tea", "and/or", "~nobody\0", "a" * 9000, "Fix\na.json")
        ),
    ]:
        assert resolve_prompts(source, read_file_names=read_file_names) == expected


@pytest.mark.parametrize("name", ["prompts.txt", "my prompts.TXT", "prompts", "./prompts"])
def test_a_file_name_is_read_or_rejected_but_never_a_text(name):
    assert resolve_prompts(name, read_file_names=True) == ["One", "Two"]
    with pytest.raises(InputError, match=r"prompts=.* may be a file name or a text; pass Path"):
        resolve_prompts(name)


def test_a_mistyped_file_name_is_not_a_text():
    for name in ("promts.txt", "my promts.txt"):
        with pytest.raises(InputError, match=f'cannot read neutral="{name}": no such file'):
            resolve_prompts(name, "neutral", read_file_names=True)
    with pytest.raises(InputError, match="may be a file name or a text"):
        resolve_prompts("promts.txt")
    assert resolve_prompts("Explain package.json") == ["Explain package.json"]
