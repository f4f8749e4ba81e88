"""inspect, export and doctor."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import steer_kernels as sk
from steer_kernels.backends.registry import list_backend_availability
from steer_kernels.detection.vocabulary import list_promoted_tokens
from tests.support.files import write_rows
from tests.support.models import PAIRS


@pytest.fixture
def vector(working_directory, model_and_tokenizer):
    trained = sk.train(*model_and_tokenizer, sk.load_pairs(PAIRS, trait="[bold]calm\x1b[0m\nfake  line"))
    trained.save("v.safetensors")
    return trained


def test_inspect_vector(run_command, vector):
    out = run_command("inspect v.safetensors").out
    assert "[bold]calm\\x1b[0m\\nfake  line" in out
    document = run_command("inspect --vector v.safetensors --json").json
    assert (document["trait"], document["width"]) == (vector.trait, 32)
    assert {row["layer"]: row["length"] for row in document["layers"]} == vector.lengths


def test_inspect_shows_candidates(run_command, working_directory, model_and_tokenizer):
    result = sk.optimize(*model_and_tokenizer, PAIRS)
    result.vector.save("best.safetensors")
    assert repr(result.candidates) in run_command("inspect best.safetensors").out


def test_inspect_with_model_shows_tokens_and_levels(run_command, vector, model_and_tokenizer):
    replace(vector, levels={2: (-1.5, 2.5)}).save("v.safetensors")
    document = run_command("inspect v.safetensors --model tiny --json").json
    assert document["tokens"] == list_promoted_tokens(*model_and_tokenizer, vector).records()
    assert (document["layers"][2]["negative_level"], document["layers"][2]["positive_level"]) == (-1.5, 2.5)
    assert run_command("inspect v.safetensors --model tiny").out.count("suppresses") == 4
    replace(vector, model=replace(vector.model, fingerprint=(9.0,) * 64)).save("other.safetensors")
    assert "--any-model" in run_command("inspect other.safetensors --model tiny", status=1).err
    assert (
        run_command("inspect other.safetensors --model tiny --any-model --json").json["tokens"]
        == document["tokens"]
    )
    assert "holds no vector" in run_command("inspect calm.json --model tiny", status=1).err


def test_inspect_activations_and_pairs(run_command, working_directory, model_and_tokenizer):
    sk.capture(*model_and_tokenizer, PAIRS, layers=[1, 3]).save("acts.safetensors")
    document = run_command("inspect acts.safetensors --json").json
    assert (document["kind"], document["pairs"], document["layers"]) == ("activations", 8, [1, 3])
    assert '"The sea is calm."' in run_command("inspect calm.json").out
    assert run_command("inspect calm.json --json").json["pairs"] == 8


def test_inspect_shows_first_difference_and_unused_columns(run_command, working_directory):
    start = "It was a long and quiet evening by the harbour, and when the boats came in the sea was "
    rows = [{"id": 1, "positive": f"{start}calm.", "negative": f"{start}wild.", "my notes": ""}]
    write_rows(Path("long.csv"), rows)
    out = run_command("inspect long.csv").out
    assert 'sea was calm."' in out and 'sea was wild."' in out
    assert '"id", "my notes"' in out
    assert run_command("inspect long.csv --json").json["left_out"] == ["id", "my notes"]
    turns = [
        [{"role": "user", "content": start}, {"role": "assistant", "content": end}] for end in ("Yes", "No")
    ]
    write_rows(Path("chat.json"), [turns])
    assert 'assistant: Yes"' in run_command("inspect chat.json").out


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.json", '["Why?", "How?"]'),
        ("p.json", '{"prompts": ["Why?", "How?"]}'),
        ("p.jsonl", '{"instruction": "Why?"}\n{"instruction": "How?"}'),
        ("p.csv", "id,prompt\n1,Why?\n2,How?"),
        ("p.txt", "Why?\nHow?\n"),
    ],
)
def test_inspect_prompts(run_command, working_directory, name, content):
    Path(name).write_text(content)
    document = run_command(f"inspect {name} --json").json
    assert (document["kind"], document["prompts"], document["first"]) == ("prompts", 2, ["Why?", "How?"])
    assert '"How?"' in run_command(f"inspect {name}").out


def test_inspect_labelled_texts(run_command, working_directory):
    Path("truth.csv").write_text("statement,label,source\nUp is up.,1,a\nUp is down.,0,b\nIn is in.,1,c\n")
    document = run_command("inspect truth.csv --json").json
    assert (document["kind"], document["positive"], document["negative"]) == ("labelled", 2, 1)
    assert document["left_out"] == ["source"]
    assert 'negative  "Up is down."' in run_command("inspect truth.csv").out


def test_export_round_trip(run_command, vector):
    result = run_command("export v.safetensors --output v.gguf --json")
    assert [row["layer"] for row in result.json["layers"]] == [1, 2, 3]
    assert result.err.startswith("warning: ")
    assert "layer 0" in result.err.lower()
    run_command("export --vector v.gguf --output v.json")
    run_command("export v.json --output back.safetensors")
    for layer, offset in sk.load("back.safetensors").offsets.items():
        torch.testing.assert_close(offset, vector.offsets[layer])


def test_export_reads_arrays_and_records_model_id(run_command, working_directory):
    rows = torch.arange(12.0).reshape(3, 4)
    np.save("rows.npy", rows.numpy())
    document = run_command(
        "export rows.npy --layer embedding --layers 1 --model owner/name --output v.json --json"
    ).json
    assert document["model"]["id"] == "owner/name"
    torch.testing.assert_close(sk.load("v.json").offsets, {1: rows[2]})
    Path("layers.2").mkdir()
    save_file({"W_dec": rows}, "layers.2/sae.safetensors")
    run_command("export layers.2 --feature 1 --output v.gguf")
    torch.testing.assert_close(sk.load("v.gguf").offsets, {2: rows[1]})
    assert [row["layer"] for row in run_command("inspect rows.npy --layer 5 --json").json["layers"]] == [
        5,
        6,
        7,
    ]


def test_export_selects_layers(run_command, vector):
    run_command("export v.safetensors --layers 2 --output v.gguf")
    torch.testing.assert_close(sk.load("v.gguf").offsets, vector.select(2).offsets)


def test_doctor_gives_a_reason_for_each_unusable_backend(run_command):
    out, document = run_command("doctor").out, run_command("doctor --json").json
    assert torch.__version__.startswith(document["versions"]["torch"])
    for name, reason in list_backend_availability().items():
        assert document["backends"][name] == {"usable": reason is None, "reason": reason}
        assert (reason or "yes") in next(line for line in out.splitlines()[::-1] if line.startswith(name))


def test_export_with_negative_strength_writes_the_negative_offsets(run_command, vector):
    from gguf import GGUFReader

    opposite = {layer: offset.flip(0) for layer, offset in vector.offsets.items()}
    vector.with_negative_offsets(opposite).select("1..4").save("v.safetensors")
    assert "--strength -1" in run_command("export v.safetensors --output v.gguf").err
    run_command("export v.safetensors --output v.gguf --strength -2")
    written = {tensor.name: torch.tensor(tensor.data) for tensor in GGUFReader("v.gguf").tensors}
    torch.testing.assert_close(written, {f"direction.{k}": 2 * 4 / 3 * opposite[k] for k in (1, 2, 3)})
