"""`steer-kernels playground`, up to the point where it would serve."""

import socket
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

import steer_kernels as sk
from steer_kernels.cli import playground
from tests.support.models import PAIRS

server = pytest.importorskip("steer_kernels.playground.server")


@pytest.fixture
def served(working_directory, model_and_tokenizer, monkeypatch):
    """Record the listener's address and the page's arguments, then act as if Ctrl+C were pressed."""
    Path("vectors").mkdir()
    vector = sk.train(*model_and_tokenizer, PAIRS)
    for name in ("b", "a"):
        vector.save(f"vectors/{name}.safetensors")
    replace(vector, model=sk.ModelInfo(layer_count=9)).save("foreign.safetensors")
    record = SimpleNamespace()

    def interrupt():
        raise KeyboardInterrupt

    @contextmanager
    def record_page(listener, create_page):
        record.address = listener.getsockname()
        record.worker, record.name, record.keywords, record.max_strength = create_page.args
        yield SimpleNamespace(join=interrupt)

    monkeypatch.setattr(server, "serve_page", record_page)
    return record


def test_it_serves_a_directory_of_vectors_on_loopback(run_command, served):
    result = run_command("playground --model tiny --device cpu --vector vectors --port 0")
    assert served.address[0] == "127.0.0.1"
    assert f"http://127.0.0.1:{served.address[1]} " in result.out
    assert [named.name for named in served.worker.vectors] == ["a", "b"]
    assert (served.name, served.keywords) == ("tiny", {"dtype": "float32", "device_map": "cpu"})
    assert served.worker.uses_template


def test_the_flags_reach_the_page(run_command, served):
    from steer_kernels.playground.session import ChatSettings

    command = "playground --model tiny --port 0 --vector foreign.safetensors"
    assert "foreign.safetensors: the vector comes from another model" in run_command(command, status=1).err
    run_command(
        f"{command} --any-model --max-strength 9 --no-chat --template-option note=Hi "
        "--device auto --dtype bf16 --revision main --trust-remote-code"
    )
    assert served.max_strength == 9
    expected = {"dtype": "bfloat16", "device_map": "auto", "revision": "main", "trust_remote_code": True}
    assert served.keywords == expected
    keywords = served.worker.build_keywords(ChatSettings())
    assert (keywords["chat"], keywords["template_options"]) == (False, {"note": "Hi"})


def test_invalid_input_is_rejected_before_the_weights_load(
    run_command, working_directory, forbid_weight_loading, monkeypatch
):
    with socket.create_server(("127.0.0.1", 0)) as occupied:
        for flags, message in {
            f"--port {occupied.getsockname()[1]}": "cannot listen on --port",
            "--port 70000": "port must be",
            "--port 0 --any-model": "--any-model needs a vector",
            "--port 0 --vector missing.safetensors": "missing.safetensors",
        }.items():
            assert message in run_command(f"playground --model tiny {flags}", status=1).err
    run_command("playground --model tiny --tensor-parallel", status=2)
    monkeypatch.setattr(playground, "find_spec", lambda _: None)
    assert "[playground]" in run_command("playground --model tiny", status=1).err
