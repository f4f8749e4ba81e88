"""The generate command returns the results of `sk.generate`."""

import pytest

import steer_kernels as sk
from steer_kernels.report.tables import escape_control_characters
from tests.support.models import PAIRS

GENERATE = "generate --model tiny --device cpu --max-new-tokens 6"


@pytest.fixture
def vectors(working_directory, model_and_tokenizer):
    made = (
        sk.train(*model_and_tokenizer, PAIRS),
        sk.train(*model_and_tokenizer, PAIRS, method="pca", layers=1),
    )
    made[0].save("a.safetensors")
    made[1].save("b.safetensors")
    return made


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("--strength 0,5 --strength -5", {"strength": [0, 5, -5]}),
        ("--absolute --strength 3", {"absolute": True, "strength": 3}),
        ("--ablate", {"ablate": True}),
        ("--positions answer --strength 9", {"positions": "answer", "strength": 9}),
        ("--positions prompt --strength 9", {"positions": "prompt", "strength": 9}),
        (
            "--positions 0011,0100,001001 --strength 9",
            {"positions": [[bit == "1" for bit in row] for row in ("0011", "0100", "001001")], "strength": 9},
        ),
        ("--temperature 1 --top-p 0.9 --seed 4", {"temperature": 1.0, "top_p": 0.9, "seed": 4}),
        ("--chat --template-option note=Hi", {"chat": True, "template_options": {"note": "Hi"}}),
    ],
)
def test_flags_of_generate(run_command, working_directory, model_and_tokenizer, vectors, flags, options):
    (working_directory / "prompts.txt").write_text("two\nthree\n")
    actual = run_command(
        f"{GENERATE} --prompt one --prompts prompts.txt --vector a.safetensors {flags} --json"
    ).json
    answers = sk.generate(
        *model_and_tokenizer, ["one", "two", "three"], vectors[0], max_new_tokens=6, **options
    )
    assert actual["generations"] == answers.records()
    assert answers != sk.generate(*model_and_tokenizer, ["one", "two", "three"], vectors[0], max_new_tokens=6)


def test_weighted_vectors_at_chosen_layers_are_streamed(run_command, model_and_tokenizer, vectors):
    flags = "--vector a.safetensors --vector b.safetensors --weight 4,-9 --layers 1"
    (answer,) = sk.generate(
        *model_and_tokenizer, "one", [4 * vectors[0].select(1), -9 * vectors[1]], max_new_tokens=6
    )
    assert (
        run_command(f"{GENERATE} --prompt one {flags}").out
        == escape_control_characters(answer.text, keep="\n\t") + "\n"
    )


def test_a_cap_a_condition_and_a_watch(run_command, model_and_tokenizer, vectors):
    flags = (
        "--prompt one --prompt two --vector a.safetensors --cap -3 --when a.safetensors --watch a.safetensors"
    )
    options = {"when": vectors[0], "watch": vectors[0], "max_new_tokens": 6}
    answers = sk.generate(*model_and_tokenizer, ["one", "two"], sk.Cap(vectors[0], -3), **options)
    assert run_command(f"{GENERATE} {flags} --json").json["generations"] == answers.records()
    assert f"highest score {max(answers[0].token_scores):.2f}" in run_command(f"{GENERATE} {flags}").out


def test_preserve_norm_and_several_watched_vectors(run_command, model_and_tokenizer, vectors):
    command = f"{GENERATE} --prompt one --vector a.safetensors --preserve-norm --absolute --strength 3"
    command += " --watch a.safetensors --watch b.safetensors"
    edit = sk.Add(vectors[0], absolute=True, preserve_norm=True)
    watch = {"a.safetensors": vectors[0], "b.safetensors": vectors[1]}
    answers = sk.generate(*model_and_tokenizer, "one", edit, 3, watch=watch, max_new_tokens=6)
    assert run_command(f"{command} --json").json["generations"] == answers.records()
    highest = max(answers[0].token_scores["b.safetensors"])
    assert f"b.safetensors: highest score {highest:.2f}" in run_command(command).out
    assert "omit --ablate" in run_command(f"{command} --cap 1", status=1).err


def test_control_characters_in_prompts_and_answers_are_escaped(run_command, vectors):
    out = run_command(f"{GENERATE} --vector a.safetensors --strength 0,2", "--prompt", "[red]\x1b[2J").out
    assert out.startswith("> [red]\\x1b[2J\n[strength 0]\n")
    assert "[strength 2]" in out
    assert "\x1b" not in out


def test_scan_layers_prints_and_plots_its_rows(run_command, working_directory, model_and_tokenizer, vectors):
    command = "scan-layers --model tiny --device cpu --pairs calm.json --vector a.safetensors --layers 1..3"
    rows = sk.scan_layers(*model_and_tokenizer, PAIRS, vectors[0], [-2, 1], layers=[1, 2])
    assert run_command(f"{command} --strength -2,1 --plot scan.svg --json").json["effects"] == rows.records()
    assert "steered layer" in (working_directory / "scan.svg").read_text()
