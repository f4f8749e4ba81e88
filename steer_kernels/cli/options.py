"""The flags that several commands share. This module imports no torch."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from steer_kernels.cli.flags import flag
from steer_kernels.datasets.labelled import Labelled, load_pairs_or_labelled
from steer_kernels.datasets.pairs import load_pairs
from steer_kernels.datasets.prompts import load_prompts
from steer_kernels.errors import InputError
from steer_kernels.options import Options, option
from steer_kernels.probing.options import LayerOptions
from steer_kernels.storage.outputs import validate_vector_output
from steer_kernels.values.layers import Layers as LayerSpec
from steer_kernels.values.layers import parse_layers, resolve_layers
from steer_kernels.values.pairs import PairSet, Text

if TYPE_CHECKING:
    import torch
    from transformers import PreTrainedConfig

    from steer_kernels.models.types import Model, Tokenizer


def _validate_layers(text: str) -> str:
    parse_layers(text)
    return text


_LAYERS_HELP = LayerOptions.specs["layers"].help

Json = Annotated[bool, flag("--json", "Print one JSON document instead of tables.")]
Plot = Annotated[Path | None, flag("--plot", "Plot the result: .png, .svg or .pdf.", metavar="FILE")]
DryRun = Annotated[bool, flag("--dry-run", "Show the encoded texts and the read token; load no weights.")]
LayersFlag = Annotated[
    str, Option("--layers", help=_LAYERS_HELP, metavar="LAYERS", callback=_validate_layers)
]
AnyModel = Annotated[bool, flag("--any-model", "Accept a vector that was made on another model.")]
VectorOutput = Annotated[
    Path | None, flag("--output", "A .safetensors, .gguf or Ster .json file.", metavar="FILE")
]
ActivationsFile = Annotated[
    Path | None, flag("--activations", "A file from extract, instead of a model and pairs.", metavar="FILE")
]


class ModelOptions(Options, panel="Model"):
    name: str | None = option(None, "A Hugging Face model id or a directory.", flag="--model")
    revision: str | None = option(None, "A branch, tag or commit.")
    device: str | None = option(None, "cpu, cuda[:N], mps or auto. Default: the fastest one.")
    dtype: str | None = option(None, "fp32 (the default on a CPU), bf16, fp16 or auto (as saved).")
    trust_remote_code: bool = option(False, "Run the model's own code, and the Hub kernels that it needs.")
    tensor_parallel: bool = option(False, "Shard the model over the ranks that torchrun started.")

    def require_name(self) -> str:
        if not self.name:
            raise InputError("--model is required: pass a Hugging Face model id or a directory")
        return self.name

    def select_device(self) -> "torch.device":
        from steer_kernels.models.loading import select_device

        return select_device(self.device)

    def validate_backend(self, backend: str) -> None:
        from steer_kernels.backends.registry import select_backend

        select_backend(backend, self.select_device(), ())

    def validate_vector_output(self, path: Path | None, layers: LayerSpec) -> None:
        """Raise if `path` cannot hold a vector for `layers` of this model. It loads no weights."""
        if path is not None:
            config = self.load_config()
            text_config = config.get_text_config()
            resolved = resolve_layers(layers, text_config.num_hidden_layers)
            width = getattr(text_config, "hidden_size", 0)
            validate_vector_output(path, layers=resolved, model_type=config.model_type, width=width)

    def load_config(self) -> "PreTrainedConfig":
        name = self.require_name()
        from steer_kernels.models.loading import load_config

        return load_config(name, revision=self.revision, trust_remote_code=self.trust_remote_code)

    def load_without_weights(self, layers: LayerSpec = "all") -> tuple["Tokenizer", int | None]:
        """Return the tokenizer and the context length. Raise if the model lacks one of `layers`."""
        config = self.load_config()
        from steer_kernels.models.loading import load_tokenizer
        from steer_kernels.models.structure import get_context_length

        resolve_layers(layers, config.get_text_config().num_hidden_layers)
        tokenizer = load_tokenizer(
            self.require_name(), revision=self.revision, trust_remote_code=self.trust_remote_code
        )
        return tokenizer, get_context_length(config)  # type: ignore[arg-type]

    def load(self, layers: LayerSpec = "all") -> tuple["Model", "Tokenizer"]:
        """Return the model and its tokenizer. The weights load last, after every quick validation."""
        tokenizer, _ = self.load_without_weights(layers)
        from steer_kernels.models.loading import load_model

        return load_model(**vars(self)), tokenizer


class PairColumns(Options, panel="Columns"):
    positive: str | None = option(None, "The column of texts with the trait.", flag="--positive-column")
    negative: str | None = option(None, "The column of texts without it.", flag="--negative-column")
    prompt: str | None = option(None, "The column of prompts that both sides answer.", flag="--prompt-column")
    group: str | None = option(None, "Rows with one value in it stay in one fold.", flag="--group-column")
    sheet: str | None = option(None, "The sheet of an xlsx file.")


class ColumnOptions(PairColumns, panel="Columns"):
    """The columns of pairs and of labelled texts."""

    text: str | None = option(None, "Labelled texts: the column of texts.", flag="--text-column")
    label: str | None = option(None, "Labelled texts: the column of labels.", flag="--label-column")
    positive_label: str | None = option(None, "The label of the texts with the trait.", metavar="LABEL")


class PairOptions(PairColumns):
    path: Path | None = option(None, "JSON, JSON Lines, CSV, TSV, Parquet or xlsx.", flag="--pairs")
    trait: str | None = option(None, "The name saved with the vector. Default: the file's name.")

    def load(self) -> PairSet:
        if self.path is None:
            raise InputError("--pairs is required: pass a file of contrastive pairs")
        return load_pairs(self.path, trait=self.trait, **self.to_keywords(PairColumns))


class DataOptions(ColumnOptions, PairOptions):
    """Pairs or labelled texts."""

    path: Path | None = option(
        None, "Pairs or labelled texts: JSON, JSON Lines, CSV, TSV, Parquet or xlsx.", flag="--pairs"
    )
    positives: Path | None = option(None, "Instead: a file of texts with the trait.", flag="--positive")
    negatives: Path | None = option(None, "With --positive: a file of texts without it.", flag="--negative")

    @property
    def paths(self) -> tuple[Path | None, ...]:
        return self.path, self.positives, self.negatives

    def load(self) -> PairSet | Labelled:  # type: ignore[override]
        columns = self.to_keywords(ColumnOptions)
        if self.path and not (self.positives or self.negatives):
            return load_pairs_or_labelled(self.path, trait=self.trait, **columns)
        if self.path or not (self.positives and self.negatives):
            raise InputError(
                "give one file with --pairs, or a file for each side with --positive and --negative"
            )
        if columns.keys() - {"text", "sheet"}:
            raise InputError("a file for each side takes no option for columns but --text-column and --sheet")
        read_side = partial(load_prompts, column=self.text, sheet=self.sheet)
        return Labelled(
            read_side(self.positives), read_side(self.negatives), self.trait or self.positives.stem
        )


class PromptOptions(Options):
    texts: list[str] | None = option(None, "A prompt. Repeatable.", flag="--prompt", metavar="TEXT")
    path: Path | None = option(None, "A file of prompts: JSON, a table, or one per line.", flag="--prompts")

    def load(self, column: str | None = None, sheet: str | None = None) -> list[Text]:
        if not self.texts and self.path is None:
            raise InputError("give a prompt with --prompt, or a file of them with --prompts")
        if self.path is None and (column or sheet):
            raise InputError("--prompt-column and --sheet need a file: give it with --prompts")
        inline = load_prompts(self.texts) if self.texts else []
        return inline + (load_prompts(self.path, column=column, sheet=sheet) if self.path else [])
