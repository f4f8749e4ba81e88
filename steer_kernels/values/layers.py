"""Layer specifications such as "3,8..16". No torch import, so that the command validates them at once."""

import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

from steer_kernels.errors import InputError
from steer_kernels.values.validation import is_integer

Layers = str | int | Iterable[int]

_INDEX_OR_RANGE = re.compile(r"(-?\d{1,9})|(-?\d{1,9})?\s*\.\.\s*(-?\d{1,9})?")


def parse_layers(spec: Layers) -> list[int | slice] | None:
    """Return the indices and half-open ranges in `spec`, or None for "all"."""
    if isinstance(spec, str):
        if spec.strip().lower() == "all":
            return None
        parts = [_parse_part(part.strip()) for part in spec.split(",")]
    else:
        values: Any = spec.tolist() if hasattr(spec, "tolist") else spec
        values = values if isinstance(values, Iterable) else [values]
        parts = [int(value) if is_integer(value) else None for value in values]
    if not parts or None in parts:
        raise InputError(f'layers must be "all", integers or a string such as "3,8..16", not {spec!r}')
    return [part for part in parts if part is not None]


def resolve_layers(spec: Layers, count: int | None, available: Sequence[int] | None = None) -> list[int]:
    """Return the distinct layers of `spec` in ascending order, for a model of `count` layers.

    `available` restricts the result to the layers of a vector or of activations. If `count` is None,
    the model is taken to end at the last available layer.
    """
    count = count or max(available or [0]) + 1
    if (parts := parse_layers(spec)) is None:
        return sorted(range(count) if available is None else available)
    layers = sorted({layer for part in parts for layer in _expand_part(part, count)})
    if available is not None and (missing := set(layers) - set(available)):
        raise InputError(f"layer {min(missing)} is not among the layers held: {format_layers(available)}")
    return layers


def format_layers(layers: Iterable[int]) -> str:
    """Return the shortest specification of `layers`, such as "3,8..16"."""
    present = set(layers)
    starts = sorted(layer for layer in present if layer - 1 not in present)
    stops = sorted(layer + 1 for layer in present if layer + 1 not in present)
    return ",".join(str(a) if b == a + 1 else f"{a}..{b}" for a, b in zip(starts, stops, strict=True))


def get_middle_layers(count: int) -> range:
    """Return the layers from 30% to 75% of the depth. Others mostly encode input or output tokens."""
    return range(3 * count // 10, math.ceil(0.75 * count))


def _parse_part(part: str) -> int | slice | None:
    if not (match := _INDEX_OR_RANGE.fullmatch(part)):
        return None
    index, start, stop = (None if number is None else int(number) for number in match.groups())
    if start is not None and stop is not None and (start < 0) == (stop < 0) and start >= stop:
        raise InputError(f"layers: the range {part} is empty, because its end is exclusive")
    return slice(start, stop) if index is None else index


def _expand_part(part: int | slice, count: int) -> Sequence[int]:
    for bound in [part] if isinstance(part, int) else [part.start or 0, (part.stop or 1) - 1]:
        if not -count <= bound < count:
            raise InputError(f"layer {bound} is out of range: the model has layers 0 to {count - 1}")
    if isinstance(part, int):
        return [part % count]
    if layers := range(count)[part]:
        return layers
    raise InputError(
        f"layers: the range {part.start or 0}..{part.stop} is empty, because its end is exclusive"
    )
