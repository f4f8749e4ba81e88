"""Print results to stdout and diagnostics to stderr. Text from a user or a model is always escaped."""

import io
import json
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from contextvars import ContextVar
from dataclasses import is_dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import steer_kernels as sk
from steer_kernels.errors import InputError
from steer_kernels.options import Options, option
from steer_kernels.report.tables import Records, Table, escape_control_characters, format_text_table
from steer_kernels.storage.atomic import ANY_FILE, atomic_write, validate_output
from steer_kernels.storage.outputs import validate_vector_output

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_PLOT_KIND = replace(ANY_FILE, description="a plot", suffixes=(".png", ".svg", ".pdf"))
_IS_WRITER = ContextVar("is_writer", default=True)


def is_writer() -> bool:
    """Return whether this process writes the command's files. Under --tensor-parallel, only rank 0 does."""
    return _IS_WRITER.get()


@contextmanager
def suppress_output() -> Iterator[None]:
    """Discard what the block prints, and make `is_writer` false in it."""
    token = _IS_WRITER.set(False)
    try:
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            yield
    finally:
        _IS_WRITER.reset(token)


def print_line(text: str = "", end: str = "\n") -> None:
    print(escape_control_characters(text, keep="\n\t"), end=end, flush=True)


def print_note(text: str) -> None:
    print(escape_control_characters(text), file=sys.stderr)


def print_table(rows: Records | Table[Any], title: str | None = None) -> None:
    if title is not None:
        print_line(title)
    print(rows if isinstance(rows, Table) else format_text_table(rows))


def print_facts(values: Mapping[str, Any]) -> None:
    """Print a name and a value per line, omitting the empty values."""
    texts = {name: text for name, value in values.items() if (text := _format_inline(value))}
    for name, text in texts.items():
        print_line(f"{name:{max(map(len, texts))}}  {escape_control_characters(text)}")


def _format_inline(value: Any) -> str:
    if isinstance(value, Mapping):
        return ", ".join(f"{name}={item}" for name, item in value.items() if item not in (None, {}))
    if isinstance(value, list):
        return ", ".join(map(str, value))
    return "" if value is None else str(value)


def print_json(value: Any) -> None:
    """Print `value` as JSON. JSON has no NaN, so a round trip replaces it by null."""
    text = json.dumps(value, default=_convert_to_json)
    print(json.dumps(json.loads(text, parse_constant=lambda _: None), indent=2))


def _convert_to_json(value: Any) -> Any:
    if is_dataclass(value):
        return vars(value)
    return str(value) if isinstance(value, Path) else value.tolist()


def build_layer_rows(vector: "sk.SteeringVector") -> Records:
    return [
        {
            "layer": layer if vector.space == "residual" else "final",
            "accuracy": vector.accuracies.get(layer),
            "margin": vector.margins.get(layer),
            "length": length,
        }
        for layer, length in vector.lengths.items()
    ]


def summarize_vector(vector: "sk.SteeringVector") -> dict[str, Any]:
    """Return the metadata of `vector`, without its directions."""
    summary = {name: getattr(vector, name) for name in ("trait", "method", "options", "space", "width")}
    summary["options"] = {key: value for key, value in vector.options.items() if not key.startswith("sweep_")}
    return summary | _describe_origin(vector) | {"layers": build_layer_rows(vector)}


def summarize_activations(activations: Any) -> dict[str, Any]:
    rows = next(
        vars(activations)[name] for name in ("states", "rows", "positive") if name in vars(activations)
    )
    if hasattr(activations, "tokens"):
        counts = {"prompts": len(activations.tokens), "tokens": rows.shape[1]}
    elif labels := getattr(activations, "labels", None):
        counts = {"positive": sum(labels), "negative": len(labels) - sum(labels)}
    else:
        counts = {"prompts" if hasattr(activations, "rows") else "pairs": rows.shape[1]}
    return {
        "trait": getattr(activations, "trait", None),
        **counts,
        "layers": list(activations.layers),
        "width": rows.shape[2],
        "dtype": str(rows.dtype).removeprefix("torch."),
        **_describe_origin(activations),
    }


def _describe_origin(result: Any) -> dict[str, Any]:
    model = {name: value for name, value in vars(result.model).items() if name != "fingerprint"}
    return {
        "site": result.site,
        "model": model,
        "encoding": result.encoding.to_json() if result.encoding else {},
    }


def save_result(result: Any, path: Path | None) -> None:
    """Save a vector or activations. Call it before printing, so that a closed pipe cannot lose them.

    If the format of `path` cannot hold the result, it is saved as .safetensors before the error is raised.
    """
    if not is_writer():
        return
    if path is None:
        print_note("The vector is not saved: pass --output FILE to keep it.")
        return
    try:
        result.save(path)
    except InputError as error:
        fallback_path = path.expanduser().with_suffix(".safetensors")
        if path.suffix.lower() == ".safetensors" or fallback_path.exists():
            raise
        result.save(fallback_path)
        raise InputError(f"{error}. The vector was saved to {fallback_path} instead") from error
    print_note(f"Wrote {path}")


def validate_plot_path(path: Path | None) -> None:
    """Raise if no plot could be written to `path`. Call it before the computation."""
    if path is not None:
        validate_output(path, _PLOT_KIND)
        if find_spec("matplotlib") is None:
            raise InputError('--plot needs matplotlib: pip install "steer-kernels[plot]"')


def save_plot(figure: "Figure", path: Path) -> None:
    if is_writer():
        with atomic_write(path, _PLOT_KIND) as staged:
            figure.savefig(staged, format=path.suffix[1:].lower())
        print_note(f"Wrote {path}")


class ResultOutput(Options):
    """Where a command that selects a vector among candidates writes its result."""

    path: Path | None = option(None, "A .safetensors, .gguf or Ster .json file.", flag="--output")
    plot: Path | None = option(None, "Plot the result: .png, .svg or .pdf.")
    as_json: bool = option(False, "Print one JSON document instead of tables.", flag="--json")

    def validate_paths(self, *input_paths: Path | None) -> None:
        if self.path is not None:
            validate_vector_output(self.path, inputs=input_paths)
        validate_plot_path(self.plot)

    def write_result(
        self,
        vector: "sk.SteeringVector",
        print_tables: Callable[[], None],
        build_figure: Callable[[], "Figure"],
        json_fields: Mapping[str, Any],
    ) -> None:
        """Save `vector`, print the result, then save the plot. The result is printed even if saving fails."""
        saved_path = None
        try:
            save_result(vector, self.path)
            saved_path = self.path
        finally:
            if self.as_json:
                print_json({**json_fields, "vector": summarize_vector(vector), "output": saved_path})
            else:
                print_tables()
        if self.plot is not None:
            save_plot(build_figure(), self.plot)
