"""Fit one method on all pairs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from steer_kernels.backends.graphs import run_solver
from steer_kernels.fitting.labelled import LabelledRows, LabelledSolver
from steer_kernels.fitting.options import RecipeOptions
from steer_kernels.fitting.planning import SolverPlan, plan_solver
from steer_kernels.fitting.recipes import Recipe
from steer_kernels.fitting.reference import compute_noise_variance
from steer_kernels.fitting.sides import Sides, build_degenerate_error
from steer_kernels.fitting.split_masks import SplitMasks
from steer_kernels.options import accepts_options

_DEFAULT_OPTIONS = RecipeOptions()


@accepts_options(RecipeOptions)
def fit(
    positive: Tensor,
    negative: Tensor,
    method: str = "caa",
    *,
    layers: Sequence[int] | None = None,
    **keywords: Any,
) -> Tensor:
    """Fit the unit directions that separate matched activations.

    Args:
        positive: The activations with the trait, `[..., N, D]`, in any float dtype.
        negative: The matching activations without it, of the same shape and device.
        method: "caa", "pca" or "logistic".
        layers: The layer number of each entry of the first axis, for error messages.

    Returns:
        Unit directions `[..., D]` on the input's device, in fp32, or fp64 for fp64 input.

    Raises:
        InputError: The sides are mismatched or non-finite, or an option does not apply to `method`.
        DegenerateError: A direction is zero or non-finite.
        BackendError: The backend that is named cannot run on these tensors.

    Example:
        ```python
        directions = sk.fit(positive, negative, "logistic", standardize=True)
        ```
    """
    options = RecipeOptions(**keywords) if keywords else _DEFAULT_OPTIONS
    (recipe,) = options.build_recipes([method])
    sides = Sides.from_tensors(positive, negative, layers, options.backend)
    directions = fit_sides(sides, recipe)
    return directions if positive.ndim == 3 else directions.reshape(*sides.batch_shape, -1)


def fit_sides(data: Sides | LabelledRows, recipe: Recipe) -> Tensor:
    """Return unit directions [L, D], or raise DegenerateError for the first layer that has none."""
    directions, usable = try_fit(data, recipe)
    if not usable.all():
        sides = data.sides if isinstance(data, LabelledRows) else data
        raise build_degenerate_error(sides.format_location(usable.argmin()))
    return directions


def try_fit(data: Sides | LabelledRows, recipe: Recipe) -> tuple[Tensor, NDArray]:
    """Return unit directions [L, D], and a mask [L] of the layers that have a direction."""
    sides = data.sides if isinstance(data, LabelledRows) else data
    positive, negative = sides.positive, sides.negative
    plan = plan_solver(positive, negative, [recipe], 1, sides.backend)
    if isinstance(data, LabelledRows):
        output = run_solver(_solve_labelled, positive, negative, recipe, plan, data, capturable=False)
    elif recipe.method == "caa" and plan.backend is not None:
        output = run_solver(_solve_mean, positive, negative, plan, capturable=plan.capturable)
    else:
        masks = SplitMasks.for_all_pairs(positive, negative)
        output = run_solver(_solve_pairs, positive, negative, recipe, plan, masks, capturable=plan.capturable)
    directions, (norms, squares) = output
    assert directions is not None
    sides.validate_finite(squares)
    # The other solvers mark a zero direction with NaN themselves.
    is_mean = data is sides and recipe.method == "caa" and plan.backend is not None
    floor = np.sqrt(compute_noise_variance(squares, positive.shape[1])) if is_mean else 0
    return directions, (floor < norms) & (norms < np.inf)


def _solve_mean(positive: Tensor, negative: Tensor, plan: SolverPlan) -> tuple[Tensor, list[Tensor]]:
    assert plan.backend is not None
    return _normalize_groups([plan.backend.compute_mean(positive, negative)])


def _solve_pairs(
    positive: Tensor, negative: Tensor, recipe: Recipe, plan: SolverPlan, masks: SplitMasks
) -> tuple[Tensor, list[Tensor]]:
    def solve_group(layers: slice) -> tuple[Tensor, Tensor]:
        solver = plan.create_solver(positive[layers], negative[layers])
        return solver.compute_directions(recipe, masks), solver.squares

    return _normalize_groups([solve_group(layers) for layers in plan.layer_groups])


def _solve_labelled(
    _first_half: Tensor, _last_half: Tensor, recipe: Recipe, plan: SolverPlan, data: LabelledRows
) -> tuple[Tensor, list[Tensor]]:
    def solve_group(layers: slice) -> tuple[Tensor, Tensor]:
        solver = LabelledSolver(data.rows[layers], plan)
        return solver.compute_directions([recipe], np.where(data.labels, 1.0, -1.0)[None])[
            :, 0, 0
        ], solver.squares

    return _normalize_groups([solve_group(layers) for layers in plan.layer_groups])


def _normalize_groups(groups: Sequence[tuple[Tensor, Tensor]]) -> tuple[Tensor, list[Tensor]]:
    """Concatenate the layer groups' (vectors, squares). Return unit vectors, and [norms, squares]."""
    vectors, squares = groups[0] if len(groups) == 1 else map(torch.cat, zip(*groups, strict=True))
    norms = torch.linalg.vector_norm(vectors, dim=-1)
    return vectors / norms[:, None], [norms, squares]
