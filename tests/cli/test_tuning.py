"""calibrate, tune, assess and elicit return the results of the corresponding functions."""

import pytest
from transformers import AutoConfig

import steer_kernels as sk
from tests.support.models import PAIRS

pytestmark = pytest.mark.filterwarnings("ignore:nothing steers")

TINY = "--model tiny --device cpu"
SHORT = "--steps 1 --strength 1 --max-new-tokens 2"


@pytest.fixture
def vector(working_directory, model_and_tokenizer):
    vector = sk.train(*model_and_tokenizer, PAIRS)
    vector.save(working_directory / "a.safetensors")
    (working_directory / "texts.txt").write_text("The train leaves at noon.\nTwo and two make four.\n")
    return vector


@pytest.mark.parametrize("has_vector", [False, True])
def test_calibrate(run_command, working_directory, model_and_tokenizer, vector, has_vector):
    flags = "--layers 1,2 --strength 0.5,2 --kl-budget 5 --neutral texts.txt --holdout 0.5 --shuffle --seed 2"
    command = f"calibrate {TINY} --pairs calm.json {flags} --prompts texts.txt --max-new-tokens 2"
    command += " --vector a.safetensors" * has_vector
    document = run_command(f"{command} --output tuned.safetensors --plot kl.svg --json").json
    options = {
        "layers": [1, 2],
        "strengths": [0.5, 2],
        "kl_budget": 5,
        "holdout": 0.5,
        "shuffle": True,
        "seed": 2,
    }
    options |= {"neutral": "texts.txt", "prompts": "texts.txt", "max_new_tokens": 2}
    result = sk.calibrate(*model_and_tokenizer, PAIRS, vector if has_vector else None, **options)
    assert document["candidates"] == result.candidates.records()
    assert sk.load("tuned.safetensors").lengths == result.vector.lengths
    assert "<svg" in (working_directory / "kl.svg").read_text()
    assert not has_vector or f"Selected: {result.best}" in run_command(command).out


def test_calibrate_defaults_to_the_middle_layers(run_command, vector):
    command = (
        f"calibrate {TINY} --pairs calm.json --strength 0.1 --neutral texts.txt --max-new-tokens 0 --json"
    )
    middle, all_layers = (
        {row["layer"] for row in run_command(command + extra_flags).json["candidates"]}
        for extra_flags in ("", " --layers all")
    )
    assert middle < all_layers == {0, 1, 2, 3}


def test_tune(run_command, working_directory, model_and_tokenizer):
    flags = f"{SHORT} --layers 2 --seed 3 --batch-size 2 --learning-rate 0.1"
    document = run_command(f"tune {TINY} --pairs calm.json {flags} --output v.gguf --plot p.svg --json").json
    options = {"layers": 2, "seed": 3, "batch_size": 2, "learning_rate": 0.1}
    result = sk.tune(*model_and_tokenizer, PAIRS, steps=1, strengths=[1], max_new_tokens=2, **options)
    assert document["candidates"] == result.candidates.records()
    assert sk.load("v.gguf").lengths == pytest.approx(result.vector.lengths)
    assert "<svg" in (working_directory / "p.svg").read_text()


def test_an_instruction_gives_the_vector_of_its_elicited_pairs(run_command, vector, model_and_tokenizer):
    flags = "--prompts texts.txt --guidance 1 --instruction"
    assert "+ " in run_command(f"elicit {TINY} --output pairs.json {flags}", "Be gloomy.").out
    assert sk.load_pairs("pairs.json") == sk.elicit(
        *model_and_tokenizer, "Be gloomy.", prompts="texts.txt", guidance=1
    )
    assert (
        "Selected: strength 1"
        in run_command(f"tune {TINY} {SHORT} --output v.safetensors {flags}", "Be gloomy.").out
    )
    expected = sk.tune(
        *model_and_tokenizer, "pairs.json", prompts="texts.txt", steps=1, strengths=[1], max_new_tokens=2
    )
    assert sk.load("v.safetensors").lengths == expected.vector.lengths


def test_assess(run_command, working_directory, model_and_tokenizer, vector):
    command = f"assess {TINY} --pairs calm.json --vector a.safetensors --strength -1,1 --max-new-tokens 2"
    document = run_command(f"{command} --neutral texts.txt --plot p.svg --json").json
    report = sk.assess(*model_and_tokenizer, PAIRS, vector, [-1, 1], neutral="texts.txt", max_new_tokens=2)
    assert document["effects"] == report.effects.records()
    assert document["answers"] == report.answers.records()
    assert "<svg" in (working_directory / "p.svg").read_text()
    assert run_command(f"{command} --show 3").out.count("[strength") == 6


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("tune", "either a file with --pairs, or an --instruction"),
        ("tune --pairs calm.json --instruction Smile", "either a file with --pairs, or an --instruction"),
        ("tune --opposite Smile", "give an --instruction"),
        ("tune --pairs calm.json --steps 0", "steps must be"),
        ("tune --pairs calm.json --output calm.json", "calm.json"),
        ("tune --pairs calm.json", "--output is required"),
        ("tune --pairs calm.json --layers 0 --output v.gguf", "GGUF cannot hold layer 0"),
        ("tune --pairs calm.json --layers 0..3 --output v.gguf", "GGUF cannot hold layer 0"),
        ("tune --pairs calm.json --layers 9 --output v.gguf", "layer 9"),
        ("tune --instruction Smile --objective answer --output v.gguf", "--objective"),
        ("calibrate --pairs calm.json --any-model", "--any-model has no effect"),
        ("assess --pairs calm.json --vector a.gguf --show 1 --json", "--show has no effect"),
        ("elicit --instruction Smile --output calm.json", "exists"),
        ("elicit --instruction Smile --output pairs.csv", "must end in .json"),
        ("assess --pairs calm.json --vector missing.gguf", "missing.gguf"),
    ],
)
def test_invalid_input_is_rejected_before_weights_load(
    run_command, working_directory, forbid_weight_loading, command, message
):
    assert message in run_command(f"{command} {TINY}", status=1).err


@pytest.mark.parametrize("command", ["tune", "calibrate"])
def test_gguf_for_an_incompatible_family_is_rejected_before_weights_load(
    run_command, working_directory, forbid_weight_loading, command
):
    AutoConfig.for_model("nemotron_h").save_pretrained(working_directory / "hybrid")
    result = run_command(f"{command} --model hybrid --pairs calm.json --output v.gguf", status=1)
    assert "Nemotron-H" in result.err
