"""Iterate over the input in blocks that fit in cache, so that no pass copies all of it."""

from collections.abc import Iterator
from itertools import product

import torch
from torch import Tensor

from steer_kernels.backends.base import get_working_dtype, pad_row_count, split_evenly

_CPU_BLOCK_ELEMENTS = 2**21  # 8 MB of rows, which fit a last-level cache together with their source
_ACCELERATOR_BLOCK_ELEMENTS = 2**24  # a launch costs more than a cache miss
_MIN_BLOCK_WIDTH = 256  # narrower blocks make prefetching and the matrix product inefficient


def iterate_column_blocks(
    positive: Tensor, negative: Tensor, parts: int, origin: Tensor | None, squares: Tensor | None = None
) -> Iterator[tuple[slice, slice, Tensor, Tensor]]:
    """Yield (layers, columns, rows [layers, M, columns], `negative`'s block in the dtype of the rows).

    The blocks share one buffer, so each overwrites the last. If `origin` is None, the differences are not
    centered, and the caller must fill the midpoints, which the negative block may alias.
    The sum of squares of both sides is added to `squares` [L].
    """
    layer_count, pair_count, width = positive.shape
    padded_count, dtype = pad_row_count(pair_count), get_working_dtype(positive, negative)
    budget = _CPU_BLOCK_ELEMENTS if positive.is_cpu else _ACCELERATOR_BLOCK_ELEMENTS
    column_budget = budget // (parts * padded_count)
    thread_count = min(layer_count, torch.get_num_threads(), 4)  # `bmm` uses one thread per layer
    block_width = min(width, max(column_budget // thread_count // _MIN_BLOCK_WIDTH, 1) * _MIN_BLOCK_WIDTH)
    group_size = min(layer_count, max(column_budget // block_width, 1))
    # The 16 padding columns avoid the cache-set conflicts of a power-of-two row stride.
    buffer = positive.new_empty((group_size, parts, padded_count, block_width + 16), dtype=dtype)
    scratch = buffer if parts == 2 or negative.dtype == dtype else torch.empty_like(buffer)
    buffer[:, :, pair_count:] = 0
    for layers, start in product(split_evenly(layer_count, group_size), range(0, width, block_width)):
        columns = slice(start, min(start + block_width, width))
        region = slice(layers.stop - layers.start), ..., slice(columns.stop - start)
        rows, midpoints = buffer[region], scratch[region][:, -1, :pair_count]
        differences = rows[:, 0, :pair_count]
        sides = positive[layers, :, columns], negative[layers, :, columns]
        negative_rows = _compute_differences(*sides, differences, midpoints, squares, layers)
        if origin is not None:
            _center_rows(differences, midpoints, negative_rows, parts, origin[layers, :, columns])
        yield layers, columns, rows.flatten(1, 2), negative_rows


def iterate_row_blocks(
    positive: Tensor, negative: Tensor, parts: int, origin: Tensor | None, squares: Tensor | None = None
) -> Iterator[tuple[slice, slice, Tensor]]:
    """Yield (layers, pairs, rows [parts, layers, pairs, D]). This order reads memory sequentially."""
    layer_count, pair_count, width = positive.shape
    budget = _CPU_BLOCK_ELEMENTS if positive.is_cpu else _ACCELERATOR_BLOCK_ELEMENTS
    pair_budget = pad_row_count(max(budget // (2 * width), 1))
    height, group_size = min(pair_budget, pair_count), min(max(pair_budget // pair_count, 1), layer_count)
    buffer = positive.new_empty((2, group_size, height, width), dtype=get_working_dtype(positive, negative))
    for layers, start in product(split_evenly(layer_count, group_size), range(0, pair_count, height)):
        pairs = slice(start, min(start + height, pair_count))
        rows = buffer[:, : layers.stop - layers.start, : pairs.stop - start]
        differences, midpoints = rows
        sides = positive[layers, pairs], negative[layers, pairs]
        negative_rows = _compute_differences(*sides, differences, midpoints, squares, layers)
        _center_rows(differences, midpoints, negative_rows, parts, None if origin is None else origin[layers])
        yield layers, pairs, rows[:parts]


def _center_rows(
    differences: Tensor, midpoints: Tensor, negative: Tensor, parts: int, origin: Tensor | None
) -> None:
    """Fill `midpoints` if `parts` is 2, and subtract `origin` from each part."""
    if parts == 2:
        shifted = negative if origin is None else torch.sub(negative, origin[:, 1:], out=midpoints)
        torch.add(shifted, differences, alpha=0.5, out=midpoints)
    if origin is not None:
        differences.sub_(origin[:, :1])


def _compute_differences(
    positive: Tensor, negative: Tensor, out: Tensor, scratch: Tensor, squares: Tensor | None, layers: slice
) -> Tensor:
    """Write the differences to `out`, and return `negative` in its dtype, converted into `scratch` if needed.

    An allocation per block would cost several times as much as the conversion.
    """
    positive = positive if positive.dtype == out.dtype else out.copy_(positive)
    negative = negative if negative.dtype == scratch.dtype else scratch.copy_(negative)
    if squares is not None:
        for side in positive, negative:
            squares[layers].add_(torch.linalg.vector_norm(side, dim=-1).square_().sum(1))
    torch.sub(positive, negative, out=out)
    return negative
