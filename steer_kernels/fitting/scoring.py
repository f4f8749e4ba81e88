"""Accuracy, margin and effect."""

from dataclasses import dataclass
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from steer_kernels.backends import registry
from steer_kernels.backends.base import get_working_dtype
from steer_kernels.backends.precision import full_precision
from steer_kernels.errors import InputError
from steer_kernels.fitting.sides import Sides
from steer_kernels.fitting.split_masks import copy_to_host


@dataclass(frozen=True)
class Score[Number: (Tensor, float)]:
    """The scores of a direction v, from `s = (positive - negative) · v` for each pair.

    Attributes:
        accuracy: The fraction of pairs with `s > 0`.
        margin: The mean of s, in the units of the activations.
        effect: The margin over the sample standard deviation of s. It is NaN for one pair.

    Example:
        ```python
        print(sk.score(positive, negative, direction).accuracy)
        ```
    """

    accuracy: Number
    margin: Number
    effect: Number


def compute_effect(margin: Any, deviation: Any, count: Any) -> Any:
    """Return the effect of `count` scores from their mean and the norm of their deviations from it."""
    return margin / (deviation / (count - 1) ** 0.5)


def score(positive: Tensor, negative: Tensor, direction: Tensor, *, backend: str = "auto") -> Score[Tensor]:
    """Measure how well a direction separates matched activations.

    Args:
        positive: The activations with the trait, `[..., N, D]`.
        negative: The matching activations without it, of the same shape and device.
        direction: The direction, which broadcasts to `[..., D]`. It is not normalized.
        backend: "auto", "reference", "torch", "native" or "triton".

    Returns:
        The accuracy, margin and effect, each a tensor `[...]`.

    Raises:
        InputError: The shapes do not match, or an input is non-finite.
        BackendError: The backend that is named cannot run on these tensors.

    Example:
        ```python
        scores = sk.score(test_positive, test_negative, sk.fit(positive, negative))
        ```
    """
    sides = Sides.from_tensors(positive, negative, None, backend)
    if not isinstance(direction, Tensor):
        raise InputError(f"direction must be a torch tensor, not {type(direction).__name__}")
    shape, expected = list(direction.shape), [*sides.batch_shape, positive.shape[-1]]
    broadcasts = all(size in (1, full) for size, full in zip(shape[::-1], expected[::-1], strict=False))
    if not broadcasts or len(shape) > len(expected) or shape[-1:] != expected[-1:]:
        raise InputError(f"direction must broadcast to {expected}, got shape {shape}")
    scores = score_sides(sides, direction.expand(expected).reshape(-1, expected[-1]))
    return Score(*scores.reshape(3, *sides.batch_shape))


def score_sides(sides: Sides, directions: Tensor) -> Tensor:
    """Return the accuracy, margin and effect [3, L] of `directions` [L, D]."""
    pair_count = sides.positive.shape[1]
    with full_precision(sides.positive.device):
        pair_scores = _project_parts(sides, directions, parts=1)[:, 0]
        margin = pair_scores.mean(1)
        deviation = torch.linalg.vector_norm(pair_scores - margin[:, None], dim=1)
        accuracy = (pair_scores > 0).sum(1, dtype=pair_scores.dtype) / pair_count
        scores = torch.stack([accuracy, margin, compute_effect(margin, deviation, pair_count)])
        margins = margin.cpu()
    if not margins.isfinite().all() and not directions.isfinite().all():
        raise InputError("the direction is non-finite")
    sides.validate_finite(margins.numpy())
    return scores


def project_sides(sides: Sides, directions: Tensor) -> tuple[NDArray, NDArray]:
    """Return each side's projections [L, N] on `directions` [L, D], with an accurate difference."""
    with full_precision(sides.positive.device):
        (products,) = copy_to_host([_project_parts(sides, directions, parts=2)])
    sides.validate_finite(abs(products).max((1, 2)))
    differences, midpoints = products.swapaxes(0, 1)
    return midpoints + differences / 2, midpoints - differences / 2


def _project_parts(sides: Sides, directions: Tensor, parts: int) -> Tensor:
    """Return the projections [L, parts, N] of the differences, then of the midpoints."""
    positive, negative = sides.positive, sides.negative
    layer_count, pair_count, width = positive.shape
    backend = registry.load_backend("torch" if sides.backend == "reference" else sides.backend)
    vectors = directions.to(positive.device, get_working_dtype(positive, negative))[:, None]
    products = backend.project_rows(
        positive, negative, vectors.new_zeros(layer_count, 2, width), vectors, parts
    )
    return products.reshape(layer_count, parts, -1)[..., :pair_count]
