"""One step of each recipe, on a tile of coefficients. The three regimes differ only in their products.

A pair's rows are its midpoint plus and minus half its difference, so each pair has two coefficients: `alpha`
on the difference and `beta` on the midpoint. `label_p` and `label_n` are the labels of its two rows.
"""

import triton
import triton.language as tl

from steer_kernels.backends.triton.halves import compute_scale

POWER_SCALE = tl.constexpr(8192.0)  # scales the coefficients, at most 2, into the range of fp16


@triton.jit
def apply_power_step(
    x: tl.tensor, sign: tl.tensor, total: tl.tensor, l1_norm: tl.tensor, count: tl.tensor, center: tl.tensor
) -> tl.tensor:
    """Return the next coefficients from the products `x`, `total` = Σ sign * x, and `l1_norm` = Σ |x|."""
    return (x - sign * (center * total / count)) / tl.maximum(l1_norm, 1e-37)


@triton.jit
def compute_logistic_scale(steps: tl.tensor, rate: tl.tensor, count: tl.tensor) -> tl.tuple:
    """Return the fp16 scale and its inverse. A step adds at most 4 * rate / count to a coefficient."""
    return compute_scale(4.0 * rate * steps / count)


@triton.jit
def sum_pair_logits(z_d: tl.tensor, z_m: tl.tensor, label_p: tl.tensor, label_n: tl.tensor) -> tl.tensor:
    """Return each pair's sum of the logits of its training rows."""
    return tl.abs(label_p) * (z_m + 0.5 * z_d) + tl.abs(label_n) * (z_m - 0.5 * z_d)


@triton.jit
def compute_residuals(z_d: tl.tensor, z_m: tl.tensor, label_p: tl.tensor, label_n: tl.tensor) -> tl.tuple:
    """Return sigmoid(logit) - y for both rows of each pair, and zero for a row that is held out."""
    return -label_p * tl.sigmoid(-label_p * (z_m + 0.5 * z_d)), -label_n * tl.sigmoid(
        -label_n * (z_m - 0.5 * z_d)
    )


@triton.jit
def apply_logistic_step(
    alpha: tl.tensor, beta: tl.tensor, residual_p: tl.tensor, residual_n: tl.tensor, count: tl.tensor,
    step: tl.tensor, rate: tl.tensor, decay: tl.tensor, l2: tl.tensor,
) -> tl.tuple:  # fmt: skip
    """Return the next coefficients from the residuals of both rows."""
    step_size, weight = rate / (1.0 + decay * step), 1.0 / count
    alpha -= step_size * (0.5 * weight * (residual_p - residual_n) + l2 * alpha)
    beta -= step_size * (weight * (residual_p + residual_n) + l2 * beta)
    return alpha, beta
