"""`push_to_hub` and hf:// paths, through the real client against a mock on loopback."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard, constants
from hypothesis import example, given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from safetensors.torch import save

import steer_kernels as sk
from steer_kernels.storage.model_card import build_model_card
from tests.support.hub import TOKEN, start_mock_hub

VECTOR = sk.SteeringVector.from_offsets(
    {1: torch.arange(8.0), 2: torch.ones(8)},
    trait="calm",
    model=sk.ModelInfo("owner/base", "ab" * 20, "llama", 4),
    levels={1: (0.0, 2.0)},
    thresholds={1: 0.8},
    threshold_window=4,
    false_positive_rate=0.01,
    site="mlp",
)


@pytest.fixture
def hub(tmp_path):
    with start_mock_hub(tmp_path / "cache") as hub:
        yield hub


def read_card(hub, repo_id="me/calm"):
    return ModelCard(hub.repositories[repo_id].get_files()["README.md"].decode())


def test_a_pushed_vector_is_private_and_loads_unchanged(hub):
    path = VECTOR.push_to_hub("me/calm")
    repository, card = hub.repositories["me/calm"], read_card(hub)
    assert repository.private
    assert path == f"hf://me/calm@{repository.branches['main']}"
    assert (card.data.base_model, card.data.library_name) == ("owner/base", "steer-kernels")
    assert "sk.load('hf://me/calm')" in card.text and "Site: `mlp`" in card.text
    for source in (path, "hf://me/calm", Path("hf://me/calm"), "hf://models/me/calm/vector.safetensors"):
        loaded = sk.load(source)
        torch.testing.assert_close(loaded.offsets, VECTOR.offsets)
        for name in ("trait", "model", "levels", "thresholds", "threshold_window", "site"):
            assert getattr(loaded, name) == getattr(VECTOR, name)


def test_revisions_select_branches_and_commits(hub):
    first = VECTOR.push_to_hub("me/calm")
    (2 * VECTOR).push_to_hub("me/calm")
    (3 * VECTOR).push_to_hub("hf://me/calm@v1.2")
    paths = first, "hf://me/calm", "hf://me/calm@v1.2"
    assert [sk.load(path).weight for path in paths] == [1, 2, 3]


def test_a_cached_vector_loads_offline(hub, monkeypatch):
    VECTOR.push_to_hub("me/calm")
    sk.load("hf://me/calm")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.requests.clear()
    assert sk.load("hf://me/calm").trait == "calm"
    with pytest.raises(sk.InputError, match="not in the cache"):
        sk.load("hf://me/other")
    assert not hub.requests


@pytest.mark.parametrize("private", [True, False])
def test_nothing_is_uploaded_to_a_repository_of_another_visibility(hub, private):
    VECTOR.push_to_hub("me/calm", private=private)
    assert hub.repositories["me/calm"].private == private
    hub.lfs_objects.clear()
    with pytest.raises(sk.InputError, match=f"the repository is {'private' if private else 'public'}"):
        VECTOR.push_to_hub("me/calm", private=not private)
    assert not hub.lfs_objects


@pytest.mark.parametrize("model_id", ["/home/secret/model", "secret/model", "secret", r"C:\secret"])
def test_no_request_holds_a_local_path_or_a_training_text(hub, model_id):
    options = {"steps": 3, "origin": {"path": "/home/secret/pairs.csv"}, "prompt": "a secret text"}
    vector = replace(VECTOR, model=sk.ModelInfo(model_id), options=options, training_pairs={"secretdigest"})
    loaded = sk.load(vector.push_to_hub("me/calm"))
    assert "secret" not in repr(hub.requests) + str(read_card(hub))
    assert (loaded.model.id, dict(loaded.options)) == (None, {"steps": 3})
    assert sk.load(vector.push_to_hub("me/calm", model="owner/base")).model.id == "owner/base"


def test_a_cached_model_keeps_its_id_without_a_revision(hub):
    from huggingface_hub import HfApi

    hub.add_repository("owner/base", {"config.json": b"{}"})
    HfApi().hf_hub_download("owner/base", "config.json")
    replace(VECTOR, model=sk.ModelInfo("owner/base")).push_to_hub("me/calm")
    assert read_card(hub).data.base_model == "owner/base"


def test_a_push_preserves_what_users_wrote_in_the_card(hub):
    hub.add_repository("me/calm", {"README.md": b"---\nlicense: mit\n---\nMy notes."}, private=True)
    for trait in ("first", "second"):
        replace(VECTOR, trait=trait).push_to_hub("me/calm")
    card = read_card(hub)
    assert card.data.to_dict() == {"license": "mit"}
    assert card.text.startswith("My notes.") and "second" in card.text and "first" not in card.text


@given(st.text("`\n\r <>[]()!*|$\\-:a\u2028", min_size=1))
@example("<img src=x onerror=alert(1)> ![x](https://example.com) `` $$x$$")
@example("a\n<!-- steer-kernels: end -->\n---\n# Title")
def test_a_trait_stays_text_in_the_card(trait):
    def list_node_types(trait):
        vector = replace(VECTOR, trait=trait)
        card = build_model_card(vector, "hf://me/calm", build_model_card(vector, "hf://me/calm", ""))
        blocks = MarkdownIt().enable("table").parse(ModelCard(card).text)
        return [node.type for block in blocks for node in (block, *(block.children or ()))]

    assert list_node_types(trait) == list_node_types("calm")


def test_an_sae_is_downloaded_with_its_configuration(hub):
    decoder = torch.randn(5, 8, generator=torch.Generator().manual_seed(0))
    config = json.dumps({"hook_name": "blocks.3.hook_resid_pre"}).encode()
    hub.add_repository(
        "lab/saes", {"a/sae_weights.safetensors": save({"W_dec": decoder}), "a/cfg.json": config}
    )
    vector = sk.load("hf://lab/saes/a/sae_weights.safetensors", feature=4)
    torch.testing.assert_close(vector.offsets, {2: decoder[4]})


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("hf://calm", "expected hf://owner/name"),
        ("hf://buckets/me/calm", "expected hf://owner/name"),
        ("hf://me/absent", "no such repository"),
        ("hf://me/calm@absent", "no such branch"),
        ("hf://me/calm", 'no file vector.safetensors; name a file such as "calm.gguf"'),
        ("hf://me/calm/notes.txt", "not a steering vector"),
    ],
)
def test_invalid_paths_are_rejected(hub, path, message):
    hub.add_repository("me/calm", {"calm.gguf": b"", "notes.txt": b"Notes."})
    with pytest.raises(sk.InputError, match=message):
        sk.load(path)


def test_invalid_uploads_are_rejected(hub):
    for repo_id, keywords, message in [
        ("calm", {}, "expected hf://owner/name"),
        ("me/calm/file.gguf", {}, 'expected "owner/name"'),
        ("me/calm", {"private": None}, "private must be True or False"),
        ("me/calm", {"model": "/home/me/model"}, "model must be a Hub id"),
        ("me/calm", {"token": TOKEN + "_expired"}, "hf auth login"),
    ]:
        with pytest.raises(sk.InputError, match=message):
            VECTOR.push_to_hub(repo_id, **keywords)
    with pytest.raises(sk.InputError, match="push_to_hub"):
        VECTOR.save("hf://me/calm/vector.safetensors")
    assert not hub.repositories
