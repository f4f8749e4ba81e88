"""Runs a model's fp32 linear layers on oneDNN where that is faster.

torch sends fp32 products to MKL, which does not use AVX-512 on AMD's processors. oneDNN, which comes with
torch too, does: on Zen 5 it took about half the time for 200 rows. It gains less on a few rows, and on a
single one it can lose where a large matrix is stored transposed.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

_MIN_WEIGHT_COUNT = 2**16  # a smaller product gains too little


def find_patchable_linears(model: nn.Module) -> list[nn.Module]:
    """Return the unwrapped linear layers that `forward_with_onednn` speeds up on this processor."""
    if not is_onednn_faster() or not _check_private_operation():
        return []
    from transformers.pytorch_utils import Conv1D

    layers = (m for m in model.modules() if type(m) in (nn.Linear, Conv1D) and "forward" not in vars(m))
    return [layer for layer in layers if _is_cpu_fp32(layer.weight, _MIN_WEIGHT_COUNT)]


def forward_with_onednn(layer: Any, original: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
    """Compute the layer, with a gradient for `inputs`. Calls `original` if the weights need one too."""
    is_trained = torch.is_grad_enabled() and any(weight.requires_grad for weight in layer.parameters())
    if is_trained or not _is_cpu_fp32(inputs, 1) or torch.is_autocast_enabled("cpu"):
        return original(inputs)
    weight = layer.weight if isinstance(layer, nn.Linear) else layer.weight.T
    return (_OneDnnLinear.apply if inputs.requires_grad else compute_linear)(inputs, weight, layer.bias)


def is_onednn_faster() -> bool:
    cpu, backends = torch.cpu.get_capabilities(), torch.backends
    amd_with_avx512 = cpu.get("sse4a") and cpu.get("avx512_f")  # no other vendor has SSE4a
    return bool(amd_with_avx512 and backends.mkldnn.is_available() and backends.mkldnn.enabled)


def _is_cpu_fp32(tensor: Any, min_size: int) -> bool:
    is_supported = type(tensor) in (Tensor, nn.Parameter) and tensor.is_cpu and tensor.dtype == torch.float32
    return is_supported and tensor.numel() >= min_size


def compute_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


@cache
def _check_private_operation() -> bool:
    """Return whether torch's private operation exists and equals `linear`, in every layout that we use."""
    values = (torch.arange(96, dtype=torch.float32, device="cpu") * 5 % 7 - 3).view(
        12, 8
    )  # products are exact
    inputs, weight, bias = values[:4].view(2, 2, 8), values[4:], values[0]
    try:
        with torch.autocast("cpu", enabled=False):
            cases = (inputs, weight[:5], bias[:5]), (inputs[0], weight.T, None)
            return all(torch.equal(compute_linear(*case), nn.functional.linear(*case)) for case in cases)
    except (AttributeError, RuntimeError, TypeError):
        return False


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.weight = weight
        return compute_linear(inputs, weight, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return compute_linear(gradient, context.weight.detach().T), None, None
