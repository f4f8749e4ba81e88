import pytest
import torch
from torch.testing import assert_close

import steer_kernels as sk
from steer_kernels.models import onednn
from steer_kernels.models.hooks import inference_context
from tests.support.models import make_tiny_model, make_tiny_tokenizer
from tests.support.steering import make_random_ids, make_random_vector, snapshot_hooks

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@pytest.fixture
def calls(monkeypatch):
    """Enable oneDNN on any processor and for layers of any size, and record its calls."""
    recorded, product = [], onednn.compute_linear
    assert onednn._check_private_operation()
    monkeypatch.setattr(onednn, "is_onednn_faster", lambda: True)
    monkeypatch.setattr(onednn, "_MIN_WEIGHT_COUNT", 0)
    monkeypatch.setattr(onednn, "compute_linear", lambda *args: recorded.append(1) or product(*args))
    return recorded


def compute_logits_and_gradients(model):
    inputs = model.get_input_embeddings()(make_random_ids(2, 5)).detach().requires_grad_()
    leaves = [inputs, *(weight for weight in model.parameters() if weight.requires_grad)]
    with torch.enable_grad():
        logits = model(inputs_embeds=inputs).logits
        return logits, torch.autograd.grad(logits.square().mean(), leaves, materialize_grads=True)


@pytest.mark.parametrize("is_trained", [False, True])
@pytest.mark.parametrize("family", ["llama", "gpt2", "opt"])
def test_logits_and_gradients_are_unchanged_and_wrappers_are_removed(calls, family, is_trained):
    model = make_tiny_model(family).requires_grad_(is_trained)
    expected, before = compute_logits_and_gradients(model), snapshot_hooks(model)
    with inference_context(model):
        assert_close(compute_logits_and_gradients(model), expected)
    assert bool(calls) != is_trained
    assert snapshot_hooks(model) == before


def test_other_dtypes_and_autocast_are_left_to_torch(calls):
    sk.generate(make_tiny_model(dtype=torch.bfloat16), make_tiny_tokenizer(), "Hi", max_new_tokens=1)
    with torch.autocast("cpu"):
        sk.generate(make_tiny_model(), make_tiny_tokenizer(), "Hi", max_new_tokens=1)
    assert not calls


def test_a_model_is_copied_whole_while_it_is_baked(calls, tmp_path):
    baked = sk.bake(
        make_tiny_model(), make_tiny_tokenizer(), make_random_vector(), tmp_path / "adapter", ablate=True
    )
    assert calls
    assert baked.share_left < 1e-4


@pytest.mark.parametrize(
    "operation",
    [None, lambda inputs, weight: inputs, lambda inputs, weight, *_: inputs @ weight.T],
    ids=["removed", "other signature", "ignores the bias"],
)
def test_a_changed_private_operation_falls_back_on_torch(calls, monkeypatch, request, operation):
    model = make_tiny_model("gpt2").requires_grad_(False)
    expected = compute_logits_and_gradients(model)
    monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", operation)
    onednn._check_private_operation.cache_clear()
    request.addfinalizer(onednn._check_private_operation.cache_clear)
    for expected_calls in (1, 0):  # the check itself, which runs once
        calls.clear()
        with inference_context(model):
            assert_close(compute_logits_and_gradients(model), expected, atol=0, rtol=0)
        assert len(calls) == expected_calls
