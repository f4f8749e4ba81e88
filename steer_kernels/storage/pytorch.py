"""Files from `torch.save`, loaded without executing any code that they name."""

import io
import pickle
from collections import OrderedDict
from pathlib import Path
from typing import Any
from zipfile import ZipFile, is_zipfile

import torch
from torch import Tensor

from steer_kernels.errors import InputError
from steer_kernels.storage.reading import MAX_VECTOR_BYTES, StrPath, require_file, validate_file_size

_DTYPE_ALIASES = {"byte": "uint8", "char": "int8"}  # storage classes that no torch dtype is named after


def load_pt(path: StrPath) -> Any:
    """Return the content of a .pt file. A zip archive's tensors are memory-mapped, so it can be large."""
    with require_file(path) as file:
        try:
            if not is_zipfile(file):
                validate_file_size(path, file.stat().st_size, MAX_VECTOR_BYTES)
                return _load_legacy(file)
            with ZipFile(file) as archive:
                size = sum(info.file_size for info in archive.infolist() if info.filename.endswith(".pkl"))
            validate_file_size(path, size, MAX_VECTOR_BYTES)
            return torch.load(file, map_location="cpu", weights_only=True, mmap=True)
        except (InputError, PermissionError):
            raise
        except Exception as error:  # a damaged pickle can raise anything
            raise InputError(
                "it is damaged, or holds objects other than tensors, which could run code and are never "
                "loaded; save its tensors alone"
            ) from error


def _load_legacy(file: Path) -> Any:
    """Read the format from before the zip archive, which `torch.load` rejects with `weights_only`.

    It has five pickles: a magic number, a version, system information, the content, and the storage keys.
    Each storage follows, as an element count of 8 bytes and the little-endian values.
    """
    storages: dict[str, Tensor] = {}
    stream = io.BytesIO(data := file.read_bytes())
    magic_number, _, _, content, keys = (
        _TensorUnpickler(stream, storages, len(data)).load() for _ in range(5)
    )
    if magic_number != torch.serialization.MAGIC_NUMBER or sorted(keys) != sorted(storages):
        raise ValueError("invalid magic number or storage keys")
    for storage in map(storages.__getitem__, keys):
        count = int.from_bytes(stream.read(8), "little")
        if count != len(storage) or stream.readinto(storage.view(torch.uint8).numpy()) != storage.nbytes:
            raise ValueError("a storage is truncated")
    return content


class _TensorUnpickler(pickle.Unpickler):
    """Builds containers and views of `storages`, whose total size is bounded. It imports nothing."""

    def __init__(self, stream: io.BytesIO, storages: dict[str, Tensor], max_bytes: int) -> None:
        super().__init__(stream, encoding="utf-8")
        self._storages, self._remaining_bytes = storages, max_bytes

    def find_class(self, module: str, name: str) -> Any:
        dtype_name = name.removesuffix("Storage").lower()
        dtype = vars(torch).get(_DTYPE_ALIASES.get(dtype_name, dtype_name))
        if module == "torch" and isinstance(dtype, torch.dtype):
            return dtype
        return {  # KeyError for every other global
            "collections.OrderedDict": OrderedDict,
            "torch.Size": tuple,
            "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
            "torch._utils._rebuild_tensor_v2": lambda storage, offset, shape, strides, *_: storage.as_strided(
                shape, strides, offset
            ),  # checks the bounds
        }[f"{module}.{name}"]

    def persistent_load(self, identifier: Any) -> Tensor:
        _, dtype, key, _, count, view = identifier
        if key not in self._storages:
            self._remaining_bytes -= count * dtype.itemsize
            if self._remaining_bytes < 0 or view is not None:
                raise ValueError("a storage is larger than the file, or is a view")
            self._storages[key] = torch.zeros(count, dtype=dtype, device="cpu")
        return self._storages[key]
