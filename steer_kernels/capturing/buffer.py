"""One buffer on the model's device, with a row for every text and layer."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from steer_kernels.batching.passes import copy_indices_to_device, is_out_of_memory
from steer_kernels.capturing.reader import BatchReader, LayerCallback
from steer_kernels.errors import InputError


class ActivationBuffer:
    """A consumer for `read_layers`. Each side's texts are consecutive, and `side_sizes` counts them."""

    def __init__(self, layers: Sequence[int], side_sizes: Sequence[int], device: torch.device) -> None:
        self._layers, self._side_sizes, self._device = list(layers), np.array(side_sizes), device
        self._rows = torch.empty(0)  # allocated at the first block output, which has the width and the dtype

    def __call__(self, reader: BatchReader) -> None:
        reader.read_rows(self.create_writer(reader.text_indices))

    def create_writer(self, text_indices: Sequence[int] | NDArray) -> LayerCallback:
        """Return a callback that stores a layer's rows as those of the texts at `text_indices`."""
        indices = self._compute_row_indices(text_indices)

        def store_rows(layer: int, rows: Tensor) -> None:
            if not len(self._rows):
                self._rows = self._allocate_rows(rows.shape[-1], rows.dtype)
            self._rows.index_copy_(0, indices[self._layers.index(layer)], rows.to(self._rows))

        return store_rows

    def copy_duplicate_rows(self, originals: NDArray) -> None:
        """Give text i the rows of text `originals[i]`. A sweep recognises duplicates by their equal bits."""
        duplicates = np.flatnonzero(originals != np.arange(len(originals)))
        if len(duplicates):
            targets, sources = map(self._compute_row_indices, (duplicates, originals[duplicates]))
            for target, source in zip(targets, sources, strict=True):
                self._rows[target] = self._rows[source]

    def split_sides(self) -> list[Tensor]:
        """Return a view [L, N, D] of each side. Checking that they are finite is the only host read."""
        parts = self._rows.split((self._side_sizes * len(self._layers)).tolist())
        sides = [part.unflatten(0, (len(self._layers), -1)) for part in parts]
        # The extrema reveal NaN and infinity without a copy of the buffer.
        extrema = torch.stack([end for side in sides for end in (side.amax((1, 2)), side.amin((1, 2)))])
        if not all(is_finite := extrema.isfinite().all(0).tolist()):
            remedy = "; fp16 overflows in many models, so use bf16" if extrema.dtype == torch.float16 else ""
            raise InputError(
                f"layer {self._layers[is_finite.index(False)]} has non-finite activations{remedy}"
            )
        return sides

    def _compute_row_indices(self, texts: Sequence[int] | NDArray) -> Tensor:
        """Return the buffer rows [L, len(texts)] of the texts at these indices."""
        ends = self._side_sizes.cumsum()
        side = ends.searchsorted(texts, "right")
        first_rows = texts + (ends - self._side_sizes)[side] * (len(self._layers) - 1)
        layer_offsets = np.outer(range(len(self._layers)), self._side_sizes[side])
        return copy_indices_to_device(first_rows + layer_offsets, self._device)

    def _allocate_rows(self, width: int, dtype: torch.dtype) -> Tensor:
        row_count = len(self._layers) * int(self._side_sizes.sum())
        try:
            return torch.empty(row_count, width, dtype=dtype, device=self._device)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            raise InputError(
                f"the activations need {row_count * width * dtype.itemsize:,} bytes, "
                f"which do not fit on {self._device}; capture fewer layers at a time"
            ) from None
