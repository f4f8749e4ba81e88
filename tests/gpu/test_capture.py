from contextlib import contextmanager

import pytest
import torch

import steer_kernels as sk
from steer_kernels.capturing import reader
from steer_kernels.models.hooks import inference_context
from steer_kernels.models.structure import get_blocks
from tests.support.capturing import assert_rows_match, capture_individually, is_tree, record_passes
from tests.support.models import PAIRS, make_tiny_model, make_tiny_tokenizer

pytestmark = pytest.mark.gpu

DEVICE = "cuda"


@contextmanager
def forbid_synchronisation():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("family", "uses_trees"), [("llama", True), ("gpt2", True), ("bloom", False)])
def test_rows_equal_single_runs(family, uses_trees, dtype):
    model, tokenizer = make_tiny_model(family, dtype).to(DEVICE), make_tiny_tokenizer()
    with record_passes(model) as passes:
        activations = sk.capture(model, tokenizer, PAIRS)
    assert (activations.positive.device.type, activations.positive.dtype, is_tree(passes[-1])) == (
        DEVICE,
        dtype,
        uses_trees,
    )
    assert_rows_match(
        activations, capture_individually(model, tokenizer, PAIRS), 1e-4 if dtype == torch.float32 else 4e-2
    )


@pytest.mark.parametrize("token", ["last", "mean"])
def test_batches_of_trees_never_synchronise(monkeypatch, token):
    model, tokenizer = make_tiny_model(dtype=torch.bfloat16).to(DEVICE), make_tiny_tokenizer()
    expected = sk.capture(model, tokenizer, PAIRS, token=token, token_budget=60)
    monkeypatch.setattr(reader, "run_batches", forbid_synchronisation()(reader.run_batches))
    with record_passes(model) as passes:
        activations = sk.capture(model, tokenizer, PAIRS, token=token, token_budget=60)
    assert len(passes) > 1
    assert all(map(is_tree, passes))
    assert torch.equal(activations.positive, expected.positive)


def test_padded_rows_pass_no_mask_and_only_transformers_synchronises(monkeypatch):
    """It looks for packed rows before the first block. Everything else runs with the check on."""
    model, tokenizer = make_tiny_model(dtype=torch.bfloat16).to(DEVICE), make_tiny_tokenizer()
    expected = sk.capture(model, tokenizer, PAIRS, share_prefixes=False, token_budget=60)
    masks = []

    def record_mask(block, arguments, keywords):
        masks.append(keywords["attention_mask"])
        torch.cuda.set_sync_debug_mode("error")

    model.register_forward_pre_hook(lambda *_: torch.cuda.set_sync_debug_mode("default"))
    get_blocks(model)[0].register_forward_pre_hook(record_mask, with_kwargs=True)
    monkeypatch.setattr(reader, "run_batches", forbid_synchronisation()(reader.run_batches))
    activations = sk.capture(model, tokenizer, PAIRS, share_prefixes=False, token_budget=60)
    assert torch.equal(activations.positive, expected.positive)
    assert len(masks) > 1
    assert all(mask is None for mask in masks)  # so attention may take its flash kernel


def test_a_vector_trained_on_the_gpu_scores_the_same_on_the_cpu():
    tokenizer = make_tiny_tokenizer()
    vector = sk.train(make_tiny_model().to(DEVICE), tokenizer, PAIRS)
    margins = {row.layer: row.margin for row in sk.evaluate(make_tiny_model(), tokenizer, PAIRS, vector)}
    assert margins == pytest.approx(vector.margins, rel=1e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_fused_norm_equals_the_models_own_without_synchronising(dtype):
    model = make_tiny_model(dtype=dtype).to(DEVICE)
    norm, hidden = model.model.norm, model.get_input_embeddings().weight.detach()[None]
    expected = norm(hidden)
    with inference_context(model), forbid_synchronisation():
        assert "forward" in vars(norm)
        actual = norm(hidden)
    torch.testing.assert_close(actual, expected)
