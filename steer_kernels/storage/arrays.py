"""Vectors from other tools: bare arrays, IBM's .svec files, and features of sparse autoencoders (SAEs).

Where a file does not record which tensor or layer is meant, the caller must say so. Nothing is guessed.
"""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel
from torch import Tensor

from steer_kernels.errors import FileWarning, InputError, warn_user
from steer_kernels.storage.containers import LazyArray, open_container
from steer_kernels.storage.reading import (
    MAX_VECTOR_BYTES,
    StrPath,
    read_json_object,
    truncate_repr,
    validate_file_size,
)
from steer_kernels.storage.sae import FEATURE_AXES, find_hook_name, read_feature
from steer_kernels.values.model_info import ModelInfo
from steer_kernels.values.validation import convert_to_tuple, is_integer, validate_integer
from steer_kernels.values.vector import SteeringVector

type Parts = list[Tensor | LazyArray]  # one array, or a list of equally shaped rows

EMBEDDING = "embedding"

# Such as "12", "layer_12", "model.layers.12" and "blocks.12.hook_resid_pre". Nested keys are joined by "/".
_PREFIX = r"(?:.*\.)?(?:layers?|blocks?|h|direction)[._ -]?"
_BLOCK_NAME = re.compile(rf"(?:.*/)?(?:{_PREFIX})?(\d{{1,9}})(\.hook_resid_(?:pre|post))?", re.IGNORECASE)
_LAYERS_KEY = re.compile(r"(.*/)??(?:(?:meta|metadata|config)/)?layer(s|_id|_ids|_idx|_index|_indices)?")
_LAYER_REMEDY = "give --layer to export, or layer= to sk.load"
_MAX_NESTING = 3
_MAX_LISTED_NAMES = 8


@dataclass(frozen=True)
class ArraySelection:
    """The keywords of `load`: the layer of the first row, the key of a tensor, and an SAE's feature."""

    layer: int | str | None = None
    tensor: str | None = None
    feature: int | None = None

    def __post_init__(self) -> None:
        if self.layer not in (None, EMBEDDING):
            name = f'layer, unless it is "{EMBEDDING}",'
            object.__setattr__(self, "layer", validate_integer(name, self.layer, 0))
        if self.feature is not None:
            object.__setattr__(self, "feature", validate_integer("feature", self.feature, 0))


class _Svec(BaseModel):
    model_type: str | None = None
    directions: dict[int, list[float]]


def read_svec(path: StrPath) -> SteeringVector:
    """Read the JSON of IBM's activation-steering library, whose key k was trained on block k's output."""
    svec = _Svec.model_validate(read_json_object(path))
    offsets = {layer: torch.tensor(values, device="cpu") for layer, values in svec.directions.items()}
    return SteeringVector.from_offsets(
        offsets, trait=Path(path).stem, model=ModelInfo(model_type=svec.model_type)
    )


def read_arrays(path: StrPath, container: str, selection: ArraySelection) -> SteeringVector:
    """Return the vector that adds the selected rows, unchanged, at strength 1."""
    with open_container(path, container) as content:
        entries = dict(_flatten_entries(content))
        parts = {name: found for name, value in entries.items() if (found := _list_parts(value))}
        parts = {name: parts[name] for name in parts if not _LAYERS_KEY.fullmatch(name)} or parts
        if selection.feature is not None or (selection.tensor is None and _find_decoders(parts)):
            return _read_sae(path, parts, selection)
        selected = {name: parts[name] for name in _select_names(list(parts), selection.tensor)}
        _validate_size(path, [part for found in selected.values() for part in found])
        arrays = {name: _read_rows(name, found) for name, found in selected.items()}
        if len(arrays) > 1:
            offsets = _assign_by_name(path, arrays, selection.layer)
        else:
            ((name, rows),) = arrays.items()
            recorded = _find_recorded_layers(path, entries, name, len(rows))
            offsets = _assign_rows(rows, recorded or [_parse_block_name(name)], selection.layer)
    return SteeringVector.from_offsets(offsets, trait=Path(path).stem)


