"""Label values: their canonical form, and which label marks the texts with the trait."""

import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from typing import Any

from steer_kernels.datasets.cells import format_values, is_blank, is_number, require_string
from steer_kernels.datasets.schema import LABELS_AS_TEXTS
from steer_kernels.errors import InputError
from steer_kernels.storage.reading import truncate_repr
from steer_kernels.values.pairs import Text

_SYNONYMS = {
    **dict.fromkeys(("true", "yes", "positive", "pos"), "1"),
    **dict.fromkeys(("false", "no", "negative", "neg"), "0"),
}
_BINARY_LABELS = {frozenset(pair): pair[0] for pair in (("1", "0"), ("1", "-1"), ("t", "f"), ("y", "n"))}
# Missing values as R, pandas, SQL dumps and spreadsheets write them. "None" is a class in many data sets.
_MISSING = re.compile(r"nan|#?n/?a|n\.a\.?|<na>|null|\\n|#[\w/]+[!?]")


def parse_label(cell: Any, positive: object) -> str:
    """Return a label as written. A missing-value marker is an error, unless it is the `positive` label."""
    label = str(cell) if is_number(cell) and not is_blank(cell) else require_string(cell, "the label").strip()
    if label != positive and _MISSING.fullmatch(normalize_label(label)):
        raise InputError(
            f"the label is missing: it reads {truncate_repr(label)}; label or delete the row, "
            "or rename the class if that is its name"
        )
    return label


@lru_cache(maxsize=256)
def normalize_label(label: str) -> str:
    """Return one form for all spellings of a label, such as "1" for 1.0, "1,00", "1E+00" and "Yes"."""
    label = label.strip().casefold()
    with suppress(ValueError):
        label = f"{float(label.replace(',', '.')):.17g}"
    return _SYNONYMS.get(label, label)


def select_positive_label(origin: str, labels: Iterable[str], positive: str | int | None) -> str:
    """Return the normalised label of the texts with the trait: `positive`, or that of a binary pair."""
    spellings: dict[str, str] = {}
    for label in dict.fromkeys(labels):
        spellings.setdefault(normalize_label(label), label)
    found = format_values(spellings.values())
    if len(spellings) < 2:
        raise InputError(f"{origin}: every text has the label {found}, and a direction needs two sides")
    if positive is not None:
        if (selected := normalize_label(str(positive))) in spellings:
            return selected
        raise InputError(f"{origin}: no text has the label {truncate_repr(positive)}; the labels are {found}")
    if frozenset(spellings) in _BINARY_LABELS:
        return _BINARY_LABELS[frozenset(spellings)]
    remedy = "say which has the trait with --positive-label (positive= in sk.load_labelled)"
    raise InputError(f"{origin}: the labels are {found}; {remedy}")


def validate_sides(origin: str, positive: Iterable[Text], negative: Iterable[Text]) -> None:
    """Raise if exactly one side consists of labels. On both sides they are answers, such as Yes and No."""
    if (is_positive := _is_label_column(positive)) != _is_label_column(negative):
        raise InputError(f"{origin}: the {'positive' if is_positive else 'negative'} side {LABELS_AS_TEXTS}")


def _is_label_column(texts: Iterable[Text]) -> bool:
    counts: Counter[str] = Counter()
    for text in texts:
        if not isinstance(text, str) or not re.fullmatch(r"-?\w+(\.0)?", text.strip()) or len(counts) > 2:
            return False
        counts[text.strip().casefold()] += 1
    is_binary = frozenset(map(normalize_label, counts)) in _BINARY_LABELS
    return len(counts) == 2 and (is_binary or counts.total() >= 6)
