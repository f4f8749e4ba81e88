"""The fp64 covariance Σ of the unembedding rows and its square roots, without an fp64 copy of the rows."""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from steer_kernels.errors import InputError

# Bytes of fp64 rows per chunk. A CPU chunk fits the last-level cache; an accelerator needs large launches.
# With cuBLAS's workspace (33 MiB on an H100), the accelerator's chunk stays under the limit of 256 MB.
_CPU_CHUNK_BYTES = 8 << 20
_ACCELERATOR_CHUNK_BYTES = 128 << 20
# With fewer rows, a product is bound by reading and writing its result.
_MIN_CHUNK_ROWS = 512
# Only panels on or below the diagonal are multiplied. Narrower panels skip more, but run less efficiently.
_CPU_PANEL_WIDTH = 96
_ACCELERATOR_PANEL_WIDTH = 256


def select_fp64_device(device: torch.device) -> torch.device:
    """Return `device`, or the CPU if `device` does not support fp64."""
    try:
        torch.zeros(1, dtype=torch.float64, device=device)
    except (TypeError, RuntimeError):
        return torch.device("cpu")
    return device


def compute_moments(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Return the fp64 mean [D] and population covariance [D, D] of `rows` [V, D], in one pass.

    The rows are shifted by the mean of a sample, so that a common offset causes no cancellation.
    """
    row_count = len(rows)
    sample = rows[:: math.ceil(row_count / _MIN_CHUNK_ROWS)]
    shift = sample.to(select_fp64_device(rows.device)).double().mean(0)
    first_moment, second_moment = (total.div_(row_count) for total in _sum_shifted_moments(rows, shift))
    lower = second_moment.addr_(first_moment, first_moment, alpha=-1).tril_()
    return shift + first_moment, lower.add_(lower.tril(-1).T)


def _sum_shifted_moments(rows: Tensor, shift: Tensor) -> tuple[Tensor, Tensor]:
    """Return the column sums of X = `rows` - `shift`, and XᵀX, of which only the lower triangle is valid."""
    row_count, width = rows.shape
    chunk_bytes = _CPU_CHUNK_BYTES if shift.is_cpu else _ACCELERATOR_CHUNK_BYTES
    panel_width = _CPU_PANEL_WIDTH if shift.is_cpu else _ACCELERATOR_PANEL_WIDTH
    chunk_rows = min(row_count, max(_MIN_CHUNK_ROWS, chunk_bytes // shift.nbytes))
    buffer, ones = shift.new_empty(chunk_rows, width), shift.new_ones(chunk_rows)
    sums, products = shift.new_zeros(width), shift.new_zeros(width, width)
    for chunk in rows.split(chunk_rows):
        shifted = torch.sub(chunk.to(shift.device), shift, out=buffer[: len(chunk)])
        # On CUDA, `shifted.sum(0)` would allocate a staging buffer of up to twice the chunk's size.
        sums.addmv_(shifted.T, ones[: len(chunk)])
        for start in range(0, width, panel_width):
            stop = start + panel_width
            products[start:stop, :stop].addmm_(shifted[:, start:stop].T, shifted[:, :stop])
    return sums, products


@dataclass(frozen=True, eq=False)
class Spectrum:
    """Σ, Σ^1/2 and Σ^-1/2, each [D, D] in fp64. Both roots are zero along `null_basis` [D, D - rank]."""

    covariance: Tensor
    sqrt: Tensor
    inverse_sqrt: Tensor
    null_basis: Tensor

    @classmethod
    def from_rows(cls, rows: Tensor) -> Self:
        mean, covariance = compute_moments(rows)
        if not covariance.isfinite().all():
            raise InputError("the unembedding has non-finite weights; load an undamaged checkpoint")
        eigenvalues, eigenvectors = torch.linalg.eigh(covariance)
        # Rounding the rows to their dtype adds variance outside the subspace that they span, and Σ^-1/2 would
        # amplify it to the size of the signal. The threshold covers that and the eigensolver's error.
        mean_squares = covariance.diagonal() + mean.square()
        rounding_variance = (torch.finfo(rows.dtype).eps / 2) ** 2 * (mean_squares @ eigenvectors.square())
        compute_eps = torch.finfo(torch.promote_types(rows.dtype, torch.float32)).eps
        solver_error = len(mean) * (compute_eps**2 + torch.finfo(torch.float64).eps) * eigenvalues[-1]
        in_support = eigenvalues > rounding_variance + solver_error
        null_basis = eigenvectors[:, ~in_support]
        # Each root is a matrix times its transpose. Scaling in place avoids a D × D copy.
        eigenvectors *= torch.where(in_support, eigenvalues**0.25, 0)
        sqrt = eigenvectors @ eigenvectors.T
        eigenvectors *= torch.where(in_support, eigenvalues**-0.5, 0)
        return cls(covariance, sqrt, eigenvectors @ eigenvectors.T, null_basis)

    @property
    def rank(self) -> int:
        return self.null_basis.shape[0] - self.null_basis.shape[1]
