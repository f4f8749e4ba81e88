"""The backward pass for repacked 4-bit layers, on a mock of the kernel that needs no AVX-512."""

import pytest
import torch

from steer_kernels.models.hooks import Hooks
from steer_kernels.tuning.quantized_gradients import attach_backward_passes
from tests.support.models import make_tiny_model

functional = pytest.importorskip("bitsandbytes.functional")

PRIVATE_FUNCTION = "_convert_weight_packed_for_cpu_inverse"


class RepackedLinear(torch.nn.Module):
    support_avx512bf16_for_cpu, in_features = True, 128

    def __init__(self, nested):
        super().__init__()
        values = torch.randn(64, self.in_features, generator=torch.Generator().manual_seed(0))
        packed, state = functional.quantize_4bit(values, quant_type="nf4", compress_statistics=nested)
        self.dense, self.row_counts = functional.dequantize_4bit(packed, state), []
        self.weight, state = functional._convert_weight_packed_for_cpu(packed, state)
        self.weight.quant_state = state

    def forward(self, inputs):
        self.row_counts.append(len(inputs))
        return (inputs.detach() @ self.dense.T + 3).bfloat16().float()


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("change", [None, "removed", "wrong"])
def test_gradient_is_correct_whatever_the_private_function_does(monkeypatch, nested, change):
    model, original = make_tiny_model(), getattr(functional, PRIVATE_FUNCTION)
    layer = model.extra = RepackedLinear(nested)
    if change == "removed":
        monkeypatch.delattr(functional, PRIVATE_FUNCTION)
    elif change == "wrong":
        monkeypatch.setattr(
            functional, PRIVATE_FUNCTION, lambda values, state: original(values.flip(0), state)
        )
    inputs, expected = torch.ones(1, layer.in_features, requires_grad=True), layer.dense.sum(0)
    with Hooks(model) as hooks:
        attach_backward_passes(model, hooks)
        for _ in range(2):
            (actual,) = torch.autograd.grad(layer(inputs).sum(), inputs)
            assert (actual[0] - expected).norm() < 0.01 * expected.norm()
    assert layer.row_counts == ([1, 3, 129, 1, 129] if change else [1, 3, 1])  # one probe, and the fallback
