"""`extract` on labelled texts."""

from pathlib import Path

import torch

import steer_kernels as sk
from tests.support.models import PAIRS

CALM, WILD = [calm for calm, _ in PAIRS], [wild for _, wild in PAIRS[:5]]


def test_a_table_and_a_file_for_each_side_give_what_capture_gives(
    run_command, working_directory, model_and_tokenizer
):
    Path("calm.txt").write_text("\n".join(CALM))
    Path("wild.txt").write_text("\n".join(WILD))
    lines = ["sentence\tmood", *(f"{text}\twild" for text in WILD), *(f"{text}\tcalm" for text in CALM)]
    Path("calm.tsv").write_text("\n".join(lines))
    expected = sk.capture(*model_and_tokenizer, sk.Labelled(CALM, WILD))
    table = "--pairs calm.tsv --text-column sentence --label-column mood --positive-label calm"
    for texts in (table, "--positive calm.txt --negative wild.txt"):
        summary = run_command(f"extract --model tiny {texts} --output acts.safetensors --json").json
        assert (summary["trait"], summary["positive"], summary["negative"]) == ("calm", 8, 5)
        saved = sk.load_activations("acts.safetensors")
        torch.testing.assert_close(saved.rows, expected.rows)
        assert saved.labels == expected.labels
    run_command("train --activations acts.safetensors --layers 2 --trait still --output v.safetensors")
    torch.testing.assert_close(sk.load("v.safetensors").offsets, sk.train(expected, layers=2).offsets)
    assert sk.load("v.safetensors").trait == "still"
