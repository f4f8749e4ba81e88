"""Load a command's texts, activations and vectors."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import steer_kernels as sk
from steer_kernels.capturing.options import CaptureOptions
from steer_kernels.cli import output
from steer_kernels.cli.options import DataOptions, ModelOptions
from steer_kernels.datasets.labelled import Labelled
from steer_kernels.datasets.prompts import load_prompts
from steer_kernels.errors import InputError
from steer_kernels.values.encoding import Encoding
from steer_kernels.values.layers import Layers, parse_layers
from steer_kernels.values.pairs import PairSet, Text


class CommandInputs:
    """A model and texts, or a file of their activations. No weights load before `load_arguments`.

    With `allow_unlabelled`, --negative alone or the activations of prompts are texts that are all negative.
    """

    def __init__(
        self,
        model: ModelOptions,
        pairs: DataOptions,
        options: CaptureOptions,
        activations_path: Path | None,
        allow_unlabelled: bool = False,
    ) -> None:
        self.model, self._options, self._activations_path = model, options, activations_path
        if activations_path is None:
            model.require_name()
            given = pairs.to_keywords().keys() - {"text", "sheet"}
            if is_unlabelled := allow_unlabelled and given == {"negatives"}:
                self.data: Any = load_prompts(pairs.negatives, column=pairs.text, sheet=pairs.sheet)
            else:
                self.data = pairs.load()
            self.count = len(self.data)
        elif (model.to_keywords() | pairs.to_keywords()).keys() - {"device", "trait"}:
            raise InputError(
                f"{activations_path} holds activations, so options for a model or pairs do not apply"
            )
        else:
            from steer_kernels.probing.source import ActivationSource
            from steer_kernels.storage.loading import load_activations_metadata

            self.data = load_activations_metadata(activations_path)
            if is_unlabelled := allow_unlabelled and isinstance(self.data, sk.PromptActivations):
                self.count = self.data.rows.shape[1]
            else:
                self.count = ActivationSource(self.data, None, None, options).count
            self.model = replace(model, device=model.device or "cpu")  # the file may not fit a GPU
        self.trait = pairs.trait or getattr(self.data, "trait", None)
        self.labels: tuple[bool, ...] | None = getattr(self.data, "labels", None)  # None for pairs
        if is_unlabelled:
            self.labels = (False,) * self.count
        self.unit = "texts" if self.labels else "pairs"

    def load_arguments(self, layers: Layers) -> tuple[Any, Any, Any]:
        """Return the `model`, `tokenizer` and `pairs` of a call such as `train`."""
        if self._activations_path is None:
            return (*self.model.load(layers), self.data)
        activations: Any = sk.load_activations(self._activations_path, layers)
        device = self.model.select_device()
        tensors = {
            name: value.to(device) for name, value in vars(activations).items() if hasattr(value, "to")
        }
        trait = {"trait": self.trait} if self.trait else {}
        return replace(activations, **trait, **tensors), None, None

    def print_preview(self, layers: Layers, as_json: bool, recorded: Encoding | None = None) -> None:
        if self._activations_path is not None:
            raise InputError(f"--dry-run shows texts, and {self._activations_path} holds none")
        print_text_preview(self.model, self.data, layers, self._options.resolve_encoding(recorded), as_json)


def print_text_preview(
    model: ModelOptions,
    texts: PairSet | Labelled | list[Text],
    layers: Layers,
    encoding: Encoding,
    as_json: bool,
) -> None:
    from steer_kernels.text.preview import preview_texts

    tokenizer, context_length = model.load_without_weights(layers)
    previews = preview_texts(tokenizer, texts, encoding, context_length)
    unit = {PairSet: "pairs", Labelled: "labelled texts"}.get(type(texts), "prompts")
    if as_json:
        output.print_json({unit.split()[0]: len(texts), "texts": previews})
        return
    for text in previews:
        output.print_line(f"{text.label} ({text.token_count} tokens)\n{text}\n")
    output.print_line(f"The tokens between ⟦ and ⟧ are read. Number of {unit}: {len(texts)}.")


def load_vector(path: Path, layers: str = "all", any_model: bool = False) -> "sk.SteeringVector":
    vector = sk.load(path)
    vector = vector if parse_layers(layers) is None else vector.select(layers)
    return vector.for_any_model() if any_model else vector
