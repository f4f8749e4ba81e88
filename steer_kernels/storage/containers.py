"""Other tools' array files (.npy, .npz, .pt and safetensors), opened without reading their values."""

import json
import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import IO, Any
from zipfile import BadZipFile, ZipFile
from zlib import error as ZlibError

import numpy as np
import torch
from numpy.lib import format as npy_format
from torch import Tensor

from steer_kernels.errors import InputError
from steer_kernels.storage.pytorch import load_pt
from steer_kernels.storage.reading import StrPath, require_file
from steer_kernels.storage.tensors import open_tensors, read_bytes


@dataclass(frozen=True)
class LazyArray:
    """An array on disk, with the subset of Tensor's interface that the readers use."""

    shape: tuple[int, ...]
    itemsize: int
    read_elements: Callable[[range], Tensor]  # by their indices in storage order
    is_column_major: bool = False

    def clone(self) -> Tensor:
        """Read the whole array."""
        elements = self.read_elements(range(math.prod(self.shape)))
        if self.is_column_major:
            return elements.reshape(self.shape[::-1]).permute(*reversed(range(len(self.shape))))
        return elements.reshape(self.shape)

    def select(self, dim: int, index: int) -> Tensor:
        """Read one row (`dim` 0) or column (`dim` 1) of a matrix."""
        strides = (1, self.shape[0]) if self.is_column_major else (self.shape[1], 1)
        start, step = index * strides[dim], strides[1 - dim]
        return self.read_elements(range(start, start + step * self.shape[1 - dim], step))


@contextmanager
def open_container(path: StrPath, container: str) -> Iterator[Any]:
    """Yield the file's content: an array, or a dict of arrays and other values, which may be nested."""
    if container == "pt":
        yield load_pt(path)
    elif container == "safetensors":
        with open_tensors(path) as stored:
            numbers = {k: v for k, v in stored.metadata.items() if re.fullmatch(r"\d+|\[[\d, ]+\]", v)}
            yield {key: json.loads(text) for key, text in numbers.items() if "layer" in key} | {
                name: LazyArray(shape, stored.get_itemsize(name), partial(stored.read_elements, name))
                for name, shape in stored.shapes.items()
            }
    elif container == "npy":
        with require_file(path) as file, file.open("rb") as stream:
            yield _open_npy(stream)
    else:
        try:
            with require_file(path) as file, ZipFile(file) as archive:
                names = archive.namelist()
                yield {name.removesuffix(".npy"): _open_npy(archive.open(name)) for name in names}
        except (BadZipFile, ZlibError, EOFError, RuntimeError) as error:
            raise InputError(f"it is truncated, or is not an .npz archive ({error})") from error


def _open_npy(stream: IO[bytes]) -> LazyArray | None:
    """Parse the header only, because `np.load` cannot read part of an archive member. None if not numeric."""
    try:
        is_version_1 = npy_format.read_magic(stream) == (1, 0)
        read_header = npy_format.read_array_header_1_0 if is_version_1 else npy_format.read_array_header_2_0
        shape, is_column_major, dtype = read_header(stream)
    except Exception as error:  # NumPy passes on any error of the Python parser
        raise InputError(f"it is truncated, or is not a NumPy file ({error})") from error
    if dtype.kind not in "fiu" or min(shape, default=0) < 0:
        return None
    offset = stream.tell()

    def read_elements(indices: range) -> Tensor:
        values = read_bytes(stream, offset, indices, dtype.itemsize).view(dtype)
        return torch.from_numpy(values.astype(np.float32 if dtype.kind == "f" else np.int64))

    return LazyArray(shape, dtype.itemsize, read_elements, is_column_major)
