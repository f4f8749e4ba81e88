"""train, optimize, evaluate and extract give the same results as the Python API."""

import csv
from dataclasses import asdict

import pytest
import torch

import steer_kernels as sk
from tests.support.models import PAIRS

pytestmark = pytest.mark.usefixtures("working_directory")
CALM = "--model tiny --device cpu --pairs calm.json"


def are_vectors_equal(a, b):
    return a.lengths == b.lengths and all(torch.equal(a.directions[k], b.directions[k]) for k in a.layers)


@pytest.mark.parametrize(
    ("method", "flags", "options"),
    [
        ("caa", "--layers 0,-1", {"layers": [0, 3]}),
        ("caa", "--token mean", {"token": "mean"}),
        ("caa", "--token -2", {"token": -2}),
        ("caa", "--chat", {"chat": True}),
        ("caa", "--chat --template-option note=Hi", {"chat": True, "template_options": {"note": "Hi"}}),
        ("pca", "--no-center", {"center": False}),
        ("pca", "--steps 1", {"steps": 1}),
        ("logistic", "--standardize", {"standardize": True}),
        ("logistic", "--learning-rate 0.5", {"learning_rate": 0.5}),
        ("logistic", "--decay 1", {"decay": 1.0}),
        ("logistic", "--l2 0.5", {"l2": 0.5}),
    ],
)
def test_every_flag_of_train_takes_effect(run_command, model_and_tokenizer, method, flags, options):
    run_command(f"train {CALM} --method {method} {flags} --output v.safetensors")
    vector = sk.load("v.safetensors")
    assert are_vectors_equal(vector, sk.train(*model_and_tokenizer, PAIRS, method=method, **options))
    assert not are_vectors_equal(vector, sk.train(*model_and_tokenizer, PAIRS, method=method))


def test_dtype_and_trait_are_recorded(run_command):
    actual = run_command(f"train {CALM} --dtype bf16 --trait serene --output v.safetensors --json").json
    assert (actual["model"]["dtype"], actual["trait"], actual["pairs"]) == ("bfloat16", "serene", 8)


