"""Logistic descent on a Gram matrix that stays in the shared memory of several multiprocessors.

A group of programs solves one layer. Each holds three tiles for all steps, and updates the coefficients of
64 pairs. They exchange coefficients and partial products through the L2 cache, with two barriers per step.
A launch is cooperative, so the driver runs it only if all of its programs are resident at once.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from steer_kernels.backends.triton.halves import split_fp16
from steer_kernels.backends.triton.launch import (
    allocate_output,
    build_launch_options,
    ceil_div,
    get_device_properties,
)
from steer_kernels.backends.triton.steps import apply_logistic_step, compute_logistic_scale, compute_residuals
from steer_kernels.backends.triton.tiles import SPLITS, load_tile, multiply_tile, unravel_triangle_index
from steer_kernels.backends.triton.triangle import SIZE, TriangleMultiplier
from steer_kernels.backends.variants import fits_persistent_loop

_TILES = tl.constexpr(3)  # per program: 192 KB of Hopper's 227 KB
_PAIRS = tl.constexpr(64)  # per program
_PARTIALS_PER_LOAD = tl.constexpr(8)
_COUNTER_STRIDE = tl.constexpr(32)  # a cache line for each layer's barrier
_MIN_MULTIPROCESSORS = 46  # the group size at 1,024 pairs


def supports_problem(labels: Tensor, gain: Tensor | None) -> bool:
    """Standardization would need two more barriers per step, and the interpreter runs programs serially."""
    properties = get_device_properties(labels.device)
    is_large_hopper = properties.is_hopper and properties.multiprocessor_count >= _MIN_MULTIPROCESSORS
    is_compiled = isinstance(persistent_descend_kernel, triton.JITFunction)
    return is_large_hopper and is_compiled and gain is None and fits_persistent_loop(labels)


@triton.jit
def _wait_at_barrier(counter: tl.tensor, expected_count: tl.tensor) -> None:
    """Publish this program's stores, and wait until `counter` has counted `expected_count` arrivals."""
    tl.debug_barrier()
    count = tl.atomic_add(counter, 1, sem="acq_rel", scope="gpu") + 1
    while count < expected_count:
        count = tl.atomic_add(counter, 0, sem="acquire", scope="gpu")
    tl.debug_barrier()


@triton.jit
def _load_owned_tile(
    tiles: tl.tensor, inverses: tl.tensor, layer: tl.tensor, index: tl.tensor, tile_count: tl.tensor
) -> tl.tuple:
    """Return a tile's halves, inverse scale, block row and column, and whether `index` is a tile at all."""
    clamped = tl.minimum(index, tile_count - 1)
    high, low, inverse = load_tile(tiles, inverses, layer * tile_count + clamped, SIZE)
    i, j = unravel_triangle_index(clamped)
    return high, low, inverse, i, j, index < tile_count


@triton.jit
def _load_operands(tile: tl.tuple, halves: tl.tensor, S: tl.tensor) -> tl.tuple:
    """Return the coefficients of a tile's columns and rows. ".cg" skips the L1 cache, which may be stale."""
    _, _, _, i, j, _ = tile
    in_bounds = tl.arange(0, 2 * SPLITS)[None, :] < 2 * S
    column_halves = tl.load(halves + j * SIZE, mask=in_bounds, other=0.0, cache_modifier=".cg")
    return column_halves, tl.load(halves + i * SIZE, mask=in_bounds, other=0.0, cache_modifier=".cg")


@triton.jit
def _store_products(
    tile: tl.tuple, operands: tl.tuple, partials: tl.tensor, row_count: tl.tensor, S: tl.tensor
) -> None:
    high, low, inverse, i, j, exists = tile
    in_bounds = (tl.arange(0, SPLITS)[None, :] < S) & exists
    products = multiply_tile(high, low, operands[0]) * inverse
    tl.store(partials + (j * row_count + i * SIZE), products, mask=in_bounds)
    products = multiply_tile(high.T, low.T, operands[1]) * inverse
    tl.store(partials + (i * row_count + j * SIZE), products, mask=in_bounds & (i != j))


