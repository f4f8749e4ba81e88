"""`steer-kernels detect`."""

import json
from collections.abc import Iterator
from itertools import batched
from pathlib import Path
from typing import Annotated, Any

import steer_kernels as sk
from steer_kernels.cli import output
from steer_kernels.cli.flags import flag
from steer_kernels.cli.inputs import load_vector
from steer_kernels.cli.options import AnyModel, Json, ModelOptions, PromptOptions
from steer_kernels.detection.options import DetectOptions
from steer_kernels.storage.atomic import validate_output
from steer_kernels.storage.directories import find_named_files
from steer_kernels.storage.outputs import build_table_kind
from steer_kernels.storage.table_writer import write_table

_VECTOR_SUFFIXES = (".safetensors", ".gguf")  # a directory's JSON files are more often pairs than vectors
_SCORE_TABLE = build_table_kind(
    "a table as detect writes it", rb'"text"[,\t]"[^"]*score"[,\t]"[^"]*flagged"[,\t\r\n]'
)


def detect(
    *,
    model: ModelOptions,
    prompts: PromptOptions,
    column: Annotated[str | None, flag("--prompt-column", "The column to read.", metavar="NAME")] = None,
    sheet: Annotated[str | None, flag("--sheet", "The sheet of an xlsx file.", metavar="NAME")] = None,
    paths: Annotated[list[Path], flag("--vector", "A file or a directory. Repeatable.", metavar="FILE")],
    any_model: AnyModel = False,
    output_path: Annotated[Path | None, flag("--output", "A .csv or .tsv table.", metavar="FILE")] = None,
    tokens: Annotated[bool, flag("--tokens", "Show each token, coloured by its score.")] = False,
    options: DetectOptions,
    as_json: Json = False,
) -> None:
    """Score texts, and their tokens, for the traits of one or more vectors."""
    model.require_name()
    texts = prompts.load(column, sheet)
    if output_path:
        validate_output(output_path, _SCORE_TABLE, inputs=[prompts.path])
    files = find_named_files(paths, _VECTOR_SUFFIXES, "vector")
    # Selecting the layers here rejects a missing one before the weights load.
    vectors = {name: load_vector(path, str(options.layers), any_model) for name, path in files.items()}
    rows = sk.detect(*model.load(), texts, vectors, tokens=tokens, **options.to_keywords())
    if output_path and output.is_writer():
        prefixes = [f"{name} " for name in vectors] if len(vectors) > 1 else [""]
        header = ["text", *(prefix + field for prefix in prefixes for field in ("score", "flagged"))]
        write_table(output_path, header, _build_table_rows(rows), keep="\n\t", kind=_SCORE_TABLE)
        output.print_note(f"Wrote {output_path}")
    if unscaled := [name for name, vector in vectors.items() if not (vector.levels or vector.thresholds)]:
        output.print_note(f"{', '.join(unscaled)}: raw projections; the set-threshold command adds a scale.")
    if as_json:
        fields = ("tokens", "token_scores") if tokens else ()
        records = zip(rows.records(), rows, strict=True)
        output.print_json(
            {"detections": [r | {key: getattr(row, key) for key in fields} for r, row in records]}
        )
    elif tokens:
        rows.show()
    elif output_path:
        output.print_table(_summarize_scores(rows))
    else:
        output.print_table(
            [record | {"text": _get_last_content(record["text"])} for record in rows.records()]
        )


def _build_table_rows(rows: "sk.Detections") -> Iterator[list[Any]]:
    """Yield a table row for each text. A conversation is serialised as JSON, which `load_prompts` reads."""
    for group in batched(rows, rows.scores.shape[1]):
        text = group[0].text
        cell = text if isinstance(text, str) else json.dumps(text, ensure_ascii=False, default=str)
        yield [cell, *(value for row in group for value in (round(row.score, 5), row.flagged))]


def _summarize_scores(rows: "sk.Detections") -> list[dict[str, Any]]:
    return [
        {
            "trait": first.trait,
            "layer": first.layer,
            "texts": len(scores),
            "flagged": None if first.threshold is None else int((scores.double() > first.threshold).sum()),
            "mean score": scores.mean().item(),
        }
        for first, scores in zip(rows, rows.scores.T, strict=False)
    ]


def _get_last_content(text: Any) -> str:
    return text if isinstance(text, str) else text[-1]["content"]
