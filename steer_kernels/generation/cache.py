"""The state of the rows being decoded: keys, values and recurrent states, one slot for each row."""

import copy
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import DynamicCache

from steer_kernels.steering.changes import PerDeviceTensor

_STATE_NAMES = ("conv_states", "recurrent_states")


class LayerCache(NamedTuple):
    """Both are [slots, key-value heads, capacity, head size]. A token's column is its position."""

    keys: Tensor
    values: Tensor


class PassCache(DynamicCache):
    """The cache that the model receives. It holds recurrent states only: `AttentionPass` stores the keys."""

    has_keys = False

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        self.has_keys = True
        return key_states, value_states

    def get_seq_length(self, layer_idx: int = 0) -> int:
        """The decoder may ask before its first block, for a default that `position_ids` overrides."""
        if self.has_keys:
            raise NotImplementedError("a block reads the cache's length, which differs between rows")
        return 0

    def iterate_states(self) -> Iterator[tuple[dict[int, Tensor], int]]:
        """Yield the dictionary and the key of each recurrent state."""
        for layer in self.layers:
            for states in (getattr(layer, name, {}) for name in _STATE_NAMES):
                yield from ((states, key) for key, state in states.items() if state is not None)


class SlotCache:
    """Tensors at fixed addresses, allocated at their first use, when their shapes and devices are known."""

    def __init__(self, slot_count: int, capacity: int) -> None:
        self.slot_count, self.capacity = slot_count, capacity
        self.layers: list[LayerCache] = []
        self.states: list[Tensor] = []
        self._template: PassCache | None = None
        self._step_caches: dict[int, PassCache] = {}

    def get_layer(self, index: int, key: Tensor, value: Tensor) -> LayerCache:
        if index == len(self.layers):
            # Zeros, because a masked column must still be finite.
            shapes = [(self.slot_count, x.shape[1], self.capacity, x.shape[3]) for x in (key, value)]
            self.layers.append(LayerCache(key.new_zeros(shapes[0]), value.new_zeros(shapes[1])))
        return self.layers[index]

    def store_states(self, source: PassCache, slots: Tensor) -> None:
        """Copy the recurrent states that a prefill left in `source` to `slots`."""
        states = [owner[key] for owner, key in source.iterate_states()]
        if self._template is None:
            self.states = [state.new_zeros(self.slot_count, *state.shape[1:]) for state in states]
            self._template = source
        for stored, state in zip(self.states, states, strict=True):
            stored[slots.to(stored.device)] = state

    def get_step_cache(self, row_count: int) -> PassCache:
        """Return a cache whose recurrent states are views of the first `row_count` slots."""
        assert self._template is not None
        if row_count not in self._step_caches:
            cache = self._step_caches[row_count] = copy.copy(self._template)
            cache.layers = [copy.copy(layer) for layer in cache.layers]
            for own in map(vars, cache.layers):
                own.update({name: dict(own[name]) for name in _STATE_NAMES if name in own})
            for (owner, key), stored in zip(cache.iterate_states(), self.states, strict=True):
                owner[key] = stored[:row_count]
        cache = self._step_caches[row_count]
        cache.has_keys = False
        return cache

    def move_slots(self, moves: Tensor, length: int) -> None:
        """Copy the first `length` columns and the states of slots `moves[0]` to slots `moves[1]`."""
        indices = PerDeviceTensor(moves)
        for tensor in [*(stored[:, :, :length] for layer in self.layers for stored in layer), *self.states]:
            sources, targets = indices.get_copy(tensor.device)
            tensor[targets] = tensor[sources]

    def extend_capacity(self, capacity: int) -> None:
        """Reallocate the keys and values, one layer at a time."""
        padding = (0, 0, 0, capacity - self.capacity)
        for index, layer in enumerate(self.layers):
            self.layers[index] = LayerCache(*(torch.nn.functional.pad(stored, padding) for stored in layer))
        self.capacity = capacity

    def count_bytes(self) -> tuple[int, int]:
        """Return the bytes of one column of one slot, and of one slot's recurrent states."""
        column_bytes = sum(stored[0, :, 0].nbytes for layer in self.layers for stored in layer)
        return column_bytes, sum(state[0].nbytes for state in self.states)
