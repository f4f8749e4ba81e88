"""Checksums that detect changed weights.

Torch's version counter misses writes through `.data`, and an offloaded weight is a new tensor on every load.
Integer sums of the bit patterns are exact, and cost O(V D) where the covariance costs O(V D²).
"""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from steer_kernels.geometry.covariance import select_fp64_device

_INTEGER_DTYPES = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# Bytes of int64 rows per chunk. On CUDA, the column sum allocates a staging buffer of up to twice this size.
_CPU_CHUNK_BYTES = 8 << 20
_ACCELERATOR_CHUNK_BYTES = 48 << 20


class Checksums(NamedTuple):
    """The sums of a matrix's bit patterns, as int64 tensors on the CPU."""

    by_row: Tensor
    by_column: Tensor

    @classmethod
    def from_rows(cls, rows: Tensor) -> Self:
        device, (row_count, width) = select_fp64_device(rows.device), rows.shape
        chunk_bytes = _CPU_CHUNK_BYTES if device.type == "cpu" else _ACCELERATOR_CHUNK_BYTES
        chunk_rows = min(row_count, max(1, chunk_bytes // (8 * width)))
        buffer = torch.empty(chunk_rows, width, dtype=torch.int64, device=device)
        by_row, by_column = [], buffer.new_zeros(width)
        for bits in rows.view(_INTEGER_DTYPES[rows.itemsize]).split(chunk_rows):
            chunk = buffer[: len(bits)].copy_(bits)
            if rows.itemsize == 8:
                chunk ^= chunk >> 32  # the sums overflow, which would discard the sign and exponent bits
            by_row.append(chunk.sum(1))
            by_column += chunk.sum(0)
        return cls(torch.cat(by_row).cpu(), by_column.cpu())

    def to_bytes(self) -> bytes:
        return torch.cat(self).numpy().tobytes()