@triton.jit(do_not_specialize=["first_layer", "group_size", "block_count", "S", "steps"])
def persistent_descend_kernel(
    tiles: tl.tensor, inverses: tl.tensor, halves: tl.tensor, partials: tl.tensor, counters: tl.tensor,
    labels: tl.tensor, counts: tl.tensor, coefficients: tl.tensor, first_layer: tl.tensor,
    group_size: tl.tensor, block_count: tl.tensor, P: tl.tensor, S: tl.tensor, steps: tl.tensor,
    rate: tl.tensor, decay: tl.tensor, l2: tl.tensor,
) -> None:  # fmt: skip
    layer, rank = (first_layer + tl.program_id(0) // group_size).to(tl.int64), tl.program_id(0) % group_size
    tile_count, row_count = block_count * (block_count + 1) // 2, block_count * SIZE
    tile_0 = _load_owned_tile(tiles, inverses, layer, _TILES * rank, tile_count)
    tile_1 = _load_owned_tile(tiles, inverses, layer, _TILES * rank + 1, tile_count)
    tile_2 = _load_owned_tile(tiles, inverses, layer, _TILES * rank + 2, tile_count)
    counters += layer * _COUNTER_STRIDE
    halves += layer * S * 2 * row_count
    partials += layer * S * block_count * row_count
    local, part_size = tl.arange(0, SIZE)[:, None], block_count * (SIZE // 2)
    tile_halves = halves + (tl.arange(0, 2 * SPLITS)[None, :] * row_count + local)
    tile_partials = partials + (tl.arange(0, SPLITS)[None, :] * block_count * row_count + local)

    index = tl.arange(0, SPLITS * _PAIRS)
    split, pair = index // _PAIRS, rank * _PAIRS + index % _PAIRS
    is_owned, is_pair = (pair < part_size) & (split < S), (pair < P) & (split < S)
    halves += split * 2 * row_count + pair
    partials += split * block_count * row_count + pair
    label_p = tl.load(labels + 2 * split * P + pair, mask=is_pair, other=0.0)
    label_n = tl.load(labels + (2 * split + 1) * P + pair, mask=is_pair, other=0.0)
    count = tl.load(counts + split, mask=split < S, other=1.0)
    scale, inverse = compute_logistic_scale(steps, rate, count)
    zero = tl.zeros(index.shape, tl.float32)
    residual_p, residual_n = compute_residuals(zero, zero, label_p, label_n)
    alpha, beta = apply_logistic_step(zero, zero, residual_p, residual_n, count, 0, rate, decay, l2)
    for step in range(1, steps):
        for part in tl.static_range(2):
            high, low = split_fp16((beta if part else alpha) * scale)
            tl.store(halves + part * part_size, high, mask=is_owned)
            tl.store(halves + part * part_size + row_count, low, mask=is_owned)
        _wait_at_barrier(counters, (2 * step - 1) * group_size)
        operands_0 = _load_operands(tile_0, tile_halves, S)
        operands_1 = _load_operands(tile_1, tile_halves, S)
        operands_2 = _load_operands(tile_2, tile_halves, S)
        _store_products(tile_0, operands_0, tile_partials, row_count, S)
        _store_products(tile_1, operands_1, tile_partials, row_count, S)
        _store_products(tile_2, operands_2, tile_partials, row_count, S)
        _wait_at_barrier(counters, 2 * step * group_size)
        z_d, z_m = zero, zero
        for start in range(0, block_count, _PARTIALS_PER_LOAD):
            for offset in tl.static_range(_PARTIALS_PER_LOAD):
                source, in_bounds = (
                    partials + (start + offset) * row_count,
                    is_pair & (start + offset < block_count),
                )
                z_d += tl.load(source, mask=in_bounds, other=0.0, cache_modifier=".cg")
                z_m += tl.load(source + part_size, mask=in_bounds, other=0.0, cache_modifier=".cg")
        residual_p, residual_n = compute_residuals(z_d * inverse, z_m * inverse, label_p, label_n)
        alpha, beta = apply_logistic_step(alpha, beta, residual_p, residual_n, count, step, rate, decay, l2)
    coefficients += (layer * S + split) * 2 * P + pair
    tl.store(coefficients, alpha, mask=is_pair)
    tl.store(coefficients + P, beta, mask=is_pair)


def run_descent(matrix: Tensor, labels: Tensor, steps: int, rate: float, decay: float, l2: float) -> Tensor:
    """Launch as many layers at a time as there are multiprocessors for."""
    layer_count, (split_count, _, padded_count) = len(matrix), labels.shape
    buffers = TriangleMultiplier(matrix, padded_count, split_count)
    tiles, inverses, block_count = buffers.tiles
    group_size = max(ceil_div(len(tiles) // layer_count, _TILES.value), block_count)
    layers_per_launch = get_device_properties(matrix.device).multiprocessor_count // group_size
    counters = matrix.new_zeros(layer_count * _COUNTER_STRIDE.value, dtype=torch.int32)
    counts = torch.linalg.vector_norm(labels, 1, (1, 2))
    coefficients = allocate_output(matrix, layer_count, split_count, 2 * padded_count)
    for first_layer in range(0, layer_count, layers_per_launch):
        persistent_descend_kernel[(min(layers_per_launch, layer_count - first_layer) * group_size,)](
            tiles, inverses, buffers.halves, buffers.partials, counters, labels, counts, coefficients,
            first_layer, group_size, block_count, padded_count, split_count, steps, rate, decay, l2,
            num_stages=1, launch_cooperative_grid=True, **build_launch_options(8),
        )  # fmt: skip
    return coefficients
