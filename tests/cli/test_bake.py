import json

import pytest

from tests.support.baking import TOKENIZER, make_perturbed_model, make_small_vector

BAKE = "bake --model base --vector calm.safetensors"


@pytest.fixture(autouse=True)
def input_files(tmp_path):
    make_perturbed_model().save_pretrained(tmp_path / "base")
    TOKENIZER.save_pretrained(tmp_path / "base")
    make_small_vector().save(tmp_path / "calm.safetensors")


def test_command_reports_verification(run_command, tmp_path):
    result = run_command(f"{BAKE} --output calm.gguf")
    assert "Matrices edited: 2." in result.out
    assert "Wrote calm.gguf" in result.err
    assert "it exists and is not" in run_command(f"{BAKE} --output calm.gguf", status=1).err


def test_every_option_has_effect(run_command, tmp_path):
    (tmp_path / "own.csv").write_text("said\n" + "".join(f"{n} {'x' * 50}\n" for n in range(12)))
    baseline = run_command(f"{BAKE} --output baseline --json").json
    options = "--ablate --merge --strength 0.5 --layers 1 --texts own.csv --text-column said"
    result = run_command(f"{BAKE} --output out --json {options}").json
    assert (baseline["format"], result["format"], result["edit"]) == ("peft", "checkpoint", "remove")
    assert result["tokens"] > baseline["tokens"]
    (vector,) = json.loads((tmp_path / "out" / "steering.json").read_text())["vectors"]
    assert (vector["layers"], vector["strength"]) == ([1], 0.5)
    assert "nothing was written" in run_command(f"{BAKE} --output strict --tolerance 0", status=1).err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--output base", "it exists and is not"),
        ("--output base --merge", "it exists and is not"),
        ("--output calm.safetensors", "give a directory name"),
        ("--output out --tolerance -1", "tolerance must be"),
        ("--output out --texts absent.txt", "absent.txt"),
        ("--output out --sheet first", "need a file"),
    ],
)
def test_invalid_input_is_rejected_before_loading_weights(
    run_command, forbid_weight_loading, options, message
):
    assert message in run_command(f"{BAKE} {options}", status=1).err


def test_unsupported_gguf_architecture_is_rejected_before_loading_weights(run_command, forbid_weight_loading):
    make_perturbed_model("opt").save_pretrained("base")
    assert "adapters for opt" in run_command(f"{BAKE} --output calm.gguf", status=1).err
