"""The recipes, implemented literally: the specification, and the oracle for every other backend.

`positive` and `negative` are [L, N, D]. Each method returns unit directions [L, D], or NaN for a degenerate
layer.
"""

import torch
from numpy.typing import NDArray
from torch import Tensor

from steer_kernels.fitting.recipes import STANDARD_SQUARED_NORM, Recipe

RELATIVE_NOISE = 4 * torch.finfo(torch.float32).eps


def compute_noise_variance[Values: (Tensor, NDArray)](squares: Values, pair_count: int) -> Values:
    """Return the square of `floor`, the largest norm that is rounding noise, from the sum of `squares`."""
    return squares * (RELATIVE_NOISE**2 / (2 * pair_count))


def fit_pairs(positive: Tensor, negative: Tensor, floor: Tensor, recipe: Recipe) -> Tensor:
    if recipe.method == "caa":
        return fit_caa(positive, negative, floor)
    if recipe.method == "pca":
        return fit_pca(positive, negative, floor, recipe)
    is_degenerate = fit_caa(positive, negative, floor).isnan()
    return torch.where(is_degenerate, torch.nan, fit_logistic(positive, negative, recipe))


def fit_labelled(positive: Tensor, negative: Tensor, floor: Tensor, recipe: Recipe) -> Tensor:
    """Fit sides of any two lengths. caa is the difference of their means."""
    mean = fit_caa(positive.mean(1, keepdim=True), negative.mean(1, keepdim=True), floor)
    if recipe.method == "caa":
        return mean
    return torch.where(mean.isnan(), torch.nan, fit_logistic(positive, negative, recipe))


def fit_caa(positive: Tensor, negative: Tensor, floor: Tensor) -> Tensor:
    mean = (positive - negative).mean(1)
    return torch.where(_compute_norm(mean) > floor, mean / _compute_norm(mean), torch.nan)


def fit_pca(positive: Tensor, negative: Tensor, floor: Tensor, recipe: Recipe) -> Tensor:
    differences = positive - negative
    mean = differences.mean(1)
    c = differences - mean[:, None] if recipe.center else differences
    basis = torch.zeros_like(mean)
    basis[:, 0] = 1

    v = torch.where(_compute_norm(mean) > floor, mean / _compute_norm(mean), basis)
    for _ in range(recipe.steps):
        cv = _multiply_vector(c, v)
        collapsed = cv.square().mean(1, keepdim=True).sqrt() <= floor
        v = _multiply_vector(c.mT, cv / _compute_norm(cv))
        v = torch.where(collapsed, basis, v / _compute_norm(v))

    opposes_mean = (v * mean).sum(1, keepdim=True) < -floor
    return torch.where(collapsed, torch.nan, torch.where(opposes_mean, -v, v))


def fit_logistic(positive: Tensor, negative: Tensor, recipe: Recipe) -> Tensor:
    x = torch.cat([positive, negative], 1)
    y = torch.cat([torch.ones_like(positive[..., 0]), torch.zeros_like(negative[..., 0])], 1)
    if recipe.standardize:
        x = x - x.mean(1, keepdim=True)
        x = x * (STANDARD_SQUARED_NORM / x.square().sum(2).mean(1)).sqrt()[:, None, None]

    w = torch.zeros_like(x[:, 0])
    for t in range(recipe.steps):
        g = _multiply_vector(x.mT, torch.sigmoid(_multiply_vector(x, w)) - y) / x.shape[1]
        w = w - recipe.learning_rate / (1 + recipe.decay * t) * (g + recipe.l2 * w)
    return w / _compute_norm(w)


def sum_squares(positive: Tensor, negative: Tensor) -> Tensor:
    return positive.square().sum((1, 2)) + negative.square().sum((1, 2))


def _compute_norm(v: Tensor) -> Tensor:
    return torch.linalg.vector_norm(v, dim=-1, keepdim=True)


def _multiply_vector(matrix: Tensor, v: Tensor) -> Tensor:
    return (v[:, None] @ matrix.mT)[:, 0]
