"""The projections of texts on an existing vector, for `evaluate` and `set_threshold`."""

from os import PathLike
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from steer_kernels.capturing.options import CaptureOptions
from steer_kernels.datasets.inspection import inspect_dataset
from steer_kernels.datasets.labelled import Labelled, load_labelled
from steer_kernels.detection.detect import score_texts
from steer_kernels.detection.options import PoolingOptions
from steer_kernels.detection.pooling import Pooling
from steer_kernels.detection.scorer import get_levels
from steer_kernels.errors import InputError
from steer_kernels.fitting.projections import Projections
from steer_kernels.fitting.scoring import project_sides
from steer_kernels.fitting.sides import Sides
from steer_kernels.models.identity import validate_vector, validate_vector_source
from steer_kernels.models.structure import get_compute_dtype
from steer_kernels.models.types import Tokenizer
from steer_kernels.probing.source import ActivationSource, compute_projections
from steer_kernels.storage.loading import load_activations, load_activations_metadata
from steer_kernels.storage.reading import truncate_repr
from steer_kernels.values.activations import Activations, PromptActivations
from steer_kernels.values.pairs import PairSet
from steer_kernels.values.vector import SteeringVector


class ProjectionSource:
    """Texts with a model, or their activations. With `allow_unlabelled`, unlabelled ones are negatives.

    `labels` is known before any forward pass. `dtype` is that of the hidden states.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Tokenizer | None,
        texts: Any,
        vector: SteeringVector,
        options: PoolingOptions,
        allow_unlabelled: bool = False,
    ) -> None:
        self._model, self._options = model, options
        self._tokenizer: Any = tokenizer
        self.data: Any = None
        if allow_unlabelled and tokenizer is not None and texts is not None:
            self.data = texts = _read_texts_of_any_kind(texts)
        elif (
            allow_unlabelled
            and tokenizer is None
            and texts is None
            and not options.to_keywords(CaptureOptions)
        ):
            self.data = load_activations_metadata(model) if isinstance(model, str | PathLike) else model
        if isinstance(self.data, list | PromptActivations):
            count = len(self.data) if isinstance(self.data, list) else self.data.rows.shape[1]
            self.labels = np.zeros(count, bool)
        else:
            self._source = ActivationSource(model, tokenizer, texts, options, site=vector.site)
            self.data = self._source.data
            self.labels = np.array(self._source.labels or np.repeat([True, False], self._source.count))
        if tokenizer is not None:
            validate_vector(model, vector, vector.site)
            self.dtype = get_compute_dtype(model)
        elif options.resolve_window(vector.threshold_window):
            raise InputError('max pooling needs a model and texts; with activations, pass pooling="mean"')
        else:
            rows = self.data.positive if isinstance(self.data, Activations) else self.data.rows
            validate_vector_source(self.data.model, rows.shape[-1], vector, self.data.site)
            self.dtype = rows.dtype

    def project_whole_texts(self, vector: SteeringVector) -> tuple[Projections, Any]:
        """Return the projections of labelled texts or pairs, and their activations or streamed corpus."""
        data = self._source.load_activations(vector.layers, vector.detection_encoding, stream=True)
        return compute_projections(data, _stack_directions(vector)), data

    def project_pooled_texts(self, vector: SteeringVector) -> Projections:
        """Return the projections from which `detect` would compute each text's score at each layer."""
        is_paired = isinstance(self.data, PairSet)
        if isinstance(self.data, PromptActivations):
            is_file = isinstance(self._model, str | PathLike)
            data: Any = (
                load_activations(self._model, vector.layers) if is_file else self.data.select(vector.layers)
            )
            sides = Sides.from_tensors(data.rows, data.rows, vector.layers, "auto")
            return Projections(project_sides(sides, _stack_directions(vector))[0], self.labels, paired=False)
        # `detect` reads a prompt only as a chat turn, which a model without a template lacks.
        has_prompts = is_paired and any(pair.prompt for pair in self.data)
        if self._tokenizer is None or (
            has_prompts and not self._options.resolve_window(vector.threshold_window)
        ):
            return self.project_whole_texts(vector)[0]
        texts = self.data if isinstance(self.data, list) else load_labelled(self.data).texts
        vectors = [vector.select(layer) for layer in vector.layers]
        scores, _ = score_texts(self._model, self._tokenizer, texts, vectors, self._options, tokens=False)
        negative, positive = self.get_scale(vector)[..., None]
        return Projections(
            negative + scores.T.double().numpy() * (positive - negative), self.labels, is_paired
        )

    def get_scale(self, vector: SteeringVector) -> NDArray:
        """Return the projections [2, L] that `detect` scores 0 and 1."""
        per_token = Pooling.from_options(vector, self._options).uses_token_levels
        return np.array([get_levels(vector, layer, per_token) for layer in vector.layers]).T


def _stack_directions(vector: SteeringVector) -> Tensor:
    device = vector.directions[vector.layers[0]].device
    return torch.stack([direction.to(device) for direction in vector.directions.values()])


def _read_texts_of_any_kind(source: Any) -> Any:
    """Return pairs, labelled texts, or a list. Raise for a table that may hold unrecognised labels."""
    if isinstance(source, PairSet | Labelled):
        return source
    texts, unused_columns = inspect_dataset(source)
    if isinstance(texts, list) and unused_columns:
        raise InputError(
            f"texts has no recognised label column, but has the column {truncate_repr(unused_columns[0])}; "
            "pass sk.load_labelled(..., label=), or sk.load_prompts(...) if every text is negative"
        )
    return texts
