"""The three methods, for many splits at once. A degenerate split gets NaN.

On a GPU each operation here is a launch, and tests/fitting/test_launches.py limits their number.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad

from steer_kernels.backends.base import get_working_dtype, pad_row_count
from steer_kernels.backends.graphs import run_concurrently
from steer_kernels.fitting import reference
from steer_kernels.fitting.recipes import STANDARD_SQUARED_NORM, Recipe
from steer_kernels.fitting.reference import compute_noise_variance
from steer_kernels.fitting.spans import Span
from steer_kernels.fitting.split_masks import SplitMasks, sum_per_split


class Solutions(NamedTuple):
    """The results of several methods on L layers and S splits."""

    projections: Tensor  # [L, methods, S, P]: every pair's difference on each split's unit direction
    scales: Tensor  # [L, methods, S, 1]: negative where the direction is opposite to the vector
    vectors: Tensor | None  # [L, methods, D]: the last split's, unnormalized, if that split is a refit


class Solver(Protocol):
    squares: Tensor  # [L]

    def compute_norm_terms(self) -> tuple[Tensor, Tensor]:
        """Return |d|² - |o|² [L, 1, P] and |o|² [L, 1, 1], for the origin o of the differences d."""

    def compute_directions(self, recipe: Recipe, masks: SplitMasks) -> Tensor:
        """Return the unnormalized directions [L, D], fitted on all pairs."""

    def solve(self, recipes: Sequence[Recipe], masks: SplitMasks, refit: bool) -> Solutions: ...


class ReferenceSolver:
    """Calls the reference implementation once per split."""

    def __init__(self, positive: Tensor, negative: Tensor) -> None:
        dtype = get_working_dtype(positive, negative)
        self.positive, self.negative = positive.to(dtype), negative.to(dtype)
        self.squares = reference.sum_squares(self.positive, self.negative)
        self.pair_count = positive.shape[1]

    def compute_norm_terms(self) -> tuple[Tensor, Tensor]:
        zero = torch.zeros_like(self.squares)[:, None, None]
        return (self.positive - self.negative).square().sum(2)[:, None], zero

    def compute_directions(self, recipe: Recipe, masks: SplitMasks) -> Tensor:
        return self._fit_split(recipe, masks.signs[0, : self.pair_count])

    def solve(self, recipes: Sequence[Recipe], masks: SplitMasks, refit: bool) -> Solutions:
        solutions = [
            torch.stack([self._fit_split(recipe, signs) for signs in masks.signs[:, : self.pair_count]], 1)
            for recipe in recipes
        ]
        projections = torch.stack([vectors @ (self.positive - self.negative).mT for vectors in solutions], 1)
        refits = torch.stack([vectors[:, -1] for vectors in solutions], 1) if refit else None
        scales = torch.ones_like(projections[..., :1])
        return Solutions(
            pad(projections, (0, pad_row_count(self.pair_count) - self.pair_count)), scales, refits
        )

    def _fit_split(self, recipe: Recipe, signs: Tensor) -> Tensor:
        swapped = (signs < 0)[:, None]
        positive = torch.where(swapped, self.negative, self.positive)[:, signs != 0]
        negative = torch.where(swapped, self.positive, self.negative)[:, signs != 0]
        floor = compute_noise_variance(self.squares, self.pair_count).sqrt()[:, None]
        return reference.fit_pairs(positive, negative, floor, recipe)


class _Solution(NamedTuple):
    """One method's vector for each layer and split."""

    products: Tensor  # [L, S, P]: with the differences
    scale: Tensor  # [L, S, 1]: the factor that gives the unit direction
    vectors: Tensor | None  # [L, D]: those of the last split, of any length and sign, if it is a refit


def _compute_dot(a: Tensor, b: Tensor) -> Tensor:
    """Return the dot products [L, S, 1] of two tensors [L, S, M], in one launch."""
    return (a[..., None, :] @ b[..., None])[..., 0]


