"""Features of published sparse autoencoders (SAEs): their decoder layouts, and the layer that they read."""

import re
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any

from torch import Tensor

from steer_kernels.errors import InputError
from steer_kernels.storage.containers import LazyArray
from steer_kernels.storage.reading import StrPath, read_json_object

# The decoder's name, and the axis that indexes its features unless the shape of the bias shows otherwise.
FEATURE_AXES = {"W_dec": 0, "w_dec": 0, "decoder.weight": 1, "decoder_linear.weight": 1}

_BIAS_NAMES = ("b_dec", "decoder.bias", "decoder_linear.bias")
_CONFIG_FILES = ("cfg.json", "config.json", "hyperparams.json")
_HOOK_KEYS = ("hook_name_out", "hook_point_out", "hook_name", "hook_point", "hook_point_in", "submodule_name")
_RESIDUAL_PATH = re.compile(
    r"gemma-scope[^/]*-res(?:/.*)?/layer_(\d+)/width_"  # Gemma Scope
    r"|/resid_post[^/]*/layer_(\d+)_width_"  # Gemma Scope 2
    r"|[-/]L(\d+)R(?:-\d+x)?/(?:checkpoints/)?[^/]*$"  # Llama Scope
    r"|/layer(\d+)\.sae\.pt$"  # Qwen Scope
)


def read_feature(arrays: Mapping[str, Tensor | LazyArray], name: str, feature: int | None) -> Tensor:
    """Read one feature's direction from the decoder `arrays[name]`, and none of the others."""
    shape, axis = arrays[name].shape, FEATURE_AXES[name]
    if len(shape) != 2:
        raise InputError(f"{name} has the shape {list(shape)}; expected a matrix")
    for bias in (key for key in _BIAS_NAMES if key in arrays and arrays[key].shape):
        if (width := arrays[bias].shape[-1]) not in shape:
            raise InputError(f"{name} has the shape {list(shape)}, which does not match {bias} of {width}")
        axis = axis if shape[1 - axis] == width else 1 - axis  # Qwen Scope's W_dec is [width, features]
    if feature is None or feature >= shape[axis]:
        remedy = "give --feature to export, or feature= to sk.load"
        raise InputError(f"it is an SAE with features 0 to {shape[axis] - 1}; {remedy}")
    return arrays[name].select(axis, feature)


def list_config_files[P: PurePath](weight_file: P) -> list[P]:
    """Return the paths at which an SAE's configuration can be."""
    directory = weight_file.parents[1] if weight_file.parent.name == "checkpoints" else weight_file.parent
    return [directory / name for name in _CONFIG_FILES]


def find_hook_name(path: StrPath) -> str:
    """Return the name of the SAE's hook point from its configuration or else its path, or "" if unknown."""
    file = Path(path).expanduser().absolute()
    config_files = list_config_files(file)
    directory = config_files[0].parent
    config: dict[str, Any] = {}
    for config_file in filter(Path.is_file, config_files):
        content = read_json_object(config_file)
        for section in (content, content.get("metadata"), content.get("trainer")):
            config |= section if isinstance(section, dict) else {}
    if name := next(filter(None, map(config.get, _HOOK_KEYS)), None):
        return str(name).removeprefix("resid_post_")  # dictionary_learning has "resid_post_layer_12"
    if match := _RESIDUAL_PATH.search(file.as_posix()):
        return "".join(match.groups(""))
    return directory.name if "." in directory.name else ""  # sparsify has "layers.12"
