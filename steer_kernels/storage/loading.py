"""Loading vectors and activations. `saving` is the inverse."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from steer_kernels.errors import InputError
from steer_kernels.storage.arrays import ArraySelection, read_arrays, read_svec
from steer_kernels.storage.formats import detect_container, has_native_header, read_prefix
from steer_kernels.storage.headers import ActivationsHeader, wrap_parse_errors
from steer_kernels.storage.hub import resolve_vector_path
from steer_kernels.storage.llama_cpp import read_gguf
from steer_kernels.storage.reading import StrPath
from steer_kernels.storage.ster import read_ster
from steer_kernels.storage.tensors import TensorFile, open_tensors, read_native
from steer_kernels.values.activations import (
    Activations,
    LabelledActivations,
    PromptActivations,
    TokenActivations,
)
from steer_kernels.values.encoding import Encoding
from steer_kernels.values.layers import Layers, resolve_layers
from steer_kernels.values.vector import SteeringVector

AnyActivations = Activations | LabelledActivations | PromptActivations | TokenActivations

_READERS = {"safetensors": read_native, "gguf": read_gguf, "svec": read_svec, "text": read_ster}


def load(
    path: StrPath, *, layer: int | str | None = None, tensor: str | None = None, feature: int | None = None
) -> SteeringVector:
    """Load a steering vector onto the CPU. No code in the file is executed.

    Args:
        path: A saved vector (.safetensors, .gguf or Ster's .json), IBM's .svec, an array file (.npy, .npz,
            .pt or .safetensors), or the weight file or directory of a sparse autoencoder (SAE).
            "hf://owner/name[@revision][/file]" is a file on the Hugging Face Hub, by default the one that
            `push_to_hub` writes.
        layer: For an array or SAE that does not record its layers: the layer of the first row, or
            "embedding" if the rows are indexed like `hidden_states`.
        tensor: The key of the tensor to read from a file that holds several, with "/" between nested keys.
        feature: The index of an SAE's feature.

    Returns:
        The vector. For arrays and SAE features, strength 1 adds the stored values.

    Raises:
        InputError: If the file is damaged or is not a vector, if it cannot be downloaded, if it needs a
            keyword that is missing, or if a keyword does not apply to it.

    Example:
        >>> calm = sk.load("calm.gguf")
        >>> refusal = sk.load("refusal.pt", layer=14)
    """
    selection = ArraySelection(layer, tensor, feature)
    path = resolve_vector_path(path, is_sae=feature is not None)
    container = detect_container(path)
    with wrap_parse_errors(path):
        if read_prefix(path).startswith(b"version https://git-lfs"):
            raise InputError("it is a Git LFS pointer; download its content with `git lfs pull`")
        if container not in _READERS or (container == "safetensors" and not has_native_header(path)):
            return read_arrays(path, container, selection)
        if container == "text" and Path(path).suffix.lower() != ".json":
            suffixes = ".safetensors, .gguf, .json, .svec, .npy, .npz or .pt"
            raise InputError(f"it is not a steering vector; expected {suffixes}")
        if selection != ArraySelection():
            raise InputError("it records its layers, so layer, tensor and feature cannot be given")
        return _READERS[container](path)


def load_activations(path: StrPath, layers: Layers = "all") -> AnyActivations:
    """Load saved activations onto the CPU.

    Args:
        path: A file that `extract` or the `save` method of activations wrote.
        layers: The layers to read. The others are not read from disk.

    Returns:
        A copy of the activations, which later changes to the file do not affect.

    Raises:
        InputError: If the file is damaged, holds no activations, or lacks one of the layers.

    Example:
        >>> activations = sk.load_activations("activations.safetensors", layers="12..18")
    """
    with wrap_parse_errors(path), open_tensors(path) as stored:
        metadata = _read_metadata(stored)
        selected = resolve_layers(layers, metadata.model.layer_count, metadata.layers)
        indices = [metadata.layers.index(layer) for layer in selected]
        tensors: dict[str, Any] = {name: stored.read_rows(name, indices) for name in stored.shapes}
    return replace(metadata, layers=tuple(selected), **tensors)


def load_activations_metadata(path: StrPath) -> AnyActivations:
    """Return a file's activations with tensors on the meta device, without reading their values."""
    with wrap_parse_errors(path), open_tensors(path) as stored:
        return _read_metadata(stored)


def _read_metadata(stored: TensorFile) -> AnyActivations:
    header = stored.read_header(ActivationsHeader)
    tensors = {name: stored.get_meta_tensor(name) for name in stored.shapes}
    encoding = Encoding.from_json(header.encoding)
    provenance = header.layers, header.model, header.trait, encoding, header.groups
    token_means, site = tensors.pop("token_means", None), (header.site, header.head_width)
    if set(tensors) == {"positive", "negative"}:
        return Activations(tensors["positive"], tensors["negative"], *provenance, token_means, *site)
    origin = header.layers, header.model, encoding, header.site
    if set(tensors) == {"states"} and token_means is None:
        return TokenActivations(tensors["states"], header.tokens or (), header.token_ids or (), *origin)
    if set(tensors) != {"rows"}:
        raise InputError(f"expected the tensors positive and negative, or rows; got {sorted(tensors)}")
    if header.labels is None and token_means is None:
        return PromptActivations(tensors["rows"], *origin)
    return LabelledActivations(tensors["rows"], header.labels or (), *provenance, token_means, *site)
