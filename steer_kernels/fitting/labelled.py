"""Fit unpaired labelled rows with the primitives for pairs.

The backends read two tensors of equal shape. The first and last halves of the rows are two such views, and
any weighted sum of the rows is a weighted sum of the halves' differences and midpoints, so nothing is copied.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from steer_kernels.backends import registry
from steer_kernels.backends.base import get_working_dtype
from steer_kernels.fitting import reference
from steer_kernels.fitting.planning import SolverPlan
from steer_kernels.fitting.recipes import STANDARD_SQUARED_NORM, Recipe
from steer_kernels.fitting.sides import Sides
from steer_kernels.fitting.solver import SpanSolver
from steer_kernels.fitting.split_masks import copy_to_device, pad_table


@dataclass(frozen=True, eq=False)
class LabelledRows:
    rows: Tensor  # [L, M, D]
    labels: NDArray  # [M]: True for a positive
    sides: Sides  # the two halves, which share the middle row if M is odd

    @classmethod
    def from_tensors(
        cls, rows: Tensor, labels: Sequence[bool], layers: Sequence[int], backend: str
    ) -> "LabelledRows":
        return cls(rows, np.array(labels), Sides.from_tensors(*_split_halves(rows), layers, backend))

    def select_layer(self, index: int) -> "LabelledRows":
        return LabelledRows(self.rows[index : index + 1], self.labels, self.sides.select_layer(index))


def _split_halves(rows: Tensor) -> tuple[Tensor, Tensor]:
    row_count = rows.shape[1]
    return rows[:, : row_count - row_count // 2], rows[:, row_count // 2 :]


class LabelledSolver:
    """Solves a group of layers. `signs` [S, M] is 1 for a positive training row and -1 for a negative one."""

    def __init__(self, rows: Tensor, plan: SolverPlan) -> None:
        self.rows, self.halves, self._plan = rows, _split_halves(rows), plan
        self._backend, self._dtype = plan.backend or registry.load_backend("torch"), get_working_dtype(rows)
        _, self.squares = self._backend.compute_mean(*self.halves)
        self._floor = reference.compute_noise_variance(self.squares, self.halves[0].shape[1]).sqrt()[:, None]
        # The origin is the elementwise median of three rows. Subtracting it prevents cancellation from a
        # common offset, even if one of those rows is an outlier.
        first, middle, last = (rows[:, index, None].to(self._dtype) for index in (0, rows.shape[1] // 2, -1))
        self._origin = pad(middle.clamp(first.minimum(last), first.maximum(last)), (0, 0, 1, 0))

    def compute_directions(self, recipes: Sequence[Recipe], signs: NDArray) -> Tensor:
        """Return unit directions [L, methods, S, D], or NaN for a degenerate split."""
        if self._plan.backend is None:
            return torch.stack([self._fit_with_reference(recipe, signs) for recipe in recipes], 1)
        positive, negative = signs > 0, signs < 0
        means = self._combine_rows(
            positive / positive.sum(1, keepdims=True) - negative / negative.sum(1, keepdims=True)
        )
        vectors = torch.stack(
            [means if r.method == "caa" else self._fit_logistic(r, signs) for r in recipes], 1
        )
        norms = torch.linalg.vector_norm(vectors, dim=-1)
        is_usable = (torch.linalg.vector_norm(means, dim=-1) > self._floor)[:, None] & (norms < torch.inf)
        return vectors / norms.where(is_usable, torch.nan)[..., None]

    def project_rows(self, vectors: Tensor) -> Tensor:
        """Return the rows' products [L, S, M] with `vectors` [L, S, D], up to a constant per vector."""
        return self._extract_midpoints(
            self._backend.project_rows(self.rows, self.rows, self._origin, vectors, 2)
        )

    def _fit_logistic(self, recipe: Recipe, signs: NDArray) -> Tensor:
        (labels,) = copy_to_device([self._split_table(signs)], self.rows.device, self._dtype)
        gain = self._compute_gain(np.abs(signs)) if recipe.standardize else None
        span = self._solver.full_span
        return self._backend.combine_rows(
            *self.halves, span.raw_origin, span.run_descent(labels, gain, recipe)
        )

    @cached_property
    def _solver(self) -> SpanSolver:
        solver = self._plan.create_solver(*self.halves)
        assert isinstance(solver, SpanSolver)
        return solver

    def _compute_gain(self, training_mask: NDArray) -> Tensor:
        """Return the square [L, S] of the scale that standardizes each split's training rows."""
        weights = training_mask / training_mask.sum(1, keepdims=True)
        (device_weights,) = copy_to_device([weights], self.rows.device, self._dtype)
        return STANDARD_SQUARED_NORM / (
            self._squared_norms @ device_weights.T - self._combine_rows(weights).square().sum(-1)
        )

    @cached_property
    def _squared_norms(self) -> Tensor:
        """[L, M]: each row's squared distance from the origin."""
        return self._extract_midpoints(self._backend.compute_norms(self.rows, self.rows, self._origin, 2))

    def _extract_midpoints(self, values: Tensor) -> Tensor:
        """Return the midpoint part [..., M]. Each row was paired with itself, so duplicates tie exactly."""
        return values.chunk(2, -1)[1][..., : self.rows.shape[1]]

    def _combine_rows(self, weights: NDArray) -> Tensor:
        """Return the sums [L, S, D] of the rows minus the origin, weighted by `weights` [S, M]."""
        first, last = self._split_table(weights).swapaxes(0, 1)
        (coefficients,) = copy_to_device(
            [np.hstack([(first - last) / 2, first + last])], self.rows.device, self._dtype
        )
        return self._backend.combine_rows(
            *self.halves, self._origin, coefficients.expand(len(self.rows), -1, -1)
        )

    def _split_table(self, table: NDArray) -> NDArray:
        """Reshape `table` [S, M] to [S, 2, P]. A shared middle row belongs to the first half."""
        row_count = table.shape[1]
        halves = np.stack([table[:, : row_count - row_count // 2], table[:, row_count // 2 :]], 1)
        halves[:, 1, : row_count % 2] = 0
        return pad_table(halves)

    def _fit_with_reference(self, recipe: Recipe, signs: NDArray) -> Tensor:
        rows = self.rows.to(self._dtype)
        splits = ((rows[:, split > 0], rows[:, split < 0]) for split in signs)
        return torch.stack([reference.fit_labelled(*sides, self._floor, recipe) for sides in splits], 1)
