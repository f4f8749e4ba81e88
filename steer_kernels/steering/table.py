"""Edits as flat tensors, so that each token can have its own edits and a CUDA graph can replay any of them.

A *program* is the edits of one batch row. At each hook point it is a sequence of terms, and each term does

    hidden += (offset - fraction * max(hidden @ axis - ceiling, floor)) * axis

An addition has a fraction of 0, an ablation has a floor of minus infinity, and a cap has a floor of 0. A term
with `preserves_norm` then rescales `hidden` to its norm before the term.
Program 0 and axis 0 are empty. `apply_edits` is the reference for the Triton kernel, and the fallback.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from steer_kernels.errors import InputError
from steer_kernels.steering.changes import Changes, NormPreservingShift, Removal, Shift, compute_norm_ratio
from steer_kernels.steering.points import make_point, split_point
from steer_kernels.values.sites import SITES
from steer_kernels.values.vector import FINAL, HookPoint


class Program(NamedTuple):
    """Row `row` of built-in `changes`, with every strength multiplied by `strength`."""

    changes: Changes
    row: int = 0
    strength: float = 1.0


class EditTable(NamedTuple):
    """The hook points are in the order of `points`."""

    axes: Tensor  # [axes, D], fp32
    axis_indices: Tensor  # [hook points, programs, terms], int32, padded with zeros at the end
    coefficients: Tensor  # [..., terms, 5], fp32: offset, fraction, ceiling, floor, preserves_norm

    @classmethod
    def from_programs(cls, programs: Sequence[Program], layer_count: int, width: int) -> Self:
        """Build the table on the CPU. `programs[i]` gets the index i + 1."""
        axes = [torch.zeros(width, dtype=torch.float32, device="cpu")]
        axis_index_by_key: dict[tuple[int, int], int] = {}
        terms: dict[tuple[int, int], list[tuple[float, ...]]] = {}

        def add_axis(source: Tensor, row: int) -> int:
            index = axis_index_by_key.setdefault((id(source), row), len(axes))
            if index == len(axes):
                axes.append(source[row].flatten())
            return index

        for index, (changes, row, strength) in enumerate(programs, 1):
            for point, planned in changes.items():
                own_terms = terms[_get_point_index(point, layer_count), index] = []
                for change in planned:
                    if isinstance(change, Shift | NormPreservingShift):
                        source = change.source if isinstance(change, Shift) else change.offsets.source
                        axis_index = add_axis(source, row % len(source))
                        own_terms.append((axis_index, strength, 0, 0, 0, not isinstance(change, Shift)))
                        continue
                    assert isinstance(change, Removal)
                    fractions, source = change.fractions.source, change.axes.source
                    fraction = strength * fractions[row % len(fractions)].item()
                    limits = (0, -math.inf) if change.ceiling is None else (change.ceiling, 0)
                    own_terms += [(add_axis(source, k), 0, fraction, *limits, 0) for k in range(len(source))]
        term_count = max(map(len, terms.values()), default=1)
        values = np.zeros((len(SITES) * layer_count + 1, len(programs) + 1, term_count, 6))
        for key, own_terms in terms.items():
            values[key][: len(own_terms)] = own_terms
        packed = torch.from_numpy(values)
        # FINAL and the heads can differ from the blocks' outputs in width.
        padded_axes = torch.nn.utils.rnn.pad_sequence(axes, batch_first=True)
        table = cls(padded_axes, packed[..., 0].int(), packed[..., 1:].float())
        if (
            not (table.coefficients[..., :2].abs().sum(-1) * padded_axes.abs().amax(1)[table.axis_indices])
            .isfinite()
            .all()
        ):
            largest = max(abs(program.strength) for program in programs)
            raise InputError(f"strength {largest:g} is too large for fp32; use a smaller one")
        return table

    @property
    def points(self) -> list[HookPoint]:
        """The outputs of the blocks, then each other site of the blocks, then FINAL."""
        layers = range(len(self.axis_indices) // len(SITES))
        return [*(make_point(layer, site) for site in SITES for layer in layers), FINAL]

    def to_device(self, device: torch.device) -> Self:
        return type(self)(*(tensor.to(device, non_blocking=device.type == "cuda") for tensor in self))

    def select_point(self, point: HookPoint) -> "EditTable":
        """Return views without the dimension of the hook points, as `apply_edits` takes them."""
        index = _get_point_index(point, len(self.axis_indices) // len(SITES))
        return EditTable(self.axes, self.axis_indices[index], self.coefficients[index])


def _get_point_index(point: HookPoint, layer_count: int) -> int:
    layer, site = split_point(point)
    return -1 if layer == FINAL else SITES.index(site) * layer_count + layer


def apply_edits(
    hidden: Tensor,
    table: EditTable,
    programs: Tensor,
    positions: Tensor,
    remainder: Tensor | None = None,
    score_axis: Tensor | None = None,
    *,
    has_removals: bool = True,
    preserves_norms: bool = True,
) -> tuple[Tensor, Tensor | None]:
    """Apply one hook point's edits.

    Args:
        hidden: Hidden states [N, D].
        table: The result of `EditTable.select_point`.
        programs: The program index of each token [N].
        positions: The position of each token in its text [N]. Nothing is removed at position 0.
        remainder: What earlier hook points lost by rounding to 16 bits [N, D], fp32. For the tokens that
            have terms here, it is added and then overwritten with this hook point's loss.
        score_axis: A vector [D] to project the result on.
        has_removals: False skips the projections, if every fraction is known to be 0.
        preserves_norms: False skips the norms, if it is known that no term preserves them.

    Returns:
        The edited hidden states, and their projections [N] if `score_axis` is given.
    """
    axis_indices, coefficients = table.axis_indices[programs], table.coefficients[programs, :, :, None]
    exact = hidden
    if remainder is not None:
        is_active = axis_indices[:, :1] != 0
        exact = hidden + remainder * is_active
    for term in range(axis_indices.shape[1]):
        axis = table.axes[axis_indices[:, term], : hidden.shape[1]]
        length, fraction, ceiling, floor, preserves_norm = coefficients[:, term].unbind(1)
        if has_removals:
            excess = ((exact * axis).sum(-1, keepdim=True) - ceiling).maximum(floor)
            length = length - torch.where((fraction != 0) & (positions[:, None] > 0), fraction * excess, 0)
        original, exact = exact, exact + length * axis
        if preserves_norms:
            exact = torch.where(preserves_norm != 0, exact * compute_norm_ratio(original, exact), exact)
    edited = exact.to(hidden.dtype)
    if remainder is not None:
        remainder.copy_(torch.where(is_active, exact - edited, remainder))
    return edited, None if score_axis is None else (edited * score_axis).sum(-1)
