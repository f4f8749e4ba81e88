import csv
import json

import pytest

import steer_kernels as sk
from tests.support.models import PAIRS

DETECT = "detect --model tiny --vector calm.safetensors"
TEXTS = ["The sea is calm.", '=1+1, "said"\nthe sea', "Olé [red]"]


@pytest.fixture
def vector(working_directory, model_and_tokenizer):
    vector = sk.train(*model_and_tokenizer, PAIRS, layers=1)
    vector.save("calm.safetensors")
    (working_directory / "texts.json").write_text(json.dumps(TEXTS))
    return vector


def read_table(path, delimiter=","):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file, delimiter=delimiter))


def test_output_matches_the_api(run_command, model_and_tokenizer, vector):
    expected = sk.detect(*model_and_tokenizer, TEXTS, vector)
    actual = run_command(f"{DETECT} --prompts texts.json --tokens --json").json["detections"]
    assert [(row["text"], row["flagged"], row["tokens"]) for row in actual] == [
        (row.text, row.flagged, row.tokens) for row in expected
    ]
    assert actual[1]["token_scores"] == pytest.approx(expected[1].token_scores)
    assert f"{expected[0].score:.3f}" in run_command(f"{DETECT} --prompts texts.json").out
    printed = run_command(f"{DETECT} --tokens --prompt", TEXTS[2]).out
    assert printed.replace("⟦", "").replace("⟧", "").splitlines()[1] == TEXTS[2]


def test_table_escapes_formulas_and_can_be_overwritten(
    run_command, working_directory, model_and_tokenizer, vector
):
    for _ in range(2):
        run_command(f"{DETECT} --prompts texts.json --output scores.csv")
    rows, expected = (
        read_table(working_directory / "scores.csv"),
        sk.detect(*model_and_tokenizer, TEXTS, vector),
    )
    assert [row["text"] for row in rows] == [TEXTS[0], f"'{TEXTS[1]}", TEXTS[2]]
    assert [float(row["score"]) for row in rows] == pytest.approx(expected.scores[:, 0].tolist(), abs=1e-4)
    assert [row["flagged"] for row in rows] == [str(row.flagged) for row in expected]


def test_a_directory_gives_two_columns_for_each_vector(run_command, working_directory, vector):
    (working_directory / "many").mkdir()
    (-vector).save("many/wild.safetensors")
    sk.SteeringVector.from_offsets(vector.offsets).save("many/=raw.gguf")
    for _ in range(2):
        result = run_command(f"{DETECT} --vector many --prompts texts.json --output scores.tsv")
    first = read_table(working_directory / "scores.tsv", "\t")[0]
    assert list(first)[:4] == ["text", "calm score", "calm flagged", "'=raw score"]
    assert float(first["calm score"]) + float(first["wild score"]) == pytest.approx(1, abs=1e-4)
    assert first["'=raw flagged"] == ""
    assert "=raw: raw projections" in result.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--prompts data.csv --output data.csv", "something other than a table"),
        ("--prompts scores.csv --output scores.csv", "would overwrite the input"),
        ("--prompt Hi --layers 3", "layer 3"),
        ("--prompt Hi --output data.csv", "something other than a table as detect writes it"),
        ("--prompt Hi --output scores.xlsx", "must end in .csv or .tsv"),
        ("--prompt Hi --vector empty", "holds no vector files"),
    ],
)
def test_invalid_arguments_are_rejected_before_weights_load(
    run_command, working_directory, vector, forbid_weight_loading, arguments, message
):
    (working_directory / "empty").mkdir()
    (working_directory / "scores.csv").write_text('"text","score","flagged"\n"Hi",1,"True"\n')
    (working_directory / "data.csv").write_text("text,label\nHi,1\n")
    assert message in run_command(f"{DETECT} {arguments}", status=1).err
    assert (working_directory / "data.csv").read_text() == "text,label\nHi,1\n"


def test_a_monitor_from_negatives_alone(run_command, working_directory, model_and_tokenizer):
    texts = [f"Item {number * 37 % 101} is on shelf {number}" for number in range(19)]
    (working_directory / "ordinary.txt").write_text("\n".join(texts))
    sk.capture_prompts(*model_and_tokenizer, texts).save("ordinary.safetensors")
    run_command("train --model tiny --pairs calm.json --layers 1 --output v.safetensors")
    command = "set-threshold --vector v.safetensors --output m.safetensors --false-positive-rate"
    for source in (
        "--activations ordinary.safetensors",
        "--model tiny --negative ordinary.txt --pooling max",
    ):
        assert "at least 99 negative texts" in run_command(f"{command} 0.01 {source}", status=1).err
        (row,) = run_command(f"{command} 0.25 {source} --json").json["layers"]
        assert (
            row["threshold_score"]
            == run_command("inspect m.safetensors --json").json["layers"][0]["threshold_score"]
        )
        summary = run_command(
            "detect --model tiny --vector m.safetensors --prompts ordinary.txt --output s.csv"
        )
        assert summary.out.splitlines()[1].split()[:4] == ["m", "1", "19", "4"]
