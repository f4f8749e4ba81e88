"""File format detection. The module imports no torch, so the command rejects a wrong file at once."""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from safetensors import SafetensorError, safe_open

from steer_kernels.storage.reading import StrPath, require_file

if TYPE_CHECKING:
    from gguf import GGUFReader

VECTOR_SUFFIXES = (".safetensors", ".gguf", ".json")
METADATA_KEY = "steer_kernels"  # the key of the JSON header in every format
UNKNOWN = "unknown"  # the placeholder where another tool's format requires a name
GGUF_ERRORS = (ValueError, LookupError, OverflowError, RecursionError)  # raised for a damaged file

_PREFIX_BYTES = 2**16
_SIGNATURES = {
    "gguf": rb"GGUF",
    "safetensors": rb".{4}\0{4}\{",
    "npy": rb"\x93NUMPY",
    "npz": rb"PK\x03\x04.{26}[^/\0]+\.npy",  # the first member of the archive
    "pt": rb"PK\x03\x04.{26}[^/]+/data\.pkl|\x80\x02\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19",  # zip, or legacy
    "svec": rb'\s*\{\s*"model_type":\s*"[^"]*",\s*"directions":',
}
_CONTAINERS_BY_SUFFIX = {f".{name}": name for name in _SIGNATURES} | {".pth": "pt"}
_STER_KEY = re.compile(rb'"product"\s*:\s*"ster"|"train_margin"\s*:')
_CONTROL_VECTOR = re.compile(rb"GGUF.*general\.architecture.{12}controlvector", re.DOTALL)
_SAE_WEIGHT_FILES = (
    "sae_weights.safetensors",  # SAELens
    "sae.safetensors",  # sparsify
    "params.npz",  # Gemma Scope
    "params.safetensors",  # Gemma Scope 2
    "checkpoints/final.safetensors",  # Llama Scope
    "ae.pt",  # dictionary_learning
)


def read_prefix(path: StrPath) -> bytes:
    """Return the first 64 KiB of a regular file, or nothing for a pipe, which reading would consume."""
    with require_file(path) as file:
        if not file.is_file():
            return b""
        with file.open("rb") as stream:
            return stream.read(_PREFIX_BYTES)


def detect_container(path: StrPath) -> str:
    """Detect the container by its signature. For a damaged file, the suffix selects the error message."""
    prefix = read_prefix(path)
    matches = (name for name, signature in _SIGNATURES.items() if re.match(signature, prefix, re.DOTALL))
    return next(matches, _CONTAINERS_BY_SUFFIX.get(Path(path).suffix.lower(), "text"))


def detect_file_kind(path: StrPath) -> Literal["vector", "activations", "text"]:
    """Select the reader for a file. "text" covers pairs, labelled texts, words and prompts."""
    if has_native_header(path, "activations"):
        return "activations"
    is_ster = Path(path).suffix.lower() == ".json" and _STER_KEY.search(read_prefix(path).replace(b"\0", b""))
    return "vector" if is_ster or detect_container(path) != "text" else "text"


def has_native_header(path: StrPath, kind: str = "") -> bool:
    """Return whether a file, which may be truncated, is safetensors with this package's header of `kind`."""
    marker = f'\\"kind\\": \\"{kind}\\"' if kind else f'"{METADATA_KEY}"'
    return detect_container(path) == "safetensors" and marker.encode() in read_prefix(path)


def is_saved_vector(path: Path) -> bool:
    """Distinguish a vector from the datasets, configurations and models that have the same suffixes."""
    prefix = read_prefix(path)
    if detect_container(path) == "text":  # Ster's reports have no "vectors"
        return detect_file_kind(path) == "vector" and b'"vectors"' in prefix.replace(b"\0", b"")
    return has_native_header(path, "vector") or bool(_CONTROL_VECTOR.match(prefix))


def find_sae_weights(path: StrPath) -> StrPath:
    """Return the weight file in the directory of a sparse autoencoder. Any other path is unchanged."""
    files = (Path(path).expanduser() / name for name in _SAE_WEIGHT_FILES)
    return next(filter(os.path.isfile, files), path)


def is_complete(file: Path) -> bool:
    """Return False for a safetensors or GGUF file that is shorter than its header declares."""
    try:
        if file.suffix.lower() == ".safetensors":
            safe_open(file, framework="numpy", backend="pread")
        elif file.suffix.lower() == ".gguf":
            reader = open_gguf(file)
            return (
                not reader.tensors or file.stat().st_size % reader.alignment == 0
            )  # llama.cpp reads padding
    except (SafetensorError, *GGUF_ERRORS):
        return False
    return True


def open_gguf(file: Path) -> "GGUFReader":
    """Parse a GGUF file. Raise one of GGUF_ERRORS if it is damaged."""
    from gguf import GGUFReader

    class BoundedReader(GGUFReader):
        def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
            """Stop at the end of the file. The base class loops for as long as a damaged length says."""
            values = super()._get(offset, dtype, count, override_order)
            if len(values) < count:
                raise ValueError("unexpected end of file")
            return values

    return BoundedReader(file)
