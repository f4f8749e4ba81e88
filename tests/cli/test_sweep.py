"""The sweep over a directory of concepts."""

import csv
import gc
import json
import shutil
import tracemalloc
from pathlib import Path

import pytest
import torch

import steer_kernels as sk
from steer_kernels.sweeps import tasks
from steer_kernels.sweeps.directories import SweepDirectories
from tests.support.concepts import read_directory, write_concepts
from tests.support.models import PAIRS, make_tiny_model, make_tiny_tokenizer

SWEEP = "sweep --model tiny --device cpu --pairs concepts --output out"


@pytest.fixture
def concepts(working_directory):
    return write_concepts(working_directory / "concepts", 3)


def get_statuses(rows):
    return [row["status"] for row in rows]


def read_csv(path="out/candidates.csv"):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_each_concept_matches_optimize(run_command, concepts, model_and_tokenizer):
    stdout = run_command(
        f"{SWEEP} --folds 4 --permutations 9 --layers 1.. --method caa,pca --plot out/map.png"
    ).out
    assert "3 done, 0 reused, 0 failed." in stdout
    assert Path("out/map.png").read_bytes().startswith(b"\x89PNG")
    rows = read_csv()
    assert len(rows) == 3 * 3 * 2
    for path in concepts.iterdir():
        result = sk.optimize(
            *model_and_tokenizer, path, "1..", methods=["caa", "pca"], folds=4, permutations=9
        )
        saved = sk.load(f"out/{path.stem}.safetensors")
        torch.testing.assert_close(saved.offsets, result.vector.offsets, rtol=0, atol=0)
        concept_rows = [row for row in rows if row["concept"] == path.stem]
        assert [(int(row["layer"]), row["method"], float(row["effect_std"])) for row in concept_rows] == [
            (row.layer, row.method, row.effect_std) for row in result.candidates
        ]
        assert [float(row["p_value"]) for row in concept_rows if row["selected"] == "True"] == [
            result.p_value
        ]


def test_the_output_directory_can_be_compared(run_command, concepts):
    run_command(f"{SWEEP} --layers 1")
    assert run_command("compare out --model tiny --json").json["comparisons"][0]["names"] == [
        "c0",
        "c1",
        "c2",
    ]


def test_a_directory_can_mix_pairs_and_labelled_texts(run_command, concepts, model_and_tokenizer):
    rows = [(calm, "calm") for calm, _ in PAIRS] + [(wild, "wild") for _, wild in PAIRS[:6]]
    for name, labels in (("known", {"calm": 1, "wild": 0}), ("unclear", {"calm": "a", "wild": "b"})):
        records = [{"statement": text, "label": labels[label]} for text, label in rows]
        (concepts / f"{name}.json").write_text(json.dumps(records))
    outcome = run_command(f"{SWEEP} --folds 2 --json --plot map.png", status=1)
    known, unclear = outcome.json["concepts"][3:]
    expected = sk.optimize(*model_and_tokenizer, concepts / "known.json", folds=2)
    assert (known["pairs"], known["auroc"]) == (14, expected.best.auroc)
    torch.testing.assert_close(sk.load("out/known.safetensors").offsets, expected.vector.offsets)
    assert {row["method"] for row in read_csv() if row["concept"] == "known"} == {"caa", "logistic"}
    assert "--positive-label" in unclear["error"]


def test_an_interrupted_sweep_resumes_to_the_same_bytes(run_command, concepts, monkeypatch):
    run_command(f"{SWEEP} --output complete")
    calls = []

    def optimize_until_interrupted(*arguments, **options):
        calls.append(1)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return sk.optimize(*arguments, **options)

    monkeypatch.setattr(tasks, "optimize", optimize_until_interrupted)
    run_command(SWEEP, status=130)
    Path("out/.steer-kernels-0123456789abcdef.tmp").mkdir()  # as a killed writer leaves it
    assert sorted(get_statuses(run_command(f"{SWEEP} --json").json["concepts"])) == [
        "done",
        "reused",
        "reused",
    ]
    assert len(calls) == 4
    assert read_directory("out") == read_directory("complete")


def test_only_changed_concepts_are_recomputed(concepts):
    model, tokenizer = make_tiny_model(), make_tiny_tokenizer()

    def list_recomputed(**options):
        rows = sk.sweep_concepts(model, tokenizer, "concepts", "out", **options)
        return [index for index, row in enumerate(rows) if row.status == "done"]

    assert list_recomputed() == [0, 1, 2]
    (concepts / "c0.json").touch()
    assert list_recomputed(token_budget=64) == []
    (concepts / "c1.json").write_text(json.dumps(PAIRS))
    assert list_recomputed() == [1]
    Path("out/c0.safetensors").unlink()
    Path("out/c2.safetensors").write_bytes(Path("out/c2.safetensors").read_bytes()[:-9])
    assert list_recomputed() == [0, 2]
    model.model.layers[1].mlp.up_proj.weight.data[5, 7] += 0.01
    assert list_recomputed() == [0, 1, 2]
    tokenizer.chat_template = "{{ messages }}"
    assert list_recomputed() == [0, 1, 2]
    assert list_recomputed(folds=2) == [0, 1, 2]
    (concepts / "c0.json").unlink()
    assert list_recomputed(folds=2) == []
    assert {row["concept"] for row in read_csv()} == {"c1", "c2"}


