"""Common prefixes. This module imports no torch, so that commands which only read files can use it."""

from collections.abc import Sequence
from itertools import compress, count
from operator import ne


def count_common_prefix(first: Sequence[object], second: Sequence[object]) -> int:
    """Return the number of leading items (token ids or characters) that two sequences have in common."""
    return next(compress(count(), map(ne, first, second)), min(len(first), len(second)))
