"""A split without leakage for pairs that shared texts chain together. This module imports no torch."""

import random
from bisect import bisect_right
from collections.abc import Hashable
from dataclasses import replace

from steer_kernels.errors import InputError
from steer_kernels.fitting.splits import SplitPlan


def select_separable_pairs(splits: SplitPlan, pair_count: int) -> tuple[list[int], SplitPlan] | None:
    """Return a subset of the pairs and its plan, in which no text or group occurs in two folds.

    Return None unless the pairs are chained, in which case no partition of all of them has that property.
    So the texts are partitioned instead, and a pair whose texts fall in different folds is left out.
    """
    if splits.texts is None or not splits.is_chained(pair_count):
        return None
    groups = splits.compute_group_ids(pair_count)
    keys = {
        index: {("group", groups[index]), *sides}
        for index, sides in enumerate(splits.texts)
        if len(set(sides)) > 1
    }
    order, generator = list(keys), random.Random(splits.seed)
    if splits.shuffle:
        generator.shuffle(order)

    # Pairs that have no key in common are cut into folds by the ordinary rule.
    disjoint: list[int] = []
    used: set[Hashable] = set()
    for index in order:
        if used.isdisjoint(keys[index]):
            disjoint.append(index)
            used |= keys[index]
    boundaries = [max(cut, 1) for cut in splits.compute_cut_indices(len(disjoint))]
    fold_by_key = {
        key: bisect_right(boundaries, rank) for rank, index in enumerate(disjoint) for key in keys[index]
    }

    # Every other pair has a key in common with one of those. A random order balances the folds.
    fold_by_pair = {}
    for index in generator.sample(order, len(order)):
        fold, *other_folds = {fold_by_key[key] for key in keys[index] if key in fold_by_key}
        if not other_folds:
            fold_by_pair[index] = fold
            fold_by_key |= dict.fromkeys(keys[index], fold)
    if len(disjoint) <= len(boundaries) or len(fold_by_pair) < 4:
        remedy = f", or pass folds={len(disjoint)}" if 2 <= len(disjoint) < (splits.folds or 0) else ""
        raise InputError(
            f"these pairs reuse their texts, and only {len(disjoint)} have none in common, which is too few "
            f"for {f'folds={splits.folds}' if splits.folds else 'a holdout'}; add new texts{remedy}"
        )
    indices = sorted(fold_by_pair, key=lambda index: (fold_by_pair[index], index))
    return indices, replace(splits, groups=[fold_by_pair[i] for i in indices], shuffle=False, texts=None)
