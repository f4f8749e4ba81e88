"""One batch under many steering settings. The blocks up to the steered one run once, and are cached."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from steer_kernels.batching.padded import PaddedBatch
from steer_kernels.batching.passes import (
    Batch,
    copy_indices_to_device,
    is_out_of_memory,
    validate_token_count,
)
from steer_kernels.models.hooks import Hooks
from steer_kernels.models.structure import get_blocks, get_input_device
from steer_kernels.models.types import Model
from steer_kernels.values.vector import FINAL, HookPoint


class CachedForwardPass:
    """A batch whose logits are computed only at `spans`, which has one range per planned sequence."""

    def __init__(self, model: Model, batch: Batch, spans: Sequence[range]) -> None:
        self._model, self._blocks, self._inputs = model, list(get_blocks(model)), batch.build_inputs(model)
        indices = batch.get_flat_indices([spans[member] for member in batch.members])
        self._indices = copy_indices_to_device(indices, get_input_device(model))
        self.outputs: dict[int, Any] = {}

    def record_outputs(self, layers: Sequence[int] = ()) -> Tensor:
        """Run a full pass, cache the outputs of `layers`, and return the logits [T, V]."""

        def cache_output(layer: int, output: Any) -> None:
            self.outputs[layer] = _repeat_batch(output, 1, -3)

        with Hooks(self._model) as hooks:
            for layer in layers:  # before other hooks, which run again on the cached output
                hooks.add_post_hook(self._blocks[layer], partial(cache_output, layer), first=True)
            return self.compute_logits(1)[0]

    def compute_logits(self, copies: int, after: int | None = None) -> Tensor:
        """Return logits [copies, T, V] of the repeated batch, skipping blocks up to a cached `after`."""

        def select_tokens(_: HookPoint, hidden: Tensor) -> Tensor:
            validate_token_count(hidden, self._inputs["input_ids"])
            return hidden.reshape(copies, -1, hidden.shape[-1])[:, self._indices.to(hidden.device)]

        inputs = {name: _repeat_batch(value, copies, 0) for name, value in self._inputs.items()}
        with Hooks(self._model) as hooks:
            hooks.add_hidden_hook(FINAL, select_tokens)
            if after in self.outputs:
                output = _repeat_batch(self.outputs[after], copies, -3)
                for block in self._blocks[: after + 1]:
                    hooks.wrap_method(block, "forward", lambda *_, **__: output)
            return self._model(**inputs, output_hidden_states=False, output_attentions=False).logits


def _repeat_batch(value: Any, copies: int, axis: int) -> Any:
    """Return a copy with the batch repeated. Only the first item of a tuple is known to have a batch axis."""
    if isinstance(value, tuple | list):
        return type(value)([_repeat_batch(value[0], copies, axis), *value[1:]])
    return torch.cat([value] * copies, axis) if isinstance(value, Tensor) else value


def find_cacheable_layers(model: Model, layers: Sequence[int]) -> list[int]:
    """Return those of `layers` whose cached output reproduces the logits of a full pass.

    That fails where later blocks use more of earlier ones than their output, such as shared keys, and where
    a block runs twice.
    """
    probe = CachedForwardPass(model, PaddedBatch([[0, 1], [2, 3]], [0, 1]), [range(2), range(2)])
    calls: list[HookPoint] = []
    with Hooks(model) as hooks:
        for layer in range(len(get_blocks(model))):
            hooks.add_hidden_hook(layer, lambda hook_point, _: calls.append(hook_point))
        expected = probe.record_outputs(layers)

    def is_cacheable(layer: int) -> bool:
        skipped = range(layer + 1)
        if calls[: layer + 1] != list(skipped) or any(call in skipped for call in calls[layer + 1 :]):
            return False
        try:
            if not isinstance(probe.outputs[layer], Tensor):
                probe.compute_logits(2, after=layer)  # fails if the next block needs the other items per row
            # In the recorded shape, because any other is rounded differently.
            return torch.allclose(probe.compute_logits(1, after=layer)[0], expected, rtol=1e-5, atol=1e-5)
        except Exception as error:  # a block that lacks a skipped block's state can raise anything
            if is_out_of_memory(error):
                raise
            return False

    return list(filter(is_cacheable, layers))
