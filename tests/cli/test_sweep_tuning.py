"""`sweep --tune`."""

import csv
import json
from pathlib import Path

import pytest
import torch

import steer_kernels as sk
from steer_kernels.sweeps import tasks
from tests.support.concepts import read_directory, write_concepts

pytestmark = pytest.mark.filterwarnings("ignore:nothing steers")  # the model is random

SWEEP = "sweep --model tiny --device cpu --pairs concepts --output out"
TUNE = f"{SWEEP} --tune --steps 2 --strength 1 --max-new-tokens 3 --prompts prompts.txt --json"
QUICK_OPTIONS = {"steps": 2, "strengths": [1], "max_new_tokens": 3, "prompts": "prompts.txt"}


@pytest.fixture(autouse=True)
def concepts(working_directory):
    Path("prompts.txt").write_text("Hello?\nWhy?\n")
    return write_concepts(working_directory / "concepts", 2)


def get_statuses(outcome):
    return [row["status"] for row in outcome.json["concepts"]]


def test_each_concept_matches_tune_and_an_interrupted_sweep_resumes(
    run_command, model_and_tokenizer, monkeypatch
):
    def tune_until_interrupted(*arguments, **options):
        if Path("out/c0.safetensors").exists():
            raise KeyboardInterrupt
        return sk.tune(*arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(tasks, "tune", tune_until_interrupted)
        run_command(TUNE, status=130)
    outcome = run_command(f"{TUNE} --plot good.svg")
    assert get_statuses(outcome) == ["reused", "done"]
    expected = sk.tune(*model_and_tokenizer, "concepts/c1.json", **QUICK_OPTIONS)
    torch.testing.assert_close(sk.load("out/c1.safetensors").offsets, expected.vector.offsets, rtol=0, atol=0)
    row = outcome.json["concepts"][1]
    assert (row["good"], row["verdict"] == "steers") == (expected.best.good, expected.steers)
    with Path("out/candidates.csv").open(newline="") as file:
        rows = [(row["concept"], float(row["strength"]), row["selected"]) for row in csv.DictReader(file)]
    assert rows == [(name, s, str(s == 1)) for name in ("c0", "c1") for s in (0, 1)]
    assert "fraction of good answers" in Path("good.svg").read_text()
    assert [
        row.status
        for row in sk.sweep_concepts(*model_and_tokenizer, "concepts", "out", tune=True, **QUICK_OPTIONS)
    ] == ["reused"] * 2


def test_tuning_replaces_optimized_vectors_but_not_the_other_way_round(run_command, concepts):
    (concepts / "c1.json").write_text(json.dumps([{"text": f"a {n}", "label": n % 2} for n in range(12)]))
    run_command(SWEEP)
    assert get_statuses(run_command(TUNE, status=1)) == ["done", "failed"]
    Path("prompts.txt").write_text("Hello?\nHow?\n")
    (concepts / "c1.json").unlink()
    assert get_statuses(run_command(TUNE)) == ["done"]
    before = read_directory("out")
    assert "was tuned; add --tune" in run_command(SWEEP, status=1).err
    assert read_directory("out") == before


def test_options_of_the_other_task_are_rejected(run_command, model_and_tokenizer, forbid_weight_loading):
    for flags in (
        "--tune --folds 2",
        "--tune --token mean",
        "--tune --l2 1",
        "--tune --steps 0",
        "--strength 1",
    ):
        assert run_command(f"{SWEEP} {flags}", status=1).err.startswith("error: ")
    for options in ({"tune": True, "folds": 2}, {"strengths": [1]}, {"tune": True, "judge": print}):
        with pytest.raises(sk.InputError, match=r"does not apply with --tune|needs --tune|no judge"):
            sk.sweep_concepts(*model_and_tokenizer, "concepts", "out", **options)
