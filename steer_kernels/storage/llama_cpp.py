"""GGUF control vectors for llama.cpp, repeng and EasySteer. `direction.N` is the offset of block N."""

import re
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from steer_kernels.errors import FileWarning, InputError, warn_user
from steer_kernels.storage.formats import GGUF_ERRORS, METADATA_KEY, UNKNOWN, is_complete, open_gguf
from steer_kernels.storage.headers import VectorHeader
from steer_kernels.storage.reading import (
    MAX_VECTOR_BYTES,
    StrPath,
    require_file,
    truncate_repr,
)
from steer_kernels.values.model_info import ModelInfo
from steer_kernels.values.sites import require_residual_site
from steer_kernels.values.vector import SteeringVector

if TYPE_CHECKING:
    from gguf import ReaderTensor

_ARCHITECTURE = "controlvector"
_MODEL_HINT_KEY = f"{_ARCHITECTURE}.model_hint"
_HEADER_KEY = f"{METADATA_KEY}.header"
_MODE_KEY = "glp.mode"
_METADATA_KEYS = ("general.architecture", "general.type", _MODEL_HINT_KEY, _HEADER_KEY, _MODE_KEY)


def write_gguf(file: Path, vector: SteeringVector) -> None:
    """Write the non-zero offsets except that of layer 0, which would make llama.cpp ignore the file."""
    from gguf import GGUFWriter

    require_residual_site(vector.site, "GGUF")
    offsets = {layer: offset.float().cpu().numpy() for layer, offset in vector.offsets.items()}
    offsets = {layer: offset for layer, offset in offsets.items() if layer != 0 and offset.any()}
    if not offsets:
        raise OSError("the vector is zero at every layer that GGUF can hold; save it as .safetensors")
    header = VectorHeader.from_vector(vector)
    header.layers = [row for row in header.layers if row.layer in offsets]
    with closing(GGUFWriter(file, _ARCHITECTURE)) as writer:
        writer.add_string(_MODEL_HINT_KEY, vector.model.model_type or UNKNOWN)  # required by repeng
        writer.add_uint32(f"{_ARCHITECTURE}.layer_count", len(offsets))
        writer.add_string(_HEADER_KEY, header.to_json())
        for layer, offset in offsets.items():
            writer.add_tensor(f"direction.{layer}", offset)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    # The library writes with `ndarray.tofile`, which can lose a buffered write without an error.
    written = [tensor.data for tensor in open_gguf(file).tensors] if is_complete(file) else []
    if not np.array_equal(written, list(offsets.values())):
        raise OSError("the tensors are incomplete after writing; check the free disk space")


def read_gguf(path: StrPath) -> SteeringVector:
    with require_file(path, MAX_VECTOR_BYTES) as file:
        try:
            reader = open_gguf(file)
            metadata = {k: str(reader.fields[k].contents()) for k in _METADATA_KEYS if k in reader.fields}
        except GGUF_ERRORS as error:
            raise InputError(f"it is truncated, or is not a GGUF file ({error})") from error
    if metadata.get("general.type") == "adapter":
        raise InputError("it is a LoRA adapter, not a control vector; pass it to llama.cpp with --lora")
    if (architecture := metadata.get("general.architecture", _ARCHITECTURE)) != _ARCHITECTURE:
        raise InputError(f"it is not a control vector: its architecture is {truncate_repr(architecture)}")
    if (mode := metadata.get(_MODE_KEY, "add").strip().lower()) not in ("add", "project"):
        raise InputError(f'it has {_MODE_KEY} {truncate_repr(mode)}; expected "add" or "project"')
    if _HEADER_KEY in metadata:
        header = VectorHeader.from_json(metadata[_HEADER_KEY])
    else:
        hint = metadata.get(_MODEL_HINT_KEY)
        header = VectorHeader(model=ModelInfo(model_type=None if hint == UNKNOWN else hint))
    header.removal_only |= mode == "project"
    vector = header.build_vector(_read_offsets(reader.tensors), are_unit=False)
    if 0 in vector.layers:
        warn_user(
            f"{path} holds direction.0, which is used here, though llama.cpp rejects the file", FileWarning
        )
    return vector


def _read_offsets(tensors: list["ReaderTensor"]) -> dict[int, Tensor]:
    offsets: dict[int, Tensor] = {}
    for tensor in tensors:
        if not (match := re.fullmatch(r"direction\.([0-9]+)", tensor.name)):
            raise InputError(f"expected tensors named direction.N, not {truncate_repr(tensor.name)}")
        if tensor.tensor_type.name != "F32":
            raise InputError(f"{tensor.name} is {tensor.tensor_type.name}; a control vector must be F32")
        if (layer := int(match[1])) in offsets:
            raise InputError(f"layer {layer} appears twice")
        offsets[layer] = torch.from_numpy(tensor.data.astype("float32"))
    if not offsets:
        raise InputError("it holds no tensors")
    return offsets
