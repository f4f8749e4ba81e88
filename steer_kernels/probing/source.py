"""The activations of `train`, `optimize` and `evaluate`: captured from a model, or supplied."""

from os import PathLike
from typing import Any

import numpy as np
from torch import Tensor

from steer_kernels.backends.registry import select_backend
from steer_kernels.capturing.corpus import Corpus
from steer_kernels.capturing.options import CaptureOptions
from steer_kernels.datasets.labelled import Labelled, load_pairs_or_labelled
from steer_kernels.detection.scorer import attach_token_levels
from steer_kernels.errors import InputError
from steer_kernels.fitting.labelled import LabelledRows
from steer_kernels.fitting.planning import get_free_bytes
from steer_kernels.fitting.projections import Projections
from steer_kernels.fitting.scoring import project_sides
from steer_kernels.fitting.sides import Sides, build_non_finite_error
from steer_kernels.models.layers import resolve_model_layers
from steer_kernels.models.sites import get_attention_head_width, get_site_width
from steer_kernels.models.structure import get_blocks, get_compute_dtype, get_input_device
from steer_kernels.models.types import Model, Tokenizer
from steer_kernels.storage.loading import load_activations, load_activations_metadata
from steer_kernels.storage.reading import StrPath
from steer_kernels.values.activations import (
    Activations,
    LabelledActivations,
    PromptActivations,
    TokenActivations,
)
from steer_kernels.values.encoding import Encoding
from steer_kernels.values.layers import Layers, resolve_layers
from steer_kernels.values.pairs import PairSet
from steer_kernels.values.sites import Site
from steer_kernels.values.vector import SteeringVector

ContrastiveActivations = Activations | LabelledActivations
type ModelOrActivations = Model | ContrastiveActivations | StrPath

# A job that can stream still stores the activations of up to this many texts, or this many bytes.
_MAX_STORED_TEXTS, _MAX_STORED_BYTES = 2**14, 2**24
_TOKEN_LEVEL_SAMPLE_SIZE = 128  # texts per side


class ActivationSource:
    """A model with pairs or labelled texts, or activations that were captured earlier.

    `count`, `labels` and `data.groups` are known before any forward pass, so invalid options fail early.
    """

    def __init__(
        self,
        model: ModelOrActivations,
        tokenizer: Tokenizer | None,
        texts: Any,
        options: CaptureOptions,
        backend: str = "auto",
        site: Site | None = None,
    ) -> None:
        self._model: Any = model
        self._tokenizer: Any = tokenizer
        self._options, self._site = options, site
        self.data: ContrastiveActivations | PairSet | Labelled
        if isinstance(model, ContrastiveActivations | PromptActivations | TokenActivations | str | PathLike):
            if tokenizer is not None or texts is not None:
                raise InputError("give a loaded model with its tokenizer and pairs, or activations alone")
            activations = load_activations_metadata(model) if isinstance(model, str | PathLike) else model
            if not isinstance(activations, ContrastiveActivations):
                raise InputError("these activations are of single prompts; capture pairs or labelled texts")
            if names := options.to_keywords(CaptureOptions):
                raise InputError(f'"{min(names)}" cannot change activations that are already captured')
            if site not in (None, activations.site):
                raise InputError(
                    f"these activations were captured at site={activations.site!r}, not at site={site!r}; "
                    "capture them again"
                )
            self.data = activations
        elif tokenizer is None or texts is None:
            raise InputError("a model needs its tokenizer and pairs; only activations can be given alone")
        else:
            get_blocks(model)  # raises unless it is a causal language model
            select_backend(backend, get_input_device(model), (get_compute_dtype(model),))
            self.data = load_pairs_or_labelled(texts)
        self.labels: tuple[bool, ...] | None = getattr(self.data, "labels", None)  # None for pairs
        if isinstance(self.data, Activations):
            self.count = self.data.positive.shape[1]
        else:
            self.count = len(self.data if isinstance(self.data, PairSet) else self.data.labels)

    def find_heads(self, layers: Layers) -> tuple[list[int], int]:
        """Return those of `layers` that have attention, and the number of heads in each. No model runs."""
        if not isinstance(self.data, ContrastiveActivations):
            resolved = resolve_model_layers(self._model, layers, "heads")
            return resolved, get_site_width(self._model, "heads", resolved) // get_attention_head_width(
                self._model, resolved
            )
        if self.data.head_width is None:
            raise InputError("these activations have no head_width; set it with dataclasses.replace")
        rows = self.data.positive if isinstance(self.data, Activations) else self.data.rows
        resolved = resolve_layers(layers, self.data.model.layer_count, self.data.layers)
        return resolved, rows.shape[2] // self.data.head_width

    def load_activations(self, layers: Layers, recorded: Encoding | None = None, stream: bool = False) -> Any:
        """Return the activations. With `stream`, return a `Corpus` instead if they are too large to store."""
        if isinstance(self._model, str | PathLike):
            return load_activations(self._model, layers)
        if isinstance(self.data, ContrastiveActivations):
            return self.data.select(layers)
        corpus = Corpus.from_texts(
            self._model, self._tokenizer, self.data, layers, self._options, recorded, self._site
        )
        return corpus if stream and _is_too_large(corpus) else corpus.capture_activations()


def _is_too_large(corpus: Corpus) -> bool:
    return corpus.nbytes > _MAX_STORED_BYTES and (
        len(corpus.labels) > _MAX_STORED_TEXTS
        or corpus.nbytes > get_free_bytes(get_input_device(corpus.model)) // 2
    )


def build_solver_input(activations: ContrastiveActivations, backend: str) -> Sides | LabelledRows:
    if isinstance(activations, Activations):
        return Sides.from_tensors(activations.positive, activations.negative, activations.layers, backend)
    return LabelledRows.from_tensors(activations.rows, activations.labels, activations.layers, backend)


def compute_projections(
    data: ContrastiveActivations | Corpus, directions: Tensor, backend: str = "auto"
) -> Projections:
    """Project every text on the direction of each layer. `directions` is [L, D]."""
    if isinstance(data, Corpus):
        values = data.compute_projections(directions)
        if not (finite := np.isfinite(values).all(1)).all():
            location = f" at layer {data.layers[finite.argmin()]}"
            raise build_non_finite_error(location, get_compute_dtype(data.model))
        return Projections(values, data.labels, data.paired)
    if isinstance(data, Activations):
        sides = Sides.from_tensors(data.positive, data.negative, data.layers, backend)
        values = np.hstack(project_sides(sides, directions))
        return Projections(values, np.repeat([True, False], values.shape[1] // 2), paired=True)
    values, _ = project_sides(Sides.from_tensors(data.rows, data.rows, data.layers, backend), directions)
    return Projections(values, np.array(data.labels), paired=False)


def measure_token_levels(vector: SteeringVector, data: ContrastiveActivations | Corpus) -> SteeringVector:
    """Return `vector` with the token levels of `data`. For a streamed corpus they come from a sample."""
    activations = (
        data.sample_texts(_TOKEN_LEVEL_SAMPLE_SIZE).capture_activations()
        if isinstance(data, Corpus)
        else data
    )
    return attach_token_levels(vector, activations)
