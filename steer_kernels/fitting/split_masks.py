"""Splits as tables of signs on the device, and the transfers to and from the device."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from steer_kernels.backends.base import get_working_dtype, pad_row_count


def copy_to_device(arrays: Sequence[NDArray], device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    """Copy `arrays` to `device` in one asynchronous transfer."""
    flat = np.concatenate(arrays, axis=None, dtype=np.float64 if dtype == torch.float64 else np.float32)
    chunks = torch.from_numpy(flat).to(device, non_blocking=True).split([array.size for array in arrays])
    return [chunk.view(array.shape) for chunk, array in zip(chunks, arrays, strict=True)]


def copy_to_host(tensors: Sequence[Tensor]) -> list[NDArray]:
    """Copy `tensors` [L, ...] to the host in one transfer, as fp64."""
    rows = [tensor.reshape(len(tensor), -1) for tensor in tensors]
    ends = np.cumsum([row.shape[1] for row in rows])
    chunks = np.split(torch.cat(rows, 1).cpu().numpy().astype(np.float64), ends[:-1], 1)
    return [chunk.reshape(tensor.shape) for chunk, tensor in zip(chunks, tensors, strict=True)]


def sum_per_split(values: Tensor, table: Tensor) -> Tensor:
    """Return `(values * table).sum(-1)` [..., S, 1] in one launch. `table` is [S, P]."""
    sums = torch.bmm(values.flatten(0, -3).transpose(0, 1), table[:, :, None])
    return sums.transpose(0, 1).unflatten(0, values.shape[:-2])


@dataclass(frozen=True, eq=False)
class SplitMasks:
    """S splits of N pairs, as tables [S, P] that are precomputed on the host.

    A split's mean difference is `weights · d`. It is also `residual_weights · (d - mean) + balance * mean`,
    where `mean` is that of all pairs. The second form is exact for the split that trains on all pairs.
    """

    swapped: bool  # whether any split swaps sides
    signs: Tensor  # 1 for training, -1 for training with swapped sides, 0 otherwise
    labels: Tensor  # [S, 2, P]: the signs, for the positive rows and the negative ones
    rms_mask: Tensor  # the norm of `values * rms_mask` is the training values' root mean square
    weights: Tensor
    residual_weights: Tensor
    cancellation: Tensor  # times the rows' squared norms, it bounds the cancellation in the squared mean
    scored: Tensor  # as `signs`, for the pairs on which the split is scored
    scored_weights: Tensor  # uniform over those pairs, with sum 1
    thresholds: Tensor  # a correct score exceeds this: zero, or infinity for a pair that never counts
    balance: Tensor  # [S, 1]

    @classmethod
    def from_signs(
        cls,
        signs: NDArray,
        scored: NDArray,
        identical_pairs: Sequence[int],
        device: torch.device,
        dtype: torch.dtype,
    ) -> "SplitMasks":
        """`signs` and `scored` are [S, N]. `identical_pairs` indexes the pairs with identical sides."""
        pair_count = signs.shape[1]
        counts = np.abs(signs).sum(1, keepdims=True)
        balance = signs.sum(1, keepdims=True) / counts
        residual_weights = signs / counts - balance / pair_count
        cancellation = np.abs(residual_weights) / np.sqrt(pair_count)
        training = [signs, np.stack([signs, -signs], 1), np.abs(signs) / np.sqrt(counts), signs / counts]
        scoring = [scored, np.abs(scored) / np.abs(scored).sum(1, keepdims=True)]
        tables = [pad_table(table) for table in (*training, residual_weights, cancellation, *scoring)]
        thresholds = np.where(pad_table(scored), 0, np.inf)
        thresholds[:, list(identical_pairs)] = np.inf
        return cls(bool((signs < 0).any()), *copy_to_device([*tables, thresholds, balance], device, dtype))

    @staticmethod
    def for_all_pairs(positive: Tensor, negative: Tensor) -> "SplitMasks":
        """Return the masks of one split that trains on all pairs of these sides."""
        dtype = get_working_dtype(positive, negative)
        return _build_full_masks(positive.shape[1], positive.device, dtype, threading.get_ident())


@lru_cache(16)
def _build_full_masks(
    pair_count: int, device: torch.device, dtype: torch.dtype, thread_id: int
) -> SplitMasks:
    """`thread_id` is part of the key, because another thread's stream would not wait for the upload."""
    return SplitMasks.from_signs(np.ones((1, pair_count)), np.ones((1, pair_count)), (), device, dtype)


def pad_table(table: NDArray) -> NDArray:
    padded = np.zeros((*table.shape[:-1], pad_row_count(table.shape[-1])))
    padded[..., : table.shape[-1]] = table
    return padded