def test_custom_column_names(run_command, working_directory, model_and_tokenizer):
    rows = [("Say it.", *pair, index // 2) for index, pair in enumerate(PAIRS)]
    with (working_directory / "odd.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("Ask", "Good", "Bad", "Topic"), *rows])
    columns = "--positive-column good --negative-column bad --prompt-column ask --group-column topic"
    actual = run_command(
        f"optimize --model tiny --device cpu --pairs odd.csv {columns} --folds 4 --shuffle --json"
    ).json
    pairs = [sk.Pair(good, bad, ask, str(topic)) for ask, good, bad, topic in rows]
    assert actual["best"] == asdict(sk.optimize(*model_and_tokenizer, pairs, folds=4, shuffle=True).best)


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("", {}),
        ("--holdout 0.5 --method pca,caa", {"holdout": 0.5, "methods": ["caa", "pca"]}),
        (
            "--folds 4 --shuffle --seed 3 --layers 1..3",
            {"folds": 4, "shuffle": True, "seed": 3, "layers": [1, 2]},
        ),
        (
            "--rank effect --permutations 19 --no-center",
            {"rank": "effect", "permutations": 19, "center": False},
        ),
    ],
)
def test_optimize_matches_the_python_api(run_command, model_and_tokenizer, flags, options):
    actual = run_command(f"optimize {CALM} {flags} --output v.safetensors --json").json
    result = sk.optimize(*model_and_tokenizer, PAIRS, **options)
    assert actual["candidates"] == result.candidates.records()
    assert (actual["ties"], actual["p_value"]) == (result.ties, result.p_value)
    assert are_vectors_equal(sk.load("v.safetensors"), result.vector)


def test_optimize_prints_every_candidate_the_best_candidate_and_the_ties(
    run_command, working_directory, model_and_tokenizer
):
    outcome = run_command(f"optimize {CALM} --permutations 9 --plot scores.png")
    result = sk.optimize(*model_and_tokenizer, PAIRS, permutations=9)
    assert repr(result.candidates) in outcome.out
    assert f"layer {result.best.layer}, {result.best.method}" in outcome.out
    assert f"tied with it at accuracy {result.best.accuracy:.3f}: {result.ties}." in outcome.out
    assert f"p = {result.p_value:.3g}" in outcome.out
    assert "not saved" in outcome.err
    assert (working_directory / "scores.png").read_bytes().startswith(b"\x89PNG")


def test_activations_replace_the_model(run_command, request):
    run_command(f"extract {CALM} --output acts.safetensors")
    run_command(f"train {CALM} --layers 1,2 --output direct.safetensors")
    commands = ["optimize --json", "evaluate --vector direct.safetensors --json"]
    direct = [run_command(f"{command} {CALM}").json for command in commands]
    request.getfixturevalue("forbid_weight_loading")
    run_command("train --activations acts.safetensors --layers 1,2 --output later.safetensors")
    assert are_vectors_equal(sk.load("later.safetensors"), sk.load("direct.safetensors"))
    assert [run_command(f"{command} --activations acts.safetensors").json for command in commands] == direct


def test_extract_takes_single_prompts(run_command, working_directory, model_and_tokenizer):
    (working_directory / "prompts.json").write_text('{"prompts": ["b", "c"]}')
    actual = run_command(
        "extract --model tiny --device cpu --prompt a --prompts prompts.json --output a.safetensors --json"
    )
    assert (actual.json["prompts"], actual.json["layers"]) == (3, [0, 1, 2, 3])
    rows = sk.load_activations("a.safetensors").rows
    torch.testing.assert_close(
        rows, sk.capture(*model_and_tokenizer, [(text, "z") for text in "abc"]).positive
    )


@pytest.mark.parametrize("command", ["train", "optimize", "extract", "calibrate"])
def test_a_dry_run_marks_the_read_token_and_writes_nothing(
    run_command, working_directory, forbid_weight_loading, command
):
    out = run_command(f"{command} {CALM} --dry-run --token -2 --output v.safetensors").out
    assert "<s>The sea is cal⟦m⟧." in out
    assert not (working_directory / "v.safetensors").exists()
    assert run_command(f"{command} {CALM} --dry-run --json").json["texts"][0]["read"] == "."


def test_a_dry_run_of_evaluate_follows_the_vector(run_command):
    run_command(f"train {CALM} --token -2 --output v.safetensors")
    assert "cal⟦m⟧." in run_command(f"evaluate {CALM} --vector v.safetensors --dry-run").out


def test_a_vector_that_its_format_cannot_hold_is_shown_and_saved_as_safetensors(run_command, monkeypatch):
    optimize = sk.optimize
    monkeypatch.setattr(sk, "optimize", lambda *inputs: optimize(*inputs, layers=0))  # as if layer 0 won
    outcome = run_command(f"optimize {CALM} --output v.gguf", status=1)
    assert "saved to v.safetensors" in outcome.err
    assert sk.load("v.safetensors").layers == (0,)
    assert "Selected by accuracy: layer 0" in outcome.out
    assert outcome.err.startswith("error: ")


@pytest.fixture
def labelled_texts(working_directory):
    """Eight calm texts and five wild ones: in `moods.csv`, and in a file for each side."""
    calm, wild = (list(side) for side in zip(*PAIRS, strict=True))
    (working_directory / "moods.csv").write_text(
        "text,label\n" + "".join(f"{t},{int(t in calm)}\n" for t in wild[:5] + calm)
    )
    (working_directory / "calm.txt").write_text("\n".join(calm))
    (working_directory / "wild.txt").write_text("\n".join(wild[:5]))
    return sk.Labelled(calm, wild[:5])


@pytest.mark.parametrize("data", ["--pairs moods.csv", "--positive calm.txt --negative wild.txt"])
def test_labelled_texts_match_the_python_api(
    run_command, working_directory, model_and_tokenizer, labelled_texts, data
):
    moods = f"--model tiny --device cpu {data}"
    assert (
        "logistic on all 13 texts"
        in run_command(f"train {moods} --method logistic --output v.safetensors").out
    )
    vector = sk.load("v.safetensors")
    assert are_vectors_equal(vector, sk.train(*model_and_tokenizer, labelled_texts, "logistic"))
    actual = run_command(f"optimize {moods} --folds 2 --plot candidates.svg --json").json
    assert (actual["texts"], actual["held_out"]) == (13, 13)
    assert (
        actual["candidates"]
        == sk.optimize(*model_and_tokenizer, labelled_texts, folds=2).candidates.records()
    )
    actual = run_command(f"evaluate {moods} --vector v.safetensors --plot scores.svg --json").json
    assert actual["layers"] == sk.evaluate(*model_and_tokenizer, labelled_texts, vector).records()
    assert "auroc" in (working_directory / "candidates.svg").read_text()
    assert "accuracy at the threshold" in (working_directory / "scores.svg").read_text()


@pytest.mark.parametrize("command", ["train --output v.safetensors", "optimize"])
def test_pca_on_labelled_texts_is_rejected_before_the_weights_load(
    run_command, labelled_texts, forbid_weight_loading, command
):
    assert (
        "pca needs pairs"
        in run_command(f"{command} --model tiny --pairs moods.csv --method pca", status=1).err
    )


def test_an_imported_vector_is_given_a_threshold(run_command, model_and_tokenizer, labelled_texts):
    moods = "--model tiny --device cpu --pairs moods.csv --vector"
    sk.SteeringVector.from_offsets(sk.train(*model_and_tokenizer, PAIRS, layers=[1, 2]).offsets).save(
        "v.gguf"
    )
    outcome = run_command(f"evaluate {moods} v.gguf")
    assert ("auroc" in outcome.out, "accuracy" in outcome.out, "set-threshold" in outcome.err) == (
        True,
        False,
        True,
    )
    assert (
        "cannot store a threshold"
        in run_command(f"set-threshold {moods} v.gguf --output w.json", status=1).err
    )
    assert "threshold" in run_command(f"set-threshold {moods} v.gguf --output v.safetensors").out
    assert (
        sk.load("v.safetensors").levels
        == sk.set_threshold(*model_and_tokenizer, labelled_texts, sk.load("v.gguf")).levels
    )
