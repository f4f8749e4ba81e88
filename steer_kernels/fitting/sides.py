"""The validated sides, and the errors that name a layer in them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from steer_kernels.backends import registry
from steer_kernels.errors import DegenerateError, InputError


@dataclass(frozen=True, eq=False)
class Sides:
    """Both sides as [L, N, D]. L is the flattened `batch_shape`, whose first axis `layers` numbers."""

    positive: Tensor
    negative: Tensor
    batch_shape: torch.Size
    layers: list[int]
    backend: str  # from `registry.select_backend`

    @classmethod
    def from_tensors(
        cls, positive: Tensor, negative: Tensor, layers: Sequence[int] | None, backend: str
    ) -> "Sides":
        _validate_sides(positive, negative)
        batch_shape = positive.shape[:-2]
        count = batch_shape[0] if batch_shape else 1
        if layers is not None and len(layers) != count:
            raise InputError(f"layers names {len(layers)} layers, but the activations have {count}")
        if positive.ndim != 3:
            positive, negative = (side.reshape(-1, *side.shape[-2:]) for side in (positive, negative))
        layer_numbers = list(range(count) if layers is None else map(int, layers))
        backend_name = registry.select_backend(backend, positive.device, (positive.dtype, negative.dtype))
        return cls(positive, negative, batch_shape, layer_numbers, backend_name)

    def select_layer(self, index: int) -> "Sides":
        layer_slice = slice(index, index + 1)
        return Sides(
            self.positive[layer_slice],
            self.negative[layer_slice],
            torch.Size([1]),
            self.layers[layer_slice],
            self.backend,
        )

    def validate_finite(self, totals: NDArray) -> None:
        """Raise if `totals` [L], which are non-finite wherever the activations are, have such a value."""
        if not (finite := np.isfinite(totals)).all():
            raise build_non_finite_error(self.format_location(finite.argmin()), self.positive.dtype)

    def format_location(self, index: int | np.integer) -> str:
        """Return " at layer k" for entry `index` of L, or "" for input without a layer axis."""
        if not self.batch_shape:
            return ""
        first, *rest = map(int, np.unravel_index(index, self.batch_shape))
        return f" at layer {self.layers[first]}" + (f", index {rest}" if rest else "")


def build_non_finite_error(location: str, dtype: torch.dtype) -> InputError:
    remedy = "; fp16 overflows easily, so try bf16" if dtype == torch.float16 else ""
    return InputError(f"the activations{location} are non-finite, or too large to square{remedy}")


def build_degenerate_error(location: str) -> DegenerateError:
    return DegenerateError(f"training produced a zero or non-finite direction{location}")


def _validate_sides(positive: Tensor, negative: Tensor) -> None:
    for name, side in (("positive", positive), ("negative", negative)):
        if not isinstance(side, Tensor):
            raise InputError(f"{name} must be a torch tensor, not {type(side).__name__}")
        if not side.is_floating_point():
            raise InputError(f"{name} must be a floating-point tensor, not {side.dtype}")
    if positive.shape != negative.shape:
        shapes = f"positive is {list(positive.shape)} and negative is {list(negative.shape)}"
        raise InputError(f"the sides must have the same shape, but {shapes}")
    if positive.ndim < 2 or positive.numel() == 0:
        raise InputError(f"the sides must be [..., pairs, width] and not empty, not {list(positive.shape)}")
    if positive.device != negative.device:
        raise InputError(f"the sides must be on one device, not on {positive.device} and {negative.device}")
