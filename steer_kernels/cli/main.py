"""The command's entry point. No module of the command imports torch until its work starts."""

import io
import os
import signal
import sys
import warnings
from collections.abc import Callable, Sequence
from functools import cache
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from steer_kernels import __version__
from steer_kernels.cli import (
    assess,
    bake,
    calibrate,
    compare,
    detect,
    doctor,
    elicit,
    extract,
    files,
    generate,
    heads,
    output,
    playground,
    scan,
    serve,
    sweep,
    train,
    tune,
)
from steer_kernels.cli.flags import expand_options
from steer_kernels.cli.parallel import support_tensor_parallel
from steer_kernels.errors import InputError

PROGRAM_NAME = "steer-kernels"
_COMMANDS: dict[str, list[Callable[..., None]]] = {
    "Steer": [
        tune.tune,
        calibrate.calibrate,
        assess.assess,
        scan.scan_layers,
        elicit.elicit,
        generate.generate,
        playground.playground,
        serve.serve,
        bake.bake,
    ],
    "Find and read directions": [
        train.train,
        train.optimize,
        heads.select_heads,
        train.evaluate,
        detect.detect,
        train.set_threshold,
    ],
    "Sweep and extract": [sweep.sweep, extract.extract],
    "Inspect and convert": [compare.compare, files.inspect, files.export, doctor.doctor],
}


class _FlagHelpMixin:
    """Remove the <bool> that Typer's help prints beside a flag, as if it took a value."""

    def get_params(self, ctx: Any) -> list[Any]:
        parameters = super().get_params(ctx)  # type: ignore[misc]
        for parameter in parameters:
            if getattr(parameter, "is_flag", False):
                parameter.metavar = ""
        return parameters


class _Command(_FlagHelpMixin, TyperCommand): ...


class _CommandGroup(_FlagHelpMixin, TyperGroup): ...


app = typer.Typer(cls=_CommandGroup, add_completion=False, pretty_exceptions_enable=False)
for panel, commands in _COMMANDS.items():
    for command in commands:
        app.command(cls=_Command, rich_help_panel=panel)(expand_options(support_tensor_parallel(command)))


@app.callback(invoke_without_command=True, context_settings={"help_option_names": ["-h", "--help"]})
def _handle_global_flags(
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Find directions in a language model's activations, and steer it along them."""
    if version:
        output.print_line(f"{PROGRAM_NAME} {__version__}")
        raise typer.Exit


@cache
def _build_command() -> Callable[..., Any]:
    """Calling `app` would rebuild every subcommand's parameters in each call of `main`."""
    return typer.main.get_command(app)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status: 1 for invalid input, 2 for a usage error."""
    if arguments is None:  # the process's own entry point. Unwinding on SIGTERM removes staged output.
        arguments = sys.argv[1:]
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    if isinstance(sys.stdout, io.TextIOWrapper):  # a model can write what the terminal cannot encode
        sys.stdout.reconfigure(errors="backslashreplace")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: output.print_note(f"warning: {message}")
        try:
            return (
                _build_command()(arguments or ["--help"], prog_name=PROGRAM_NAME, standalone_mode=False) or 0
            )
        except typer.TyperException as error:
            return _report_error(error.format_message(), error.exit_code)
        except (InputError, OSError) as error:
            return _report_error(str(error))
        except (MemoryError, RuntimeError) as error:
            from steer_kernels.batching.passes import is_out_of_memory

            if not is_out_of_memory(error):
                raise
            return _report_error("out of memory; try fewer --layers, --dtype bf16, or --device auto")


def _report_error(message: str, status: int = 1) -> int:
    output.print_note(f"error: {message}")
    return status
