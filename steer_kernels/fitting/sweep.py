"""Score every layer and method on held-out pairs, and refit the best."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from steer_kernels.backends.base import get_working_dtype
from steer_kernels.backends.graphs import run_solver
from steer_kernels.errors import InputError
from steer_kernels.fitting.chained_pairs import select_separable_pairs
from steer_kernels.fitting.cross_validation import CrossValidation, HeldOutScores
from steer_kernels.fitting.duplicates import identify_pair_texts, sample_rows
from steer_kernels.fitting.fit import fit_sides
from steer_kernels.fitting.options import SweepOptions
from steer_kernels.fitting.planning import SolverPlan, plan_solver
from steer_kernels.fitting.recipes import Recipe
from steer_kernels.fitting.scoring import Score, score_sides
from steer_kernels.fitting.selection import Selection, select_candidate
from steer_kernels.fitting.sides import Sides, build_degenerate_error
from steer_kernels.fitting.splits import SplitPlan
from steer_kernels.options import accepts_options


@dataclass(frozen=True, eq=False)
class SweepResult(Selection):
    """The result of `sweep`. It also has `candidates`, `best`, `ties`, `p_value` and `held_out`.

    Attributes:
        direction: The unit direction `[D]` of the best layer and method, refitted on all pairs.
        refit: The scores of `direction` on all pairs.

    Example:
        ```python
        result = sk.sweep(positive, negative)
        print(result.candidates, result.best.layer, result.refit.margin)
        ```
    """

    direction: Tensor = field(repr=False)
    refit: Score[float]


def _parse_options(keywords: dict[str, Any]) -> tuple[list[Recipe], SplitPlan, str]:
    options = SweepOptions(**keywords)
    return options.build_recipes(options.methods), options.build_split_plan(), options.backend


_DEFAULT_OPTIONS = _parse_options({})


@accepts_options(SweepOptions)
def sweep(
    positive: Tensor, negative: Tensor, *, layers: Sequence[int] | None = None, **keywords: Any
) -> SweepResult:
    """Select the best layer and method on held-out pairs, and refit it on all pairs.

    The highest held-out accuracy wins, then the highest margin, then the earliest candidate. Pairs that have
    a text or a group in common stay on one side of every split.

    Args:
        positive: The activations with the trait, `[L, N, D]`, with at least four pairs.
        negative: The matching activations without it, of the same shape and device.
        layers: The layer number of each entry of the first axis. Default: 0 to L - 1.

    Returns:
        Every candidate's held-out scores, and the refitted direction of the best one.

    Raises:
        InputError: The sides are mismatched or non-finite, or there are too few pairs for the split.
        DegenerateError: No candidate has a direction.
        BackendError: The backend that is named cannot run on these tensors.

    Example:
        ```python
        result = sk.sweep(positive, negative, folds=5, permutations=199)
        print(result.best, result.p_value)
        ```
    """
    recipes, splits, backend = _parse_options(keywords) if keywords else _DEFAULT_OPTIONS
    sides = Sides.from_tensors(positive, negative, layers, backend)
    if positive.ndim != 3:
        raise InputError(f"a sweep takes sides of shape [layers, pairs, width], not {list(positive.shape)}")
    return sweep_sides(sides, recipes, splits)


def sweep_sides(sides: Sides, recipes: Sequence[Recipe], splits: SplitPlan) -> SweepResult:
    """`sweep` on validated input."""
    positive, negative, recipes = sides.positive, sides.negative, tuple(recipes)
    plan = plan_solver(
        positive, negative, recipes, (splits.folds or 1) * (1 + splits.permutations), sides.backend
    )
    validation, scores, vectors = _cross_validate(sides, recipes, splits, plan)
    sides.validate_finite(scores.squares)
    if separable := select_separable_pairs(validation.splits, positive.shape[1]):
        indices, splits = separable
        subset = replace(sides, positive=positive[:, indices], negative=negative[:, indices])
        return _refit_best_candidate(sides, recipes, sweep_sides(subset, recipes, splits))
    for layer in scores.imprecise.nonzero()[0].tolist():
        precise = _cross_validate_in_fp64(sides.select_layer(layer), recipes, validation)
        scores.pooled[layer], scores.by_split[layer], scores.null[layer] = precise[:3]

    fold_count = len(validation.held_out)
    selection = select_candidate(
        scores.pooled,
        scores.by_split[:, :, :fold_count],
        scores.null,
        sides.layers,
        [recipe.method for recipe in recipes],
        splits.rank,
        int(validation.scored_counts[:fold_count].sum()),
    )
    layer, method = divmod(selection.scores.winner, len(recipes))
    if vectors is None or scores.imprecise[layer]:
        return _refit_best_candidate(sides, recipes, selection)
    refit_scores = scores.by_split[layer, method, -1].tolist()
    if not math.isfinite(refit_scores[1]):
        raise build_degenerate_error(sides.format_location(layer))
    direction = vectors[layer, method] / scores.divisors[layer, method].item()
    return _build_result(selection, direction, refit_scores, positive.shape[1])


def _refit_best_candidate(sides: Sides, recipes: Sequence[Recipe], selection: Selection) -> SweepResult:
    layer, method = divmod(selection.scores.winner, len(recipes))
    (direction,) = fit_sides(sides.select_layer(layer), recipes[method])
    refit_scores = score_sides(sides.select_layer(layer), direction[None])[:, 0].tolist()
    return _build_result(selection, direction, refit_scores, sides.positive.shape[1])


def _build_result(
    selection: Selection, direction: Tensor, refit_scores: list[float], pair_count: int
) -> SweepResult:
    accuracy, margin, effect = refit_scores
    refit = Score(round(accuracy * pair_count) / pair_count, margin, effect)
    return SweepResult.from_selection(selection, direction=direction, refit=refit)


def _cross_validate(
    sides: Sides, recipes: tuple[Recipe, ...], splits: SplitPlan, plan: SolverPlan
) -> tuple[CrossValidation, HeldOutScores, Tensor | None]:
    """Return the splits that were used, their scores, and the refitted vectors if they were computed."""
    positive, negative = sides.positive, sides.negative
    # Refitting every candidate with the folds saves a GPU a second pass. A compute-bound backend
    # is faster if it refits only the best candidate afterwards.
    refit = not plan.streams and (not positive.is_cpu or sides.backend == "triton" or len(positive) < 4)
    capturable = plan.capturable and not splits.permutations
    layout = positive.shape[1], refit, positive.device, get_working_dtype(positive, negative)
    sample = None
    if capturable:
        # Most inputs have no duplicates, so assume none. The sample that checks this arrives with the scores.
        with suppress(InputError):  # an invalid split is reported below
            validation = CrossValidation.from_plan(splits, *layout)
            vectors, (sample, *outputs) = run_solver(
                _solve_and_sample, positive, negative, recipes, plan, validation, capturable=True
            )
    texts = identify_pair_texts(positive, negative, sample)
    if sample is None or texts is not None:
        validation = CrossValidation.from_plan(replace(splits, texts=texts) if texts else splits, *layout)
        vectors, outputs = run_solver(
            _solve, positive, negative, recipes, plan, validation, capturable=capturable
        )
    return validation, validation.summarize_scores(outputs), vectors


def _solve(
    positive: Tensor,
    negative: Tensor,
    recipes: Sequence[Recipe],
    plan: SolverPlan,
    validation: CrossValidation,
) -> tuple[Tensor | None, list[Tensor]]:
    training_count = None if validation.refit else int((~validation.held_out.all(0)).nonzero()[0][-1]) + 1
    groups = [
        validation.enqueue_scores(
            plan.create_solver(positive[layers], negative[layers], training_count), recipes
        )
        for layers in plan.layer_groups
    ]
    if len(groups) == 1:
        return groups[0]
    vectors, outputs = zip(*groups, strict=True)
    merged = [torch.cat(parts) for parts in zip(*outputs, strict=True)]
    return torch.cat(vectors) if validation.refit else None, merged


def _solve_and_sample(
    positive: Tensor, negative: Tensor, *arguments: Any
) -> tuple[Tensor | None, list[Tensor]]:
    vectors, outputs = _solve(positive, negative, *arguments)
    return vectors, [sample_rows([positive, negative]), *outputs]


def _cross_validate_in_fp64(
    layer: Sides, recipes: tuple[Recipe, ...], validation: CrossValidation
) -> HeldOutScores:
    """Score one layer again in fp64, which keeps the pairs that fp32 loses beside a far larger mean."""
    device = layer.positive.device if layer.positive.is_cuda else torch.device("cpu")  # MPS has no fp64
    positive, negative = layer.positive.to(device).double(), layer.negative.to(device).double()
    equal_pairs = (positive == negative).all(-1)[0].nonzero()[:, 0].tolist()
    splits = validation.splits
    precise = CrossValidation.from_plan(
        splits, positive.shape[1], validation.refit, device, torch.float64, equal_pairs
    )
    plan = plan_solver(
        positive, negative, recipes, len(precise.held_out) * (1 + splits.permutations), "torch"
    )
    _, outputs = run_solver(_solve, positive, negative, recipes, plan, precise, capturable=False)
    return precise.summarize_scores(outputs)
