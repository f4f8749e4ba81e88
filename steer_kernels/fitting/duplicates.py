"""Find the rows that are duplicates of one text, from the activations alone."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from steer_kernels.backends.base import get_working_dtype
from steer_kernels.backends.precision import full_precision
from steer_kernels.fitting.split_masks import copy_to_device

_SAMPLE_LAYERS, _SAMPLE_COLUMNS = 4, 8  # enough to rule out duplicates in most inputs
_BLOCK_ROWS = 1024  # rows that are converted to the working dtype at once
_TOLERANCE_EPSILONS = 128  # the relative difference between one text's rows from two batches
_MAX_GAP_FRACTION = 0.01  # of the mean gap; this bounds the tolerance for rows with a large common offset


def sample_rows(sides: Sequence[Tensor]) -> Tensor:
    """Return a few coordinates [rows, layers, columns] of every row of the concatenated `sides` [L, N, D]."""
    step = -(-len(sides[0]) // _SAMPLE_LAYERS)
    return torch.cat(
        [side[(len(side) - 1) % step :: step, :, :_SAMPLE_COLUMNS].transpose(0, 1) for side in sides]
    )


def find_duplicate_rows(sides: Sequence[Tensor], sample: NDArray | None = None) -> NDArray | None:
    """Return an id for each row of the sides, shared by duplicates, or None if there are none.

    `sample` is `sample_rows(sides)`, if that is on the host already.
    """
    dtype = get_working_dtype(*sides)
    tolerance = _TOLERANCE_EPSILONS * torch.finfo(dtype).eps
    if sample is None:
        sample = sample_rows(sides).cpu().double().numpy(force=True)
    if _assign_row_ids(sample.reshape(len(sample), -1), 8 * tolerance) is None:
        return None

    # Project the full rows of every layer on a few random directions.
    directions = np.random.default_rng(0).standard_normal((sides[0].shape[2], _SAMPLE_COLUMNS))
    (probe,) = copy_to_device([directions], sides[0].device, dtype)
    blocks = (block for side in sides for block in side.split(_BLOCK_ROWS, 1))
    with full_precision(probe.device):
        sketches = [torch.cat([layer.to(dtype) @ probe for layer in block], 1) for block in blocks]
    return _assign_row_ids(torch.cat(sketches).cpu().double().numpy(), tolerance)


def identify_pair_texts(
    positive: Tensor, negative: Tensor, sample: NDArray | None = None
) -> list[tuple[int, int]] | None:
    """Return the ids of each pair's two rows, or None without duplicates. Only equal sides share an id."""
    row_ids = find_duplicate_rows([positive, negative], sample)
    if row_ids is None:
        return None
    positive_ids, negative_ids = row_ids.reshape(2, -1)
    matching_pairs = np.flatnonzero(positive_ids == negative_ids)
    is_different = torch.stack(
        [(p[matching_pairs] != n[matching_pairs]).any(1) for p, n in zip(positive, negative, strict=True)]
    )
    negative_ids[matching_pairs[is_different.any(0).cpu().numpy()]] += len(row_ids)
    return list(zip(positive_ids.tolist(), negative_ids.tolist(), strict=True))


@np.errstate(all="ignore")  # non-finite rows match nothing, and are rejected later
def _assign_row_ids(rows: NDArray, tolerance: float) -> NDArray | None:
    """Return ids, or None if all rows differ. Duplicates are adjacent when sorted by any projection."""
    order = np.argsort(rows @ np.sin(np.arange(1, rows.shape[1] + 1)))
    rows = rows[order]
    gaps = _compute_row_norms(rows[1:] - rows[:-1])
    is_duplicate = gaps <= _MAX_GAP_FRACTION * gaps.mean()
    if is_duplicate.any():
        is_duplicate &= gaps <= tolerance * _compute_row_norms(rows[1:])
    if not is_duplicate.any():
        return None
    row_ids = np.empty_like(order)
    row_ids[order] = np.concatenate([[0], np.cumsum(~is_duplicate)])
    return row_ids


def _compute_row_norms(rows: NDArray) -> NDArray:
    return np.sqrt(np.einsum("ij,ij->i", rows, rows))
