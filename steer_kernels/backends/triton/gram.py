"""The lower triangle of the Gram product, on tensor cores.

The projection kernel centers the rows and splits them into fp16 halves once. The kernel here then only
multiplies. The halves are as large as fp32 rows, so they exist for a group of layers at a time.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from steer_kernels.backends.base import pad_row_count, split_evenly
from steer_kernels.backends.triton.halves import compute_scale, multiply_halves
from steer_kernels.backends.triton.launch import (
    allocate_output,
    build_launch_options,
    ceil_div,
    get_device_properties,
)
from steer_kernels.backends.triton.mean import compute_mean
from steer_kernels.backends.triton.project import HALVES_ALIGNMENT, launch_projection
from steer_kernels.backends.triton.tiles import unravel_triangle_index

_MAX_HALVES_BYTES = 180 * 2**20  # 11 layers of 512 pairs × 4,096, whose 396 tiles are three waves on an H100


class Tiling(NamedTuple):
    rows: int  # of a square tile
    depth: int
    warp_count: int
    stage_count: int


def select_tiling(row_count: int, device: torch.device) -> Tiling:
    """Return the tile configuration. Only Hopper has enough registers and shared memory for large tiles."""
    use_large_tiles = get_device_properties(device).is_hopper and row_count > 128
    return Tiling(128, 64, 8, 3) if use_large_tiles else Tiling(64, 32, 4, 3)


@triton.jit(do_not_specialize=["tile_count"])
def gram_kernel(
    halves: tl.tensor, norms: tl.tensor, matrix: tl.tensor, M: tl.tensor, D: tl.tensor, tile_count: tl.tensor,
    ROWS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    layer = (tl.program_id(0) // tile_count).to(tl.int64)
    i, j = unravel_triangle_index(tl.program_id(0) % tile_count)
    row_i, row_j = i * ROWS + tl.arange(0, ROWS), j * ROWS + tl.arange(0, ROWS)
    # Rows past M repeat the last row, so that the loads need no mask.
    source_i, source_j = layer * M + tl.minimum(row_i, M - 1), layer * M + tl.minimum(row_j, M - 1)
    a = halves + source_i[:, None] * 2 * D + tl.arange(0, DEPTH)[None, :]
    b = halves + source_j[None, :] * 2 * D + tl.arange(0, DEPTH)[:, None]
    total = tl.zeros((ROWS, ROWS), tl.float32)
    for start in range(0, D, DEPTH):
        total += multiply_halves(
            tl.load(a + start), tl.load(a + D + start), tl.load(b + start), tl.load(b + D + start)
        )
    _, inverse_i = compute_scale(tl.sqrt(tl.load(norms + source_i)))
    _, inverse_j = compute_scale(tl.sqrt(tl.load(norms + source_j)))
    total = total * inverse_i[:, None] * inverse_j[None, :]
    matrix += layer * M * M
    in_bounds = (row_i < M)[:, None] & (row_j < M)[None, :]
    tl.store(matrix + row_i[:, None].to(tl.int64) * M + row_j[None, :], total, mask=in_bounds)
    if i != j:
        tl.store(matrix + row_j[None, :].to(tl.int64) * M + row_i[:, None], total, mask=in_bounds)


def compute_gram(
    positive: Tensor, negative: Tensor, parts: int, shifted: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the fields of `Gram`."""
    layer_count, pair_count, width = positive.shape
    row_count = parts * pad_row_count(pair_count)
    padded_width = ceil_div(width, HALVES_ALIGNMENT.value) * HALVES_ALIGNMENT.value
    origin, squares = compute_mean(positive, negative, shifted)
    matrix = allocate_output(positive, layer_count, row_count, row_count)
    tiling = select_tiling(row_count, positive.device)
    block_count = ceil_div(row_count, tiling.rows)
    tile_count = block_count * (block_count + 1) // 2
    group_size = _MAX_HALVES_BYTES // (4 * row_count * padded_width)
    groups, offsets = split_evenly(layer_count, group_size), []
    max_group_size = max(layers.stop - layers.start for layers in groups)
    halves = allocate_output(positive, max_group_size, row_count, 2, padded_width, dtype=torch.float16)
    for layers in groups:
        products, norms = launch_projection(positive, negative, origin, None, parts, layers, halves)
        offsets.append(products[:, 0])
        gram_kernel[(len(norms) * tile_count,)](
            halves, norms, matrix[layers], row_count, padded_width, tile_count, tiling.rows, tiling.depth,
            num_stages=tiling.stage_count, **build_launch_options(tiling.warp_count),
        )  # fmt: skip
    return origin, squares, matrix, offsets[0] if len(offsets) == 1 else torch.cat(offsets)
