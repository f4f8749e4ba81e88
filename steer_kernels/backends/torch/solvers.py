"""The power iteration and logistic descent, on coefficients of the rows."""

import torch
from torch import Tensor

from steer_kernels.backends.torch.products import Products, iterate_matrix_products, iterate_row_products


def iterate_power(
    matrix: Tensor, signs: Tensor, start: Tensor, skip: Tensor, steps: int, center: bool
) -> Tensor:
    """Iterate a <- C Cᵀ a, where C is a split's centered differences. Splits in `skip` skip step 0."""
    mask = signs.abs()
    mean_coefficients = signs / mask.sum(-1, keepdim=True)
    result = start.clone()
    for layers, multiply in iterate_matrix_products(matrix):
        a = start[layers]
        for step in range(steps):
            x = multiply(a).mul_(mask)
            x.div_(x.abs().amax(-1, keepdim=True).clamp_min_(1e-37))
            if center:
                x.addcmul_(mean_coefficients, torch.linalg.vecdot(x, signs)[..., None], value=-1)
            a = x if step else torch.where(skip[layers, :, None], a, x)
        result[layers] = a
    return result


def _iterate_descent(
    products: Products, labels: Tensor, gain: Tensor | None, steps: int, rate: float, decay: float, l2: float
) -> Tensor:
    split_count, _, padded_count = labels.shape
    # A side is midpoint ± difference / 2.
    side_factors = torch.arange(0.5, -1, -1, dtype=labels.dtype, device=labels.device)[:, None]
    sides_to_parts = torch.cat([side_factors.T, torch.ones_like(side_factors.T)])
    positive_factors, negative_factors = sides_to_parts.split(1, dim=1)
    targets = 0.5 + labels / 2
    weights = labels.abs() / labels.abs().sum((1, 2), keepdim=True)
    mean_coefficients = sides_to_parts @ weights  # of the training rows
    results = []
    for layers, multiply in products:
        a = labels.new_zeros(layers.stop - layers.start, split_count, 2, padded_count)
        flat, midpoint_coefficients = a.flatten(2), a[:, :, 1:]
        for step in range(steps):
            z_d, z_m = multiply(flat).view_as(a).split(1, dim=2)
            logits = torch.addcmul(z_m, z_d, side_factors)
            if gain is not None:
                logits.sub_((logits * weights).sum((2, 3), keepdim=True)).mul_(gain[layers, :, None, None])
            positives, negatives = logits.sigmoid_().sub_(targets).mul_(weights).split(1, dim=2)
            step_size = rate / (1 + decay * step)
            a.mul_(1 - step_size * l2)
            a.addcmul_(positives, positive_factors, value=-step_size)
            a.addcmul_(negatives, negative_factors, value=-step_size)
            if gain is not None:
                a.addcmul_(midpoint_coefficients.sum(-1, keepdim=True), mean_coefficients, value=-1)
        results.append(flat)
    return torch.cat(results)


def run_descent(
    matrix: Tensor, labels: Tensor, gain: Tensor | None, steps: int, rate: float, decay: float, l2: float
) -> Tensor:
    return _iterate_descent(iterate_matrix_products(matrix), labels, gain, steps, rate, decay, l2)


def run_row_descent(
    positive: Tensor,
    negative: Tensor,
    origin: Tensor,
    labels: Tensor,
    gain: Tensor | None,
    steps: int,
    rate: float,
    decay: float,
    l2: float,
) -> Tensor:
    products = iterate_row_products(positive, negative, origin, is_centered=gain is not None)
    return _iterate_descent(products, labels, gain, steps, rate, decay, l2)
