"""The results that Ster, an independent implementation, recorded for its toy model."""

import json

import pytest


@pytest.fixture
def expected(run_command, tmp_path, outside_data):
    (tmp_path / "toy").symlink_to((outside_data / "toy").resolve())
    return json.loads((tmp_path / "toy/expected.json").read_text())


TOY = "--model toy/model --pairs toy/pairs.json --device cpu"


@pytest.mark.parametrize("backend", ["auto", "torch", "reference"])
def test_train(run_command, expected, backend):
    for case in expected["train"]:
        flags = f"--method {case['method']} --layers {case['layer']} --backend {backend}"
        (row,) = run_command(f"train {TOY} {flags} --output v.safetensors --json").json["layers"]
        assert (row["layer"], row["accuracy"]) == (case["layer"], case["accuracy"])
        assert row["margin"] == pytest.approx(case["margin"], abs=1e-5)
        (again,) = run_command(f"evaluate {TOY} --vector v.safetensors --json").json["layers"]
        assert again["margin"] == pytest.approx(case["margin"], abs=1e-5)


def test_optimize(run_command, expected):
    actual, recorded = run_command(f"optimize {TOY} --json").json, expected["optimize"]
    assert (actual["best"]["layer"], actual["best"]["method"]) == (recorded["layer"], recorded["method"])
    (refit,) = actual["vector"]["layers"]
    assert refit["accuracy"] == recorded["refit_accuracy"]
    assert refit["margin"] == pytest.approx(recorded["refit_margin"], abs=1e-5)


@pytest.mark.parametrize("file", ["v.safetensors", "v.json"])
def test_generate(run_command, expected, file):
    case = expected["generate"]
    generate = f"generate --model toy/model --device cpu --max-new-tokens {case['max_new_tokens']}"
    assert run_command(generate, "--prompt", case["prompt"]).out.strip() == case["plain"]
    run_command(f"train {TOY} --layers 1,2 --output {file}")
    steered = run_command(f"{generate} --vector {file} --strength 1 --absolute", "--prompt", case["prompt"])
    assert steered.out.strip() == case["steered"]
