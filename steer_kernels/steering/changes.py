"""The arithmetic of edits, in torch. Nothing here reads a value on the host."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from steer_kernels.errors import InputError
from steer_kernels.values.vector import HookPoint

type Change = Callable[[Tensor], Tensor]
"""Maps hidden states [B, T, D] to what is added to them: in fp32 or wider, with a shape that broadcasts."""

type Changes = Mapping[HookPoint, Sequence[Change]]


class PerDeviceTensor:
    """A constant that is copied once to each device that needs it.

    The device is known only from a hook's input, because an offloaded model's weights are on none.
    """

    def __init__(self, source: Tensor) -> None:
        self.source = source
        self._copies: dict[torch.device, Tensor] = {}

    def get_copy(self, device: torch.device) -> Tensor:
        if device not in self._copies:
            self._copies[device] = self.source.to(device, non_blocking=device.type == "cuda")
        return self._copies[device]

    def broadcast_to_batch(self, batch: Tensor) -> Tensor:
        """Align the first dimension with `batch`, in which beam search and sampling repeat each row."""
        values, count, row_count = self.get_copy(batch.device), len(self.source), len(batch)
        if count in (1, row_count):
            return values
        if row_count % count:
            raise InputError(
                f"{count} strengths were given for a batch of {row_count}; pass one, or one per row"
            )
        return values[:, None].expand(count, row_count // count, *values.shape[1:]).flatten(0, 1)


class Shift(PerDeviceTensor):
    """Adds offsets [B or 1, 1, D], whatever the hidden states are."""

    def __call__(self, hidden: Tensor) -> Tensor:
        return self.broadcast_to_batch(hidden)


class NormPreservingShift:
    """Adds offsets [B or 1, 1, D], and rescales each token's sum to the token's former norm."""

    def __init__(self, offsets: Tensor) -> None:
        self.offsets = PerDeviceTensor(offsets)

    def __call__(self, hidden: Tensor) -> Tensor:
        shifted = hidden + self.offsets.broadcast_to_batch(hidden)
        return shifted * compute_norm_ratio(hidden, shifted) - hidden


def compute_norm_ratio(original: Tensor, edited: Tensor) -> Tensor:
    """Return the factors [..., 1] that give `edited` the norms of `original`. A zero vector stays zero."""
    target, norm = (x.to(edited.dtype).contiguous().norm(dim=-1, keepdim=True) for x in (original, edited))
    return target / torch.where(norm > 0, norm, 1)


class Replacement:
    """Moves each row by its fraction of the way to `function(hidden, layer)`, which is the user's code."""

    def __init__(self, function: Callable[[Tensor, int], Tensor], layer: int, fractions: Tensor) -> None:
        self._function, self._layer, self._fractions = function, layer, PerDeviceTensor(fractions.float())

    def __call__(self, hidden: Tensor) -> Tensor:
        dtype = torch.promote_types(hidden.dtype, torch.float32)
        result = self._function(hidden.to(dtype, copy=True), self._layer)  # it may write to its argument
        if not isinstance(result, Tensor) or result.shape != hidden.shape:
            actual = f"shape {list(result.shape)}" if isinstance(result, Tensor) else type(result).__name__
            raise InputError(
                f"the function of Transform must return hidden states of shape {list(hidden.shape)}, "
                f"got {actual} at layer {self._layer}"
            )
        fractions, difference = self._fractions.broadcast_to_batch(hidden), result.to(dtype) - hidden
        # A row of strength 0 is unsteered, even if the function's result is not finite there.
        return fractions * torch.where((fractions != 0) | difference.isfinite(), difference, 0)


class Removal:
    """Removes each row's fraction of the projections on orthonormal `axes` [K, D], or of their excess over
    `ceiling`.

    Hooks do not apply it to a text's first token, whose large activation all later tokens attend to.
    """

    def __init__(self, axes: Tensor, fractions: Tensor, ceiling: float | None = None) -> None:
        self.axes, self.fractions = PerDeviceTensor(axes.float()), PerDeviceTensor(fractions.float())
        self.ceiling = ceiling

    def __call__(self, hidden: Tensor) -> Tensor:
        factors, axes = -self.fractions.broadcast_to_batch(hidden), self.axes.get_copy(hidden.device)
        first, *others = (self._compute_excess(hidden, axis) * factors * axis for axis in axes)
        return sum(others, first)

    def _compute_excess(self, hidden: Tensor, axis: Tensor) -> Tensor:
        # Elementwise, because a matrix product would follow autocast and the global matmul precision.
        projections = (hidden * axis).sum(-1, keepdim=True)
        return projections if self.ceiling is None else (projections - self.ceiling).clamp_min(0)
