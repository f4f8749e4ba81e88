"""Repeated products with a large Gram matrix, with one program per tile."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.torch_version import TorchVersion

from steer_kernels.backends.triton.halves import split_fp16
from steer_kernels.backends.triton.launch import CachedLauncher, allocate_output, get_device_properties
from steer_kernels.backends.triton.tiles import (
    SPLITS,
    load_tile,
    multiply_tile,
    pack_tiles,
    unravel_triangle_index,
)

SIZE = tl.constexpr(128)
_PARTIALS_PER_LOAD = tl.constexpr(8)  # per thread
_FOUR_WARPS_SPILL = TorchVersion(triton.__version__) >= "3.9"  # on an A100; eight take more instructions


@triton.jit(do_not_specialize=["step", "block_count", "S"])
def multiply_kernel(
    step: tl.tensor, tiles: tl.tensor, inverses: tl.tensor, halves: tl.tensor, partials: tl.tensor,
    block_count: tl.tensor, S: tl.tensor,
) -> None:  # fmt: skip
    # Odd steps run in reverse order, so that they start with the tiles that are still in the L2 cache.
    tile = tl.where(step % 2 == 0, tl.program_id(0), tl.num_programs(0) - 1 - tl.program_id(0))
    tiles_per_layer, row_count = block_count * (block_count + 1) // 2, block_count * SIZE
    layer = (tile // tiles_per_layer).to(tl.int64)
    i, j = unravel_triangle_index(tile % tiles_per_layer)
    high, low, inverse = load_tile(tiles, inverses, tile, SIZE)
    local, half = tl.arange(0, SIZE)[:, None], tl.arange(0, 2 * SPLITS)[None, :]
    split = tl.arange(0, SPLITS)[None, :]
    halves += layer * S * 2 * row_count + (half * row_count + local)
    partials += layer * S * block_count * row_count + (split * block_count * row_count + local)
    # Before Hopper, a tile passes through registers. Hoisting it out of this loop would spill them.
    for remaining in tl.range(S, 0, -SPLITS, disable_licm=True):
        column_halves = tl.load(halves + j * SIZE, mask=half < 2 * remaining, other=0.0)
        row_halves = tl.load(halves + i * SIZE, mask=half < 2 * remaining, other=0.0)
        z = multiply_tile(high, low, column_halves)
        tl.store(partials + (j * row_count + i * SIZE), z * inverse, mask=split < remaining)
        if i != j:
            z = multiply_tile(high.T, low.T, row_halves)
            tl.store(partials + (i * row_count + j * SIZE), z * inverse, mask=split < remaining)
        halves += 2 * SPLITS * row_count
        partials += SPLITS * block_count * row_count


@triton.jit
def store_coefficients(
    halves: tl.tensor, block_count: tl.tensor, row: tl.tensor, in_bounds: tl.tensor, scaled: tl.tensor
) -> None:
    """Store coefficients, scaled into the range of fp16, for the next product of this layer and split."""
    high, low = split_fp16(scaled)
    halves += tl.program_id(0).to(tl.int64) * 2 * block_count * SIZE + row
    tl.store(halves, high, mask=in_bounds)
    tl.store(halves + block_count * SIZE, low, mask=in_bounds)


@triton.jit
def sum_partials(
    partials: tl.tensor, block_count: tl.tensor, row: tl.tensor, in_bounds: tl.tensor
) -> tl.tensor:
    """Return the rows `row` of the last product, for this program's layer and split."""
    row_count = block_count * SIZE
    partials += tl.program_id(0).to(tl.int64) * block_count * row_count + row[None, :]
    total = tl.zeros(row.shape, tl.float32)
    for start in range(0, block_count, _PARTIALS_PER_LOAD):
        partial = start + tl.arange(0, _PARTIALS_PER_LOAD)[:, None]
        total += tl.sum(
            tl.load(partials + partial * row_count, mask=(partial < block_count) & in_bounds, other=0.0), 0
        )
    return total


class TriangleMultiplier:
    """`multiply(step)` maps coefficient `halves` [L, S, 2, rows] to `partials` [L, S, blocks, rows]."""

    def __init__(self, matrix: Tensor, pair_count: int, split_count: int) -> None:
        self.tiles = pack_tiles(matrix, pair_count, SIZE.value)
        tiles, inverses, self.block_count = self.tiles
        row_count = self.block_count * SIZE.value
        self.halves = allocate_output(matrix, len(matrix), split_count, 2, row_count, dtype=torch.float16)
        self.partials = allocate_output(matrix, len(matrix), split_count, self.block_count, row_count)
        arguments = tiles, inverses, self.halves, self.partials, self.block_count, split_count
        warp_count = 8 if _FOUR_WARPS_SPILL and not get_device_properties(matrix.device).is_hopper else 4
        self.multiply = CachedLauncher(multiply_kernel, len(tiles), arguments, warp_count)
