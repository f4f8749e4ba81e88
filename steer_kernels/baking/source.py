"""The checkpoint that a model was loaded from: its directory, files, tensors and declared class."""

import json
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open

from steer_kernels.models.types import Model


class StoredTensor(NamedTuple):
    file_name: str
    shape: list[int]


type TensorIndex = dict[str, StoredTensor]

# Other copies of the weights would stay unedited, and a runtime may prefer them: vLLM loads Mistral's
# consolidated.safetensors first. Hidden files and a trainer's state are no part of the model.
_EXCLUDED_PATTERNS = [
    *(".*", "adapter_*", "checkpoint-*/*", "optimizer.*"),
    *("consolidated*", "pytorch_model*", "tf_model*", "flax_model*", "rust_model*"),
    *("model.*.safetensors", "model.safetensors.index.*.json"),  # variants, such as fp16
    "model-*-of-*.safetensors",  # the shards in use are found through the index
    *("*.gguf", "*.onnx*", "*.tflite", "*.pth", "*.nemo"),
    *("original/*", "onnx/*", "openvino/*", "coreml/*", "metal/*"),
]


def find_source_directory(model: Model) -> Path | None:
    """Return the local directory or cached Hub snapshot that `model` was loaded from, if it has one."""
    from transformers.utils import cached_file

    if not (name := model.config.name_or_path):
        return None
    revision = getattr(model, "hub_revision", None) or getattr(model.config, "_commit_hash", None)
    try:
        config_path = cached_file(name, "config.json", revision=revision, local_files_only=True)
    except (OSError, ValueError):
        return None
    return Path(config_path).parent if config_path else None


def download_side_files(repository: str, snapshot: Path) -> bool:
    """Add the files that loading a model does not fetch to a cached `snapshot`. Return False on failure."""
    from huggingface_hub import snapshot_download

    try:
        snapshot_download(repository, revision=snapshot.name, ignore_patterns=_EXCLUDED_PATTERNS)
    except OSError:
        return False
    return True


def list_files(directory: Path) -> Iterator[str]:
    """Yield the relative paths of the files in `directory` that match no excluded pattern."""
    for parent, subdirectories, names in directory.walk():
        subdirectories[:] = [name for name in subdirectories if not name.startswith(".")]
        for name in names:
            relative_path = (parent / name).relative_to(directory).as_posix()
            if (parent / name).is_file() and not any(
                fnmatchcase(relative_path, p) for p in _EXCLUDED_PATTERNS
            ):
                yield relative_path


def read_config(directory: Path) -> dict[str, Any]:
    return dict(json.loads((directory / "config.json").read_bytes()))


def is_quantized(directory: Path) -> bool:
    return read_config(directory).get("quantization_config") is not None


def index_tensors(directory: Path) -> TensorIndex:
    """Return the tensors of the safetensors files that transformers loads."""
    name = read_config(directory).get("transformers_weights", "model.safetensors")
    if not (directory / name).is_file():
        name += ".index.json"
    if not name.endswith((".safetensors", ".json")) or not (directory / name).is_file():
        return {}
    is_index = name.endswith(".json")
    file_names = json.loads((directory / name).read_bytes())["weight_map"].values() if is_index else [name]
    tensors: TensorIndex = {}
    for file_name in set(file_names):
        with safe_open(directory / file_name, "pt") as file:
            tensors |= {key: StoredTensor(file_name, file.get_slice(key).get_shape()) for key in file.keys()}  # noqa: SIM118
    return tensors


def build_declared_model(model: Model) -> Model:
    """Return a model of the class that the source checkpoint declares, which serving engines instantiate.

    That is `model` itself, unless it is the text part of a multimodal checkpoint, as AutoModelForCausalLM
    loads Qwen3.5. The multimodal model is then built on the meta device.
    """
    import transformers

    if directory := find_source_directory(model):
        class_name, *_ = read_config(directory).get("architectures") or [""]
        declared_class = getattr(transformers, class_name, None)
        if declared_class and type(model.config).model_type != declared_class.config_class.model_type:
            with torch.device("meta"):
                return declared_class(declared_class.config_class.from_pretrained(directory))
    return model
