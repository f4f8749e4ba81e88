"""The JSON header, which holds everything about a file's tensors except their values, and its migrations."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self

import numpy as np
from pydantic import BaseModel, ValidationError, model_validator
from torch import Tensor

from steer_kernels.errors import InputError
from steer_kernels.storage.reading import StrPath, truncate_repr
from steer_kernels.values.candidates import Candidate
from steer_kernels.values.encoding import Encoding
from steer_kernels.values.model_info import ModelInfo
from steer_kernels.values.sites import Site
from steer_kernels.values.vector import FINAL, SteeringVector

_DESCRIPTIONS = {"vector": "a steering vector", "activations": "activations"}
_LAYER_COLUMNS = {
    "accuracies": "accuracy",
    "margins": "margin",
    "levels": "levels",
    "token_levels": "token_levels",
    "thresholds": "threshold",
}
_FINAL_INDEX = -1  # the stored index of the hook point after the final norm


class Header(BaseModel):
    """The fields that every kind and version of header has."""

    kind: str
    version: int

    @classmethod
    def from_json(cls, text: str) -> Self:
        """Parse a header of this kind. Call it inside `wrap_parse_errors`."""
        kind, latest = (cls.model_fields[name].default for name in ("kind", "version"))
        found = Header.model_validate(content := json.loads(text))
        if found.kind != kind:
            description = _DESCRIPTIONS.get(found.kind, truncate_repr(found.kind))
            raise InputError(f"it holds {description}, not {_DESCRIPTIONS[kind]}")
        if found.version > latest:
            remedy = f"this release reads up to version {latest}; upgrade steer-kernels"
            raise InputError(f"it has format version {found.version}, and {remedy}")
        return cls.model_validate(content)

    def to_json(self) -> str:
        try:  # `tolist` converts NumPy and torch values
            return json.dumps(self.model_dump(), default=lambda value: value.tolist())
        except (AttributeError, TypeError, ValueError) as error:
            raise InputError(f"the vector's options must be JSON values to be saved: {error}") from error


class ActivationsHeader(Header):
    kind: str = "activations"
    version: int = 4
    site: Site = "residual"
    model: ModelInfo
    layers: tuple[int, ...]
    encoding: dict[str, Any]
    trait: str | None = None
    groups: tuple[str | None, ...] | None = None
    labels: tuple[bool, ...] | None = None
    head_width: int | None = None
    token_ids: tuple[tuple[int, ...], ...] | None = None
    tokens: tuple[tuple[str, ...], ...] | None = None


class StoredLayer(BaseModel):
    layer: int
    length: float
    accuracy: float | None = None
    margin: float | None = None
    levels: tuple[float, float] | None = None  # negative, positive
    token_levels: tuple[float, float] | None = None
    threshold: float | None = None


class VectorHeader(Header):
    """The same in every format. The defaults describe a vector from another tool."""

    kind: str = "vector"
    version: int = 4
    site: Site = "residual"
    model: ModelInfo = ModelInfo()
    width: int | None = None
    trait: str | None = None
    method: str | None = None
    options: dict[str, Any] = {}
    space: str = "residual"
    encoding: dict[str, Any] = {}
    threshold_encoding: dict[str, Any] = {}
    threshold_window: int | None = None
    false_positive_rate: float | None = None
    layers: list[StoredLayer] = []
    candidates: list[Candidate] = []
    weight: float = 1.0
    shares_total: bool = False
    removal_layers: tuple[int, ...] = ()
    removal_only: bool = False
    # The long fields are last, so that the others are in the file's first 64 KiB.
    training_pairs: list[str] = []
    negative_directions: dict[int, list[float]] = {}

    @model_validator(mode="after")
    def _migrate_fields(self) -> Self:
        """Derive what versions 1 and 2 left implicit. The vector derives `removal_layers` from `model`."""
        if self.version < 3:
            has_margins = any(row.margin is not None for row in self.layers)
            self.shares_total = has_margins or self.method in ("caa", "pca", "logistic")
            self.removal_only = self.options.get("mode") == "project"
        return self

    @classmethod
    def from_vector(cls, vector: SteeringVector) -> Self:
        layers = [
            {"layer": _FINAL_INDEX if layer == FINAL else layer, "length": length}
            | {column: getattr(vector, name).get(layer) for name, column in _LAYER_COLUMNS.items()}
            for layer, length in vector.lengths.items()
        ]
        fields: dict[str, Any] = vars(vector) | {"width": vector.width, "layers": layers}
        for name in ("encoding", "threshold_encoding"):
            fields[name] = fields[name].to_json() if fields[name] else {}
        fields["removal_layers"] = [layer for layer in vector.removal_layers if layer != FINAL]
        fields["negative_directions"] = {
            _FINAL_INDEX if k == FINAL else k: row.tolist() for k, row in vector.negative_directions.items()
        }
        return cls.model_validate(fields | {"training_pairs": sorted(vector.training_pairs)})

    def build_vector(self, tensors: Mapping[int, Tensor], are_unit: bool) -> SteeringVector:
        """Combine the header with unit directions or, if not `are_unit`, with the offsets themselves."""
        keys: dict[int, Any] = {} if self.space == "residual" else {_FINAL_INDEX: FINAL}
        tensors = {keys.get(layer, layer): tensor for layer, tensor in tensors.items()}
        rows = {keys.get(row.layer, row.layer): row for row in self.layers}
        fields = {name: value for name, value in self if name not in ("kind", "version", "width", "layers")}
        for name in ("encoding", "threshold_encoding"):
            fields[name] = Encoding.from_json(fields[name])
        for name, column in _LAYER_COLUMNS.items():
            fields[name] = {k: v for k, row in rows.items() if (v := getattr(row, column)) is not None}
        fields["negative_directions"] = {
            keys.get(k, k): np.array(v) for k, v in self.negative_directions.items()
        }
        if not are_unit:
            return SteeringVector.from_offsets(tensors, **fields)
        return SteeringVector(tensors, {k: row.length for k, row in rows.items() if k in tensors}, **fields)


@contextmanager
def wrap_parse_errors(path: StrPath) -> Iterator[None]:
    """Convert an error about the values read inside the block to an InputError that names `path`."""
    try:
        yield
    except ValidationError as error:
        first = error.errors()[0]
        names = [truncate_repr(part) for part in first["loc"] if isinstance(part, str)] or ["the header"]
        reason = "is missing" if first["type"] == "missing" else f"cannot be {truncate_repr(first['input'])}"
        raise InputError(f"cannot load {path}: {names[-1]} {reason}") from error
    except (ValueError, OverflowError, RecursionError) as error:
        if str(error).startswith((f"cannot read {path}:", f"{path} ", f"{path},")):  # raised by `reading`
            raise
        raise InputError(f"cannot load {path}: {error}") from (error.__cause__ or error)
