"""Score every candidate on held-out pairs, with all splits solved at once. Only sums reach the host."""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from steer_kernels.fitting.groups import parse_group_ids
from steer_kernels.fitting.recipes import Recipe
from steer_kernels.fitting.scoring import compute_effect
from steer_kernels.fitting.solver import Solver
from steer_kernels.fitting.split_masks import SplitMasks, copy_to_device
from steer_kernels.fitting.splits import SplitPlan

_BATCH_ELEMENTS = (
    2**20
)  # layers × splits × pairs solved at once, which bounds the memory of a permutation test
# A difference is rebuilt from its centered value and the mean, and loses digits if the mean is far larger.
# These are squared norms, in units of the mean's rounding error. Below the first, a pair's sign is
# uncertain; with most pairs below the second, the scores keep fewer than four digits.
_SIGN_THRESHOLD, _PRECISION_THRESHOLD = 2**13, 2**17


class HeldOutScores(NamedTuple):
    """Scores of L layers, on the host. A failed candidate's scores are not finite."""

    pooled: NDArray  # [L, methods, 3]: accuracy, margin and effect on all held-out pairs
    by_split: NDArray  # [L, methods, splits, 3]: the same for each fold, and then for the refit if any
    null: NDArray  # [L, permutations]: the largest held-out effect of each
    divisors: NDArray  # [L, methods]: the signed norm of each refitted vector
    squares: NDArray  # [L]
    imprecise: NDArray  # [L]: whether rounding may have changed a score or caused a failure


