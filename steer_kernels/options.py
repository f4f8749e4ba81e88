"""Declarative options: one declaration yields the keyword, its validation, its documentation and its flag.

This module and every subclass of `Options` import no torch, so the command validates its flags at once.
"""

import inspect
import math
import operator
import re
import reprlib
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import Field, dataclass, field, fields
from difflib import get_close_matches
from functools import cache
from numbers import Integral, Real
from textwrap import fill
from types import NoneType, UnionType
from typing import Any, ClassVar, Literal, Self, Union, dataclass_transform, get_args, get_origin

from steer_kernels.errors import InputError

_COMPARISONS = {
    "ge": (operator.ge, "at least"),
    "gt": (operator.gt, "greater than"),
    "le": (operator.le, "at most"),
    "lt": (operator.lt, "less than"),
}
_SCALAR_TYPES: dict[Any, tuple[type, str]] = {
    bool: (bool, "True or False"),
    int: (Integral, "an integer"),
    float: (Real, "a finite number"),
    str: (str, "a string"),
}


@dataclass
class OptionSpec:
    """The arguments of `option`, and what its class adds: the name, annotation and help panel."""

    default: Any
    help: str
    bounds: dict[str, float]
    check: Callable[[Any], object] | None
    parse: Callable[[Any], Any] | None
    flag: str | bool
    metavar: str | None
    panel: str | None
    name: str = ""
    annotation: Any = None

    def convert_value(self, value: Any) -> Any:
        """Return `value` as the annotated type, or raise InputError."""
        value_type, optional = unwrap_optional(self.annotation)
        if value is None and optional:
            return None
        if self.parse:
            return self.parse(value)
        if self.check:
            value = list(value) if hasattr(value, "__next__") else value  # `check` would exhaust an iterator
            self.check(value)
            return value
        if get_origin(value_type) is not Sequence:
            return self._convert_scalar(value, value_type)
        items = value.tolist() if hasattr(value, "tolist") else value
        if isinstance(items, str | bytes | Mapping) or not hasattr(items, "__iter__"):
            items = [items]
        if converted := tuple(self._convert_scalar(item, get_args(value_type)[0]) for item in items):
            return converted
        raise self._build_error("a non-empty sequence", value)

    def _convert_scalar(self, value: Any, value_type: Any) -> Any:
        origin = get_origin(value_type)
        if origin is Literal:
            if not isinstance(value, str) or value not in get_args(value_type):
                raise self._build_error(f"one of {', '.join(map(repr, get_args(value_type)))}", value)
        elif origin in (Mapping, Callable) and not isinstance(value, origin):
            raise self._build_error(f"a {origin.__name__.lower()}", value)
        elif value_type in _SCALAR_TYPES:
            accepted_type, description = _SCALAR_TYPES[value_type]
            if getattr(value, "ndim", None) == 0:  # a NumPy scalar or a 0-d tensor
                value = value.item()
            has_type = isinstance(value, accepted_type) and isinstance(value, bool) == (value_type is bool)
            if not has_type or not self._is_in_range(value, value_type):
                raise self._build_error(self._describe_range(description), value)
            return value_type(value)
        return value

    def _is_in_range(self, value: Any, value_type: type) -> bool:
        if value_type is float and not abs(value) <= sys.float_info.max:
            return value == self.bounds.get("le")
        return all(_COMPARISONS[key][0](value, bound) for key, bound in self.bounds.items())

    def _describe_range(self, description: str) -> str:
        if self.bounds.get("le") == math.inf:
            description = "a number"
        limits = [
            f"{_COMPARISONS[key][1]} {bound:,}" for key, bound in self.bounds.items() if bound < math.inf
        ]
        return f"{description} that is {' and '.join(limits)}" if limits else description

    def _build_error(self, expected: str, value: Any) -> InputError:
        return InputError(f"{self.name} must be {expected}, got {reprlib.repr(value)}")


