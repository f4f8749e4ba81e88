"""Prefill passes in which each distinct prefix is computed once, and no token is padding.

The prompts are sorted, and each contributes only the tokens after its common prefix with its predecessor.
Those tokens are concatenated into one sequence for the model, and attention regroups them by row.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from steer_kernels.batching.passes import copy_indices_to_device
from steer_kernels.generation.attention import (
    AttentionParameters,
    AttentionPass,
    build_mask,
    compute_attention,
)
from steer_kernels.generation.cache import LayerCache, SlotCache

_QUERY_TILE = 1024  # bounds the size of a mask
_PADDING_ALLOWANCE = 4096  # padded queries that cost less than another group's operations


@dataclass(eq=False)
class Row:
    """A prompt in a slot. `programs` has the program of each prompt token, and then that of the answer."""

    prompt: tuple[int, ...]
    programs: Sequence[int] = ()
    slot: int = 0

    def __post_init__(self) -> None:
        self.programs = self.programs or [0] * (len(self.prompt) + 1)
        tokens = zip(self.programs, self.prompt[:-1], strict=False)
        self.prefix = tuple(program << 32 | token for program, token in tokens)
        """What determines the keys of all tokens but the last. Rows share what these have in common."""


class Segment(NamedTuple):
    """A row whose first `start` tokens are those of the previous segment."""

    row: Row
    start: int

    @property
    def token_count(self) -> int:
        return len(self.row.prompt) - self.start


class _Group(NamedTuple):
    """Rows whose queries are padded to one length. Padding repeats a row's last token."""

    slots: Tensor  # [B]
    key_indices: Tensor  # [B, keys], into the donor's columns followed by the pass's tokens
    query_indices: Tensor  # [B, T], into the pass's tokens
    query_positions: Tensor  # [B, T]
    output_indices: Tensor  # [2, tokens]: from the B * T outputs, to the pass's tokens


class PrefillAttention(AttentionPass):
    """The attention of consecutive segments. The first takes its prefix from the slot `donor_slot`."""

    def __init__(
        self,
        slot_cache: SlotCache,
        segments: Sequence[Segment],
        donor_slot: int,
    ) -> None:
        super().__init__(slot_cache)
        self._segments, self._donor_slot, self._donor_length = segments, donor_slot, segments[0].start
        self._largest_start = max(segment.start for segment in segments)
        self._groups: dict[torch.device, list[_Group]] = {}
        self._masks: dict[tuple[int, int, int | None], Tensor] = {}

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, layer: LayerCache, parameters: AttentionParameters
    ) -> Tensor:
        if query.device not in self._groups:
            self._groups[query.device] = list(self._build_groups(query.device))
        queries, keys, values = (x.transpose(1, 2).flatten(0, 1) for x in (query, key, value))
        if self._donor_length:
            keys, values = (
                torch.cat([stored[self._donor_slot, :, : self._donor_length].transpose(0, 1), new])
                for stored, new in zip(layer, (keys, values), strict=True)
            )
        output = values.new_empty(*queries.shape[:2], values.shape[-1])
        for group in self._groups[query.device]:
            gathered = [x[group.key_indices].transpose(1, 2) for x in (keys, values)]
            for stored, states in zip(layer, gathered, strict=True):
                stored[group.slots, :, : states.shape[2]] = states
            result = self._attend_group(
                group, queries[group.query_indices].transpose(1, 2), gathered, parameters
            )
            sources, targets = group.output_indices
            output[targets] = result.transpose(1, 2).flatten(0, 1)[sources]
        return output.unflatten(0, (len(query), -1))

    def _attend_group(
        self, group: _Group, queries: Tensor, gathered: list[Tensor], parameters: AttentionParameters
    ) -> Tensor:
        repeat_count, key_count = queries.shape[1] // gathered[0].shape[1], gathered[0].shape[2]
        keys, values = (x[:, :, None].expand(-1, -1, repeat_count, -1, -1).flatten(1, 2) for x in gathered)
        scale, window, softcap, sinks = parameters
        if not (self._largest_start or softcap) and sinks is None and key_count <= (window or key_count):
            return scaled_dot_product_attention(queries, keys, values, is_causal=True, scale=scale)
        tiles = []
        for start in range(0, queries.shape[2], _QUERY_TILE):
            tile = slice(start, start + _QUERY_TILE)
            visible = min(key_count, self._largest_start + tile.stop)
            if (mask := self._masks.get((id(group), start, window))) is None:
                mask = build_mask(group.query_positions[:, tile], visible, window, queries.dtype)
                if not start:  # all tiles' masks together would be quadratic in the prompt length
                    self._masks[id(group), start, window] = mask
            tiles.append(
                compute_attention(
                    queries[:, :, tile], keys[:, :, :visible], values[:, :, :visible], mask, parameters
                )
            )
        return torch.cat(tiles, 2) if len(tiles) > 1 else tiles[0]

    def _build_groups(self, device: torch.device) -> Iterator[_Group]:
        segments = self._segments
        counts = np.array([segment.token_count for segment in segments])
        offsets = counts.cumsum() - counts
        key_indices = [np.arange(self._donor_length)]
        for segment, offset in zip(segments, offsets + self._donor_length, strict=True):
            own = np.arange(offset, offset + segment.token_count)
            key_indices.append(np.concatenate([key_indices[-1][: segment.start], own]))
        order = np.argsort(-counts, kind="stable")
        while len(order):
            # Take the longest rows for as long as padding at most doubles their queries.
            padded_counts = counts[order[0]] * np.arange(1, len(order) + 1)
            size = np.flatnonzero(padded_counts <= 2 * counts[order].cumsum() + _PADDING_ALLOWANCE)[-1] + 1
            members, order = order[:size].tolist(), order[size:]
            columns, own_counts = np.arange(counts[members[0]]), counts[members, None]
            steps, key_count = (
                np.minimum(columns, own_counts - 1),
                max(len(key_indices[i + 1]) for i in members),
            )
            query_indices, is_real = offsets[members, None] + steps, columns < own_counts
            arrays = (
                [segments[i].row.slot for i in members],
                np.stack([key_indices[i + 1].take(np.arange(key_count), mode="clip") for i in members]),
                query_indices,
                np.array([[segments[i].start] for i in members]) + steps,
                np.stack([np.flatnonzero(is_real), query_indices[is_real]]),
            )
            yield _Group(*(copy_indices_to_device(array, device) for array in arrays))
