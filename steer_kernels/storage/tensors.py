"""The native container: safetensors, with the JSON header in its metadata."""

import io
import math
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from steer_kernels.errors import InputError
from steer_kernels.storage.formats import METADATA_KEY
from steer_kernels.storage.headers import Header, VectorHeader
from steer_kernels.storage.reading import (
    MAX_VECTOR_BYTES,
    StrPath,
    require_file,
    truncate_repr,
    validate_file_size,
)
from steer_kernels.values.vector import SteeringVector

_DTYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_DTYPES |= {"I64": torch.int64, "I32": torch.int32}  # for lists of layers
_MIN_SPILL_BYTES = 2**26


class TensorFile:
    """An open safetensors file, from which single rows can be read.

    The library parses and validates the header. Its slices are not used for the data: with `pread` they
    read the whole tensor, and with `mmap` they fail on a file larger than memory, or fault if it shrinks.
    """

    def __init__(self, stream: io.BufferedReader) -> None:
        self._stream = stream
        with safe_open(stream.name, framework="numpy", backend="pread") as file:
            self.metadata: dict[str, str] = file.metadata() or {}
            slices = {name: file.get_slice(name) for name in file.offset_keys()}
            self._dtypes = {name: part.get_dtype() for name, part in slices.items()}
            shapes = {name: tuple(part.get_shape()) for name, part in slices.items()}
        self._offsets, offset = {}, os.fstat(stream.fileno()).st_size
        for name, dtype in reversed(self._dtypes.items()):  # the format allows no gaps
            offset -= math.prod(shapes[name]) * int(re.findall(r"\d+", dtype.replace("BOOL", "U8"))[0]) // 8
            self._offsets[name] = offset
        self.shapes = {name: shape for name, shape in shapes.items() if self._dtypes[name] in _DTYPES}

    def read_header[H: Header](self, schema: type[H]) -> H:
        if METADATA_KEY not in self.metadata:
            raise InputError("it is a safetensors file without the header that steer-kernels writes")
        return schema.from_json(self.metadata[METADATA_KEY])

    def get_itemsize(self, name: str) -> int:
        return _DTYPES[self._dtypes[name]].itemsize

    def get_meta_tensor(self, name: str) -> Tensor:
        """Return a tensor on the meta device with the stored shape and floating-point dtype."""
        if name not in self.shapes or not _DTYPES[self._dtypes[name]].is_floating_point:
            raise InputError(f"it holds no floating-point tensor named {truncate_repr(name)}")
        return torch.empty(self.shapes[name], dtype=_DTYPES[self._dtypes[name]], device="meta")

    def read_elements(self, name: str, indices: Sequence[int], group_size: int = 1) -> Tensor:
        """Copy the groups of `group_size` consecutive elements at `indices` into a flat tensor."""
        dtype = _DTYPES[self._dtypes[name]]
        data = read_bytes(self._stream, self._offsets[name], indices, group_size * dtype.itemsize)
        return torch.from_numpy(data).view(dtype) if len(data) else torch.empty(0, dtype=dtype)

    def read_rows(self, name: str, indices: Sequence[int]) -> Tensor:
        """Copy `indices` of a tensor's first axis."""
        row_shape = self.shapes[name][1:]
        return self.read_elements(name, indices, math.prod(row_shape)).view(len(indices), *row_shape)


def read_bytes(stream: Any, offset: int, indices: Sequence[int], size: int) -> np.ndarray:
    """Concatenate the records at `indices`, where records of `size` bytes start at `offset` in `stream`."""
    if isinstance(indices, range) and indices.step == 1:  # one read for a contiguous range
        offset, size, indices = offset + indices.start * size, len(indices) * size, [0]
    data = _allocate_bytes(len(indices) * size)
    for index, record in zip(indices, data.reshape(len(indices), size), strict=True):
        stream.seek(offset + index * size)
        if stream.readinto(record) != size:
            raise InputError("it is truncated, or changed while it was being read")
    return data


def _allocate_bytes(size: int) -> np.ndarray:
    """Allocate in memory or, above half of the available memory, in a memory-mapped temporary file."""
    if size <= _MIN_SPILL_BYTES or 2 * size <= psutil.virtual_memory().available:
        return np.empty(size, np.uint8)
    if size > shutil.disk_usage(directory := tempfile.gettempdir()).free:
        raise InputError(
            f"{size / 2**30:,.1f} GiB fit neither in memory nor in {directory}; "
            "choose fewer layers, or set TMPDIR to a directory with more space"
        )
    with tempfile.TemporaryFile() as spill:
        return np.memmap(spill, np.uint8, "w+", shape=size)


@contextmanager
def open_tensors(path: StrPath) -> Iterator[TensorFile]:
    """Yield the open file, and raise InputError afterwards if it was modified or replaced meanwhile."""
    with require_file(path) as file, file.open("rb") as stream:
        before = os.fstat(stream.fileno())
        try:
            stored = TensorFile(stream)
        except (SafetensorError, ValueError) as error:
            raise InputError(f"it is truncated, or is not a safetensors file ({error})") from error
        yield stored
        if len({(status.st_ino, status.st_size, status.st_mtime_ns) for status in (before, file.stat())}) > 1:
            raise InputError("it changed while it was being read; try again")


def write_tensors(file: Path, header: Header, tensors: dict[str, Tensor]) -> None:
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    save_file(tensors, file, metadata={METADATA_KEY: header.to_json()})


def write_native(file: Path, vector: SteeringVector) -> None:
    directions = torch.stack([direction.cpu() for direction in vector.directions.values()])
    write_tensors(file, VectorHeader.from_vector(vector), {"directions": directions})


def read_native(path: StrPath) -> SteeringVector:
    with open_tensors(path) as stored:
        header = stored.read_header(VectorHeader)
        meta, layers = stored.get_meta_tensor("directions"), dict.fromkeys(row.layer for row in header.layers)
        if meta.shape != (len(layers), header.width):
            raise InputError(f"its header does not describe directions of shape {list(meta.shape)}")
        validate_file_size(path, meta.nbytes, MAX_VECTOR_BYTES)
        directions = stored.read_rows("directions", range(len(layers)))
    return header.build_vector(dict(zip(layers, directions, strict=True)), are_unit=True)
