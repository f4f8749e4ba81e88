"""The solver loops on a Gram matrix that is too large for one program: two launches per step.

The first multiplies by the matrix on all multiprocessors (`triangle.py`). The second, defined here, has one
program per layer and split, which sums the partial products and applies the recipe's step.
"""

import triton
import triton.language as tl
from torch import Tensor

from steer_kernels.backends.triton.launch import CachedLauncher, allocate_output
from steer_kernels.backends.triton.steps import (
    POWER_SCALE,
    apply_logistic_step,
    apply_power_step,
    compute_logistic_scale,
    compute_residuals,
    sum_pair_logits,
)
from steer_kernels.backends.triton.triangle import SIZE, TriangleMultiplier, store_coefficients, sum_partials

_PAIRS = tl.constexpr(512)  # per iteration: four per thread
_WARP_COUNT = 4


@triton.jit
def _load_training_products(
    signs: tl.tensor,
    partials: tl.tensor,
    block_count: tl.tensor,
    pair: tl.tensor,
    P: tl.tensor,
    is_active: tl.tensor,
) -> tl.tuple:
    sign = tl.load(signs + pair, mask=pair < P, other=0.0)
    return sum_partials(partials, block_count, pair, pair < tl.where(is_active, P, 0)) * tl.abs(sign), sign


@triton.jit(do_not_specialize=["step", "block_count", "S", "center"])
def power_step_kernel(
    step: tl.tensor, partials: tl.tensor, halves: tl.tensor, signs: tl.tensor, start: tl.tensor,
    skips: tl.tensor, coefficients: tl.tensor, block_count: tl.tensor, P: tl.tensor, S: tl.tensor,
    center: tl.tensor,
) -> None:  # fmt: skip
    """Step -1 only stores `start` for the first product, as does step 0 of a split marked in `skips`."""
    problem = tl.program_id(0).to(tl.int64)
    signs += problem % S * P
    is_active_step = step >= tl.load(skips + problem).to(tl.int32)
    totals = tl.zeros((_PAIRS,), tl.float32)
    l1_norms, counts = totals, totals
    for first in range(0, P, _PAIRS):
        x, sign = _load_training_products(
            signs, partials, block_count, first + tl.arange(0, _PAIRS), P, is_active_step
        )
        totals, l1_norms, counts = totals + x * sign, l1_norms + tl.abs(x), counts + tl.abs(sign)
    total, l1_norm, count = tl.sum(totals), tl.sum(l1_norms), tl.sum(counts)
    for first in range(0, P, _PAIRS):
        pair = first + tl.arange(0, _PAIRS)
        x, sign = _load_training_products(signs, partials, block_count, pair, P, is_active_step)
        a = tl.load(start + problem * P + pair, mask=pair < P, other=0.0)
        a = tl.where(is_active_step, apply_power_step(x, sign, total, l1_norm, count, center), a)
        tl.store(coefficients + problem * P + pair, a, mask=pair < P)
        store_coefficients(halves, block_count, pair, pair < block_count * SIZE, a * POWER_SCALE)


@triton.jit
def _count_labels(labels: tl.tensor, row_count: tl.tensor) -> tl.tensor:
    counts = tl.zeros((_PAIRS,), tl.float32)
    for first in range(0, row_count, _PAIRS):
        row = first + tl.arange(0, _PAIRS)
        counts += tl.abs(tl.load(labels + row, mask=row < row_count, other=0.0))
    return tl.sum(counts)


