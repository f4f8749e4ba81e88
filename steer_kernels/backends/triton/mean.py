"""The means of the differences and midpoints, and the sum of squares, in one pass."""

import triton
import triton.language as tl
from torch import Tensor

from steer_kernels.backends.triton.launch import (
    allocate_output,
    build_launch_options,
    ceil_div,
    get_device_properties,
    pack_sides,
)
from steer_kernels.backends.triton.rows import load_sides

PAIRS, COLUMNS = 16, 128  # with four warps; on an H100, 7% faster than 32 pairs with eight


@triton.jit(do_not_specialize=["N"])
def mean_kernel(
    source: tl.tuple, means: tl.tensor, squares: tl.tensor, N: tl.tensor, D: tl.tensor,
    SHIFTED: tl.constexpr, PAIRS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    block_count, chunk, chunk_count = tl.cdiv(D, COLUMNS), tl.program_id(1), tl.num_programs(1)
    layer = tl.program_id(0) // block_count
    column = tl.program_id(0) % block_count * COLUMNS + tl.arange(0, COLUMNS)
    differences = tl.zeros((PAIRS, COLUMNS), tl.float32)
    sums = tl.zeros((PAIRS, COLUMNS), tl.float32)
    squared = tl.zeros((PAIRS, COLUMNS), tl.float32)
    for start in range(chunk * PAIRS, N, chunk_count * PAIRS):
        pair = start + tl.arange(0, PAIRS)
        p, n = load_sides(source, layer, pair, column, (pair < N)[:, None] & (column < D)[None, :])
        differences += p - n
        squared += p * p + n * n
        if SHIFTED:
            sums += p + n
    means += (layer.to(tl.int64) * chunk_count + chunk) * 2 * D + column
    tl.store(means, tl.sum(differences, 0) / N, mask=column < D)
    tl.store(means + D, tl.sum(sums, 0) / (2 * N), mask=column < D)
    tl.store(squares + tl.program_id(0) * chunk_count + chunk, tl.sum(squared))


def compute_chunk_count(tensor: Tensor, program_count: int, pair_count: int) -> int:
    """Return the number of chunks of pairs, so that a few narrow layers still occupy every multiprocessor.

    Summing the chunks takes another launch, so each has at least 32 tiles of pairs.
    """
    target_programs = 12 * get_device_properties(tensor.device).multiprocessor_count
    return max(1, min(target_programs // program_count, pair_count // (32 * PAIRS)))


def compute_mean(positive: Tensor, negative: Tensor, shifted: bool) -> tuple[Tensor, Tensor]:
    """Return the origin [L, 2, D] and the sum of squares [L]."""
    layer_count, pair_count, width = positive.shape
    block_count = ceil_div(width, COLUMNS)
    chunk_count = compute_chunk_count(positive, layer_count * block_count, pair_count)
    means = allocate_output(positive, layer_count, chunk_count, 2, width)
    squares = allocate_output(positive, layer_count, block_count * chunk_count)
    mean_kernel[(layer_count * block_count, chunk_count)](
        pack_sides(positive, negative),
        means,
        squares,
        pair_count,
        width,
        shifted,
        PAIRS,
        COLUMNS,
        **build_launch_options(4, limit_registers=False),
    )
    return means.sum(1) if chunk_count > 1 else means[:, 0], squares.sum(1)
