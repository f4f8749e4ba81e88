"""The causal inner product of one space, on fp64 tensors."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from steer_kernels.errors import InputError
from steer_kernels.geometry.covariance import Spectrum
from steer_kernels.models.head import PathToHead
from steer_kernels.values.vector import Space


def compute_dot(x: Tensor, y: Tensor) -> Tensor:
    """Contract the last dimension. `einsum` broadcasts [N, 1, D] with [M, D] without an [N, M, D] array."""
    return torch.einsum("...d,...d->...", x, y)


@dataclass(frozen=True, eq=False)
class Metric:
    """`tolerance` is the fraction of a direction's norm that can be rounding error in the input's dtype."""

    spectrum: Spectrum
    space: Space
    path: PathToHead | None  # None outside the residual space
    tolerance: float

    def whiten(self, directions: Tensor) -> Tensor:
        root = self.spectrum.inverse_sqrt if self.space == "unembedding" else self.spectrum.sqrt
        return (self.path(directions) if self.path else directions) @ root

    def whiten_to_unit_norm(self, directions: Tensor) -> Tensor:
        self.validate_nonzero(directions)
        whitened = self.whiten(directions)
        return whitened / whitened.norm(dim=-1, keepdim=True)

    def project_out(self, directions: Tensor, basis: Tensor) -> Tensor:
        """Remove from `directions` [..., D] their component in the span of full-rank `basis` [..., K, D]."""
        u, whitened_basis = self.whiten(directions), self.whiten(basis)
        if basis.shape[-2] == 1:  # a batch of one-column QRs would cost more than the whitening
            v = whitened_basis[..., 0, :]
            return directions - (compute_dot(u, v) / compute_dot(v, v)).unsqueeze(-1) * basis[..., 0, :]
        q, r = torch.linalg.qr(whitened_basis.mT)
        orthonormal = torch.linalg.solve_triangular(r.mT, basis, upper=False)
        coefficients = torch.einsum("...d,...dk->...k", u, q)
        return directions - torch.einsum("...k,...kd->...d", coefficients, orthonormal)

    def orthogonalize(self, rows: Tensor) -> Tensor:
        """Apply Gram-Schmidt to full-rank `rows` [..., K, D]. A QR gives stable coefficients."""
        r = torch.linalg.qr(self.whiten(rows).mT).R
        coefficients = r.mT / r.diagonal(dim1=-2, dim2=-1).unsqueeze(-2)
        return torch.linalg.solve_triangular(coefficients, rows, upper=False, unitriangular=True)

    def has_negligible_row(self, directions: Tensor, reference_norms: Tensor) -> bool:
        """Return whether a direction's component in Σ's support is rounding error at its reference norm."""
        norms = self._project_to_support(directions).norm(dim=-1)
        return bool((norms <= self.tolerance * reference_norms).any())

    def validate_nonzero(self, directions: Tensor) -> None:
        norms = directions.norm(dim=-1)
        if (norms == 0).any():
            raise InputError("a direction is a zero vector; remove it from the arguments")
        if self.has_negligible_row(directions, norms):
            raise InputError(
                "a direction is zero under the causal product: the final norm removes it, or the covariance "
                f"(rank {self.spectrum.rank} of {len(self.spectrum.covariance)}) has no variance along it"
            )

    def validate_independent(self, rows: Tensor, traits: Sequence[str | None]) -> None:
        """Test the rank of `rows` [..., K, D] before whitening, where the rounding error is isotropic.

        `traits` names the rows in the error, if it has K entries.
        """
        self.validate_nonzero(rows)
        if (row_count := rows.shape[-2]) == 1:
            return
        supported = self._project_to_support(rows / rows.norm(dim=-1, keepdim=True)).detach()
        residuals = torch.linalg.qr(supported.mT, mode="r").R.diagonal(dim1=-2, dim2=-1).abs()
        is_dependent = pad(residuals, (0, row_count - residuals.shape[-1])) <= self.tolerance
        if is_dependent.any():
            index = int(is_dependent.nonzero()[:, -1].min())
            name = repr(traits[index]) if len(traits) == row_count and traits[index] else f"row {index}"
            raise InputError(f"the directions are linearly dependent: {name} is in the span of earlier ones")

    def _project_to_support(self, directions: Tensor) -> Tensor:
        """Return the component in Σ's support, at the scale of the input."""
        if self.path:
            directions = self.path(directions) / self.path.typical_gain
        return directions - directions @ self.spectrum.null_basis @ self.spectrum.null_basis.T
