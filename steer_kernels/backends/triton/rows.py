"""Device functions that load the input as rows."""

import triton
import triton.language as tl


@triton.jit
def load_sides(
    source: tl.tuple, layer: tl.tensor, pair: tl.tensor, column: tl.tensor, mask: tl.tensor
) -> tl.tuple:
    """Return an fp32 tile [pair, column] of each side, zero where `mask` is false."""
    positive, p_layer, p_pair, p_column, negative, n_layer, n_pair, n_column = source
    layer, pair, column = tl.cast(layer, tl.int64), pair.to(tl.int64)[:, None], column.to(tl.int64)[None, :]
    p = tl.load(positive + layer * p_layer + pair * p_pair + column * p_column, mask=mask, other=0.0)
    n = tl.load(negative + layer * n_layer + pair * n_pair + column * n_column, mask=mask, other=0.0)
    return p.to(tl.float32), n.to(tl.float32)


@triton.jit
def load_rows(
    source: tl.tuple, origin: tl.tensor, layer: tl.tensor, pair: tl.tensor, column: tl.tensor, N: tl.tensor,
    D: tl.tensor,
) -> tl.tuple:  # fmt: skip
    """Return tiles of the centered differences and midpoints. For pairs from N on, they equal -origin."""
    p, n = load_sides(source, layer, pair, column, (pair < N)[:, None] & (column < D)[None, :])
    origin += tl.cast(layer, tl.int64) * 2 * D + column
    mean = tl.load(origin, mask=column < D, other=0.0)[None, :]
    midpoint_origin = tl.load(origin + D, mask=column < D, other=0.0)[None, :]
    difference = p - n
    return difference - mean, (n - midpoint_origin) + 0.5 * difference
