"""Validation of numeric arguments. The validators return plain Python numbers."""

import math
from numbers import Integral, Real
from typing import Any

from steer_kernels.errors import InputError


def is_finite_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def is_integer(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def validate_integer(name: str, value: Any, least: int = 1) -> int:
    """Return `value` as an `int`. NumPy integers and zero-dimensional integer tensors are accepted."""
    number = value.item() if getattr(value, "ndim", None) == 0 else value
    if not is_integer(number) or number < least:
        raise InputError(f"{name} must be an integer of at least {least}, not {value!r}")
    return int(number)


def convert_to_tuple(values: Any) -> tuple[Any, ...]:
    """Convert a scalar, list, range, array or tensor to a tuple of Python values."""
    if hasattr(values, "tolist"):
        values = values.tolist()
    return tuple(values) if isinstance(values, list | tuple | range) else (values,)


def validate_strengths(strength: Any) -> tuple[float, ...]:
    """Return one or more finite strengths as floats."""
    strengths = convert_to_tuple(strength)
    if not strengths:
        raise InputError("no strength was given; pass a number or a non-empty list of numbers")
    for value in strengths:
        if not is_finite_number(value):
            raise InputError(f"strength must be a finite number, not {value!r}")
    return tuple(map(float, strengths))
