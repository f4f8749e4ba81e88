"""One sequence per row, padded on the right. This is exact for every causal model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from steer_kernels.batching.passes import TokenSequences, copy_indices_to_device
from steer_kernels.models.structure import get_input_device
from steer_kernels.models.types import Model


@dataclass(frozen=True)
class PaddedBatch:
    sequences: TokenSequences
    members: list[int]
    masked: bool = True  # an attention mask rules out flash attention, and synchronises with the device

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.members), max(len(self.sequences[member]) for member in self.members)

    def build_inputs(self, model: Model) -> dict[str, Any]:
        table = np.zeros((2, *self.shape), dtype=np.int64)
        for row, member in enumerate(self.members):
            tokens = self.sequences[member]
            table[0, row] = tokens[-1]  # any valid id serves as padding; many tokenizers have no pad token
            table[0, row, : len(tokens)] = tokens
            table[1, row, : len(tokens)] = 1
        ids, mask = copy_indices_to_device(table, get_input_device(model))
        return {"input_ids": ids, "attention_mask": mask if self.masked else None, "use_cache": False}

    def get_flat_indices(self, spans: Sequence[range]) -> list[int]:
        row_length = self.shape[1]
        return [row * row_length + index for row, span in enumerate(spans) for index in span]

    def split_in_half(self) -> list["PaddedBatch"]:
        middle = len(self.members) // 2
        return [replace(self, members=part) for part in (self.members[:middle], self.members[middle:])]
