"""The power iteration's n-th iterate, from far fewer than n products.

`Aⁿ v` is a polynomial in A. Lanczos builds an orthonormal basis Q of `v, A v, A² v, ...`, in which A is a
small tridiagonal matrix T. `Q Tⁿ e₁` equals the iterate exactly with n + 1 basis vectors, and usually within
rounding error much earlier. It is not the eigenvector, so it also matches where n steps have not converged.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from steer_kernels.backends.base import Backend, Krylov, RowCachingBackend, split_evenly

type Stepper = Callable[[slice, Tensor, int], Krylov]
"""Maps (layers, their current basis, step count) to the result of that many more steps."""

# The tolerance on the next product's component outside the basis, in epsilons of the working dtype. It is
# divided by the step count, because slower convergence leaves a larger remaining error.
_CONVERGENCE_EPSILONS = 256
# A start near a smaller eigenvector appears converged until a few products amplify the dominant one.
_MIN_STEPS = 4
_TYPICAL_STEPS = 8  # on real activations
_MAX_GROUP_ELEMENTS = 2**20  # in one step's vectors, for one group of layers


def compute_power_iterate(
    backend: Backend,
    positive: Tensor,
    negative: Tensor,
    origin: Tensor,
    signs: Tensor,
    start: Tensor,
    skip: Tensor,
    steps: int,
    center: bool,
) -> Tensor:
    """Like `Backend.iterate_power`, but without the Gram matrix."""
    if not steps:
        return start
    powers, width = np.maximum(steps - 1 - skip.cpu().numpy().astype(int), 0), positive.shape[2]
    is_cached = isinstance(backend, RowCachingBackend) and backend.can_cache_rows(
        positive, negative, len(signs)
    )

    def solve_group(group: slice) -> Tensor:
        inputs = positive[group], negative[group], origin[group], start[group]
        if is_cached:
            advance: Stepper = partial(_advance_cached, backend, inputs, signs, center)
        else:
            advance = _build_streaming_stepper(backend, *inputs, signs, center)
        basis = start.new_empty(*inputs[3].shape[:2], 0, width)
        return _run_until_converged(advance, basis, powers[group], is_cached)

    groups = split_evenly(len(start), _MAX_GROUP_ELEMENTS // (len(signs) * width))
    result = torch.cat([solve_group(group) for group in groups])
    return torch.where(skip[..., None], start, result) if steps == 1 else result


def _advance_cached(
    backend: Any, inputs: Sequence[Tensor], signs: Tensor, center: bool, layers: slice, *arguments: Any
) -> Krylov:
    positive, negative, origin, start = (tensor[layers] for tensor in inputs)
    return backend.run_lanczos_steps(positive, negative, origin, signs, start, center, *arguments)


def _run_until_converged(advance: Stepper, basis: Tensor, powers: NDArray, is_batched: bool) -> Tensor:
    """Return the normalized `C Aⁿ v` [L, S, P] for each start v and its power n [L, S]. `basis` is empty.

    Each call of `advance` is followed by one read from the device. Converged layers at either end are
    dropped.
    """
    max_steps = min(int(powers.max()) + 1, basis.shape[3])
    layers, step_count = slice(0, len(basis)), min(_TYPICAL_STEPS if is_batched else _MIN_STEPS, max_steps)
    basis, images, entries = advance(layers, basis, step_count)
    result = torch.empty_like(images[:, :, :1])
    while True:
        completed = entries.shape[2]
        tolerance = _CONVERGENCE_EPSILONS * torch.finfo(basis.dtype).eps / max(completed, _TYPICAL_STEPS)
        weights, errors = _compute_tridiagonal_power(
            entries.nan_to_num(0, 0, 0).cpu().numpy(), powers[layers]
        )
        result[layers] = torch.from_numpy(weights).to(images)[:, :, None] @ images
        unconverged = np.flatnonzero(errors.max(1) >= tolerance)
        if completed == max_steps or not len(unconverged):
            return (result / torch.linalg.vector_norm(result, dim=3, keepdim=True))[:, :, 0]

        active = slice(int(unconverged[0]), int(unconverged[-1]) + 1)
        layers = slice(layers.start + active.start, layers.start + active.stop)
        # Convergence accelerates, so extrapolating the rate so far usually gives enough steps.
        estimated_steps = math.ceil(completed * math.log(tolerance) / math.log(min(errors.max(), 0.1)))
        step_count = (
            min(max(estimated_steps - completed, 1), 2 * completed, max_steps - completed)
            if is_batched
            else 1
        )
        basis, new_images, new_entries = advance(layers, basis[active], step_count)
        images, entries = (
            torch.cat([images[active], new_images], 2),
            torch.cat([entries[active], new_entries], 2),
        )


def _compute_tridiagonal_power(entries: NDArray, powers: NDArray) -> tuple[NDArray, NDArray]:
    """Return the normalized `Tⁿ e₁` [L, S, k], and the relative error [L, S] of its next product."""
    diagonal, subdiagonal = entries[..., 0], entries[..., 1]
    steps = np.arange(diagonal.shape[2])
    matrix = np.zeros((*diagonal.shape, len(steps)))
    matrix[..., steps, steps], matrix[..., steps[1:], steps[:-1]] = diagonal, subdiagonal[..., :-1]
    # NumPy's eigh starts its own thread pool, which would compete with torch's.
    values, vectors = (part.numpy() for part in torch.linalg.eigh(torch.from_numpy(matrix)))
    max_eigenvalue = np.maximum(values[..., -1:], 1e-300)
    growth = (np.maximum(values, 0) / max_eigenvalue) ** powers[..., None]
    weights = (vectors * (growth * vectors[:, :, 0])[:, :, None]).sum(3)
    weights /= np.maximum(np.linalg.norm(weights, axis=2, keepdims=True), 1e-300)
    return weights, np.abs(weights[..., -1]) * subdiagonal[..., -1] / max_eigenvalue[..., 0]


def _build_streaming_stepper(
    backend: Backend,
    positive: Tensor,
    negative: Tensor,
    origin: Tensor,
    start: Tensor,
    signs: Tensor,
    center: bool,
) -> Stepper:
    """Return a stepper that reads the input at every step."""
    mask = signs.abs()
    weights = signs / mask.sum(-1, keepdim=True)
    coefficients = torch.cat([start, signs.expand_as(start)], 1)
    first, total = backend.combine_rows(positive, negative, origin, coefficients).chunk(2, 1)
    start_norm = torch.linalg.vector_norm(first, dim=2, keepdim=True)

    def multiply_vectors(layers: slice, vectors: Tensor) -> tuple[Tensor, Tensor]:
        """Return C v, and A v scaled so that its square cannot overflow."""
        image, product = backend.multiply_scatter(
            positive[layers], negative[layers], origin[layers], mask, vectors
        )
        if center:
            mean = (image * weights).sum(-1, keepdim=True)
            image.addcmul_(mean, signs, value=-1)
            product.addcmul_(mean, total[layers], value=-1)
        return image, product.div_(start_norm[layers].square())

    def advance(layers: slice, basis: Tensor, step_count: int) -> Krylov:
        basis = basis if basis.shape[2] else (first / start_norm)[layers, :, None]
        images, entries = [], []
        for _ in range(step_count):
            image, product = multiply_vectors(layers, basis[:, :, -1].contiguous())
            components = product[:, :, None] @ basis.mT
            residual = product[:, :, None] - components @ basis
            residual -= (residual @ basis.mT) @ basis  # one pass of Gram-Schmidt loses orthogonality
            norm = torch.linalg.vector_norm(residual, dim=3, keepdim=True)
            basis = torch.cat([basis, residual / norm.clamp_min(1e-30)], 2)
            images.append(image)
            entries.append(torch.cat([components[..., -1:], norm], 3))
        return Krylov(basis, torch.stack(images, 2), torch.cat(entries, 2))

    return advance
