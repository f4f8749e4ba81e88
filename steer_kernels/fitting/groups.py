"""Group pairs or texts, by the user's `groups` and by the texts that they have in common."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from steer_kernels.errors import InputError

type TextIds = Sequence[Sequence[Hashable]]
"""Two ids per pair, or one id per labelled text. Equal ids mean the same text."""


def parse_group_ids(groups: Any, count: int, unit: str) -> list[int]:
    """Return each item's group id, in order of first appearance. A missing value is its own group."""
    if groups is None:
        return list(range(count))
    names = [name.tolist() if hasattr(name, "tolist") else name for name in groups]
    if len(names) != count:
        raise InputError(f"groups names {len(names)} {unit}, but there are {count}; pass one entry for each")
    if not all(isinstance(name, Hashable) for name in names):
        raise InputError(f"groups must hold one name or number for each of the {unit}")
    missing = [name is None or (not isinstance(name, str) and str(name) in ("nan", "<NA>")) for name in names]
    return _renumber_groups(
        object() if is_missing else name for name, is_missing in zip(names, missing, strict=True)
    )


def merge_duplicate_pairs(groups: list[int], texts: TextIds) -> list[int]:
    """Merge the groups that contain the same pair, in either order."""
    return _merge_groups(groups, [[frozenset(sides)] for sides in texts])


def merge_shared_texts(groups: list[int], texts: TextIds) -> list[int]:
    """Merge the groups whose pairs have a common text, unless that is a baseline in most pairs.

    A pair with identical sides does not contribute to a direction, so it merges nothing.
    """
    use_counts = Counter(text for sides in texts for text in set(sides))
    contrasts = [sides if len(set(sides)) > 1 else () for sides in texts]
    return _merge_groups(
        groups, [[text for text in sides if 2 * use_counts[text] <= len(texts)] for sides in contrasts]
    )


def _merge_groups(groups: list[int], keys: TextIds) -> list[int]:
    parents = list(range(len(groups)))

    def find_root(group: int) -> int:
        while parents[group] != group:
            parents[group] = parents[parents[group]]
            group = parents[group]
        return group

    group_by_key: dict[Hashable, int] = {}
    for group, item_keys in zip(groups, keys, strict=True):
        for key in item_keys:
            parents[find_root(group)] = find_root(group_by_key.setdefault(key, group))
    return _renumber_groups(map(find_root, groups))


def _renumber_groups(names: Iterable[Hashable]) -> list[int]:
    ids: dict[Hashable, int] = {}
    return [ids.setdefault(name, len(ids)) for name in names]
