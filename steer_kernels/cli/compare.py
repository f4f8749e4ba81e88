"""`steer-kernels compare`."""

import math
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from typer import Argument

import steer_kernels as sk
from steer_kernels.cli import output
from steer_kernels.cli.flags import flag
from steer_kernels.cli.options import AnyModel, Json, ModelOptions, Plot
from steer_kernels.errors import InputError
from steer_kernels.report.tables import Records
from steer_kernels.storage.atomic import NEW_DIRECTORY, validate_output
from steer_kernels.storage.directories import find_named_files
from steer_kernels.storage.formats import VECTOR_SUFFIXES, detect_file_kind
from steer_kernels.storage.hub import is_hub_path
from steer_kernels.storage.outputs import validate_vector_output

_INPUT_SUFFIXES = {*VECTOR_SUFFIXES, ".txt", ".tsv", ".csv"}
_MAX_PRINTED_PAIRS = 2000
_OUTPUT_HELP = "Save the steering vectors: a file for one, a directory for several."


def compare(
    files: Annotated[list[Path], Argument(help="Vectors, word pairs, or directories.", metavar="FILES...")],
    model: ModelOptions,
    layers: Annotated[str | None, flag("--layers", "Default: all that they share.", metavar="LAYERS")] = None,
    project_out: Annotated[
        list[Path] | None, flag("--project-out", "First remove this direction. Repeatable.", metavar="FILE")
    ] = None,
    orthogonalize: Annotated[bool, flag("--orthogonalize", "Remove from each those before it.")] = False,
    output_path: Annotated[Path | None, flag("--output", _OUTPUT_HELP, metavar="PATH")] = None,
    any_model: AnyModel = False,
    plot: Plot = None,
    as_json: Json = False,
) -> None:
    """Show Euclidean and causal cosines side by side; project out or orthogonalize directions."""
    paths = find_named_files(files, _INPUT_SUFFIXES, "vector or word-pair")
    removed_paths = find_named_files(project_out or [], _INPUT_SUFFIXES, "vector or word-pair").values()
    if len(paths) == 1 and (output_path is None or plot or orthogonalize):
        raise InputError("there is only one direction: pass a second file, or only --output to save this one")
    output.validate_plot_path(plot)
    sources = {path: _load_source(path, layers, any_model) for path in paths.values()}
    removed_sources = {path: _load_source(path, None, any_model) for path in removed_paths}
    inputs = sources | removed_sources
    if len(spaces := dict.fromkeys(getattr(item, "space", "unembedding") for item in inputs.values())) > 1:
        raise InputError(f"the files are in two different spaces, {' and '.join(spaces)}; pass one kind")
    output_paths = _resolve_output_paths(sources, output_path, list(inputs)) if output_path else []

    geometry = sk.CausalGeometry.from_model(*model.load())
    concepts = {path: geometry.concept(s, path.stem) for path, s in inputs.items() if isinstance(s, list)}
    directions: Any = [concepts.get(path, source) for path, source in sources.items()]
    if removed := [concepts.get(path, source) for path, source in removed_sources.items()]:
        directions = [geometry.project_out(direction, removed) for direction in directions]
    if orthogonalize:
        directions = geometry.orthogonalize(directions)
    comparisons = sk.compare(geometry, dict(zip(paths, directions, strict=True))) if len(paths) > 1 else []

    for path, direction in zip(output_paths, directions, strict=False):
        if output.is_writer():
            path.parent.mkdir(exist_ok=True)
        output.save_result(geometry.to_steering(direction) if "unembedding" in spaces else direction, path)
    counts = [{"concept": c.name, "kept": c.kept, "dropped": c.dropped} for c in concepts.values()]
    support = {"rank": geometry.rank, "width": len(geometry.covariance)}
    if as_json:
        output.print_json(
            {**support, "concepts": counts, "comparisons": comparisons, "written": output_paths}
        )
    else:
        _print_tables(counts, comparisons)
        output.print_line("The covariance has rank {rank} of {width}.".format(**support))
    if plot is not None:
        if layers is None and len(comparisons) > 4:
            comparisons = [comparisons[0], comparisons[len(comparisons) // 2], comparisons[-1]]
        output.save_plot(sk.plot_similarity(comparisons, model.name), plot)


def _load_source(path: Path, layers: str | None, any_model: bool) -> Any:
    """Load a list of word pairs, or a vector. A vector without a trait is named after its file."""
    if is_hub_path(path) or detect_file_kind(path) != "text":
        vector = sk.load(path) if layers is None else sk.load(path).select(layers)
        return replace(vector, trait=vector.trait or path.stem, any_model=any_model)
    if layers is not None or any_model:
        name = "--any-model" if any_model else "--layers"
        raise InputError(f"{name} is for vector files, and {path} holds word pairs")
    return sk.load_word_pairs(path)


def _resolve_output_paths(sources: dict[Path, Any], output_path: Path, inputs: list[Path]) -> list[Path]:
    """Return the validated path to which each of `sources` will be saved."""
    output_path = output_path.expanduser()
    paths = [output_path / f"{path.stem}.safetensors" for path in sources]
    if len(paths) == 1 and not output_path.is_dir():
        paths = [output_path]
    elif output_path.suffix.lower() in VECTOR_SUFFIXES or output_path.is_file():
        raise InputError(f"{len(paths)} directions need a directory as --output, not the file {output_path}")
    elif (duplicate := Counter(path.name.casefold() for path in paths).most_common()[0])[1] > 1:
        raise InputError(f"two inputs would both be saved as {output_path / duplicate[0]}; rename one")
    elif not output_path.is_dir():
        validate_output(output_path, NEW_DIRECTORY)
        return paths
    for path, source in zip(paths, sources.values(), strict=True):
        known: dict[str, Any] = {"space": "embedding"}
        if not isinstance(source, list):
            known = {name: getattr(source, name) for name in ("space", "layers", "width", "removal_only")}
            known["model_type"] = source.model.model_type
        validate_vector_output(path, inputs=inputs, **known)
    return paths


def _print_tables(counts: Records, comparisons: list[Any]) -> None:
    tables: dict[str, Records] = {"Word pairs": counts}
    if (pair_count := sum(math.comb(len(c.names), 2) for c in comparisons)) > _MAX_PRINTED_PAIRS:
        output.print_note(f"{pair_count:,} pairs are too many to print; use --json, --plot or fewer --layers")
    else:
        tables |= {f"Cosines in the {c.title}": c.records() for c in comparisons}
    tables["Median off-diagonal |cosine|"] = [
        {"where": c.title, "euclidean": c.median_euclidean, "causal": c.median_causal} for c in comparisons
    ]
    for title, rows in tables.items():
        if rows:
            output.print_table(rows, title)
            output.print_line()
