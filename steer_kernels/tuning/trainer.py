"""Gradient descent on offsets that are added to a frozen model's hidden states."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from steer_kernels.batching.cached_forward import CachedForwardPass, find_cacheable_layers
from steer_kernels.batching.passes import Batch, copy_indices_to_device, run_batches, run_blocks
from steer_kernels.batching.planning import plan_batches
from steer_kernels.batching.sparse_attention import skip_masked_keys
from steer_kernels.errors import InputError
from steer_kernels.evaluation.token_metrics import compute_log_probabilities, get_token_limits
from steer_kernels.models import structure
from steer_kernels.models.hooks import Hooks, inference_context
from steer_kernels.models.hub_kernels import bypass_hub_kernels
from steer_kernels.models.types import Model
from steer_kernels.steering.steer import apply_changes
from steer_kernels.tuning.loss_terms import LossTerm, get_prediction_span
from steer_kernels.tuning.quantized_gradients import attach_backward_passes

_LOSS_SCALE = 256  # prevents fp16 gradients from underflowing; removed before the optimizer step
# A token's tag is its id, shifted left by two bits that say which offsets act on it.
_TRAIT_BIT, _STYLE_BIT, _TAG_SHIFT = 1, 2, 2


@contextmanager
def freeze_parameters(model: Model) -> Iterator[None]:
    """Enter `inference_context` with autograd available, and with no parameter requiring a gradient."""
    if any(weight.is_inference() for weight in model.parameters()):
        raise InputError("model was loaded under torch.inference_mode, which blocks gradients; reload it")
    with (
        torch.inference_mode(False),
        bypass_hub_kernels(model),
        inference_context(model),
        Hooks(model) as hooks,
    ):
        attach_backward_passes(model, hooks)
        # By name, because accelerate replaces an offloaded weight in each pass.
        trainable = [name for name, weight in model.named_parameters() if weight.requires_grad]
        try:
            model.requires_grad_(False)
            yield
        finally:
            for name in trainable:
                model.get_parameter(name).requires_grad_(True)


class OffsetTrainer:
    """Trains two sets of offsets [L, D]. Use it inside `freeze_parameters`.

    The trait offsets become the vector, and act on every token, as they will in use. The style offsets act
    only within the pairs' answers and are discarded: they absorb what both sides share, such as brevity.
    A step does not read from the device.
    """

    def __init__(self, model: Model, layers: Sequence[int], initial: Tensor) -> None:
        self._model, self._layers, self._device = model, layers, structure.get_input_device(model)
        offsets = torch.stack([initial, torch.zeros_like(initial)])
        self._offsets = offsets.to(self._device, torch.float32).requires_grad_()
        # The first gradients are far larger than the later ones, so the second moment decays quickly.
        self._optimizer = torch.optim.Adam([self._offsets], betas=(0.8, 0.8), fused=True)
        self._is_cacheable = bool(find_cacheable_layers(model, layers[:1]))
        self._block_outputs: WeakKeyDictionary[LossTerm, dict[int, Tensor]] = WeakKeyDictionary()
        self._token_budget = min(get_token_limits(model))

    def get_trait_offsets(self) -> dict[int, Tensor]:
        """Return the trait offsets by layer. A non-finite gradient in any earlier step raises here."""
        offsets = self._offsets[0].detach().clone()
        if not offsets.isfinite().all():
            raise InputError("the gradient is not finite; use bf16 instead of fp16, or a lower learning_rate")
        return dict(zip(self._layers, offsets, strict=True))

    def cache_lower_blocks(self, terms: Sequence[LossTerm]) -> None:
        """Run the texts of `terms` up to the first steered layer, so that later steps skip those blocks."""
        rows, layer = _list_rows(terms), self._layers[0]
        ids = [term.texts[index].ids[:-1] for term, index in rows]

        def store_output(batch: Batch, output: object) -> None:
            if not isinstance(output, Tensor) or output.ndim != 3:  # it cannot be rearranged by token
                self._is_cacheable = False
                return
            spans = [range(len(ids[member])) for member in batch.members]
            tokens = output.flatten(0, 1)[
                copy_indices_to_device(batch.get_flat_indices(spans), output.device)
            ]
            for member, states in zip(batch.members, tokens.split(list(map(len, spans))), strict=True):
                self._block_outputs.setdefault(rows[member][0], {})[rows[member][1]] = states

        def run_batch(batch: Batch) -> None:
            block = structure.get_blocks(self._model)[layer]
            with Hooks(self._model) as hooks, skip_masked_keys(self._model):
                # Before other hooks, which run again on the cached output.
                hooks.add_post_hook(block, partial(store_output, batch), first=True)
                run_blocks(self._model, batch.build_inputs(self._model), [layer], lambda *_: None)

        if self._is_cacheable and ids:
            run_batches(plan_batches(self._model, ids, depth=layer + 1), run_batch, None)

    def step(self, terms: Sequence[LossTerm], learning_rate: float) -> None:
        self._offsets.grad = self.compute_gradient(terms)
        self._optimizer.param_groups[0]["lr"] = learning_rate
        self._optimizer.step()

    def compute_gradient(self, terms: Sequence[LossTerm]) -> Tensor:
        """Return the gradient [2, L, D] of the summed loss.

        All terms run in one forward and one backward pass if they fit the token budget. Batches are planned
        on tagged tokens, so that texts share a prefix only where the same offsets act on it.
        """
        rows, total, batch_sizes = _list_rows(terms), torch.zeros_like(self._offsets), []
        tags = [_tag_tokens(term, index) for term, index in rows]

        def run_batch(batch: Batch) -> None:
            with torch.enable_grad():
                members = [rows[member] for member in batch.members]
                predictions = zip(members, self._compute_logits(batch, rows, tags), strict=True)
                losses = [term.compute_loss(i, compute_log_probabilities(x)) for (term, i), x in predictions]
                total.add_(torch.autograd.grad(_LOSS_SCALE * torch.stack(losses).sum(), self._offsets)[0])
            batch_sizes.append(math.prod(batch.shape))

        batches = plan_batches(self._model, tags, token_budget=self._token_budget, minimize_passes=True)
        run_batches(batches, run_batch, None)
        if len(batch_sizes) > len(batches):  # memory ran out
            self._token_budget = max(batch_sizes)
        return total / _LOSS_SCALE

    def _compute_logits(
        self, batch: Batch, rows: Sequence[tuple[LossTerm, int]], tags: Sequence[list[int]]
    ) -> Sequence[Tensor]:
        """Return the logits that predict the answer of each member of `batch`."""
        texts, first_layer = [term.texts[index] for term, index in rows], self._layers[0]
        spans = list(map(get_prediction_span, texts))
        untagged = replace(batch, sequences=[text.ids[:-1] for text in texts])  # type: ignore[type-var]
        forward_pass = CachedForwardPass(self._model, untagged, spans)

        # For each position of the batch, its index among the members' concatenated tokens.
        positions = batch.get_flat_indices([range(len(tags[member])) for member in batch.members])
        sources = np.zeros(batch.shape, dtype=np.int64)
        sources.flat[positions] = range(len(positions))
        bits = np.fromiter(chain(*(tags[member] for member in batch.members)), np.int64)[sources]
        masks = copy_indices_to_device([bits & bit > 0 for bit in (_TRAIT_BIT, _STYLE_BIT)], self._device)
        trait_mask, style_mask = masks[..., None].float()

        members = [rows[member] for member in batch.members]
        if all(term in self._block_outputs for term, _ in members):
            states = torch.cat([self._block_outputs[term][index] for term, index in members])
            forward_pass.outputs[first_layer] = states[copy_indices_to_device(sources, states.device)]

        def compute_offset(trait: Tensor, style: Tensor, hidden: Tensor) -> Tensor:
            return torch.addcmul(trait_mask * trait, style_mask, style).to(hidden.device)

        by_layer = zip(self._layers, *self._offsets, strict=True)
        with (
            apply_changes(self._model, {k: [partial(compute_offset, *both)] for k, *both in by_layer}),
            skip_masked_keys(self._model),
        ):
            logits = forward_pass.compute_logits(1, first_layer).squeeze(0)
        return logits.split([len(spans[member]) for member in batch.members])


def _list_rows(terms: Sequence[LossTerm]) -> list[tuple[LossTerm, int]]:
    return [(term, index) for term in terms for index in range(len(term.texts))]


def _tag_tokens(term: LossTerm, index: int) -> list[int]:
    """Return the tags of a text's input tokens.

    Style does not act on the position that predicts the answer's first token, so the trait must set it.
    """
    ids, _, answer = term.texts[index]
    return [
        token << _TAG_SHIFT | _TRAIT_BIT * term.trait | _STYLE_BIT * (term.style and position >= answer)
        for position, token in enumerate(ids[:-1])
    ]
