"""Saving vectors and activations. `loading` is the inverse."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from torch import Tensor

from steer_kernels.errors import FileWarning, InputError, warn_user
from steer_kernels.storage.atomic import atomic_write, validate_output
from steer_kernels.storage.headers import ActivationsHeader
from steer_kernels.storage.hub import (
    VECTOR_FILE_NAME,
    format_uri,
    is_hub_model,
    is_hub_path,
    is_repo_id,
    parse_destination,
    upload_vector,
)
from steer_kernels.storage.llama_cpp import write_gguf
from steer_kernels.storage.model_card import build_model_card
from steer_kernels.storage.outputs import ACTIVATIONS, VECTOR, validate_vector_output
from steer_kernels.storage.reading import StrPath
from steer_kernels.storage.ster import write_ster
from steer_kernels.storage.tensors import write_native, write_tensors
from steer_kernels.values.vector import SteeringVector

_WRITERS = {".safetensors": write_native, ".gguf": write_gguf, ".json": write_ster}


def save_vector(vector: SteeringVector, path: StrPath, model_id: str | None = None) -> None:
    """Implement `SteeringVector.save`."""
    if is_hub_path(path):
        raise InputError(f"cannot write {path}: save writes local files; push_to_hub uploads to the Hub")
    vector = _rename_model(vector, model_id)
    properties = {
        name: getattr(vector, name) for name in ("layers", "width", "space", "site", "removal_only")
    }
    validate_vector_output(path, model_type=vector.model.model_type, **properties)
    suffix = Path(path).suffix.lower()
    with atomic_write(path, VECTOR) as staged:
        _WRITERS[suffix](staged, vector)
    if suffix == ".gguf" and 0 in vector.layers:
        warn_user(
            f"layer 0 was left out of {path}, because GGUF cannot hold it; others are unchanged", FileWarning
        )
    if suffix == ".json" and vector.model.id is None:
        remedy = "set it with --model in export, or model= in save"
        warn_user(f"Ster will refuse {path}, because its model id is unknown; {remedy}", FileWarning)


def push_vector(
    vector: SteeringVector, repo_id: str, private: bool, model_id: str | None, token: str | None
) -> str:
    """Implement `SteeringVector.push_to_hub`."""
    if not isinstance(private, bool):
        raise InputError(f"private must be True or False, got {private!r}")
    if model_id and not is_repo_id(model_id):
        raise InputError(f'model must be a Hub id such as "owner/name", got {model_id!r}')
    destination, vector = parse_destination(repo_id), _rename_model(vector, model_id)
    has_public_id = model_id or is_hub_model(vector.model)
    vector = replace(
        vector,
        model=vector.model if has_public_id else replace(vector.model, id=None, revision=None),
        options={name: value for name, value in vector.options.items() if isinstance(value, int | float)},
        training_pairs=frozenset(),  # a digest would confirm a guess of a training pair
    )
    with TemporaryDirectory() as directory:
        write_native(file := Path(directory, VECTOR_FILE_NAME), vector)
        build_card = partial(build_model_card, vector, format_uri(destination))
        return upload_vector(file, build_card, destination, private, token)


def _rename_model(vector: SteeringVector, model_id: str | None) -> SteeringVector:
    if not model_id or model_id == vector.model.id:
        return vector
    return replace(vector, model=replace(vector.model, id=model_id, revision=None))  # that of the previous id


def save_activations(activations: Any, path: StrPath) -> None:
    """Write the tensors `positive` and `negative`, or `rows`, each [L, N, D] in its own dtype."""
    fields = vars(activations) | {"encoding": activations.encoding.to_json() if activations.encoding else {}}
    tensors = {name: value for name, value in fields.items() if isinstance(value, Tensor)}
    validate_output(path, ACTIVATIONS, size=sum(tensor.nbytes for tensor in tensors.values()))
    if "positive" in tensors:
        positive, negative = tensors["positive"], tensors["negative"]
        if abs(positive.data_ptr() - negative.data_ptr()) < positive.nbytes:
            tensors["negative"] = negative.clone()  # safetensors rejects overlapping tensors
    with atomic_write(path, ACTIVATIONS) as staged:
        write_tensors(staged, ActivationsHeader.model_validate(fields), tensors)
