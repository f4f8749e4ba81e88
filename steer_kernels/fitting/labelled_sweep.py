"""`sweep` for labelled rows. A candidate's threshold comes from its training rows."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from steer_kernels.backends.precision import full_precision
from steer_kernels.fitting.duplicates import find_duplicate_rows
from steer_kernels.fitting.labelled import LabelledRows, LabelledSolver
from steer_kernels.fitting.planning import plan_solver
from steer_kernels.fitting.projections import compute_auroc, compute_masked_means, compute_two_sample_scores
from steer_kernels.fitting.recipes import Recipe
from steer_kernels.fitting.selection import Selection, select_candidate
from steer_kernels.fitting.split_masks import copy_to_host
from steer_kernels.fitting.splits import SplitPlan

_BATCH_ELEMENTS = 2**22  # layers × splits × (rows + width) per batch, which bounds the memory of permutations


def sweep_labelled(data: LabelledRows, recipes: Sequence[Recipe], splits: SplitPlan) -> Selection:
    sides, labels = data.sides, data.labels
    with full_precision(data.rows.device):
        if (row_ids := find_duplicate_rows([data.rows])) is not None:
            splits = replace(splits, texts=row_ids[:, None].tolist())
        folds = splits.select_held_out_texts(labels.tolist())
        held_out = np.array([np.bincount(block, minlength=len(labels)) > 0 for block in folds])
        split_count = len(held_out) * (1 + splits.permutations)
        plan = plan_solver(sides.positive, sides.negative, recipes, split_count, sides.backend)
        results = [
            _score_layer_group(LabelledSolver(data.rows[group], plan), recipes, splits, held_out, labels)
            for group in plan.layer_groups
        ]
    scores, null_effects, squares = map(np.concatenate, zip(*results, strict=True))
    sides.validate_finite(squares)

    scored = held_out.any(0)
    by_fold = np.stack([compute_two_sample_scores(scores[..., fold], labels[fold]) for fold in held_out], 2)
    pooled = scores[..., scored], labels[scored]
    table = np.concatenate([compute_two_sample_scores(*pooled), compute_auroc(*pooled)[..., None]], -1)
    methods = [recipe.method for recipe in recipes]
    return select_candidate(
        table, by_fold, null_effects, sides.layers, methods, splits.rank, int(scored.sum())
    )


def _score_layer_group(
    solver: LabelledSolver, recipes: Sequence[Recipe], splits: SplitPlan, held_out: NDArray, labels: NDArray
) -> tuple[NDArray, NDArray, NDArray]:
    """Return the rows' scores [L, methods, M], each permutation's largest effect, and the sum of squares."""
    layer_count, row_count, width = solver.rows.shape
    scored, null_effects = held_out.any(0), [np.empty((layer_count, 0))]
    batch_size = max(_BATCH_ELEMENTS // (layer_count * len(held_out) * (row_count + width)), 1)
    for shuffled in _iterate_permutations(labels, splits, held_out, batch_size):
        scores = _compute_held_out_scores(solver, recipes, held_out, shuffled)
        effects = compute_two_sample_scores(scores[..., scored], shuffled[:, scored])[..., 2]
        null_effects.append(np.where(np.isnan(effects), -np.inf, effects).max(1))
    scores = _compute_held_out_scores(solver, recipes, held_out, labels[None])[:, :, 0]
    return scores, np.hstack(null_effects), copy_to_host([solver.squares])[0]


def _compute_held_out_scores(
    solver: LabelledSolver, recipes: Sequence[Recipe], held_out: NDArray, labels: NDArray
) -> NDArray:
    """Return each row's signed distance [L, methods, B, M] from its fold's threshold, for `labels` [B, M]."""
    signs = np.where(labels, 1.0, -1.0)[:, None] * ~held_out
    directions = solver.compute_directions(recipes, signs.reshape(-1, held_out.shape[1]))
    (projections,) = copy_to_host([solver.project_rows(directions.flatten(1, 2))])
    projections = projections.reshape(len(projections), len(recipes), *signs.shape)
    with np.errstate(invalid="ignore"):
        positive_mean, negative_mean = compute_masked_means(projections, signs > 0, signs < 0)
        return ((projections - (positive_mean + negative_mean)[..., None] / 2) * held_out).sum(3)


def _iterate_permutations(
    labels: NDArray, splits: SplitPlan, held_out: NDArray, batch_size: int
) -> Iterator[NDArray]:
    """Yield permuted labels [B, M], which do not depend on `batch_size`. Every fold keeps both labels.

    Single-label groups exchange labels within their fold. The labels of a mixed group are swapped or kept.
    """
    if not splits.permutations:
        return
    group_ids = np.array(splits.compute_group_ids(len(labels), "texts"))
    generator = np.random.default_rng(splits.seed)
    _, first_rows, sizes = np.unique(group_ids, return_index=True, return_counts=True)
    is_mixed, group_labels = np.bincount(group_ids, labels) % sizes > 0, labels[first_rows]
    pools = [np.flatnonzero(part[first_rows] & ~is_mixed) for part in np.vstack([held_out, ~held_out.any(0)])]

    def draw_permutation() -> NDArray:
        swapped = is_mixed & (generator.random(len(first_rows)) < 0.5)
        for pool in pools:
            swapped[pool] = group_labels[pool] != generator.permutation(group_labels[pool])
        return labels ^ swapped[group_ids]

    for start in range(0, splits.permutations, batch_size):
        yield np.array([draw_permutation() for _ in range(min(batch_size, splits.permutations - start))])
