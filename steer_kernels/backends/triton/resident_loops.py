"""The solver loops for few pairs: one program keeps a layer's Gram matrix on chip and runs every step."""

from typing import Any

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
from steer_kernels.backends.triton.steps import (
    POWER_SCALE,
    apply_logistic_step,
    apply_power_step,
    compute_logistic_scale,
    compute_residuals,
    sum_pair_logits,
)
from steer_kernels.backends.triton.tiles import SPLITS, load_tile, multiply_tile, pack_tiles


def supports_matrix(matrix: Tensor, parts: int) -> bool:
    """Return whether `matrix` fits on chip. Three tiles of 128 pairs need 192 KB, which only Hopper has."""
    max_pair_count = 128 if parts == 1 or get_device_properties(matrix.device).is_hopper else 64
    return matrix.shape[1] // parts <= max_pair_count


@triton.jit
def _locate_program(P: tl.tensor, S: tl.tensor, SIZE: tl.constexpr) -> tl.tuple:
    """Return this program's layer, pairs [SIZE, 1], splits [1, SPLITS], and their bounds mask."""
    group_count = tl.cdiv(S, SPLITS)
    pair = tl.arange(0, SIZE)[:, None]
    split = tl.program_id(0) % group_count * SPLITS + tl.arange(0, SPLITS)[None, :]
    return (tl.program_id(0) // group_count).to(tl.int64), pair, split, (pair < P) & (split < S)


@triton.jit
def _interleave_halves(scaled: tl.tensor) -> tl.tensor:
    high, low = split_fp16(scaled)
    return tl.join(high, low).reshape(scaled.shape[0], 2 * SPLITS)


@triton.jit
def _sum_pairs(x: tl.tensor) -> tl.tensor:
    return tl.sum(x, 0, keep_dims=True)


@triton.jit(do_not_specialize=["S", "steps", "center"])
def resident_power_kernel(
    tiles: tl.tensor, inverses: tl.tensor, coefficients: tl.tensor, P: tl.tensor, S: tl.tensor,
    signs: tl.tensor, start: tl.tensor, skips: tl.tensor, steps: tl.tensor, center: tl.tensor,
    SIZE: tl.constexpr,
) -> None:  # fmt: skip
    layer, pair, split, in_bounds = _locate_program(P, S, SIZE)
    high, low, _ = load_tile(tiles, inverses, layer, SIZE)  # normalization cancels the scale
    sign = tl.load(signs + split * P + pair, mask=in_bounds, other=0.0)
    count = tl.maximum(_sum_pairs(tl.abs(sign)), 1.0)
    skip = tl.load(skips + layer * S + split, mask=split < S, other=0).to(tl.int32)
    offsets = (layer * S + split) * P + pair
    a = tl.load(start + offsets, mask=in_bounds, other=0.0)
    for step in range(steps):
        x = multiply_tile(high, low, _interleave_halves(a * POWER_SCALE)) * tl.abs(sign)
        total, l1_norm = _sum_pairs(x * sign), _sum_pairs(tl.abs(x))
        a = tl.where(step < skip, a, apply_power_step(x, sign, total, l1_norm, count, center))
    tl.store(coefficients + offsets, a, mask=in_bounds)


@triton.jit(do_not_specialize=["S", "steps"])
def resident_descend_kernel(
    tiles: tl.tensor, inverses: tl.tensor, coefficients: tl.tensor, P: tl.tensor, S: tl.tensor,
    labels: tl.tensor, gains: tl.tensor, steps: tl.tensor, rate: tl.tensor, decay: tl.tensor, l2: tl.tensor,
    SIZE: tl.constexpr,
) -> None:  # fmt: skip
    layer, pair, split, in_bounds = _locate_program(P, S, SIZE)
    dd_high, dd_low, dd_inverse = load_tile(tiles, inverses, 3 * layer, SIZE)
    md_high, md_low, md_inverse = load_tile(tiles, inverses, 3 * layer + 1, SIZE)
    mm_high, mm_low, mm_inverse = load_tile(tiles, inverses, 3 * layer + 2, SIZE)
    label_p = tl.load(labels + 2 * split * P + pair, mask=in_bounds, other=0.0)
    label_n = tl.load(labels + (2 * split + 1) * P + pair, mask=in_bounds, other=0.0)
    count = tl.maximum(_sum_pairs(tl.abs(label_p) + tl.abs(label_n)), 1.0)
    scale, gain = compute_logistic_scale(steps, rate, count)
    if gains is not None:
        gain *= tl.load(gains + layer * S + split, mask=split < S, other=0.0)
    alpha, beta = tl.zeros((SIZE, SPLITS), tl.float32), tl.zeros((SIZE, SPLITS), tl.float32)
    for step in range(steps):
        alpha_halves, beta_halves = _interleave_halves(alpha * scale), _interleave_halves(beta * scale)
        z_d = multiply_tile(dd_high, dd_low, alpha_halves) * dd_inverse
        z_d += multiply_tile(md_high.T, md_low.T, beta_halves) * md_inverse
        z_m = multiply_tile(md_high, md_low, alpha_halves) * md_inverse
        z_m += multiply_tile(mm_high, mm_low, beta_halves) * mm_inverse
        if gains is not None:
            z_m -= _sum_pairs(sum_pair_logits(z_d, z_m, label_p, label_n)) / count
        residual_p, residual_n = compute_residuals(z_d * gain, z_m * gain, label_p, label_n)
        if gains is not None:
            mean = _sum_pairs(residual_p + residual_n) / count
            residual_p, residual_n = residual_p - tl.abs(label_p) * mean, residual_n - tl.abs(label_n) * mean
        alpha, beta = apply_logistic_step(alpha, beta, residual_p, residual_n, count, step, rate, decay, l2)
    pointers = coefficients + (layer * S + split) * 2 * P + pair
    tl.store(pointers, alpha, mask=in_bounds)
    tl.store(pointers + P, beta, mask=in_bounds)


def _launch_solver(kernel: Any, matrix: Tensor, split_count: int, pair_count: int, *arguments: Any) -> Tensor:
    tile_size = 64 if pair_count <= 64 else 128
    tiles, inverses, _ = pack_tiles(matrix, pair_count, tile_size)
    coefficients = allocate_output(matrix, len(matrix), split_count, matrix.shape[1])
    kernel[(len(matrix) * ceil_div(split_count, SPLITS.value),)](
        tiles,
        inverses,
        coefficients,
        pair_count,
        split_count,
        *arguments,
        tile_size,
        num_stages=1,
        **build_launch_options(tile_size // 16),
    )
    return coefficients


def iterate_power(
    matrix: Tensor, signs: Tensor, start: Tensor, skip: Tensor, steps: int, center: bool
) -> Tensor:
    return _launch_solver(resident_power_kernel, matrix, *signs.shape, signs, start, skip, steps, int(center))


def run_descent(
    matrix: Tensor, labels: Tensor, gain: Tensor | None, steps: int, rate: float, decay: float, l2: float
) -> Tensor:
    split_count, _, pair_count = labels.shape
    return _launch_solver(
        resident_descend_kernel, matrix, split_count, pair_count, labels, gain, steps, rate, decay, l2
    )