def option(
    default: Any,
    help: str,
    *,
    check: Callable[[Any], object] | None = None,
    parse: Callable[[Any], Any] | None = None,
    flag: str | bool = True,
    metavar: str | None = None,
    panel: str | None = None,
    **bounds: float,
) -> Any:
    """Declare a field of an `Options` class.

    Args:
        default: The default value, which must be immutable.
        help: The description, in both the docstring and `--help`.
        check: Raises InputError for an invalid value, in place of the check derived from the annotation.
        parse: Like `check`, but its result is stored. It must accept its own result.
        flag: The flag, if it is not the field's name with dashes. False leaves the option to Python.
        metavar: The placeholder for the value in `--help`.
        panel: The section of `--help`, if it is not that of the class.
        **bounds: `ge`, `gt`, `le` and `lt`, for a number or each item. `le=math.inf` admits infinity.
    """
    spec = OptionSpec(default, help, bounds, check, parse, flag, metavar, panel)
    return field(default=default, metadata={"spec": spec})


@dataclass_transform(frozen_default=True, kw_only_default=True)
class Options:
    """Base class. A subclass is a frozen, keyword-only dataclass whose fields are declared with `option`.

    Groups combine by inheritance. Constraints between fields go in `__post_init__`, after the call to super.
    """

    specs: ClassVar[dict[str, OptionSpec]]
    __dataclass_fields__: ClassVar[dict[str, Field[Any]]]

    def __init_subclass__(cls, panel: str | None = None) -> None:
        dataclass(frozen=True, kw_only=True)(cls)
        cls.specs = {}
        for declared in fields(cls):
            spec = cls.specs[declared.name] = declared.metadata["spec"]
            if not spec.name:  # declared in this class, not inherited
                spec.name, spec.annotation, spec.panel = declared.name, declared.type, spec.panel or panel

    def __new__(cls, **keywords: Any) -> Self:
        for name in keywords:
            if name not in cls.specs:
                similar = get_close_matches(name, cls.specs, n=1)
                remedy = f'did you mean "{similar[0]}"?' if similar else f"expected {', '.join(cls.specs)}"
                raise InputError(f'unknown option "{name}"; {remedy}')
        return super().__new__(cls)

    def __post_init__(self) -> None:
        values = vars(self)
        for name, spec in self.specs.items():
            if values[name] is not spec.default:
                values[name] = spec.convert_value(values[name])

    def to_keywords(self, *groups: "type[Options]") -> dict[str, Any]:
        """Return the options that differ from their defaults: those declared in `groups`, or else all."""
        return {
            name: value
            for name, value in vars(self).items()
            if (spec := self.specs.get(name))
            and (hasattr(value, "ndim") or value != spec.default)  # an array's != is elementwise
            and (not groups or any(name in group.specs for group in groups))
        }


@cache
def unwrap_optional(annotation: Any) -> tuple[Any, bool]:
    """Return the type in `T | None` with any alias resolved, and whether None is allowed."""
    members = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)
    types = [member for member in members if member is not NoneType]
    value_type = getattr(types[0], "__value__", types[0]) if len(types) == 1 else Any
    return value_type, len(types) < len(members) or annotation is Any


def accepts_options[F: Callable[..., Any]](group: type[Options]) -> Callable[[F], F]:
    """Document a function that passes its `**keywords` to `group`. The function itself is not wrapped.

    The options replace `**keywords` in `inspect.signature`, and are appended to the docstring's Args.
    """

    def document_function(function: F) -> F:
        signature = inspect.signature(function)
        *parameters, _ = signature.parameters.values()
        parameters += [
            inspect.Parameter(
                name, inspect.Parameter.KEYWORD_ONLY, default=spec.default, annotation=spec.annotation
            )
            for name, spec in group.specs.items()
            if name not in signature.parameters
        ]
        vars(function).update(__signature__=signature.replace(parameters=parameters), options_class=group)
        docstring = inspect.getdoc(function) or ""
        entries = "".join(
            "\n"
            + fill(
                f"{name}: {group.specs[name].help}", 106, initial_indent=" " * 4, subsequent_indent=" " * 8
            )
            for name in (parameter.name for parameter in parameters)
            if name in group.specs and f"\n    {name}:" not in docstring
        )
        function.__doc__ = re.sub(r"(?m)^Args:(\n .*)*", lambda args: args[0] + entries, docstring)
        return function

    return document_function
