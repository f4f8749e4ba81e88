"""Texts to capture, and the passes over them that store, average or project their activations."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from steer_kernels.backends.precision import full_precision
from steer_kernels.batching.passes import copy_array_to_device, copy_indices_to_device
from steer_kernels.capturing.buffer import ActivationBuffer
from steer_kernels.capturing.options import CaptureOptions
from steer_kernels.capturing.reader import BatchReader, read_layers, validate_encoded_texts
from steer_kernels.capturing.token_means import TokenMeanAccumulator
from steer_kernels.datasets.labelled import Labelled
from steer_kernels.errors import InputError
from steer_kernels.fitting.planning import get_free_bytes
from steer_kernels.models import structure
from steer_kernels.models.identity import identify_model
from steer_kernels.models.layers import resolve_model_layers
from steer_kernels.models.sites import get_attention_head_width, get_site_width
from steer_kernels.models.types import Model, Tokenizer
from steer_kernels.report.progress import create_progress_bar, suppress_progress
from steer_kernels.text import prefetch
from steer_kernels.text.decoding import decode_each_token
from steer_kernels.text.encoding import Encoded, EncodedTexts, encode_texts, prefetch_encoded
from steer_kernels.values.activations import Activations, LabelledActivations, TokenActivations
from steer_kernels.values.encoding import Encoding
from steer_kernels.values.layers import Layers
from steer_kernels.values.pairs import PairSet, Text
from steer_kernels.values.sites import Site

# On a CPU, tokenisation would compete with the model for cores, and a chunk would delay errors by minutes.
_OVERLAP_DEVICE_TYPES = ("cuda", "mps", "xpu")


@dataclass(eq=False)
class Corpus:
    """The texts are ordered positive, then negative. `labels` is True for positive texts and for prompts."""

    model: Model
    tokenizer: Tokenizer
    texts: PairSet | Labelled | list[Text]
    labels: NDArray
    layers: tuple[int, ...]
    options: CaptureOptions
    encoding: Encoding  # as requested; once the texts are encoded, as the results record it
    site: Site = "residual"
    _encoded: EncodedTexts | None = None

    @classmethod
    def from_texts(
        cls,
        model: Model,
        tokenizer: Tokenizer,
        texts: PairSet | Labelled | list[Text],
        layers: Layers,
        options: CaptureOptions,
        recorded: Encoding | None = None,
        site: Site | None = None,
    ) -> Self:
        """Create a corpus. What `options` leaves unset follows a vector's `recorded` encoding."""
        if isinstance(texts, Labelled):
            labels = np.array(texts.labels)
        else:
            labels = np.repeat([True, False] if isinstance(texts, PairSet) else [True], len(texts))
        site = site or "residual"
        resolved = tuple(resolve_model_layers(model, layers, site))
        return cls(
            model, tokenizer, texts, labels, resolved, options, options.resolve_encoding(recorded), site
        )

    @property
    def paired(self) -> bool:
        return isinstance(self.texts, PairSet)

    @property
    def nbytes(self) -> int:
        """The size of the result of `capture_rows`."""
        return len(self.labels) * self.row_bytes

    @property
    def row_bytes(self) -> int:
        """The size of one token's state at all layers."""
        width = get_site_width(self.model, self.site, self.layers)
        return len(self.layers) * width * structure.get_compute_dtype(self.model).itemsize

    @property
    def encoded(self) -> EncodedTexts:
        """All texts. They are encoded on first use, unless a pass has done that."""
        if self._encoded is None:
            encoded = encode_texts(self.tokenizer, self.texts, self.encoding, answers=self._has_sides)
            self._validate_template_options(encoded)
            self._encoded, self.encoding = encoded, encoded.encoding
        return self._encoded

    @property
    def _has_sides(self) -> bool:
        return not isinstance(self.texts, list)

    def sample_texts(self, max_count: int) -> Self:
        """Return at most `max_count` evenly spaced texts of each side. Pairs stay paired."""
        sides = np.flatnonzero(self.labels), np.flatnonzero(~self.labels)
        kept = np.concatenate(
            [s[np.linspace(0, len(s) - 1, min(len(s), max_count), dtype=int)] for s in sides]
        )
        encoded = replace(self.encoded, texts=[self.encoded.texts[index] for index in kept])
        return replace(self, _encoded=encoded, labels=self.labels[kept])

    def capture_rows(self) -> list[Tensor]:
        """Return [L, N, D] for each side of pairs, or one such tensor for other texts."""
        return self._fill_buffer(with_token_means=False)[0]

    def capture_tokens(self) -> TokenActivations:
        """Return the state of every token. Raise before any pass if the result cannot fit in memory."""
        token_ids, device = [text.ids for text in self.encoded.texts], structure.get_input_device(self.model)
        offsets = np.cumsum([0, *map(len, token_ids)])
        # A CPU allocation would succeed, and the process be killed once the pages are written.
        if (size := int(offsets[-1]) * self.row_bytes) > (free_bytes := get_free_bytes(device)):
            raise InputError(
                f"the states of {offsets[-1]:,} tokens need {size:,} bytes, but {free_bytes:,} are free on "
                f"{device}; capture fewer layers or prompts at a time"
            )
        buffer = ActivationBuffer(self.layers, [offsets[-1]], device)

        def store_tokens(reader: BatchReader) -> None:
            members = reader.batch.members
            indices = np.concatenate([np.arange(offsets[i], offsets[i + 1]) for i in members])
            reader.read_tokens([range(len(token_ids[i])) for i in members], buffer.create_writer(indices))

        # A first token is kept like any other, so the check of the tokens that are read does not apply.
        encoded = replace(
            self.encoded, texts=[Encoded(ids, range(len(ids), len(ids)), 0) for ids in token_ids]
        )
        read_layers(self.model, encoded, self.layers, store_tokens, self.options, site=self.site)
        tokens = tuple(tuple(decode_each_token(self.tokenizer, ids)) for ids in token_ids)
        origin = self.layers, identify_model(self.model), self.encoding, self.site
        return TokenActivations(buffer.split_sides()[0], tokens, tuple(map(tuple, token_ids)), *origin)

    def capture_activations(self) -> Activations | LabelledActivations:
        """Return the activations of pairs or labelled texts."""
        sides, token_means = self._fill_buffer(with_token_means=self.encoding.token != "mean")
        texts: Any = self.texts
        groups = tuple(texts.groups) if texts.groups else None
        origin = self.layers, identify_model(self.model), texts.trait, self.encoding, groups
        head_width = get_attention_head_width(self.model, self.layers) if self.site == "heads" else None
        if self.paired:
            return Activations(sides[0], sides[1], *origin, token_means, self.site, head_width)
        return LabelledActivations(
            sides[0], tuple(self.labels.tolist()), *origin, token_means, self.site, head_width
        )

    def compute_means(self) -> Activations:
        """Return the mean of each side as one pair, in fp64 on the CPU. No row is stored."""
        weights = np.stack([side / side.sum() for side in (self.labels, ~self.labels)])
        device = structure.get_input_device(self.model)
        device = device if device.type == "cuda" else torch.device("cpu")  # not every accelerator has fp64
        totals: dict[int, Tensor] = {}

        def add_batch(reader: BatchReader) -> None:
            batch_weights = copy_array_to_device(weights[:, reader.text_indices], device)
            sums: dict[int, Tensor] = {}
            reader.read_rows(
                lambda layer, rows: sums.update({layer: batch_weights @ rows.to(device).double()})
            )
            # Only after the pass, because a batch that runs out of memory is retried.
            totals.update({layer: totals.get(layer, 0) + sums[layer] for layer in sums})

        self._run_pass(add_batch)
        positive, negative = torch.stack([totals[layer] for layer in self.layers]).cpu().split(1, 1)
        trait = getattr(self.texts, "trait", None)
        return Activations(
            positive, negative, self.layers, identify_model(self.model), trait, self.encoding, site=self.site
        )

    def compute_projections(self, directions: Tensor) -> NDArray:
        """Return [L, M]: the projection of each text on `directions` [L, D]. No row is stored."""
        device = structure.get_input_device(self.model)
        directions = directions.to(device, torch.float32)
        projections = directions.new_empty(len(self.layers), len(self.labels))

        def project_batch(reader: BatchReader) -> None:
            columns = copy_indices_to_device(reader.text_indices, device)

            def project_rows(layer: int, rows: Tensor) -> None:
                index = self.layers.index(layer)
                with full_precision(device):
                    projections[index, columns] = rows.to(directions) @ directions[index]

            reader.read_rows(project_rows)

        self._run_pass(project_batch)
        return projections.cpu().double().numpy()[:, self._find_originals()]

    def _fill_buffer(self, with_token_means: bool) -> tuple[list[Tensor], Tensor | None]:
        side_sizes = [len(self.labels) // 2] * 2 if self.paired else [len(self.labels)]
        buffer = ActivationBuffer(self.layers, side_sizes, structure.get_input_device(self.model))
        accumulator = TokenMeanAccumulator(self.labels, buffer) if with_token_means else None
        self._run_pass(accumulator or buffer)
        buffer.copy_duplicate_rows(self._find_originals())
        return buffer.split_sides(), accumulator.means if accumulator else None

    def _run_pass(self, consume: Callable[[BatchReader], object]) -> None:
        """Pass every text to `consume`. On an accelerator, many texts are encoded while earlier ones run."""
        read_chunk = partial(
            read_layers, self.model, layers=self.layers, consume=consume, options=self.options, site=self.site
        )
        can_overlap = structure.get_input_device(self.model).type in _OVERLAP_DEVICE_TYPES
        if self._encoded or not can_overlap or len(self.texts) < 2 * prefetch.FIRST_CHUNK_SIZE:
            return read_chunk(self.encoded)
        texts: list[Any] = [None] * len(self.labels)
        validate = partial(validate_encoded_texts, self.model)
        with (
            prefetch_encoded(
                self.tokenizer, self.texts, self.encoding, answers=self._has_sides, validate=validate
            ) as chunks,
            create_progress_bar(len(texts), "Capturing", unit=" texts") as bar,
            suppress_progress(),
        ):
            for indices, chunk in chunks:
                if self._has_sides:  # all texts or none are templated, so the first chunk decides
                    self._validate_template_options(chunk)
                read_chunk(chunk, corpus_indices=indices)
                bar.update(len(indices))
                for index, text in zip(indices, chunk.texts, strict=True):
                    texts[index] = text
        self._validate_template_options(chunk)
        self._encoded, self.encoding = replace(chunk, texts=texts), chunk.encoding
        return None

    def _validate_template_options(self, encoded: EncodedTexts) -> None:
        if self.options.template_options and not encoded.encoding.templated:
            raise InputError(
                f"template_options={dict(self.options.template_options)} has no effect, because no text uses "
                "the chat template; remove it, or pass chat=True or conversations"
            )

    def _find_originals(self) -> NDArray:
        """Return, for each text, the index of the first text with the same tokens up to the end of `read`."""
        first_indices: dict[tuple[int, ...], int] = {}
        keys = ((text.read.start, *text.ids[: text.read.stop]) for text in self.encoded.texts)
        return np.array([first_indices.setdefault(key, index) for index, key in enumerate(keys)])
