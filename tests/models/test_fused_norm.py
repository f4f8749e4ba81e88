import pytest
import torch
from torch import nn
from torch.testing import assert_close
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from steer_kernels.models import fused_norm
from steer_kernels.models.hooks import inference_context
from tests.support.models import LAYERS, WIDTH, make_tiny_model
from tests.support.steering import make_random_ids, snapshot_hooks


@pytest.fixture
def calls(monkeypatch):
    recorded = []
    monkeypatch.setattr(
        fused_norm, "rms_norm", lambda *args: recorded.append(1) or nn.functional.rms_norm(*args)
    )
    return recorded


def compute_logits_and_gradients(model):
    embeddings = model.get_input_embeddings()(make_random_ids(2, 5)).detach().requires_grad_()
    with torch.enable_grad():
        logits = model(inputs_embeds=embeddings).logits
        leaves = [embeddings, *model.parameters()]
        return logits, torch.autograd.grad(logits.square().mean(), leaves, materialize_grads=True)


@pytest.mark.parametrize(
    ("family", "fused_count"),
    [
        ("llama", 2 * LAYERS + 1),
        ("qwen3", 4 * LAYERS + 1),  # with the norms of queries and keys
        ("olmo2", 4 * LAYERS + 1),
        ("mamba", LAYERS + 1),
        ("gemma2", 0),  # its gain is 1 + weight
        ("gpt2", 0),
    ],
)
def test_logits_and_gradients_are_unchanged(calls, family, fused_count):
    model, generator = make_tiny_model(family), torch.Generator().manual_seed(0)
    for weight in (weight for name, weight in model.named_parameters() if "norm" in name):
        nn.init.uniform_(weight, 0.5, 1.5, generator=generator)
    expected, before = compute_logits_and_gradients(model), snapshot_hooks(model)
    with inference_context(model):
        calls.clear()
        assert_close(compute_logits_and_gradients(model), expected)
    assert len(calls) == fused_count
    assert snapshot_hooks(model) == before


@pytest.mark.parametrize(
    "compute",
    [
        lambda norm, x: norm.weight * x / (x.square().mean(-1, True).sqrt() + norm.variance_epsilon),
        lambda norm, x: LlamaRMSNorm.forward(norm, x - x.mean(-1, True)),
        lambda norm, x: LlamaRMSNorm.forward(norm, x) / norm.weight,
        lambda norm, x: (
            norm.weight * nn.functional.rms_norm(x.unflatten(-1, (2, -1)), (WIDTH // 2,)).flatten(-2)
        ),
        lambda norm, x, gate: LlamaRMSNorm.forward(norm, x) * gate,
    ],
    ids=["epsilon outside the root", "centred", "no gain", "grouped", "gated"],
)
def test_a_norm_with_another_formula_is_not_fused(compute):
    assert len(fused_norm.find_fusable_norms(LlamaRMSNorm(WIDTH))) == 1
    assert (
        fused_norm.find_fusable_norms(type("OtherRMSNorm", (LlamaRMSNorm,), {"forward": compute})(WIDTH))
        == []
    )


def test_an_optional_gate_and_other_dtypes_reach_the_original():
    class GatedRMSNorm(LlamaRMSNorm):
        def forward(self, hidden, gate=1):
            return super().forward(hidden) * gate

    model = make_tiny_model()
    norm = model.model.norm = GatedRMSNorm(WIDTH)
    hidden = torch.arange(1.0, WIDTH + 1)[None]
    expected = norm(hidden, 2), norm(hidden, gate=3), norm(hidden.bfloat16())
    with inference_context(model):
        assert "forward" in vars(norm)
        assert_close(
            (norm(hidden, 2), norm(hidden, gate=3), norm(hidden.bfloat16())), expected, atol=0, rtol=0
        )


def test_the_check_runs_once_and_leaves_the_random_state(calls):
    model, random_state = make_tiny_model(rms_norm_eps=1.25e-5), torch.get_rng_state()
    for expected_calls in (1, 0):
        calls.clear()
        with inference_context(model):
            assert len(calls) == expected_calls
    assert torch.equal(torch.get_rng_state(), random_state)