@dataclass(frozen=True, eq=False)
class CrossValidation:
    """The splits of N pairs on one device. It is independent of the activations, so it is cached."""

    splits: SplitPlan
    held_out: NDArray  # [F, N]: 1 for each fold's held-out pairs
    refit: bool  # whether a last split trains, and is scored, on all pairs
    masks: SplitMasks
    scored_counts: NDArray  # [splits]
    distinct_pairs: NDArray | slice  # indexes the pairs whose sides differ

    @classmethod
    def from_plan(
        cls,
        splits: SplitPlan,
        pair_count: int,
        refit: bool,
        device: torch.device,
        dtype: torch.dtype,
        equal_pairs: Sequence[int] | None = None,
    ) -> "CrossValidation":
        """`equal_pairs` have identical sides, and score zero despite rounding. By default, the plan's."""
        groups = (
            splits.groups
            if splits.groups is None
            else tuple(parse_group_ids(splits.groups, pair_count, "pairs"))
        )
        if splits.groups is not None or splits.texts is not None:
            splits = replace(splits, groups=groups, texts=splits.texts and tuple(splits.texts))
        equal_pairs = tuple(splits.identical_pairs if equal_pairs is None else equal_pairs)
        return _build_cross_validation(
            splits, pair_count, refit, device, dtype, equal_pairs, threading.get_ident()
        )

    def enqueue_scores(self, solver: Solver, recipes: Sequence[Recipe]) -> tuple[Tensor | None, list[Tensor]]:
        """Return the refitted vectors [L, methods, D] if any, and the tensors for `summarize_scores`."""
        projections, scales, vectors = solver.solve(recipes, self.masks, self.refit)
        norms = scales[:, :, -1, 0] if vectors is None else torch.linalg.vector_norm(vectors, dim=-1)
        outputs = [*_sum_scores(projections, self.masks), norms, scales, solver.squares]
        outputs += solver.compute_norm_terms()
        null_effects = list(self._compute_null_effects(solver, recipes))
        return vectors, [*outputs, torch.cat(null_effects, 1)] if null_effects else outputs

    @np.errstate(all="ignore")
    def summarize_scores(self, outputs: Sequence[NDArray]) -> HeldOutScores:
        """Compute the scores from the outputs of `enqueue_scores`, once they are on the host."""
        correct, totals, deviations, norms, scales, squares, excess, mean_square, *null = outputs
        counts, fold_count = self.scored_counts, len(self.held_out)
        by_split = np.empty((*totals.shape, 3))
        by_split[..., 0], by_split[..., 1] = correct / counts, totals / counts
        by_split[..., 2] = compute_effect(by_split[..., 1], deviations, counts)
        pooled = by_split[:, :, 0]
        if fold_count > 1:
            accuracy = correct[..., :fold_count].sum(-1) / counts[:fold_count].sum()
            margin_and_effect = _pool_folds(
                totals[..., :fold_count], deviations[..., :fold_count], counts[:fold_count]
            )
            pooled = np.stack([accuracy, *margin_and_effect], -1)

        rounding = torch.finfo(self.masks.signs.dtype).eps * mean_square[:, 0]
        squared_norms = (excess + mean_square)[:, 0, self.distinct_pairs]
        imprecise = ~np.isfinite(totals).all((1, 2)) & (rounding[:, 0] > 0)
        if (is_small := squared_norms < _PRECISION_THRESHOLD * rounding).any():
            imprecise |= (squared_norms < _SIGN_THRESHOLD * rounding).any(1)
            imprecise |= 2 * is_small.sum(1) > squared_norms.shape[1]
        null_effects = null[0] if null else np.empty((len(squares), 0))
        return HeldOutScores(
            pooled, by_split, null_effects, np.copysign(norms, scales[:, :, -1, 0]), squares, imprecise
        )

    def _compute_null_effects(self, solver: Solver, recipes: Sequence[Recipe]) -> Iterator[Tensor]:
        """Yield [L, B] for each batch of permutations. The permutations do not depend on the batch size."""
        if not (permutations := self.splits.permutations):
            return
        held_out, device, dtype = self.held_out, solver.squares.device, solver.squares.dtype
        (fold_count, pair_count), generator = held_out.shape, np.random.default_rng(self.splits.seed)
        group_indices = self.splits.compute_group_ids(pair_count)
        batch_size = max(_BATCH_ELEMENTS // (len(solver.squares) * held_out.size), 1)
        (counts,) = copy_to_device([held_out.sum(1)], device, dtype)
        for start in range(0, permutations, batch_size):
            draws = generator.random((min(batch_size, permutations - start), 1, max(group_indices) + 1))
            swaps = np.where(draws < 0.5, -1.0, 1.0)[..., group_indices]
            signs, scored = ((swaps * mask).reshape(-1, pair_count) for mask in (1 - held_out, held_out))
            masks = SplitMasks.from_signs(signs, scored, (), device, dtype)
            _, totals, deviations = _sum_scores(solver.solve(recipes, masks, False).projections, masks)
            totals, deviations = (x.unflatten(2, (-1, fold_count)) for x in (totals, deviations))
            _, effects = _pool_folds(totals, deviations, counts)
            yield effects.masked_fill_(effects.isnan(), -torch.inf).amax(1)


@lru_cache(16)
def _build_cross_validation(
    splits: SplitPlan,
    pair_count: int,
    refit: bool,
    device: torch.device,
    dtype: torch.dtype,
    equal_pairs: tuple[int, ...],
    thread_id: int,  # part of the key, because another thread's stream would not wait for the upload
) -> CrossValidation:
    held_out = np.array(
        [np.bincount(fold, minlength=pair_count) for fold in splits.select_held_out_pairs(pair_count)]
    )
    all_pairs = np.ones_like(held_out[: int(refit)])
    training, scored = np.concatenate([1 - held_out, all_pairs]), np.concatenate([held_out, all_pairs])
    masks = SplitMasks.from_signs(training, scored, equal_pairs, device, dtype)
    distinct = np.delete(np.arange(pair_count), equal_pairs) if equal_pairs else slice(pair_count)
    return CrossValidation(splits, held_out, refit, masks, scored.sum(1), distinct)


def _sum_scores(projections: Tensor, masks: SplitMasks) -> tuple[Tensor, Tensor, Tensor]:
    """Return the number of correct pairs, the total score and the deviations' norm, each [L, methods, S]."""
    terms = projections.new_empty((2, *projections.shape))
    torch.gt(projections, masks.thresholds, out=terms[0])
    scores = torch.mul(projections, masks.scored, out=terms[1])
    correct, totals = terms.sum(-1)
    deviations = scores.addcmul_(totals[..., None], masks.scored_weights, value=-1)
    return correct, totals, torch.linalg.vector_norm(deviations, dim=-1)


def _pool_folds(totals: Any, deviations: Any, counts: Any) -> tuple[Any, Any]:
    """Return the margin and effect of all folds together, from their sums [..., F] as arrays or tensors."""
    margin = totals.sum(-1) / counts.sum()
    squares = deviations**2 + counts * (totals / counts - margin[..., None]) ** 2
    return margin, compute_effect(margin, squares.sum(-1) ** 0.5, counts.sum())