def _flatten_entries(content: Any, name: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Yield every value with its path of keys."""
    if isinstance(content, Mapping) and depth < _MAX_NESTING:
        for key, item in content.items():
            yield from _flatten_entries(item, f"{name}/{key}" if name else str(key), depth + 1)
    else:
        yield name, content


def _list_parts(value: Any) -> Parts:
    """Return the dense arrays of equal shape that `value` consists of, or an empty list."""
    parts = list(value) if isinstance(value, list | tuple) else [value]
    return parts if all(map(_is_dense, parts)) and len({part.shape for part in parts}) == 1 else []


def _is_dense(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.layout == torch.strided and not (value.is_meta or value.is_nested)
    return isinstance(value, LazyArray)


def _validate_size(path: StrPath, parts: Parts) -> None:
    """A strided view, or a compressed array, can be far larger than its file."""
    validate_file_size(path, sum(math.prod(part.shape) * part.itemsize for part in parts), MAX_VECTOR_BYTES)


def _select_names(names: list[str], tensor: str | None) -> list[str]:
    """Return the name of one tensor, or the names of one tensor for each layer."""
    if not names:
        raise InputError("it holds no tensor of numbers; other objects are never loaded")
    matches = [name for name in names if _is_under(name, tensor)]
    are_siblings = len({name.rpartition("/")[0] for name in matches}) == 1
    if len(matches) == 1 or (are_siblings and all(map(_BLOCK_NAME.fullmatch, matches))):
        return matches
    if matches and all(re.search(r"(^|/)-\d+$", name) for name in matches):
        raise InputError(
            "it counts layers from the end, and does not record the layer count; "
            "renumber them from 0, and pass them to SteeringVector.from_offsets"
        )
    if tensor is None and any(name.endswith(".weight") for name in names):
        raise InputError("it holds the weights of a model or an adapter, not a vector")
    listed = [*map(truncate_repr, names[:_MAX_LISTED_NAMES]), *["..."] * (len(names) > _MAX_LISTED_NAMES)]
    raise InputError(f"it holds {', '.join(listed)}; give --tensor to export, or tensor= to sk.load")


def _is_under(name: str, key: str | None) -> bool:
    return key is None or f"{name}/".startswith(f"{key}/")


def _read_rows(name: str, parts: Parts) -> Tensor:
    """Return a tensor of shape [rows, width], without batch axes of size 1."""
    array = torch.stack([part.clone() for part in parts]).detach().squeeze()
    if not array.is_floating_point():
        raise InputError(f"{name or 'its array'} does not hold floats")
    if not array.numel() or array.ndim not in (1, 2):
        raise InputError(
            f"{name or 'its array'} has the shape {list(array.shape)}, not [width] or [layers, width]; "
            "select the rows, and pass them to SteeringVector.from_offsets"
        )
    return torch.atleast_2d(array)


def _find_recorded_layers(path: StrPath, entries: dict[str, Any], name: str, count: int) -> list[Any]:
    """Return `count` indices under a key such as "layers" beside or above the tensor `name`, if any."""
    for key in sorted(entries, key=lambda key: -key.count("/")):
        if (match := _LAYERS_KEY.fullmatch(key)) and name.startswith(match[1] or ""):
            value = entries[key]
            if _is_dense(value):
                _validate_size(path, [value])
                value = value.clone()
            layers, is_layer_count = convert_to_tuple(value), match[2] == "s" and is_integer(value)
            if len(layers) == count and all(map(is_integer, layers)) and not is_layer_count:
                if min(layers) < 0 or len(set(layers)) < count:
                    if count == 1:
                        continue
                    raise InputError(f"{key} is {truncate_repr(layers)}; expected distinct indices from 0")
                return list(layers)
    return []


def _assign_rows(rows: Tensor, recorded: list[Any], first: int | str | None) -> dict[int, Tensor]:
    """Map layers to `rows`, from the `recorded` layers or else consecutively from `first`."""
    if len(rows) == 1:
        return {_validate_block(recorded[0] if first is None else first): rows[0]}
    if len(recorded) == len(rows):
        if first not in (None, EMBEDDING, recorded[0]):
            raise InputError(f"it lists the layers {truncate_repr(recorded)}, so omit layer={first}")
        layers = recorded
    elif first is None:
        raise InputError(
            f"it does not say which layers its {len(rows)} rows belong to; {_LAYER_REMEDY}: the layer of "
            f'the first row, such as 0, or "{EMBEDDING}" if the rows follow hidden_states'
        )
    else:
        layers = [index + (first if isinstance(first, int) else 0) for index in range(len(rows))]
    shift = int(first == EMBEDDING)
    return {layer - shift: row for layer, row in zip(layers, rows, strict=True) if layer >= shift}


def _assign_by_name(path: StrPath, arrays: dict[str, Tensor], first: int | str | None) -> dict[int, Tensor]:
    """Map layers to single rows by their names, which count from the embedding if `first` says so."""
    if first not in (None, EMBEDDING):
        raise InputError(f"it names the layer of each row, so omit layer={first}")
    offsets = {}
    for name, rows in arrays.items():
        layer = (_parse_block_name(name) or 0) - (first == EMBEDDING)
        if layer in offsets or len(rows) > 1:
            raise InputError(f"it holds several rows for layer {layer}; a vector has one")
        offsets[layer] = rows[0]
    if -1 in offsets and first is None:
        warn_user(
            f"{path}: the row for the embedding was left out, because only blocks are steered", FileWarning
        )
    return {layer: row for layer, row in offsets.items() if layer >= 0}


def _parse_block_name(name: str) -> int | None:
    """Return the block whose output `name` denotes: -1 for the embedding, which is the input of block 0."""
    match = _BLOCK_NAME.fullmatch(name)
    return int(match[1]) - (match[2] == ".hook_resid_pre") if match else None


def _validate_block(layer: int | str | None) -> int:
    if layer is None:
        raise InputError(f"it does not say which block's output it is added to; {_LAYER_REMEDY}")
    if isinstance(layer, str) or layer < 0:
        raise InputError(f"it belongs to the embedding, and only block outputs are steered; {_LAYER_REMEDY}")
    return layer


def _find_decoders(parts: dict[str, Parts], tensor: str | None = None) -> list[str]:
    return [name for name in parts if name.rpartition("/")[2] in FEATURE_AXES and _is_under(name, tensor)]


def _read_sae(path: StrPath, parts: dict[str, Parts], selection: ArraySelection) -> SteeringVector:
    if not (decoders := _find_decoders(parts, selection.tensor)):
        expected = " or ".join(FEATURE_AXES)
        raise InputError(f"it has no features, so omit feature: an SAE has a tensor named {expected}")
    parent, _, name = _select_names(decoders, selection.tensor)[0].rpartition("/")
    siblings = {key.removeprefix(f"{parent}/"): found[0] for key, found in parts.items()}
    direction = read_feature(siblings, name, selection.feature)
    validate_file_size(path, direction.nbytes, MAX_VECTOR_BYTES)
    layer = _parse_block_name(find_hook_name(path)) if selection.layer is None else selection.layer
    return SteeringVector.from_offsets(
        {_validate_block(layer): direction.detach()},
        trait=f"feature {selection.feature}",
        method="sae",
        options={"feature": selection.feature},
    )
