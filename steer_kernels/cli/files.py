"""`steer-kernels inspect`, which describes a file, and `export`, which converts a vector."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument

import steer_kernels as sk
from steer_kernels.batching.prefixes import count_common_prefix
from steer_kernels.cli import output
from steer_kernels.cli.flags import flag
from steer_kernels.cli.options import AnyModel, ColumnOptions, Json, LayersFlag, ModelOptions
from steer_kernels.datasets.inspection import inspect_dataset
from steer_kernels.datasets.labelled import Labelled
from steer_kernels.errors import InputError
from steer_kernels.options import Options, option
from steer_kernels.report.tables import Table
from steer_kernels.storage.formats import detect_file_kind
from steer_kernels.storage.hub import is_hub_path, resolve_vector_path
from steer_kernels.storage.outputs import validate_vector_output
from steer_kernels.storage.reading import truncate_repr
from steer_kernels.values.pairs import Pair, PairSet, Text

_PREVIEW_ROWS = 5
_COLUMN_WIDTH = 48
_CONTEXT_CHARACTERS = 14  # shown before the first difference between two sides

FileFlag = Annotated[Path | None, flag("--vector", "FILE, given as a flag.", metavar="FILE")]


def _parse_layer(value: int | str) -> int | str:
    return int(value) if str(value).isdecimal() else value


class ArrayOptions(Options, panel="Arrays and SAEs"):
    """The keywords of `load`."""

    layer: int | str | None = option(
        None,
        "The first row's layer; embedding if rows follow hidden_states.",
        parse=_parse_layer,
        metavar="N",
    )
    tensor: str | None = option(None, "The key of the tensor, in a file that holds several.")
    feature: int | None = option(None, "The index of an SAE's feature.", ge=0)


def inspect(
    file: Annotated[Path | None, Argument(help="A vector, activations or texts.", metavar="FILE")] = None,
    *,
    file_flag: FileFlag = None,
    model: ModelOptions,
    any_model: AnyModel = False,
    columns: ColumnOptions,
    arrays: ArrayOptions,
    as_json: Json = False,
) -> None:
    """Show what a file holds, and with --model the tokens that a vector promotes and suppresses."""
    path = _resolve_input(file, file_flag, arrays)
    kind = detect_file_kind(path)
    show_tokens = bool(model.to_keywords()) or any_model
    if kind != "vector" and (show_tokens or arrays.to_keywords()):
        raise InputError(f"{path} holds no vector, so omit the options for a model or for arrays")
    if kind == "text":
        _print_dataset(path, columns, as_json)
    elif columns.to_keywords():
        raise InputError(f"{path} holds no texts, so omit the options for columns and sheets")
    elif kind == "vector":
        vector = sk.load(path, **arrays.to_keywords())
        _print_vector(
            vector.for_any_model() if any_model else vector, model if show_tokens else None, as_json
        )
    else:
        from steer_kernels.storage.loading import load_activations_metadata

        summary = {"kind": kind} | output.summarize_activations(load_activations_metadata(path))
        (output.print_json if as_json else output.print_facts)(summary)


def export(
    file: Annotated[Path | None, Argument(help="A vector in any format.", metavar="FILE")] = None,
    *,
    file_flag: FileFlag = None,
    target: Annotated[
        Path,
        flag("--output", ".gguf (llama.cpp), .json (Ster), .safetensors or hf://OWNER/NAME.", metavar="FILE"),
    ],
    public: Annotated[bool, flag("--public", "Make the Hub repository public, not private.")] = False,
    layers: LayersFlag = "all",
    strength: Annotated[
        float, flag("--strength", "The strength that the file adds at scale 1. -1 exports the opposite.")
    ] = 1.0,
    model: Annotated[
        str | None, flag("--model", "The model id to record. Ster requires the exact id.", metavar="NAME")
    ] = None,
    arrays: ArrayOptions,
    as_json: Json = False,
) -> None:
    """Convert a vector to or from GGUF and Ster's JSON; import .svec, arrays or SAEs; upload to the Hub."""
    path = _resolve_input(file, file_flag, arrays)
    if not is_hub_path(target):
        if public:
            raise InputError(f"--public applies only to --output hf://OWNER/NAME, got {target}")
        validate_vector_output(target, inputs=[path])
    vector = sk.load(path, **arrays.to_keywords()).select(layers) * strength
    if is_hub_path(target):
        uploaded = vector.push_to_hub(str(target), private=not public, model=model)
        output.print_note(f"Uploaded {uploaded}, which is {'public' if public else 'private'}")
        if as_json:
            output.print_json(output.summarize_vector(sk.load(uploaded)) | {"output": uploaded})
        return
    vector.save(target, model=model)
    output.print_note(f"Wrote {target}")
    if vector.negative_directions and target.suffix.lower() != ".safetensors":
        output.print_note(
            f"Use it at positive scales only. For the opposite, export with --strength {-strength:g}."
        )
    if as_json:  # describe the written file, which may lack layer 0
        output.print_json(output.summarize_vector(sk.load(target)) | {"output": target})


