"""The device's part of `detect`. Projections are taken in the hook, so no activation outlives its batch."""

from collections.abc import Callable, Sequence
from itertools import batched
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from steer_kernels.batching.passes import copy_indices_to_device
from steer_kernels.capturing.options import CaptureOptions
from steer_kernels.capturing.reader import BatchReader, read_layers
from steer_kernels.detection.continuations import read_continuations
from steer_kernels.detection.planning import PackedTexts
from steer_kernels.detection.scorer import ProjectionScorer, select_detection_layer
from steer_kernels.errors import InputError
from steer_kernels.models import structure
from steer_kernels.models.types import Model
from steer_kernels.report.progress import suppress_progress
from steer_kernels.text.encoding import Encoded, EncodedTexts
from steer_kernels.values.encoding import Encoding
from steer_kernels.values.vector import SteeringVector

_UNCACHED_BATCH_SIZE = 64  # sequences that each hold a copy of a long prefix


class TokenScoreChunk(NamedTuple):
    """`scores[offsets[n] : offsets[n + 1]]` is [T, vectors] for the answer of text `first_index + n`."""

    first_index: int
    texts: PackedTexts
    scores: Tensor
    offsets: np.ndarray


class SequenceScorer:
    """Scores token sequences for vectors of one site in one pass. Results are [N, vectors], on the CPU.

    `per_token` selects the token levels. `on_progress` is called with the number of sequences finished.
    """

    def __init__(
        self,
        model: Model,
        vectors: Sequence[SteeringVector],
        options: CaptureOptions,
        per_token: bool,
        on_progress: Callable[[int], object],
    ) -> None:
        self._model, self._options, self._on_progress = model, options, on_progress
        self._vector_count, self._device = len(vectors), structure.get_input_device(model)
        self._site = vectors[0].site
        self._scorers: dict[int, tuple[ProjectionScorer, Tensor]] = {}
        layers = np.array([select_detection_layer(vector) for vector in vectors])
        for layer in np.unique(layers).tolist():
            columns = np.flatnonzero(layers == layer).tolist()
            scorer = ProjectionScorer([vectors[column] for column in columns], layer, per_token=per_token)
            self._scorers[layer] = scorer, copy_indices_to_device(columns, self._device)

    def score_tokens(self, texts: PackedTexts, separator_id: int) -> tuple[Tensor, Tensor, np.ndarray]:
        """Return the texts' scores, those of all their answer tokens, and each text's offset in those."""
        start, _, read_start, read_stop, answer = texts.table.T
        # An answer's first token at index 0 would have a large activation, so it is read after a separator.
        unprefixed = np.flatnonzero(answer == 0)
        first_ids, first_id_indices = np.unique(texts.ids[start[unprefixed]], return_inverse=True)
        extras = [Encoded([separator_id, token_id], range(1, 2), 1) for token_id in first_ids.tolist()]
        sequences = texts.unpack() + extras
        offsets = np.cumsum([0, *(len(sequence.ids) - sequence.answer for sequence in sequences)])
        scores = self.score_sequences(sequences, offsets)
        self._on_progress(-len(extras))
        scores[offsets[unprefixed]] = scores[offsets[len(start) + first_id_indices]]
        origins, lengths = offsets[: len(start)] - answer, read_stop - read_start
        read_rows = torch.from_numpy(_concatenate_ranges(origins + read_start, origins + read_stop))
        bags = torch.from_numpy(lengths.cumsum() - lengths)
        return embedding_bag(read_rows, scores, bags, mode="mean"), scores, offsets

    def score_continuations(self, prefix: list[int], suffixes: list[Encoded]) -> Tensor:
        """Score each of `suffixes` after `prefix`, which runs only once where the model's cache is exact."""
        states = None
        if self._options.share_prefixes:
            states = read_continuations(self._model, prefix, suffixes, list(self._scorers), self._site)
        if states is None:
            batches = batched((suffix.replace_prefix(0, prefix) for suffix in suffixes), _UNCACHED_BATCH_SIZE)
            return torch.cat([self.score_sequences(list(batch)) for batch in batches])
        scores = torch.empty(len(suffixes), self._vector_count, dtype=torch.float32, device=self._device)
        for layer, (scorer, columns) in self._scorers.items():
            scores[:, columns] = scorer(states[layer]).to(self._device)
        self._on_progress(len(suffixes))
        return _require_finite(scores.cpu())

    def score_sequences(self, sequences: list[Encoded], offsets: np.ndarray | None = None) -> Tensor:
        """Return a row for each sequence, or with `offsets` a row for each of its answer tokens."""
        row_count = len(sequences) if offsets is None else offsets[-1]
        scores = torch.empty(row_count, self._vector_count, dtype=torch.float32, device=self._device)

        def score_batch(reader: BatchReader) -> None:
            members = reader.batch.members
            rows = members if offsets is None else _concatenate_ranges(offsets[members], offsets[1:][members])
            row_indices = copy_indices_to_device(rows, self._device)[:, None]

            def store_scores(layer: int, hidden: Tensor) -> None:
                scorer, columns = self._scorers[layer]
                scores[row_indices, columns] = scorer(hidden).to(self._device)

            if offsets is None:
                reader.read_rows(store_scores)
            else:
                spans = [range(sequences[member].answer, len(sequences[member].ids)) for member in members]
                reader.read_tokens(spans, store_scores)
            self._on_progress(len(members))

        encoded = EncodedTexts(sequences, Encoding(), lambda _: "a text")
        with suppress_progress():
            read_layers(
                self._model, encoded, list(self._scorers), score_batch, self._options, site=self._site
            )
        return _require_finite(scores.cpu())


def _require_finite(scores: Tensor) -> Tensor:
    if not scores.isfinite().all():
        raise InputError("the activations are not finite; fp16 overflows in many models, so use bf16")
    return scores


def _concatenate_ranges(starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    lengths = stops - starts
    return np.repeat(stops - lengths.cumsum(), lengths) + np.arange(lengths.sum())
