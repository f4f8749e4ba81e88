"""The span of the rows, in which both solver loops work, through a Gram matrix or the rows themselves.

*Centered* rows are the differences minus their mean. *Uncentered* rows are the differences and, with two
parts, the midpoints (minus their mean, if `shifted` is set).
"""

from abc import ABC, abstractmethod
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from steer_kernels.backends.base import Backend, pad_row_count
from steer_kernels.fitting.lanczos import compute_power_iterate
from steer_kernels.fitting.recipes import Recipe


def _get_descent_schedule(recipe: Recipe) -> tuple[int, float, float, float]:
    return recipe.steps, recipe.learning_rate, recipe.decay, recipe.l2


class Span(ABC):
    origin: Tensor  # [L, 2, D]
    squares: Tensor  # [L]

    def __init__(self, positive: Tensor, negative: Tensor, backend: Backend, parts: int) -> None:
        self.positive, self.negative, self.backend, self.parts = positive, negative, backend, parts
        self.padded_count = pad_row_count(positive.shape[1])

    @cached_property
    def mean_square(self) -> Tensor:
        """[L, 1, 1]: the squared norm of the mean difference."""
        return torch.bmm(self.origin[:, :1], self.origin[:, :1].mT)

    @cached_property
    def raw_origin(self) -> Tensor:
        return pad(self.origin[:, 1:], (0, 0, 1, 0))

    @cached_property
    def offsets(self) -> Tensor:
        """[L, 1, P]: the centered rows' products with the mean difference."""
        return self.backend.project_rows(self.positive, self.negative, self.origin, self.origin[:, :1], 1)

    @abstractmethod
    def compute_norms(self, centered: bool) -> Tensor:
        """Return the rows' squared norms [L, 1, M]."""

    @abstractmethod
    def multiply_gram(self, coefficients: Tensor, centered: bool) -> Tensor:
        """Return each row's product [L, S, M] with each combination of the rows."""

    @abstractmethod
    def iterate_power(
        self, centered: bool, signs: Tensor, start: Tensor, skip: Tensor, steps: int, center: bool
    ) -> Tensor: ...

    @abstractmethod
    def run_descent(self, labels: Tensor, gain: Tensor | None, recipe: Recipe) -> Tensor: ...


class GramSpan(Span):
    def __init__(
        self,
        positive: Tensor,
        negative: Tensor,
        backend: Backend,
        parts: int,
        shifted: bool,
        train_count: int,
    ):
        super().__init__(positive, negative, backend, parts)
        self._gram = backend.compute_gram(positive, negative, parts, shifted, train_count)
        self.origin, self.squares = self._gram.origin, self._gram.squares
        self.offsets = self._gram.offsets[:, None, : self.padded_count]
        self._centered = self._gram.matrix[:, : self.padded_count, : self.padded_count].contiguous()
        # Logistic needs it, and a concurrent branch of the solver must not be the first to compute it.
        self._uncentered = self._restore_mean() if parts == 2 else None

    def _restore_mean(self) -> Tensor:
        """Return the uncentered matrix. Adding the mean is accurate, where subtracting it would cancel."""
        matrix = self._gram.matrix if self.parts == 2 else self._gram.matrix.clone()
        offsets = self._gram.offsets[:, None]
        matrix[:, : self.padded_count].add_(offsets)
        matrix[:, :, : self.padded_count].add_(offsets.mT)
        matrix[:, : self.padded_count, : self.padded_count].add_(self.mean_square)
        return matrix

    def _get_matrix(self, centered: bool) -> Tensor:
        if centered:
            return self._centered
        if self._uncentered is None:
            self._uncentered = self._restore_mean()
        return self._uncentered

    def compute_norms(self, centered: bool) -> Tensor:
        return self._get_matrix(centered).diagonal(dim1=1, dim2=2)[:, None]

    def multiply_gram(self, coefficients: Tensor, centered: bool) -> Tensor:
        return torch.bmm(coefficients, self._get_matrix(centered))

    def iterate_power(
        self, centered: bool, signs: Tensor, start: Tensor, skip: Tensor, steps: int, center: bool
    ) -> Tensor:
        matrix = self._get_matrix(centered)[:, : self.padded_count, : self.padded_count]
        return self.backend.iterate_power(matrix, signs, start, skip, steps, center)

    def run_descent(self, labels: Tensor, gain: Tensor | None, recipe: Recipe) -> Tensor:
        return self.backend.run_descent(
            self._get_matrix(centered=False), labels, gain, *_get_descent_schedule(recipe)
        )


class RowSpan(Span):
    def __init__(
        self,
        positive: Tensor,
        negative: Tensor,
        backend: Backend,
        parts: int,
        shifted: bool,
        train_count: int,
    ):
        super().__init__(positive, negative, backend, parts)
        self._train_count = train_count
        mean, self.squares = backend.compute_mean(positive, negative)
        self.origin = pad(mean[:, None], (0, 0, 0, 1))
        if shifted:
            weights = mean.new_zeros(len(mean), 1, 2 * self.padded_count)
            weights[..., self.padded_count : self.padded_count + positive.shape[1]] = 1 / positive.shape[1]
            self.origin[:, 1:] = backend.combine_rows(*self._get_rows(True), weights)

    def _get_rows(self, centered: bool) -> tuple[Tensor, Tensor, Tensor]:
        return self.positive, self.negative, self.origin if centered else self.raw_origin

    def compute_norms(self, centered: bool) -> Tensor:
        return self.backend.compute_norms(*self._get_rows(centered), 1 if centered else self.parts)[:, None]

    def multiply_gram(self, coefficients: Tensor, centered: bool) -> Tensor:
        vectors = self.backend.combine_rows(*self._get_rows(centered), coefficients)
        return self.backend.project_rows(
            *self._get_rows(centered), vectors, coefficients.shape[-1] // self.padded_count
        )

    def iterate_power(
        self, centered: bool, signs: Tensor, start: Tensor, skip: Tensor, steps: int, center: bool
    ) -> Tensor:
        padded_count, rows = pad_row_count(self._train_count), self._get_training_rows(centered)
        a = compute_power_iterate(
            self.backend, *rows, signs[:, :padded_count], start[..., :padded_count], skip, steps, center
        )
        return self._pad_coefficients(a)

    def run_descent(self, labels: Tensor, gain: Tensor | None, recipe: Recipe) -> Tensor:
        positive, negative, origin = self._get_training_rows(False)
        labels = labels[..., : pad_row_count(self._train_count)]
        a = self.backend.run_row_descent(
            positive, negative, origin, labels, gain, *_get_descent_schedule(recipe)
        )
        return self._pad_coefficients(a)

    def _get_training_rows(self, centered: bool) -> tuple[Tensor, Tensor, Tensor]:
        positive, negative, origin = self._get_rows(centered)
        return positive[:, : self._train_count], negative[:, : self._train_count], origin

    def _pad_coefficients(self, coefficients: Tensor) -> Tensor:
        """Append zero coefficients for the pairs that are in no training split."""
        padded_count = pad_row_count(self._train_count)
        return pad(
            coefficients.unflatten(2, (-1, padded_count)), (0, self.padded_count - padded_count)
        ).flatten(2)
