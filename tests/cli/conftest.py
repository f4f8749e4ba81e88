import json
from dataclasses import dataclass

import pytest
from transformers.utils import logging

from steer_kernels.cli.main import main
from steer_kernels.models import loading
from tests.support.models import PAIRS, save_tiny_model


@dataclass
class CommandResult:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=pytest.fail)


@pytest.fixture
def run_command(capsys, tmp_path, monkeypatch):
    """Run the command in-process, in an empty directory. Only `command_line` is split at spaces."""
    monkeypatch.chdir(tmp_path)

    def run_command(command_line, *arguments, status=0):
        capsys.readouterr()
        result = CommandResult(main([*command_line.split(), *map(str, arguments)]), *capsys.readouterr())
        assert result.status == status, result.err
        return result

    return run_command


@pytest.fixture(scope="session")
def model_directory(tmp_path_factory):
    logging.disable_progress_bar()  # the command does so only if it is the first to import transformers
    return save_tiny_model(tmp_path_factory.mktemp("model"), chat=True)


@pytest.fixture(scope="session")
def model_and_tokenizer(model_directory):
    return loading.load_model(model_directory, device="cpu"), loading.load_tokenizer(model_directory)


@pytest.fixture
def working_directory(run_command, tmp_path, model_directory):
    """The current directory, which holds `tiny` (a model) and `calm.json` (eight pairs)."""
    (tmp_path / "tiny").symlink_to(model_directory)
    (tmp_path / "calm.json").write_text(json.dumps(PAIRS))
    return tmp_path


@pytest.fixture
def forbid_weight_loading(monkeypatch):
    monkeypatch.setattr(loading, "load_model", lambda *_, **__: pytest.fail("the weights were loaded"))