@triton.jit
def _load_logits(problem: tl.tuple, pair: tl.tensor) -> tl.tuple:
    """Return the logits of the differences and midpoints of `pair`, and the labels of its rows."""
    step, partials, labels, block_count, P, gain = problem
    has_state = pair < tl.where(step > 0, P, 0)
    z_d = sum_partials(partials, block_count, pair, has_state)
    z_m = sum_partials(partials, block_count, block_count // 2 * SIZE + pair, has_state)
    label_p = tl.load(labels + pair, mask=pair < P, other=0.0)
    label_n = tl.load(labels + P + pair, mask=pair < P, other=0.0)
    return z_d * gain, z_m * gain, label_p, label_n


@triton.jit
def _compute_means(problem: tl.tuple, P: tl.tensor, count: tl.tensor) -> tl.tuple:
    """Return the training rows' mean logit, and their mean residual after that logit is subtracted."""
    sums = tl.zeros((_PAIRS,), tl.float32)
    for first in range(0, P, _PAIRS):
        z_d, z_m, label_p, label_n = _load_logits(problem, first + tl.arange(0, _PAIRS))
        sums += sum_pair_logits(z_d, z_m, label_p, label_n)
    logit = tl.sum(sums) / count
    sums = tl.zeros((_PAIRS,), tl.float32)
    for first in range(0, P, _PAIRS):
        z_d, z_m, label_p, label_n = _load_logits(problem, first + tl.arange(0, _PAIRS))
        residual_p, residual_n = compute_residuals(z_d, z_m - logit, label_p, label_n)
        sums += residual_p + residual_n
    return logit, tl.sum(sums) / count


@triton.jit(do_not_specialize=["step", "block_count", "S", "steps"])
def descend_step_kernel(
    step: tl.tensor, partials: tl.tensor, halves: tl.tensor, labels: tl.tensor, counts: tl.tensor,
    gains: tl.tensor, coefficients: tl.tensor, block_count: tl.tensor, P: tl.tensor, S: tl.tensor,
    steps: tl.tensor, rate: tl.tensor, decay: tl.tensor, l2: tl.tensor,
) -> None:  # fmt: skip
    """Step 0 counts the training rows and starts from zero: it reads neither products nor coefficients."""
    labels += tl.program_id(0) % S * 2 * P
    if step == 0:
        count = _count_labels(labels, 2 * P)
        tl.store(counts + tl.program_id(0), count)
    else:
        count = tl.load(counts + tl.program_id(0))
    scale, gain = compute_logistic_scale(steps, rate, count)
    if gains is not None:
        gain *= tl.load(gains + tl.program_id(0))
    problem = step, partials, labels, block_count, P, gain
    mean_logit, mean_residual = 0.0, 0.0
    if gains is not None:
        mean_logit, mean_residual = _compute_means(problem, P, count)
    coefficients += tl.program_id(0).to(tl.int64) * 2 * P
    part_rows = block_count // 2 * SIZE
    for first in range(0, P, _PAIRS):
        pair = first + tl.arange(0, _PAIRS)
        z_d, z_m, label_p, label_n = _load_logits(problem, pair)
        residual_p, residual_n = compute_residuals(z_d, z_m - mean_logit, label_p, label_n)
        residual_p -= tl.abs(label_p) * mean_residual
        residual_n -= tl.abs(label_n) * mean_residual
        has_state = pair < tl.where(step > 0, P, 0)
        alpha = tl.load(coefficients + pair, mask=has_state, other=0.0)
        beta = tl.load(coefficients + P + pair, mask=has_state, other=0.0)
        alpha, beta = apply_logistic_step(alpha, beta, residual_p, residual_n, count, step, rate, decay, l2)
        tl.store(coefficients + pair, alpha, mask=pair < P)
        tl.store(coefficients + P + pair, beta, mask=pair < P)
        store_coefficients(halves, block_count, pair, pair < part_rows, alpha * scale)
        store_coefficients(halves, block_count, part_rows + pair, pair < part_rows, beta * scale)


def _run_steps(
    multiplier: TriangleMultiplier, launch_step: CachedLauncher, first_step: int, steps: int
) -> None:
    launch_step(first_step)
    for step in range(first_step + 1, steps):
        multiplier.multiply(step)
        launch_step(step)


def iterate_power(
    matrix: Tensor, signs: Tensor, start: Tensor, skip: Tensor, steps: int, center: bool
) -> Tensor:
    layer_count, (split_count, padded_count) = len(matrix), signs.shape
    multiplier, coefficients = (
        TriangleMultiplier(matrix, padded_count, split_count),
        allocate_output(matrix, layer_count, split_count, padded_count),
    )
    arguments = (
        multiplier.partials, multiplier.halves, signs, start, skip, coefficients, multiplier.block_count,
        padded_count, split_count, int(center),
    )  # fmt: skip
    _run_steps(
        multiplier,
        CachedLauncher(power_step_kernel, layer_count * split_count, arguments, _WARP_COUNT),
        -1,
        steps,
    )
    return coefficients


def run_descent(
    matrix: Tensor, labels: Tensor, gain: Tensor | None, steps: int, rate: float, decay: float, l2: float
) -> Tensor:
    layer_count, (split_count, _, padded_count) = len(matrix), labels.shape
    multiplier, coefficients = (
        TriangleMultiplier(matrix, padded_count, split_count),
        allocate_output(matrix, layer_count, split_count, 2 * padded_count),
    )
    counts = allocate_output(matrix, layer_count, split_count)
    arguments = (
        multiplier.partials, multiplier.halves, labels, counts, gain, coefficients, multiplier.block_count,
        padded_count, split_count, steps, rate, decay, l2,
    )  # fmt: skip
    _run_steps(
        multiplier,
        CachedLauncher(descend_step_kernel, layer_count * split_count, arguments, _WARP_COUNT),
        0,
        steps,
    )
    return coefficients
