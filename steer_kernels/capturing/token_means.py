"""Each side's mean hidden state over answer tokens, accumulated during the pass that captures its rows."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from steer_kernels.backends.precision import full_precision
from steer_kernels.batching.passes import copy_array_to_device, copy_indices_to_device
from steer_kernels.capturing.reader import BatchReader
from steer_kernels.models.structure import get_input_device


class TokenMeanAccumulator:
    """Wraps a consumer of `read_layers`. Every text of a side has the same weight, whatever its length."""

    def __init__(self, labels: NDArray, consume: Callable[[BatchReader], object]) -> None:
        self._sides, self._consume = labels.astype(np.int64), consume
        self._side_sizes = np.bincount(self._sides, minlength=2)
        self.means = torch.zeros((), device="cpu")  # [L, 2, D] in fp32: the negative side, then the positive

    def __call__(self, reader: BatchReader) -> None:
        spans = [reader.encoded.texts[member].answer_span for member in reader.batch.members]
        sides, lengths = self._sides[reader.text_indices], np.array(list(map(len, spans)))
        # In a prefix tree one position belongs to several texts, so their weights add up.
        positions, columns = np.unique(reader.batch.get_flat_indices(spans), return_inverse=True)
        cells = np.repeat(sides * len(positions), lengths) + columns
        token_weights = np.repeat(1 / (self._side_sizes[sides] * lengths), lengths)
        table = np.bincount(cells, token_weights, 2 * len(positions)).astype(np.float32).reshape(2, -1)
        device = get_input_device(reader.model)
        indices, weights = copy_indices_to_device(positions, device), copy_array_to_device(table, device)
        sums: dict[int, Tensor] = {}

        def sum_tokens(layer: int, hidden: Tensor) -> None:
            with full_precision(device):
                sums[layer] = weights @ hidden.index_select(0, indices.to(hidden.device)).to(weights)

        self._consume(replace(reader, observe=sum_tokens))
        # Only after the pass, because a batch that runs out of memory is retried.
        self.means = self.means + torch.stack([sums[layer] for layer in reader.layers])
