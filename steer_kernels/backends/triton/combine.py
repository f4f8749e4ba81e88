"""Weighted sums of the rows, which map coefficients to D dimensions."""

import triton
import triton.language as tl
from torch import Tensor

from steer_kernels.backends.base import pad_row_count
from steer_kernels.backends.triton.launch import (
    allocate_output,
    build_launch_options,
    ceil_div,
    ensure_contiguous,
    pack_sides,
)
from steer_kernels.backends.triton.mean import COLUMNS, PAIRS, compute_chunk_count
from steer_kernels.backends.triton.rows import load_rows


@triton.jit(do_not_specialize=["N", "S"])
def combine_kernel(
    source: tl.tuple, origin: tl.tensor, coefficients: tl.tensor, vectors: tl.tensor, N: tl.tensor,
    P: tl.tensor, D: tl.tensor, S: tl.tensor, PARTS: tl.constexpr, PAIRS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    block_count, chunk, chunk_count = tl.cdiv(D, COLUMNS), tl.program_id(1), tl.num_programs(1)
    problem = (tl.program_id(0) // block_count).to(tl.int64)
    column = tl.program_id(0) % block_count * COLUMNS + tl.arange(0, COLUMNS)
    coefficients += problem * PARTS * P
    total = tl.zeros((PAIRS, COLUMNS), tl.float32)
    for start in range(chunk * PAIRS, N, chunk_count * PAIRS):
        pair = start + tl.arange(0, PAIRS)
        differences, midpoints = load_rows(source, origin, problem // S, pair, column, N, D)
        total += tl.load(coefficients + pair, mask=pair < N, other=0.0)[:, None] * differences
        if PARTS == 2:
            total += tl.load(coefficients + P + pair, mask=pair < N, other=0.0)[:, None] * midpoints
    tl.store(vectors + (problem * chunk_count + chunk) * D + column, tl.sum(total, 0), mask=column < D)


def combine_rows(positive: Tensor, negative: Tensor, origin: Tensor, coefficients: Tensor) -> Tensor:
    (layer_count, pair_count, width), (_, split_count, row_count) = positive.shape, coefficients.shape
    program_count = layer_count * split_count * ceil_div(width, COLUMNS)
    chunk_count = compute_chunk_count(positive, program_count, pair_count)
    vectors = allocate_output(positive, layer_count, split_count, chunk_count, width)
    combine_kernel[(program_count, chunk_count)](
        pack_sides(positive, negative),
        ensure_contiguous(origin),
        ensure_contiguous(coefficients),
        vectors,
        N=pair_count,
        P=pad_row_count(pair_count),
        D=width,
        S=split_count,
        PARTS=row_count // pad_row_count(pair_count),
        PAIRS=PAIRS,
        COLUMNS=COLUMNS,
        **build_launch_options(4, limit_registers=False),
    )
    return vectors.sum(2) if chunk_count > 1 else vectors[:, :, 0]
