"""Runs encoded texts through a model in batches, and passes each batch to a consumer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from steer_kernels.batching.passes import Batch, copy_indices_to_device, run_batches, run_blocks
from steer_kernels.batching.planning import plan_batches
from steer_kernels.capturing.options import CaptureOptions
from steer_kernels.errors import InputError
from steer_kernels.models.hooks import Hooks, inference_context
from steer_kernels.models.structure import get_input_device
from steer_kernels.models.types import Model
from steer_kernels.text.encoding import EncodedTexts
from steer_kernels.values.sites import Site

type LayerCallback = Callable[[int, Tensor], object]
"""Receives a layer and a selection of its outputs, inside the forward hook."""


@dataclass(frozen=True)
class BatchReader:
    """A batch that has not run yet. If it runs out of memory, its members return in smaller batches."""

    model: Model
    encoded: EncodedTexts
    layers: Sequence[int]
    batch: Batch
    corpus_indices: Sequence[int]  # of `encoded.texts`, which may be one chunk of a corpus
    observe: LayerCallback | None = None  # also receives every position's hidden state, flattened
    site: Site = "residual"

    @property
    def text_indices(self) -> list[int]:
        """The indices of the batch's members in the whole corpus."""
        return [self.corpus_indices[member] for member in self.batch.members]

    def read_tokens(self, spans: Sequence[range], callback: LayerCallback) -> None:
        """Run the batch. `callback` receives [T, D]: each member's span of tokens, concatenated."""
        indices = copy_indices_to_device(self.batch.get_flat_indices(spans), get_input_device(self.model))

        def select_tokens(layer: int, hidden: Tensor) -> None:
            callback(layer, hidden.flatten(0, 1).index_select(0, indices.to(hidden.device)))
            if self.observe:
                self.observe(layer, hidden.flatten(0, 1))

        inputs = self.batch.build_inputs(self.model)
        if self.site == "residual":
            return run_blocks(self.model, inputs, self.layers, select_tokens)
        states: dict[int, Tensor] = {}  # copies, because Falcon adds to its MLP's output in place

        def select_site_tokens(layer: int, _: Tensor) -> None:
            if layer not in states:
                raise InputError(f"layer {layer} does not call the module of site={self.site!r}")
            select_tokens(layer, states.pop(layer))

        with Hooks(self.model) as hooks:
            for layer in self.layers:
                hooks.add_hidden_hook(
                    layer, lambda k, hidden: states.update({k: hidden.clone()}), site=self.site
                )
            return run_blocks(self.model, inputs, self.layers, select_site_tokens)

    def read_rows(self, callback: LayerCallback) -> None:
        """Run the batch. `callback` receives [members, D]: each member's mean over its `read` span."""
        spans = [self.encoded.texts[member].read for member in self.batch.members]
        if all(len(span) == 1 for span in spans):
            return self.read_tokens(spans, callback)
        starts = copy_indices_to_device([0, *accumulate(map(len, spans[:-1]))], get_input_device(self.model))

        def average_spans(layer: int, tokens: Tensor) -> None:
            upcast = tokens.to(torch.promote_types(tokens.dtype, torch.float32))
            indices = torch.arange(len(tokens), device=tokens.device)
            callback(layer, embedding_bag(indices, upcast, starts.to(tokens.device), mode="mean").to(tokens))

        return self.read_tokens(spans, average_spans)


def validate_encoded_texts(model: Model, encoded: EncodedTexts) -> None:
    """Raise if a text does not fit `model`, or would be read at its first token."""
    encoded.validate_context(model)
    encoded.validate_read_tokens()


def read_layers(
    model: Model,
    encoded: EncodedTexts,
    layers: Sequence[int],
    consume: Callable[[BatchReader], object],
    options: CaptureOptions,
    corpus_indices: Sequence[int] = (),
    site: Site = "residual",
) -> None:
    """Pass every text to `consume` once. No block past the deepest of `layers` runs."""
    validate_encoded_texts(model, encoded)
    indices = corpus_indices or range(len(encoded.texts))
    with inference_context(model):
        batches = plan_batches(
            model,
            [text.ids for text in encoded.texts],
            depth=max(layers) + 1,
            token_budget=options.token_budget,
            share_prefixes=options.share_prefixes,
        )
        run_batches(
            batches,
            lambda batch: consume(BatchReader(model, encoded, layers, batch, indices, site=site)),
            "Capturing",
        )
