"""The options of `bake`, and the validation of its output path."""

import math
from pathlib import Path
from typing import Any, Literal

from steer_kernels.datasets.prompts import resolve_prompts
from steer_kernels.errors import InputError
from steer_kernels.options import Options, option
from steer_kernels.storage.atomic import NEW_DIRECTORY, OutputKind, validate_output
from steer_kernels.storage.reading import StrPath

type BakeFormat = Literal["peft", "gguf", "checkpoint"]

_GGUF_ADAPTER = OutputKind("a GGUF adapter", (".gguf",))


class BakeOptions(Options):
    strength: float = option(1.0, "The strength of the edit at adapter scale 1.")
    ablate: bool = option(False, "Remove the direction instead of adding it.")
    merge: bool = option(False, "Write a full checkpoint instead of an adapter.")
    texts: Any = option(
        None,
        "More text to fit and verify on: a file, a list or a dataset.",
        parse=lambda value: resolve_prompts(value, "texts", read_file_names=True),
        flag=False,
    )
    tolerance: float = option(0.1, "The fraction of the edit's KL that may remain.", ge=0, le=math.inf)


def resolve_output(path: StrPath, merge: bool) -> tuple[BakeFormat, OutputKind]:
    """Return the format and the output kind that `path` selects. Raise unless `path` can be written."""
    suffix = Path(path).suffix.lower() if isinstance(path, str | Path) else ""
    if merge and suffix == ".gguf":
        raise InputError(
            f"cannot write {path}: a merged checkpoint is a directory, which llama.cpp's "
            "convert_hf_to_gguf.py converts; without merge, a .gguf path receives an adapter"
        )
    if suffix in (".safetensors", ".bin", ".pt", ".json"):
        raise InputError(f"cannot write {path}: give a directory name, or a file name that ends in .gguf")
    kind = _GGUF_ADAPTER if suffix == ".gguf" else NEW_DIRECTORY
    validate_output(path, kind)
    return "checkpoint" if merge else "gguf" if suffix == ".gguf" else "peft", kind
