"""Derive a command's flags from `Options` classes."""

import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin

from typer import Option

from steer_kernels.errors import InputError
from steer_kernels.options import Options, OptionSpec, unwrap_optional

_METAVARS = {int: "N", float: "NUMBER", Path: "FILE", Mapping: "NAME=VALUE"}


def flag(name: str, help: str, panel: str | None = None, metavar: str | None = None) -> Any:
    """Declare a flag that belongs to no `Options` class, for use in `Annotated`."""
    return Option(name, help=help, rich_help_panel=panel, metavar=metavar)


def get_flag_name(spec: OptionSpec) -> str:
    if isinstance(spec.flag, str):
        return spec.flag
    name = spec.name.replace("_", "-")
    if unwrap_optional(spec.annotation)[0] is not bool or spec.default is False:
        return f"--{name}"
    return f"--{name}/--no-{name}"


def expand_options(command: Callable[..., None]) -> Callable[..., None]:
    """Wrap `command` for Typer: a parameter annotated with an `Options` class becomes its flags."""
    groups: dict[str, type[Options]] = {}
    parameters = []
    for name, parameter in inspect.signature(command).parameters.items():
        if isinstance(group := parameter.annotation, type) and issubclass(group, Options):
            groups[name] = group
            parameters += [_build_parameter(name, spec) for spec in group.specs.values() if spec.flag]
        else:
            parameters.append(parameter.replace(kind=parameter.KEYWORD_ONLY))

    @wraps(command)
    def run_command(**values: Any) -> None:
        for name, group in groups.items():
            keywords = {
                spec.name: _parse_flag_value(spec, value)
                for spec in group.specs.values()
                if (value := values.pop(f"{name}__{spec.name}", None)) is not None
            }
            values[name] = group(**keywords)
        command(**values)

    run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run_command


def _build_parameter(group_name: str, spec: OptionSpec) -> inspect.Parameter:
    """Return the Typer parameter of `spec`. Its default is None, so the class applies the real one."""
    value_type = unwrap_optional(spec.annotation)[0]
    origin, help = get_origin(value_type), spec.help
    flag_type = value_type if value_type in (bool, int, float, Path, list[str]) else str
    metavar = _METAVARS.get(origin or value_type, "NAME")
    if origin in (Sequence, Mapping):
        flag_type, help = list[Path] if get_args(value_type) == (Path,) else list[str], f"{help} Repeatable."
    if origin is Sequence:
        metavar = "FILE" if get_args(value_type) == (Path,) else "LIST"
    if spec.default is not None and spec.default is not False:
        defaults = spec.default if isinstance(spec.default, tuple) else [spec.default]
        help += f" Default: {','.join(f'{v:g}' if isinstance(v, float) else str(v) for v in defaults)}."
    declaration = flag(get_flag_name(spec), help, spec.panel, spec.metavar or metavar)
    annotation = Annotated[flag_type | None, declaration]  # type: ignore[valid-type]
    return inspect.Parameter(
        f"{group_name}__{spec.name}", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


def _parse_flag_value(spec: OptionSpec, value: Any) -> Any:
    """Parse the strings of a repeatable flag: NAME=VALUE for a mapping, comma-separated for a sequence."""
    value_type = unwrap_optional(spec.annotation)[0]
    if get_origin(value_type) is Mapping:
        return dict(_parse_assignment(get_flag_name(spec), text) for text in value)
    if get_origin(value_type) is not Sequence or get_args(value_type) == (Path,):
        return value
    item_type = item if (item := get_args(value_type)[0]) in (int, float) else str.strip
    text = ",".join(value)
    try:
        return [item_type(part) for part in text.split(",")]
    except ValueError:
        raise InputError(f'{get_flag_name(spec)} takes numbers such as 1.5 or 0,1,2, not "{text}"') from None


def _parse_assignment(flag_name: str, text: str) -> tuple[str, Any]:
    name, separator, value = text.partition("=")
    if not name or not separator:
        raise InputError(f'{flag_name} takes NAME=VALUE, not "{text}"')
    try:  # a template would treat the string "False" as true
        return name, json.loads(value.lower() if value in ("True", "False") else value)
    except ValueError:
        return name, value
