"""--site, --all-tokens and `select-heads`."""

from pathlib import Path

import pytest
from torch.testing import assert_close

import steer_kernels as sk
from tests.support.models import PAIRS

pytestmark = pytest.mark.usefixtures("working_directory")
DATA = "--model tiny --pairs calm.json"


def test_select_heads_from_a_model_and_from_activations(run_command, model_and_tokenizer):
    expected = sk.select_heads(*model_and_tokenizer, PAIRS, head_count=3)
    run_command(f"extract {DATA} --site heads --output acts.safetensors")
    for source in (DATA, "--activations acts.safetensors"):
        result = run_command(f"select-heads {source} --head-count 3 --output v.safetensors --json").json
        assert [row["rank"] for row in result["candidates"]] == [row.rank for row in expected.candidates]
        assert result["vector"]["site"] == "heads"
        assert_close(sk.load("v.safetensors").offsets, expected.vector.offsets)
    assert "The best 4 of 16 heads" in run_command(f"select-heads {DATA} --plot heads.svg").out
    assert "held-out pairs" in Path("heads.svg").read_text()


@pytest.mark.parametrize("command", ["train --site mlp", "optimize --site attention", "select-heads"])
def test_other_formats_are_rejected_before_the_model_loads(run_command, forbid_weight_loading, command):
    for name in ("v.gguf", "v.json"):
        assert "save it as .safetensors" in run_command(f"{command} {DATA} --output {name}", status=1).err


def test_extract_all_tokens(run_command, model_and_tokenizer):
    run_command(
        "extract --model tiny --prompt Why? --prompt No --all-tokens --site mlp --output t.safetensors"
    )
    summary = run_command("inspect t.safetensors --json").json
    assert (summary["prompts"], summary["tokens"], summary["site"]) == (2, 8, "mlp")
    expected = sk.capture_tokens(*model_and_tokenizer, ["Why?", "No"], 2, site="mlp")
    saved = sk.load_activations("t.safetensors", 2)
    assert_close(saved.rows, expected.rows)
    assert (saved.tokens, saved.token_ids) == (expected.tokens, expected.token_ids)
    assert "single prompts" in run_command("train --activations t.safetensors", status=1).err


def test_a_sweep_recomputes_the_vectors_of_another_site(model_and_tokenizer):
    Path("concepts").mkdir()
    Path("calm.json").rename("concepts/calm.json")
    for site, status in [(None, "done"), ("residual", "reused"), ("mlp", "done"), ("mlp", "reused")]:
        (row,) = sk.sweep_concepts(*model_and_tokenizer, "concepts", "out", methods=["caa"], site=site)
        assert (row.status, sk.load("out/calm.safetensors").site) == (status, site or "residual")
