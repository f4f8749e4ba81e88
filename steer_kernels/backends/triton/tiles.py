"""The packed Gram matrix: the square tiles of its lower triangle, split once into fp16 halves.

A step only loads tiles into the tensor cores, and uses each tile also as its transpose. Each part of the rows
is padded to a multiple of the tile size. Each tile has its own scale, since midpoints can have far larger
norms than differences.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from steer_kernels.backends.triton.halves import compute_scale
from steer_kernels.backends.triton.launch import allocate_output, build_launch_options, ceil_div

SPLITS = tl.constexpr(8)  # per product; their 16 halves are Hopper's minimum operand width
_LOW_HALF_SCALE = tl.constexpr(2048.0)  # prevents underflow in a tile that has a far larger entry


class Tiles(NamedTuple):
    halves: Tensor  # [tiles, 2, size, size] in fp16, ordered by layer and then by row
    inverses: Tensor  # [tiles]: the inverse of each tile's scale
    block_count: int  # tiles per side of the matrix


@triton.jit
def unravel_triangle_index(index: tl.tensor) -> tl.tuple:
    """Return the row and column of entry `index` of a lower triangle in row-major order."""
    row = ((tl.sqrt(8.0 * index + 2.0) - 1.0) / 2.0).to(tl.int32)
    return row, index - row * (row + 1) // 2


@triton.jit
def _locate_tile(tiles: tl.tensor, tile: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    local = tl.arange(0, SIZE)
    return tiles + tile.to(tl.int64) * (2 * SIZE * SIZE) + (local[:, None] * SIZE + local[None, :])


@triton.jit
def load_tile(tiles: tl.tensor, inverses: tl.tensor, tile: tl.tensor, SIZE: tl.constexpr) -> tl.tuple:
    """Return a tile's halves and the inverse of its scale."""
    high = _locate_tile(tiles, tile, SIZE)
    return tl.load(high), tl.load(high + SIZE * SIZE), tl.load(inverses + tile)


@triton.jit
def multiply_tile(high: tl.tensor, low: tl.tensor, halves: tl.tensor) -> tl.tensor:
    """Multiply a tile by the interleaved coefficient `halves` [SIZE, 2 * SPLITS], giving [SIZE, SPLITS]."""
    products = tl.dot(high, halves, tl.dot(low, halves) * (1 / _LOW_HALF_SCALE))
    high_products, low_products = products.reshape(high.shape[0], SPLITS, 2).split()
    return high_products + low_products


@triton.jit(do_not_specialize=["block_count", "part_blocks"])
def pack_kernel(
    matrix: tl.tensor, layer_stride: tl.int64, stride: tl.tensor, tiles: tl.tensor, inverses: tl.tensor,
    P: tl.tensor, block_count: tl.tensor, part_blocks: tl.tensor, SIZE: tl.constexpr,
) -> None:  # fmt: skip
    tile, tiles_per_layer = tl.program_id(0), block_count * (block_count + 1) // 2
    i, j = unravel_triangle_index(tile % tiles_per_layer)
    row = i % part_blocks * SIZE + tl.arange(0, SIZE)[:, None]
    column = j % part_blocks * SIZE + tl.arange(0, SIZE)[None, :]
    matrix += (tile // tiles_per_layer).to(tl.int64) * layer_stride
    matrix += (i // part_blocks * P + row).to(tl.int64) * stride + (j // part_blocks * P + column)
    entries = tl.load(matrix, mask=(row < P) & (column < P), other=0.0)
    scale, inverse = compute_scale(tl.max(tl.abs(entries)))
    entries *= scale
    high = entries.to(tl.float16)
    low = ((entries - high.to(tl.float32)) * _LOW_HALF_SCALE).to(tl.float16)
    pointers = _locate_tile(tiles, tile, SIZE)
    tl.store(pointers, high)
    tl.store(pointers + SIZE * SIZE, low)
    tl.store(inverses + tile, inverse)


def pack_tiles(matrix: Tensor, pair_count: int, size: int) -> Tiles:
    """Split `matrix`, whose parts have `pair_count` rows each, into tiles of `size` rows."""
    part_blocks = ceil_div(pair_count, size)
    block_count = matrix.shape[1] // pair_count * part_blocks
    tile_count = len(matrix) * block_count * (block_count + 1) // 2
    halves = allocate_output(matrix, tile_count, 2, size, size, dtype=torch.float16)
    inverses = allocate_output(matrix, tile_count)
    pack_kernel[(tile_count,)](
        matrix,
        *matrix.stride()[:2],
        halves,
        inverses,
        pair_count,
        block_count,
        part_blocks,
        size,
        **build_launch_options(8),
    )
    return Tiles(halves, inverses, block_count)
