"""The plug-in's options and the names that its processes share. It imports neither torch nor vLLM."""

import os
from collections.abc import Mapping, Sequence
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, Self

from steer_kernels.errors import InputError
from steer_kernels.options import Options, option
from steer_kernels.storage.directories import find_named_files
from steer_kernels.storage.formats import VECTOR_SUFFIXES
from steer_kernels.values.layers import parse_layers

VLLM_VERSION = "0.36"  # the plug-in wraps internal methods, so it supports one minor version
PLUGIN_NAME = "steer_kernels"  # the entry point, and the key of the options in vLLM's `additional_config`
DIGEST_KEY = "steer_kernels_digest"  # added to `additional_config` once the vectors have been validated
WORKER_EXTENSION = "steer_kernels.serving.worker.SteeringExtension"
SALT_PREFIX = "steer_kernels@"  # vLLM rejects "@" in a client's `cache_salt`, so a client cannot forge one


class ServingOptions(Options, panel="Steering"):
    vectors: Sequence[Path] = option(
        (), "A vector, or a directory of them. Requests name each by its file name's stem.", flag="--vector"
    )
    max_edits: int = option(8, "The largest number of edits in one request.", ge=1, le=64)
    removal_layers: str | None = option(
        None,
        "Layers at which requests may ablate or cap, besides those of the vectors.",
        check=parse_layers,
        metavar="LAYERS",
    )
    any_model: bool = option(False, "Accept vectors that were made on another model.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.vectors or not all(isinstance(path, str | os.PathLike) for path in self.vectors):
            raise InputError(
                f"vectors (--vector) must be the paths of vectors or directories, got {list(self.vectors)}"
            )

    @classmethod
    def from_config(cls, additional_config: Mapping[str, Any]) -> Self:
        """Parse the plug-in's entry in vLLM's `additional_config`."""
        if not isinstance(keywords := additional_config[PLUGIN_NAME], Mapping):
            raise InputError(
                f'additional_config["{PLUGIN_NAME}"] must be a mapping such as {{"vectors": "directory"}}, '
                f"got {keywords!r}"
            )
        return cls(**keywords)

    def to_config(self) -> dict[str, Any]:
        """Return the plug-in's entry for `additional_config`, as JSON values."""
        return {PLUGIN_NAME: self.to_keywords() | {"vectors": list(map(os.fspath, self.vectors))}}

    def find_vector_files(self) -> dict[str, Path]:
        """Return the path of each vector, by the name that requests use."""
        files = find_named_files(map(Path, self.vectors), VECTOR_SUFFIXES, "vector")
        if ambiguous := [name for name, path in files.items() if name == str(path) != path.stem]:
            raise InputError(f"vectors must have distinct names, got {', '.join(ambiguous)}; rename a file")
        return files


def is_enabled(vllm_config: Any) -> bool:
    """Return whether `vllm_config`, or an `EngineArgs`, asks for the plug-in."""
    return isinstance(config := vllm_config.additional_config, Mapping) and PLUGIN_NAME in config


def validate_vllm_version() -> None:
    """Raise InputError unless the supported vLLM is installed."""
    try:
        installed = version("vllm")
    except PackageNotFoundError:
        installed = "none"
    if not installed.startswith(f"{VLLM_VERSION}."):
        raise InputError(
            f"serving requires vLLM {VLLM_VERSION}, but the installed version is {installed}; "
            "install this package's `vllm` extra, on Python 3.14 or older"
        )


def get_steered_range(positions: str, prompt_length: int) -> tuple[int, int]:
    """Return the half-open range of token positions that `positions` denotes."""
    start = prompt_length - 1 if positions == "answer" else 0
    return start, prompt_length if positions == "prompt" else 2**62
