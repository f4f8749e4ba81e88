"""Gradients through bitsandbytes' 4-bit layers on CPUs with AVX-512 BF16.

There a layer repacks its weights in its first pass, for a kernel that has no backward pass and silently
blocks the gradient.
"""

from collections.abc import Callable
from copy import copy
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from steer_kernels.models.hooks import Hooks
from steer_kernels.models.types import Model

_MAX_PROBE_ERROR = 0.02  # relative; the kernel computes in bf16


def attach_backward_passes(model: Model, hooks: Hooks) -> None:
    for layer in model.modules():
        if getattr(layer, "support_avx512bf16_for_cpu", False):
            hooks.wrap_method(layer, "forward", _RepackedLinear(layer, layer.forward))


class _RepackedLinear:
    """Replaces a layer's `forward`, and recovers its weight for the backward pass."""

    def __init__(self, layer: Any, forward: Callable[[Tensor], Tensor]) -> None:
        self._layer, self._forward = layer, forward

    def __call__(self, forward: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
        if inputs.requires_grad and getattr(self._layer.weight.quant_state, "packing_format_for_cpu", False):
            return _LinearBackward.apply(inputs, forward, self.recover_weight)
        return forward(inputs)

    def recover_weight(self) -> Tensor:
        """Return the weight [out, in]: unpacked if that is verified, else as the image of the identity."""
        if self._is_unpacking_correct:
            return self._unpack_weight()
        return self._multiply_rows(torch.eye(self._layer.in_features, device="cpu")).T

    @cached_property
    def _is_unpacking_correct(self) -> bool:
        """Whether bitsandbytes' private function exists, and agrees with the layer's public `forward`."""
        generator = torch.Generator().manual_seed(0)
        probe = torch.randn(2, self._layer.in_features, generator=generator, device="cpu")
        expected = self._multiply_rows(probe)
        try:
            error = (probe @ self._unpack_weight().float().T - expected).norm()
        except Exception:  # a private function may change in any way
            return False
        return bool(error <= _MAX_PROBE_ERROR * expected.norm())

    def _multiply_rows(self, rows: Tensor) -> Tensor:
        """Return `rows @ weight.T`, without the bias. The factor keeps the bias from masking bf16 digits."""
        outputs = self._forward(torch.cat([1024 * rows, 0 * rows[:1]])).float()
        return (outputs[:-1] - outputs[-1]) / 1024

    def _unpack_weight(self) -> Tensor:
        from bitsandbytes import functional

        state = copy(self._layer.weight.quant_state)
        state.original_nested = False  # prevents the scales from being quantized again
        values, state = functional._convert_weight_packed_for_cpu_inverse(self._layer.weight.data, state)
        state.absmax = state.absmax.t().flatten().float()  # the inverse leaves the scales transposed
        return functional.dequantize_4bit(values, state)


class _LinearBackward(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, inputs: Tensor, forward: Callable[[Tensor], Tensor], get_weight: Callable[[], Tensor]
    ) -> Tensor:
        context.get_weight = get_weight
        return forward(inputs.detach())

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient @ context.get_weight().to(gradient.dtype), None, None
