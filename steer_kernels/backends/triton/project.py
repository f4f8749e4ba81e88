"""Each row's products with a few vectors, and its squared norm."""

import triton
import triton.language as tl
from torch import Tensor

from steer_kernels.backends.base import pad_row_count
from steer_kernels.backends.triton.halves import compute_scale, split_fp16
from steer_kernels.backends.triton.launch import (
    allocate_output,
    build_launch_options,
    ensure_contiguous,
    pack_sides,
)
from steer_kernels.backends.triton.rows import load_rows

_PAIRS, _COLUMNS = 4, 512
HALVES_ALIGNMENT = tl.constexpr(64)  # rows of halves are padded with zeros to a multiple of this width


@triton.jit
def _store_halves(
    halves: tl.tensor, row: tl.tensor, column: tl.tensor, width: tl.tensor, values: tl.tensor,
    squared_norms: tl.tensor, is_valid: tl.tensor,
) -> None:  # fmt: skip
    """Store a tile of rows, each scaled by its norm into fp16's range, in `halves` [rows, 2, width]."""
    scale, _ = compute_scale(tl.sqrt(squared_norms))
    high, low = split_fp16(values * tl.where(is_valid, scale, 0.0)[:, None])
    halves += row[:, None] * 2 * width + column[None, :]
    tl.store(halves, high, mask=(column < width)[None, :])
    tl.store(halves + width, low, mask=(column < width)[None, :])


@triton.jit(do_not_specialize=["first_layer", "N", "S"])
def project_kernel(
    source: tl.tuple, origin: tl.tensor, vectors: tl.tensor, products: tl.tensor, norms: tl.tensor,
    halves: tl.tensor, first_layer: tl.tensor, N: tl.tensor, P: tl.tensor, D: tl.tensor, S: tl.tensor,
    PARTS: tl.constexpr, PAIRS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    block_count = P // PAIRS
    problem = (tl.program_id(0) // block_count).to(tl.int64)
    pair = tl.program_id(0) % block_count * PAIRS + tl.arange(0, PAIRS)
    layer = first_layer + problem // S
    vector_pointer = origin + layer * 2 * D if vectors is None else vectors + problem * D
    d_products = tl.zeros((PAIRS, COLUMNS), tl.float32)
    d_norms, m_products, m_norms = d_products, d_products, d_products
    for start in range(0, D, COLUMNS):
        column = start + tl.arange(0, COLUMNS)
        differences, midpoints = load_rows(source, origin, layer, pair, column, N, D)
        vector = tl.load(vector_pointer + column, mask=column < D, other=0.0)[None, :]
        d_products += differences * vector
        d_norms += differences * differences
        if PARTS == 2:
            m_products += midpoints * vector
            m_norms += midpoints * midpoints
    row = problem * PARTS * P + pair
    tl.store(products + row, tl.where(pair < N, tl.sum(d_products, 1), 0.0))
    d_squares = tl.where(pair < N, tl.sum(d_norms, 1), 0.0)
    m_squares = tl.where(pair < N, tl.sum(m_norms, 1), 0.0)
    tl.store(norms + row, d_squares)
    if PARTS == 2:
        tl.store(products + row + P, tl.where(pair < N, tl.sum(m_products, 1), 0.0))
        tl.store(norms + row + P, m_squares)
    if halves is not None:  # the rows are still in cache, and their norms now give their scales
        width = tl.cdiv(D, HALVES_ALIGNMENT) * HALVES_ALIGNMENT
        for start in range(0, width, COLUMNS):
            column = start + tl.arange(0, COLUMNS)
            differences, midpoints = load_rows(source, origin, layer, pair, column, N, D)
            _store_halves(halves, row, column, width, differences, d_squares, pair < N)
            if PARTS == 2:
                _store_halves(halves, row + P, column, width, midpoints, m_squares, pair < N)


def project_rows(
    positive: Tensor, negative: Tensor, origin: Tensor, vectors: Tensor | None, parts: int
) -> tuple[Tensor, Tensor]:
    """Return the products and the squared norms, both [L, S, M]. `vectors=None` means the mean difference."""
    return launch_projection(positive, negative, origin, vectors, parts, slice(0, len(positive)), halves=None)


def launch_projection(
    positive: Tensor,
    negative: Tensor,
    origin: Tensor,
    vectors: Tensor | None,
    parts: int,
    layers: slice,
    halves: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Like `project_rows`, for `layers`. It also fills `halves` [L, M, 2, padded D] for the Gram product."""
    (_, pair_count, width), split_count = positive.shape, 1 if vectors is None else vectors.shape[1]
    padded_count, layer_count = pad_row_count(pair_count), layers.stop - layers.start
    products, norms = (
        allocate_output(positive, layer_count, split_count, parts * padded_count) for _ in range(2)
    )
    project_kernel[(layer_count * split_count * padded_count // _PAIRS,)](
        pack_sides(positive, negative),
        ensure_contiguous(origin),
        None if vectors is None else ensure_contiguous(vectors),
        products,
        norms,
        halves,
        layers.start,
        N=pair_count,
        P=padded_count,
        D=width,
        S=split_count,
        PARTS=parts,
        PAIRS=_PAIRS,
        COLUMNS=_COLUMNS,
        **build_launch_options(4),
    )
    return products, norms