def test_bad_files_are_reported_and_the_others_continue(run_command, concepts):
    run_command(SWEEP)
    (concepts / "c0.json").write_text("[")
    (concepts / "few.json").write_text(json.dumps(PAIRS[:3]))
    (concepts / "gone.csv").symlink_to("nowhere")
    (concepts / "notes.docx").write_text("")
    outcome = run_command(f"{SWEEP} --json", status=1)
    assert get_statuses(outcome.json["concepts"]) == ["failed", "reused", "reused", "failed", "failed"]
    assert "few.json: optimization requires at least four" in outcome.err
    assert "c0.safetensors is left from an earlier run" in outcome.err
    assert outcome.err.count("error: ") == 3
    assert "Concepts" not in outcome.err  # quick work shows no bar, even around an error
    assert outcome.err.count("notes.docx") == 1
    assert {row["concept"] for row in read_csv()} == {"c1", "c2"}


def test_unrelated_files_in_the_output_directory_are_kept(run_command, concepts, model_and_tokenizer):
    Path("out").mkdir()
    sk.train(*model_and_tokenizer, PAIRS).save("out/c0.safetensors")
    sk.capture(*model_and_tokenizer, PAIRS).save("out/c1.safetensors")
    shutil.copy("tiny/model.safetensors", "out/model.safetensors")
    shutil.copy(concepts / "c0.json", concepts / "model.json")
    before = read_directory("out")
    rows = run_command(f"{SWEEP} --json", status=1).json["concepts"]
    assert get_statuses(rows) == ["failed", "failed", "done", "failed"]
    assert before.items() <= read_directory("out").items()


def test_concept_names_are_escaped(run_command, working_directory):
    names = ["=1+1", "@SUM(A1)", " -2", "[red]x", "$\\frac$", "a\x1b[2J\nb", 'q",=1']
    (working_directory / "concepts").mkdir()
    for name in names:
        pairs = [{"positive": a, "negative": b} for a, b in PAIRS]
        (working_directory / "concepts" / f"{name}.json").write_text(
            json.dumps({"trait_name": "../up", "pairs": pairs})
        )
    outcome = run_command(f"{SWEEP} --layers 1 --method caa --plot map.svg")
    assert "[red]x" in outcome.out
    assert "\x1b" not in outcome.out + outcome.err
    assert set(read_directory("out")) == {f"{name}.safetensors" for name in names} | {"candidates.csv"}
    assert not (working_directory / "up.safetensors").exists()
    expected = {"'=1+1", "'@SUM(A1)", "' -2", "[red]x", "$\\frac$", "a\\x1b[2J\\nb", 'q",=1'}
    assert {row["concept"] for row in read_csv()} == expected


def test_files_of_one_stem_get_a_vector_each(concepts):
    for name in ("c0.jsonl", "C0.json", "c0.json.txt"):
        shutil.copy(concepts / "c0.json", concepts / name)
    files = SweepDirectories(concepts, "out").file_names
    assert sorted(files.values()) == sorted(path.name for path in concepts.iterdir())
    assert len({name.casefold() for name in files}) == len(files)


def test_memory_does_not_grow_with_the_concepts(working_directory, monkeypatch):
    """When the last concept starts, earlier ones retain no tensor and only a short row each."""
    model, tokenizer, usage = make_tiny_model(), make_tiny_tokenizer(), []
    result = sk.optimize(model, tokenizer, PAIRS, layers=[0, 1], methods="caa")

    def measure_memory(*_, **__):
        nonlocal remaining_count
        if not (remaining_count := remaining_count - 1):
            gc.collect()
            tensors = sum(type(item) is torch.Tensor for item in gc.get_objects())
            usage.append((tensors, tracemalloc.get_traced_memory()[0]))
        return result

    monkeypatch.setattr(tasks, "optimize", measure_memory)
    for count in (3, 10, 70):  # the first sweep fills one-time caches
        directory, remaining_count = write_concepts(working_directory / f"concepts{count}", count), count
        tracemalloc.start()
        try:
            sk.sweep_concepts(model, tokenizer, directory, f"out{count}")
        finally:
            tracemalloc.stop()
    assert usage[2][0] == usage[1][0]
    assert usage[2][1] - usage[1][1] < 60 * 2000


def test_bad_options_are_rejected_once_and_not_for_each_concept(concepts, model_and_tokenizer):
    with pytest.raises(sk.InputError, match="folds must be"):
        sk.sweep_concepts(*model_and_tokenizer, concepts, "out", folds=1)
    assert not Path("out").exists()
