"""Predicates on raw cell values, and the limits and messages that every stage shares."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import islice
from numbers import Number

from steer_kernels.errors import FileWarning, InputError, warn_user
from steer_kernels.storage.reading import truncate_repr

MAX_ROWS = 10_000_000
_MAX_LISTED_VALUES = 8


@dataclass(frozen=True, eq=False)
class ParseFailure:
    """Stands in for a cell or a row that cannot be parsed. It is an error only if the value is needed."""

    cause: str


def is_blank(value: object) -> bool:
    """Whether a cell is None, whitespace, or NaN, which pandas uses for an empty cell."""
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or (isinstance(value, float) and value != value)


def is_list(value: object) -> bool:
    """Whether a cell is a list, a tuple, or a one-dimensional array, as pandas stores a list."""
    return isinstance(value, (list, tuple)) or getattr(value, "ndim", None) == 1


def is_message(value: object) -> bool:
    """Whether a value is a chat message, in OpenAI's or ShareGPT's form."""
    return isinstance(value, Mapping) and ("role" in value or ("from" in value and "value" in value))


def is_number(value: object) -> bool:
    """Whether a cell is a Python or NumPy number or boolean."""
    return not isinstance(value, str) and (isinstance(value, Number) or getattr(value, "ndim", None) == 0)


def require_string(value: object, name: object) -> str:
    """Return `value` unchanged if it is text that a tokenizer accepts. Errors refer to it as `name`."""
    if isinstance(value, str) and value and not value.isspace():
        if not value.isascii():
            try:
                value.encode()
            except UnicodeError:
                raise InputError(f"{name} contains an unpaired Unicode surrogate; remove it") from None
        return str(value)
    if isinstance(value, ParseFailure):
        raise InputError(f"{name} {value.cause}")
    if is_blank(value):
        raise InputError(f"{name} is empty")
    raise InputError(f"{name} must be text, not {truncate_repr(value)}")


def validate_row_count(origin: str, row_count: int) -> None:
    """Raise if `row_count` exceeds `MAX_ROWS`."""
    if row_count > MAX_ROWS:
        raise InputError(f"{origin} has more than {MAX_ROWS:,} rows, which is the limit; split it")


def format_values(values: Iterable[object]) -> str:
    """Return the first few values as a comma-separated list for an error message."""
    shown = [truncate_repr(value, 30) for value in islice(values, _MAX_LISTED_VALUES + 1)]
    return ", ".join([*shown[:-1], "..."] if len(shown) > _MAX_LISTED_VALUES else shown) or "none"


def warn_skipped_rows(origin: str, unit: str, numbers: list[object], reason: str) -> None:
    """Issue a `FileWarning`, attributed to the caller's code, if `numbers` is not empty."""
    if numbers:
        count = f" ({len(numbers):,} in total)" if len(numbers) > _MAX_LISTED_VALUES else ""
        plural = "s" if len(numbers) > 1 else ""
        warn_user(f"{origin}: skipped {unit}{plural} {format_values(numbers)}{count} {reason}", FileWarning)
