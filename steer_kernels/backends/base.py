"""The interface of a backend.

Shapes: L layers, N pairs, D width, S splits. `positive` and `negative` are [L, N, D], in any float dtype and
stride. All other tensors are fp32, or fp64 for fp64 input.

The solver works on *rows* in two *parts*: the differences `positive - negative`, then the midpoints
`(positive + negative) / 2`, each minus its part of `origin` [L, 2, D]. A part is padded with zero rows to P =
pad_row_count(N), so M = P for one part and M = 2P for both. Coefficients on the rows are [L, S, M].

`signs` [S, P] is 1 for a training pair, -1 for a training pair with swapped sides, and 0 otherwise. `labels`
[S, 2, P] has an entry for each row of `positive`, then of `negative`: 1 for a training row with label 1, -1
for a training row with label 0, and 0 otherwise.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor

ROW_ALIGNMENT = 16  # one AVX-512 vector, one tensor-core tile, and Triton's unit for wide loads


def pad_row_count(pair_count: int) -> int:
    return -(-pair_count // ROW_ALIGNMENT) * ROW_ALIGNMENT


def split_evenly(total: int, max_size: int) -> list[slice]:
    """Split range(total) into nearly equal slices of at most `max_size` items."""
    count = -(-total // max(max_size, 1))
    return [slice(total * i // count, total * (i + 1) // count) for i in range(count)]


def get_working_dtype(*tensors: Tensor) -> torch.dtype:
    return torch.float64 if any(t.dtype == torch.float64 for t in tensors) else torch.float32


def has_contiguous_rows(positive: Tensor, negative: Tensor) -> bool:
    """Return whether the sides have the same dtype and a column stride of 1."""
    return positive.dtype == negative.dtype and positive.stride(2) == negative.stride(2) == 1


class Gram(NamedTuple):
    origin: Tensor  # [L, 2, D]: the mean difference; a point near the mean midpoint if shifted, else zero
    squares: Tensor  # [L]: the sum of squares of both sides; non-finite if any input is
    matrix: Tensor  # [L, M, M]: the rows' inner products
    offsets: Tensor  # [L, M]: each row's product with the mean difference


@dataclass(frozen=True)
class Workload:
    """The size of one method's problem, from which a backend decides whether to compute the Gram matrix."""

    layer_count: int
    pair_count: int
    width: int
    split_count: int
    parts: int
    steps: int
    dtype: torch.dtype
    device: torch.device
    has_contiguous_rows: bool = True

    @property
    def read_count(self) -> int:
        """The number of passes over the rows without a Gram matrix. Lanczos needs about ten products."""
        return self.steps if self.parts == 2 else min(self.steps, 10) + 3


class Backend(Protocol):
    """The primitives, as a module's functions or an object's methods. `torch/` is the simplest version."""

    def compute_mean(self, positive: Tensor, negative: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean difference [L, D], and the sum of squares of both sides [L]."""

    def compute_gram(
        self, positive: Tensor, negative: Tensor, parts: int, shifted: bool, train_count: int
    ) -> Gram:
        """Return the Gram matrix. The midpoints of pairs from index `train_count` on may be omitted."""

    def combine_rows(
        self, positive: Tensor, negative: Tensor, origin: Tensor, coefficients: Tensor
    ) -> Tensor:
        """Return the sums [L, S, D] of the rows, weighted by `coefficients`."""

    def project_rows(
        self, positive: Tensor, negative: Tensor, origin: Tensor, vectors: Tensor, parts: int
    ) -> Tensor:
        """Return the rows' products [L, S, M] with `vectors` [L, S, D]."""

    def compute_norms(self, positive: Tensor, negative: Tensor, origin: Tensor, parts: int) -> Tensor:
        """Return the rows' squared norms [L, M]."""

    def multiply_scatter(
        self, positive: Tensor, negative: Tensor, origin: Tensor, mask: Tensor, vectors: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return C v and CᵀC v for each vector v, where C is the differences selected by `mask` [S, P]."""

    def iterate_power(
        self, matrix: Tensor, signs: Tensor, start: Tensor, skip: Tensor, steps: int, center: bool
    ) -> Tensor:
        """Run the power iteration on a Gram matrix, from the unit-norm coefficients `start`.

        The splits marked in `skip` [L, S] skip the first step.
        """

    def run_descent(
        self,
        matrix: Tensor,
        labels: Tensor,
        gain: Tensor | None,
        steps: int,
        rate: float,
        decay: float,
        l2: float,
    ) -> Tensor:
        """Run logistic gradient descent from zero on a Gram matrix, and return the coefficients.

        With `gain` [L, S], each split centers its training rows and multiplies its logits by its gain.
        """

    def run_row_descent(
        self,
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
        """Like `run_descent`, but without the matrix. The differences' origin must be zero."""

    def prefers_gram(self, workload: Workload) -> bool:
        """Return whether computing the Gram matrix is faster than reading the rows at every step."""


class Krylov(NamedTuple):
    """Lanczos steps with A = CᵀC, where C is a split's differences, centered if `center` is set."""

    basis: Tensor  # [L, S, total steps + 1, D]: orthonormal, or zero once A's range is exhausted
    images: Tensor  # [L, S, steps, P]: C times each vector that these steps multiplied
    entries: Tensor  # [L, S, steps, 2]: the diagonal and subdiagonal of A in that basis, at any fixed scale


@runtime_checkable
class RowCachingBackend(Protocol):
    """A backend that can keep small layers in cache through several Lanczos steps."""

    def can_cache_rows(self, positive: Tensor, negative: Tensor, split_count: int) -> bool: ...

    def run_lanczos_steps(
        self,
        positive: Tensor,
        negative: Tensor,
        origin: Tensor,
        signs: Tensor,
        start: Tensor,
        center: bool,
        basis: Tensor,
        steps: int,
    ) -> Krylov:
        """Continue from the last vector of `basis` or, if it is empty, from the coefficients `start`."""
