"""Split pairs or labelled texts into training and held-out sets. This module imports no torch."""

import math
import random
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, pairwise

from steer_kernels.errors import InputError
from steer_kernels.fitting import groups as grouping

HOLDOUT = 0.2
MAX_PERMUTATIONS = 100_000


@dataclass(frozen=True)
class SplitPlan:
    """The values of `SplitOptions`, which validates them, and `texts`, which identifies repeated texts."""

    holdout: float | None = None  # HOLDOUT, unless there are folds
    folds: int | None = None
    shuffle: bool = False
    seed: int = 0
    groups: Sequence[Hashable] | None = None
    permutations: int = 0
    rank: str = "accuracy"
    texts: grouping.TextIds | None = None

    def compute_group_ids(self, count: int, unit: str = "pairs") -> list[int]:
        """Return each pair's or text's group id, from 0. No split or permutation separates a group."""
        groups = grouping.parse_group_ids(self.groups, count, unit)
        if self.texts is None:
            return groups
        groups = grouping.merge_duplicate_pairs(groups, self.texts)
        if not self.is_chained(count):
            return grouping.merge_shared_texts(groups, self.texts)
        if self.permutations:
            raise InputError(
                "most of these pairs are chained together by the texts that they share, so a permutation "
                "test cannot tell a trait from those texts; use each text in one pair"
            )
        return groups

    def is_chained(self, count: int) -> bool:
        """Return whether shared texts join so many pairs that the resulting groups cannot fill the splits."""
        if self.texts is None:
            return False
        groups = grouping.merge_duplicate_pairs(
            grouping.parse_group_ids(self.groups, count, "pairs"), self.texts
        )
        merged_groups = grouping.merge_shared_texts(groups, self.texts)
        sizes = Counter(merged_groups).values()
        return merged_groups != groups and (len(sizes) < (self.folds or 2) or 2 * max(sizes) > count)

    @property
    def identical_pairs(self) -> list[int]:
        return [pair for pair, sides in enumerate(self.texts or ()) if len(set(sides)) == 1]

    def validate_counts(self, count: int, labels: Sequence[bool] | None) -> None:
        """Raise if `count` pairs, or texts with `labels`, are too few for this plan. It needs no model."""
        if labels is None:
            self.select_held_out_pairs(count)
        else:
            self.select_held_out_texts(labels)

    def select_held_out_pairs(self, pair_count: int) -> list[list[int]]:
        """Return each fold's held-out pairs, as consecutive blocks of groups. Raise for too few."""
        if pair_count < 4:
            raise InputError("optimization requires at least four contrastive pairs")
        groups = self._collect_groups(pair_count, "pairs")
        if self.compute_cut_indices(pair_count)[0] < 1:
            raise InputError(
                f"a holdout of {self.holdout} leaves none of {pair_count} pairs to train on; lower it"
            )
        held_out = self._partition_groups(groups)[0 if self.folds else 1 :]
        self._validate_scorable([pair for block in held_out for pair in block], pair_count)
        return held_out

    def select_held_out_texts(self, labels: Sequence[bool]) -> list[list[int]]:
        """Like `select_held_out_pairs`, but stratified by positive, negative and mixed groups."""
        strata: dict[frozenset[bool], list[list[int]]] = {}
        for group in self._collect_groups(len(labels), "texts"):
            strata.setdefault(frozenset(labels[text] for text in group), []).append(group)
        blocks = [
            sorted(chain(*parts)) for parts in zip(*map(self._partition_groups, strata.values()), strict=True)
        ]
        if any(len({labels[text] for text in block}) < 2 for block in blocks):
            raise InputError(
                f"{self._error_prefix} {len(blocks)} different texts or groups with each label; there are "
                f"{sum(labels)} positive and {len(labels) - sum(labels)} negative texts"
            )
        held_out = blocks[0 if self.folds else 1 :]
        if min(Counter(labels[text] for block in held_out for text in block).values()) < 2:
            self._reject_effect_options("texts with each label; add texts")
        return held_out

    def _collect_groups(self, count: int, unit: str) -> list[list[int]]:
        """Return the indices in each group, with the groups in the order in which they are split."""
        members: dict[int, list[int]] = {}
        for index, number in enumerate(self.compute_group_ids(count, unit)):
            members.setdefault(number, []).append(index)
        groups = list(members.values())
        if len(groups) < (self.folds or 2):
            unit = "groups" if self.groups is not None else f"different {unit}" if self.texts else unit
            raise InputError(f"{self._error_prefix} {self.folds or 2} {unit}, not {len(groups)}")
        if self.shuffle:
            random.Random(self.seed).shuffle(groups)
        return groups

    @property
    def _error_prefix(self) -> str:
        return f"{self.folds} folds need at least" if self.folds else "a holdout needs at least"

    def compute_cut_indices(self, count: int) -> list[int]:
        """Return the target number of items before each boundary."""
        if self.folds:
            return [count * fold // self.folds for fold in range(1, self.folds)]
        return [math.floor(round((1 - (self.holdout or HOLDOUT)) * count, 6))]

    def _partition_groups(self, groups: list[list[int]]) -> list[list[int]]:
        """Return the folds, or the training and held-out blocks. Too few groups leave a block empty."""
        sizes = [len(group) for group in groups]
        targets = self.compute_cut_indices(sum(sizes))
        boundaries = (
            _find_boundaries(sizes, targets) if len(groups) > len(targets) else range(len(targets) + 2)
        )
        return [sorted(chain(*groups[start:end])) for start, end in pairwise(boundaries)]

    def _validate_scorable(self, held_out: list[int], pair_count: int) -> None:
        identical = set(self.identical_pairs)
        if (
            identical >= set(held_out) and len(identical) < pair_count
        ):  # if all are, training raises DegenerateError
            raise InputError(
                f"every held-out pair, such as pair {held_out[0] + 1}, has the same text on both sides, so "
                "nothing can be scored; remove those pairs"
            )
        distinct = {frozenset(self.texts[pair]) for pair in held_out} if self.texts else held_out
        if len(distinct) < 2:
            self._reject_effect_options("pairs that differ; add pairs")

    def _reject_effect_options(self, requirement: str) -> None:
        if self.permutations or self.rank == "effect":
            feature = "a permutation test" if self.permutations else "ranking by effect"
            raise InputError(f"{feature} needs at least two held-out {requirement} or use folds")


def _find_boundaries(sizes: list[int], targets: list[int]) -> list[int]:
    """Return the group boundaries nearest to the `targets`, such that no block is empty."""
    offsets = [0, *accumulate(sizes)]
    boundaries = [0]
    for index, target in enumerate(targets):
        boundary, last = boundaries[-1] + 1, len(sizes) - (len(targets) - index)
        while boundary < last and abs(offsets[boundary + 1] - target) < abs(offsets[boundary] - target):
            boundary += 1
        boundaries.append(boundary)
    return [*boundaries, len(sizes)]
