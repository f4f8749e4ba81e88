"""The vLLM command that `serve` executes. tests/serving/engine runs it."""

import json
import os

import pytest

from steer_kernels.cli.main import main
from steer_kernels.serving import options
from tests.support.steering import make_random_vector

ARGUMENTS = ["serve", "--model", "owner/name", "--vector", "v.safetensors"]


@pytest.fixture
def executed(tmp_path, monkeypatch):
    """The arguments and the environment of each call of `os.execve`."""
    monkeypatch.chdir(tmp_path)
    make_random_vector().save("v.safetensors")
    calls = []
    monkeypatch.setattr(os, "execve", lambda _, *call: calls.append(call))
    monkeypatch.setattr(options, "version", lambda _: f"{options.VLLM_VERSION}.1")
    return calls


def get_flag_value(command, name):
    return command[command.index(name) + 1]


def test_defaults_are_loopback_without_usage_statistics(executed, monkeypatch):
    monkeypatch.setenv("VLLM_PLUGINS", "other")
    assert main(ARGUMENTS) == 0
    ((command, environment),) = executed
    values = [get_flag_value(command, name) for name in ("serve", "--host", "--port")]
    assert values == ["owner/name", "127.0.0.1", "8000"]
    assert (environment["VLLM_NO_USAGE_STATS"], environment["VLLM_PLUGINS"]) == ("1", "other,steer_kernels")


def test_every_flag_reaches_vllm(executed):
    flags = "--host ::1 --port 9 --max-edits 2 --removal-layers 1..3 --any-model -- --dtype half -tp 2"
    assert main([*ARGUMENTS, *flags.split()]) == 0
    ((command, _),) = executed
    assert [get_flag_value(command, name) for name in ("--host", "--port")] == ["::1", "9"]
    assert command[-4:] == ["--dtype", "half", "-tp", "2"]
    expected = {"vectors": ["v.safetensors"], "max_edits": 2, "removal_layers": "1..3", "any_model": True}
    assert json.loads(get_flag_value(command, "--additional-config")) == {"steer_kernels": expected}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (ARGUMENTS[:3], "--vector"),
        ([*ARGUMENTS, "--vector", "absent.gguf"], "absent.gguf"),
        ([*ARGUMENTS, "--host", ""], "--host is empty"),
        ([*ARGUMENTS, "--removal-layers", "x"], "layers must be"),
        ([*ARGUMENTS, "--", "--additional_config.a=1"], "would replace the vectors"),
    ],
)
def test_invalid_flags_start_nothing(executed, capsys, arguments, message):
    assert (main(arguments), executed) == (1, [])
    assert message in capsys.readouterr().err


def test_another_vllm_version_starts_nothing(executed, capsys, monkeypatch):
    monkeypatch.setattr(options, "version", lambda _: "0.3.6")
    assert (main(ARGUMENTS), executed) == (1, [])
    assert "the installed version is 0.3.6" in capsys.readouterr().err