def _resolve_input(file: Path | None, file_flag: Path | None, arrays: ArrayOptions) -> Path:
    paths = [path for path in (file, file_flag) if path is not None]
    if len(paths) != 1:
        raise InputError("name one file, either directly or with --vector")
    return Path(resolve_vector_path(paths[0], is_sae=arrays.feature is not None))


def _print_vector(vector: "sk.SteeringVector", model: ModelOptions | None, as_json: bool) -> None:
    tokens = None
    if model is not None:
        from steer_kernels.detection.vocabulary import list_promoted_tokens

        tokens = list_promoted_tokens(*model.load(), vector)
    summary: dict[str, Any] = {"kind": "vector"} | output.summarize_vector(vector)
    summary["threshold_encoding"] = vector.threshold_encoding and vector.threshold_encoding.to_json()
    summary |= {name: getattr(vector, name) for name in ("threshold_window", "false_positive_rate")}
    for row, layer in zip(summary["layers"], vector.layers, strict=True):
        row["threshold_score"] = vector.thresholds.get(layer)
        row["negative_level"], row["positive_level"] = vector.levels.get(layer, (None, None))
    if as_json:
        output.print_json(
            summary | {"weight": vector.weight, "candidates": vector.candidates, "tokens": tokens}
        )
        return
    rows = summary.pop("layers")
    output.print_facts(summary | {"weight": None if vector.weight == 1 else vector.weight})
    output.print_table(rows, "")
    if vector.candidates:
        output.print_table(Table(vector.candidates), "\nCandidates and their held-out scores")
    if tokens:
        rows = [
            {"layer": row.layer, "effect": effect, "tokens": " ".join(map(truncate_repr, listed))}
            for row in tokens
            for effect, listed in (("promotes", row.promoted), ("suppresses", row.suppressed))
        ]
        output.print_table(rows, "\nDirect effect on the output head, ignoring later blocks")


def _print_dataset(path: Path, columns: ColumnOptions, as_json: bool) -> None:
    texts, unused_columns = inspect_dataset(path, **columns.to_keywords())
    summary: dict[str, Any]
    first: list[Any]
    if isinstance(texts, PairSet):
        summary = {"kind": "pairs", "trait": texts.trait, "pairs": len(texts)}
        first = list(texts[:_PREVIEW_ROWS])
        rows = list(map(_format_pair, first))
    elif isinstance(texts, Labelled):
        sides = {"positive": texts.positive, "negative": texts.negative}
        summary = {"kind": "labelled", "trait": texts.trait} | {name: len(s) for name, s in sides.items()}
        first = [{"side": name, "text": text} for name, s in sides.items() for text in s[:_PREVIEW_ROWS]]
        rows = [row | {"text": _format_text(row["text"], width=2 * _COLUMN_WIDTH)} for row in first]
    else:
        summary, first = {"kind": "prompts", "prompts": len(texts)}, texts[:_PREVIEW_ROWS]
        rows = [{"prompt": _format_text(text, width=2 * _COLUMN_WIDTH)} for text in first]
    if isinstance(texts, PairSet | Labelled):
        summary["groups"] = texts.groups and len(set(texts.groups))
    if as_json:
        output.print_json(summary | {"left_out": unused_columns, "first": first})
        return
    output.print_facts(summary | {"left out": [truncate_repr(name) for name in unused_columns]})
    output.print_table(rows, "")


def _format_pair(pair: Pair) -> dict[str, Any]:
    """Return a table row. Long sides start shortly before their first difference."""
    prefix_length = count_common_prefix(_join_messages(pair.positive), _join_messages(pair.negative))
    start = prefix_length - _CONTEXT_CHARACTERS if prefix_length > _COLUMN_WIDTH // 2 else 0
    return {
        "prompt": pair.prompt and _format_text(pair.prompt),
        "positive": _format_text(pair.positive, start),
        "negative": _format_text(pair.negative, start),
        "group": pair.group and _format_text(pair.group),
    }


def _join_messages(text: Text) -> str:
    return text if isinstance(text, str) else " | ".join(f"{m['role']}: {m['content']}" for m in text)


def _format_text(text: Text, start: int = 0, width: int = _COLUMN_WIDTH) -> str:
    return ("..." if start else "") + truncate_repr(_join_messages(text)[start:], width)
