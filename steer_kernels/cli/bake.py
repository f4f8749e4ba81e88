"""`steer-kernels bake`."""

from pathlib import Path
from typing import Annotated

import steer_kernels as sk
from steer_kernels.baking.options import BakeOptions, resolve_output
from steer_kernels.cli import output
from steer_kernels.cli.flags import flag
from steer_kernels.cli.inputs import load_vector
from steer_kernels.cli.options import AnyModel, Json, LayersFlag, ModelOptions
from steer_kernels.datasets.prompts import load_prompts


def bake(
    *,
    model: ModelOptions,
    vector_paths: Annotated[list[Path], flag("--vector", "Repeat it to bake several.", metavar="FILE")],
    path: Annotated[Path, flag("--output", "A new directory, or a .gguf for llama.cpp.", metavar="PATH")],
    options: BakeOptions,
    layers: LayersFlag = "all",
    texts_path: Annotated[
        Path | None, flag("--texts", "More text to fit and verify on.", metavar="FILE")
    ] = None,
    column: Annotated[str | None, flag("--text-column", "The column of --texts.", metavar="NAME")] = None,
    sheet: Annotated[str | None, flag("--sheet", "The sheet of an xlsx file.", metavar="NAME")] = None,
    any_model: AnyModel = False,
    as_json: Json = False,
) -> None:
    """Write a vector into the weights: a LoRA adapter for PEFT, vLLM or llama.cpp, or a checkpoint."""
    model.require_name()
    output_format, _ = resolve_output(path, options.merge)
    if texts_path is None and (column or sheet):
        raise sk.InputError("--text-column and --sheet need a file: give it with --texts")
    texts = None if texts_path is None else load_prompts(texts_path, column=column, sheet=sheet)
    vectors = [load_vector(vector_path, layers, any_model) for vector_path in vector_paths]
    if output_format == "gguf":
        from steer_kernels.baking.gguf_adapter import get_gguf_architecture

        get_gguf_architecture(model.load_config())
    result = sk.bake(*model.load(), vectors, path, texts=texts, **options.to_keywords())
    output.print_note(f"Wrote {path}")
    if as_json:
        output.print_json(result)
    else:
        output.print_line(str(result))
