"""Invalid input gives a one-line error and a non-zero exit status, and modifies no file."""

import json
import signal
import subprocess
import sys

import pytest
import torch
from transformers import AutoConfig
from typer.main import get_command

import steer_kernels as sk
from steer_kernels.cli.main import app, main
from steer_kernels.models import loading
from steer_kernels.storage.atomic import atomic_write
from tests.support.models import PAIRS, save_tiny_model
from tests.support.processes import build_child_environment

CALM = "--model tiny --pairs calm.json"
TRAIN = f"train {CALM} --output v.safetensors"
GENERATE = "generate --model tiny --prompt a"


@pytest.fixture
def assert_rejected(run_command, working_directory, model_and_tokenizer):
    (working_directory / "three.json").write_text(json.dumps(PAIRS[:3]))
    (working_directory / "broken.json").write_text('[["a", "b"],\n["c"')
    (working_directory / "blank.json").write_text('[["a", ""]]')
    (working_directory / "long.json").write_text(json.dumps([["a" * 300, "b"]]))
    (working_directory / "same.json").write_text(json.dumps([["a", "a"]] * 4))
    activations = sk.capture(*model_and_tokenizer, PAIRS)
    activations.save("acts.safetensors")
    sk.train(activations).save("v.safetensors")
    sk.SteeringVector.from_offsets({1: torch.ones(7)}).save("narrow.safetensors")

    def assert_rejected(command_line, cause, status=1):
        before = {path: path.read_bytes() for path in working_directory.iterdir() if path.is_file()}
        outcome = run_command(command_line, status=status)
        (line,) = outcome.err.splitlines()
        assert line.startswith("error: ")
        assert cause in line
        assert outcome.out == ""
        assert {path: path.read_bytes() for path in working_directory.iterdir() if path.is_file()} == before

    return assert_rejected


EARLY_ERRORS = [
    (f"{TRAIN} --method ridge", 'unknown training method "ridge"; expected caa, pca, or logistic'),
    (f"optimize {CALM} --method caa,ridge", 'unknown training method "ridge"'),
    (f"{TRAIN} --no-center", "does not apply to caa"),
    (f"{TRAIN} --method pca --steps 0", "steps must be"),
    (f"{TRAIN} --pairs missing.json", "cannot read missing.json"),
    (f"{TRAIN} --pairs broken.json", "broken.json, line 2"),
    (f"{TRAIN} --pairs blank.json", "empty"),
    (f"{TRAIN} --positive-column good", "both the positive and the negative"),
    (f"{TRAIN} --layers 4", "layer 4 is out of range"),
    (f"{TRAIN} --layers one", "layers must be"),
    (f"{TRAIN} --token 2", "negative offset"),
    (f"{TRAIN} --template-option note", "NAME=VALUE"),
    (f"{TRAIN} --model ./absent", "no such directory"),
    (f"{TRAIN} --pairs long.json --dry-run", "context of 256"),
    (f"{TRAIN} --backend fast", "unknown backend"),
    (f"calibrate {CALM} --vector v.safetensors --chat", 'takes no option "chat"'),
    (f"{TRAIN} --device toaster", "unknown device"),
    (f"{TRAIN} --device cpu --backend triton", "the triton backend cannot run"),
    (f"train {CALM}", "--output"),
    (f"train {CALM} --output absent/v.safetensors", "cannot write"),
    (f"train {CALM} --output v.pt", "must end in"),
    (f"train {CALM} --output calm.json", "something other than"),
    (f"train {CALM} --output tiny/model.safetensors", "something other than"),
    (f"extract {CALM} --output tiny/model.safetensors", "something other than"),
    (f"train {CALM} --output tiny/config.json", "something other than"),
    (f"train {CALM} --output three.json", "something other than"),
    (f"optimize {CALM} --output acts.safetensors", "something other than"),
    (f"calibrate {CALM} --output broken.json", "something other than"),
    (f"extract {CALM} --output v.safetensors", "something other than"),
    ("export v.safetensors --output three.json", "something other than"),
    ("compare v.safetensors --model tiny --output acts.safetensors", "something other than"),
    ("train --pairs calm.json --output v.json", "--model"),
    ("train --model tiny --output v.json", "--pairs"),
    ("train --activations acts.safetensors --output acts.safetensors", "something other than"),
    ("train --activations acts.safetensors --token mean --output v.json", "cannot change activations"),
    ("train --activations v.safetensors --output v.json", "not activations"),
    ("optimize --model tiny --pairs three.json", "optimization requires at least four contrastive pairs"),
    (f"optimize {CALM} --folds 9", "fold"),
    (f"optimize {CALM} --folds 2 --holdout 0.5", "not both"),
    (f"optimize {CALM} --plot scores.bmp", "must end in"),
    (f"optimize {CALM} --plot absent/scores.png", "cannot write"),
    (f"evaluate {CALM} --vector acts.safetensors", "not a steering vector"),
    (f"evaluate {CALM} --vector calm.json", "calm.json"),
    (f"extract {CALM} --prompt a --output a.safetensors", "either"),
    (f"extract {CALM} --output a.json", ".safetensors"),
    (f"calibrate {CALM} --kl-budget 0", "kl_budget"),
    (f"calibrate {CALM} --holdout 7", "holdout"),
    (f"calibrate {CALM} --objective best", "unknown objective"),
    (f"calibrate {CALM} --vector v.safetensors --output v.safetensors", "would overwrite the input"),
    ("generate --model tiny", "--prompt"),
    (f"{GENERATE} --strength 2", "need a vector"),
    (f"{GENERATE} --vector v.safetensors --strength much", "takes numbers"),
    (f"{GENERATE} --vector v.safetensors --strength nan", "finite"),
    (f"{GENERATE} --vector v.safetensors --weight 1,2", "one --weight for each"),
    (f"{GENERATE} --max-new-tokens 0", "max_new_tokens"),
    ("sweep --model tiny --pairs calm.json --output out", "not a directory"),
    ("sweep --model tiny --pairs tiny --output tiny", "must differ"),
    ("export v.safetensors --layers 0 --output v.gguf", "ayer 0"),
    (f"extract {CALM} --positive calm.json --negative calm.json", "one file with --pairs, or"),
    ("extract --model tiny --positive calm.json", "--positive and --negative"),
    ("extract --model tiny --positive a.txt --negative b.txt --label-column x", "no option for columns"),
    (f"train {CALM} --layers 0 --output v.gguf", "GGUF cannot hold layer 0"),
    (f"optimize {CALM} --layers 0 --output v.gguf", "GGUF cannot hold layer 0"),
    (f"train {CALM} --output {'v' * 300}.safetensors", "cannot write"),
    (f"set-threshold {CALM} --vector v.safetensors --output calm.gguf --trait calm", "--trait"),
    (f"set-threshold {CALM} --vector v.safetensors --output absent/v.gguf", "no directory"),
    ("sweep --model tiny --pairs . --output out --tune --prompts missing.txt", "missing.txt"),
    ("sweep --model tiny --pairs . --output out --batch-size 2", "needs --tune"),
    ("train --model acts.safetensors --pairs calm.json --output v.json", "it is a file"),
]


