"""The kinds of output, and the checks of a vector's output that need none of its values. No torch import."""

import re
from collections.abc import Collection, Iterable
from functools import partial
from pathlib import Path

from steer_kernels.errors import InputError
from steer_kernels.storage.atomic import OutputKind, validate_output
from steer_kernels.storage.formats import VECTOR_SUFFIXES, has_native_header, is_saved_vector, read_prefix
from steer_kernels.storage.reading import StrPath
from steer_kernels.values.model_info import normalize_model_name

VECTOR = OutputKind("a vector", VECTOR_SUFFIXES, is_saved_vector)
ACTIVATIONS = OutputKind("activations", (".safetensors",), partial(has_native_header, kind="activations"))

_JSON_BYTES_PER_VALUE = 22

# By model type prefix: how llama.cpp (build 9222) applies a control vector differently from `steer`.
_GGUF_INCOMPATIBILITIES = {
    "nemotronh": "llama.cpp adds it only after the MLP blocks of Nemotron-H, not after Mamba or attention",
    "gemma3n": "llama.cpp adds it to all four residual streams of Gemma 3n",
    "plamo2": "llama.cpp ignores control vectors on PLaMo 2",
}


def build_table_kind(description: str, header: bytes | re.Pattern[bytes]) -> OutputKind:
    """Return the kind of a CSV or TSV file, which replaces only a file whose start matches `header`."""
    return OutputKind(description, (".csv", ".tsv"), lambda path: bool(re.match(header, read_prefix(path))))


def validate_vector_output(
    path: StrPath,
    *,
    inputs: Iterable[StrPath | None] = (),
    layers: Collection[int] | None = None,
    model_type: str | None = None,
    width: int = 0,
    space: str = "residual",
    site: str | None = None,
    removal_only: bool = False,
    require_all_layers: bool = False,
) -> None:
    """Raise InputError if saving a vector with these properties would fail. Omit those not yet known.

    GGUF omits layer 0 with a warning, unless it is the only layer or `require_all_layers` is set.
    """
    suffix = Path(path).suffix.lower()
    size = len(layers or ()) * width * (_JSON_BYTES_PER_VALUE if suffix == ".json" else 4)
    validate_output(path, VECTOR, inputs=inputs, size=size)
    remedy = "save it as .safetensors"
    if suffix != ".safetensors" and space != "residual":
        raise InputError(f"cannot write {path}: {suffix} holds no vector for after the final norm; {remedy}")
    if suffix != ".safetensors" and site not in (None, "residual"):
        reason = f"a {suffix} vector is added to the residual stream, and this one has site={site!r}"
        raise InputError(f"cannot write {path}: {reason}; {remedy}")
    if suffix != ".safetensors" and removal_only:
        reason = f"the vector is marked to be projected out, and a {suffix} vector is added"
        raise InputError(f"cannot write {path}: {reason}; {remedy}, or remove it from the weights with bake")
    if suffix != ".gguf":
        return
    for prefix, reason in _GGUF_INCOMPATIBILITIES.items():
        if normalize_model_name(model_type).startswith(prefix):
            raise InputError(
                f"cannot write {path}: {reason}, so it would not steer as it does here; {remedy}, or use bake"
            )
    if layers is not None and 0 in layers and (require_all_layers or len(layers) == 1):
        raise InputError(f"cannot write {path}: GGUF cannot hold layer 0; {remedy}, or choose other layers")