class SpanSolver:
    """The solver of every fast backend. caa and pca use `span`; logistic uses `full_span`, with midpoints."""

    def __init__(self, span: Span, full_span: Span) -> None:
        self.span, self.full_span, self.squares = span, full_span, span.squares
        self.layer_count, self.pair_count, _ = span.positive.shape

    def compute_norm_terms(self) -> tuple[Tensor, Tensor]:
        return torch.add(self._squared_norms, self.span.offsets, alpha=2), self.span.mean_square

    def compute_directions(self, recipe: Recipe, masks: SplitMasks) -> Tensor:
        span = self.span
        scale = span.mean_square.rsqrt().masked_fill_(span.mean_square <= self._noise, torch.nan)
        if recipe.method == "caa":
            return span.origin[:, 0] * scale[:, 0]
        if recipe.method == "logistic":
            return _build_vectors(self.full_span, self._run_descent(recipe, masks)) * scale[:, 0]
        products = span.offsets if recipe.center else span.offsets + span.mean_square
        a, b = self._iterate_pca(recipe, masks, products, scale)
        vectors = _build_vectors(span, a, b, centered=True)[:, None]
        return (
            vectors
            * self._compute_signed_scale(
                _compute_dot(vectors, span.origin[:, :1]), _compute_dot(vectors, vectors)
            )
        )[:, 0]

    def solve(self, recipes: Sequence[Recipe], masks: SplitMasks, refit: bool) -> Solutions:
        recipe_by_method = {recipe.method: recipe for recipe in recipes}
        # The longest loop is first, so that it runs on the GPU while the host enqueues the rest.
        descent, solutions = run_concurrently(
            lambda: (
                self._run_descent(recipe_by_method["logistic"], masks)
                if "logistic" in recipe_by_method
                else None
            ),
            lambda: self._solve_caa_and_pca(recipe_by_method.get("pca"), masks, refit),
        )
        if descent is not None:
            solutions["logistic"] = self._scale_logistic(descent, solutions["caa"], refit)
        products, method_scales, method_vectors = zip(
            *(solutions[method] for method in recipe_by_method), strict=True
        )
        scales = torch.stack(method_scales, 1)
        vectors = torch.stack(method_vectors, 1) if refit else None
        return Solutions(torch.stack(products, 1).mul_(scales), scales, vectors)

    def _solve_caa_and_pca(self, pca: Recipe | None, masks: SplitMasks, refit: bool) -> dict[str, _Solution]:
        caa, centered_products = self._solve_caa(masks)
        if pca is None:
            return {"caa": caa}
        products = centered_products if _uses_centered_rows(pca, masks) else caa.products
        return {
            "caa": caa,
            "pca": self._solve_pca(*self._iterate_pca(pca, masks, products, caa.scale), masks, refit),
        }

    def _solve_caa(self, masks: SplitMasks) -> tuple[_Solution, Tensor]:
        """Return each split's mean difference, and its products with the centered differences."""
        rows, mean = self._multiply_rows(
            masks.residual_weights.expand(self.layer_count, -1, -1), masks.balance
        )
        products, origin = rows + mean, self.span.origin
        square = sum_per_split(products, masks.weights)
        # Cancellation in the products adds rounding error to the noise of the data.
        weights, rounding = masks.cancellation.expand_as(rows), 4 * torch.finfo(rows.dtype).eps
        noise = torch.baddbmm(self._noise, weights, self._squared_norms.mT, alpha=rounding)
        scale = square.rsqrt().masked_fill_(square <= noise, torch.nan)
        return _Solution(products, scale, origin[:, 0]), rows

    def _solve_pca(self, a: Tensor, b: Tensor | None, masks: SplitMasks, refit: bool) -> _Solution:
        rows, mean = self._multiply_rows(a, b)
        square = _compute_dot(a, rows) if b is None else _compute_dot(a, rows).addcmul_(b, mean)
        products = rows.add_(mean)
        scale = self._compute_signed_scale(sum_per_split(products, masks.weights), square)
        return _Solution(products, scale, _build_vectors(self.span, a, b, centered=True) if refit else None)

    def _iterate_pca(
        self, recipe: Recipe, masks: SplitMasks, products: Tensor, scale: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """Return the last iterate, `a · centered rows + b * mean`. `products * scale` are the unit mean's.

        The first step is computed here, both from the mean and from the basis vector that may replace it. The
        Rayleigh quotient never decreases, so only those two can collapse.
        """
        starts = products.new_empty((2, *products.shape))
        torch.mul(products, scale, out=starts[0])
        positive, negative = self.span.positive[:, None, :, 0], self.span.negative[:, None, :, 0]
        starts[1, ..., : self.pair_count].copy_(positive).sub_(negative)
        if self.pair_count < starts.shape[-1]:
            starts[1, ..., self.pair_count :] = 0
        starts.mul_(masks.rms_mask)
        if recipe.center:
            starts.addcmul_(masks.signs, sum_per_split(starts, masks.weights), value=-1)
        norms = torch.linalg.vector_norm(starts, dim=-1, keepdim=True)
        collapsed = norms <= self._floor
        starts.div_(norms.masked_fill_(collapsed, torch.nan))
        start, skip = torch.where(norms[0].isnan(), starts[1], starts[0]), collapsed[0]
        if recipe.steps == 1:  # a collapsed mean has consumed the only step
            start.masked_fill_(skip, torch.nan)
        centered = _uses_centered_rows(recipe, masks)
        a = self.span.iterate_power(
            centered, masks.signs, start, skip[..., 0], recipe.steps - 1, recipe.center
        )
        return a, None if centered else a.sum(-1, keepdim=True)

    def _compute_signed_scale(self, mean_product: Tensor, square: Tensor) -> Tensor:
        """Return the factor that normalizes a vector, and flips it if it opposes the mean."""
        scale = square.rsqrt()
        return scale.copysign(torch.addcmul(self._floor, mean_product, scale))

    def _run_descent(self, recipe: Recipe, masks: SplitMasks) -> Tensor:
        gain = self._compute_gain(masks) if recipe.standardize else None
        return self.full_span.run_descent(masks.labels, gain, recipe)

    def _scale_logistic(self, a: Tensor, caa: _Solution, refit: bool) -> _Solution:
        products = self.full_span.multiply_gram(a, centered=False)
        square = _compute_dot(a, products)
        # This adds zero, or NaN if the descent overflowed or caa is degenerate.
        scale = square.rsqrt().addcmul_(square, caa.scale, value=0)
        return _Solution(
            products[..., : self.span.padded_count],
            scale,
            _build_vectors(self.full_span, a) if refit else None,
        )

    def _compute_gain(self, masks: SplitMasks) -> Tensor:
        """Return the square [L, S] of the scale that standardizes each split's training rows."""
        weights = masks.weights.abs()
        mean_coefficients = torch.cat([torch.zeros_like(weights), weights], -1).expand(
            self.layer_count, -1, -1
        )
        second_moment = (
            torch.cat([weights / 4, weights], -1) @ self.full_span.compute_norms(centered=False).mT
        )
        variance = second_moment - _compute_dot(
            mean_coefficients, self.full_span.multiply_gram(mean_coefficients, centered=False)
        )
        return STANDARD_SQUARED_NORM / variance[..., 0]

    def _multiply_rows(self, a: Tensor, b: Tensor | None) -> tuple[Tensor, Tensor]:
        """Multiply `a · centered rows + b * mean` by those rows [L, S, P] and by the mean [L, S, 1]."""
        span = self.span
        rows, mean = span.multiply_gram(a, centered=True), torch.bmm(a, span.offsets.mT)
        if b is None:
            return rows, mean
        return rows.addcmul_(b, span.offsets), mean.addcmul_(b, span.mean_square)

    @cached_property
    def _squared_norms(self) -> Tensor:
        return self.span.compute_norms(centered=True)

    @cached_property
    def _noise(self) -> Tensor:
        return compute_noise_variance(self.squares, self.pair_count)[:, None, None]

    @cached_property
    def _floor(self) -> Tensor:
        return self._noise.sqrt()


def _uses_centered_rows(recipe: Recipe, masks: SplitMasks) -> bool:
    """Return whether pca can use the centered rows. Their mean is zero only if no sides are swapped."""
    return recipe.center and not masks.swapped


def _build_vectors(span: Span, a: Tensor, b: Tensor | None = None, centered: bool = False) -> Tensor:
    """Return `a · rows + b * mean` of the last split in D dimensions, [L, D]."""
    origin = span.origin if centered else span.raw_origin
    vectors = span.backend.combine_rows(span.positive, span.negative, origin, a[:, -1:])[:, 0]
    return vectors if b is None else vectors.addcmul_(b[:, -1], span.origin[:, 0])