def test_rejected_before_the_weights_load(assert_rejected, forbid_weight_loading, subtests, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    for command_line, cause in EARLY_ERRORS:
        with subtests.test(command_line):
            assert_rejected(command_line, cause)


def test_rejected_with_the_model_loaded(assert_rejected, working_directory):
    assert_rejected(f"{TRAIN} --pairs long.json", "context of 256")
    assert_rejected(f"{TRAIN} --pairs same.json --layers 2", "zero or non-finite direction")
    assert_rejected(f"{GENERATE} --vector narrow.safetensors", "width 7")
    save_tiny_model(working_directory / "other", seed=1)
    assert_rejected(f"{GENERATE} --vector v.safetensors --model other", "another model")


def test_non_finite_activations_name_the_layer(assert_rejected, working_directory):
    model = loading.load_model("tiny")
    model.model.layers[2].mlp.down_proj.weight.data.fill_(torch.inf)
    model.save_pretrained(save_tiny_model(working_directory / "overflowing"))
    assert_rejected(f"{TRAIN} --model overflowing", "layer 2")


def test_running_out_of_memory(assert_rejected, monkeypatch):
    monkeypatch.setattr(loading, "load_model", lambda *_, **__: torch.empty(2**60, dtype=torch.uint8))
    assert_rejected(TRAIN, "out of memory")


def test_bad_arguments(assert_rejected):
    assert_rejected("train --modle tiny", "--model", status=2)
    assert_rejected(f"{TRAIN} --steps many", "--steps", status=2)
    assert_rejected("trian", "train", status=2)


@pytest.mark.parametrize(("command_line", "flag"), [("--help", "--version"), ("train --help", "--dry-run")])
def test_help_shows_no_value_beside_a_flag(run_command, command_line, flag):
    help_text = run_command(command_line).out
    assert flag in help_text
    assert "bool" not in help_text


def test_help_and_argument_errors_import_nothing_slow(working_directory):
    commands = [[name, "--help"] for name in get_command(app).commands]
    errors = [f"{TRAIN} --method ridge", "optimize --model tiny --pairs calm.json --folds 9", "generate"]
    script = (
        "import sys; from steer_kernels.cli.main import main\n"
        f"assert [main(words) for words in {[[], ['--version'], *commands]}] == {[0] * (len(commands) + 2)}\n"
        f"assert all(main(words.split()) for words in {errors})\n"
        "assert not {'torch', 'transformers', 'matplotlib', 'triton'} & set(sys.modules)"
    )
    outcome = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, env=build_child_environment()
    )
    assert outcome.returncode == 0, outcome.stderr


def test_a_format_that_cannot_steer_the_model_is_rejected_from_its_configuration(
    assert_rejected, forbid_weight_loading
):
    AutoConfig.for_model("nemotron_h").save_pretrained("nemotron")
    for command in ("train", "optimize"):
        assert_rejected(f"{command} --model nemotron --pairs calm.json --output v.gguf", "Nemotron-H")


def test_sigterm_removes_the_staged_output(working_directory, monkeypatch):
    def write_until_terminated(*_, **__):
        with atomic_write("v.safetensors"):
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(sys, "argv", ["steer-kernels", *TRAIN.split()])
    monkeypatch.setattr(sk, "train", write_until_terminated)
    handler, before = signal.getsignal(signal.SIGTERM), set(working_directory.iterdir())
    try:
        with pytest.raises(SystemExit, match="143"):
            main()
    finally:
        signal.signal(signal.SIGTERM, handler)
    assert set(working_directory.iterdir()) == before
