"""Ster's JSON steering artifact, schema 1."""

import json
import math
from dataclasses import replace
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from pydantic import BaseModel, Field

from steer_kernels.errors import InputError
from steer_kernels.storage.formats import METADATA_KEY, UNKNOWN
from steer_kernels.storage.headers import StoredLayer, VectorHeader
from steer_kernels.storage.reading import StrPath, read_json_object, truncate_repr
from steer_kernels.values.sites import require_residual_site
from steer_kernels.values.vector import UNIT_NORM_TOLERANCE, SteeringVector

_PRECISIONS = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}
_DTYPES = {precision: dtype for dtype, precision in _PRECISIONS.items()}
_CHAT_OPTIONS = {"applied": True, "off": False, "absent": None}  # absent: the model has no template


class _SterLayer(StoredLayer):
    values: list[float]
    length: float = 0
    accuracy: float | None = Field(None, alias="train_accuracy")
    margin: float | None = Field(None, alias="train_margin")


class _SterArtifact(BaseModel):
    model: str
    model_revision: str | None = None
    trait_name: str
    method: str
    hidden_size: int
    vectors: list[_SterLayer]
    metadata: dict[str, object] | None = None
    precision: str | None = None
    chat_template: Literal["applied", "off", "absent"] | None = None


def write_ster(file: Path, vector: SteeringVector) -> None:
    require_residual_site(vector.site, "Ster's format")
    header = VectorHeader.from_vector(vector)
    document = {
        "schema_version": 1,
        "product": "ster",
        "model": vector.model.id or UNKNOWN,
        "model_revision": vector.model.revision,
        "precision": _PRECISIONS.get(vector.model.dtype or ""),
        "chat_template": {True: "applied", False: "off", None: None}[header.encoding.get("chat")],
        "trait_name": vector.trait or UNKNOWN,
        "method": vector.method or UNKNOWN,
        "hidden_size": vector.width,
        "vectors": [
            {
                "layer": layer,
                "values": direction.float().tolist(),
                "train_margin": _convert_score(vector.margins.get(layer, 0.0)),
                "train_accuracy": _convert_score(vector.accuracies.get(layer, 0.0)),
            }
            for layer, direction in vector.directions.items()
        ],
        "metadata": {METADATA_KEY: header.to_json()},
    }
    file.write_text(json.dumps(document, separators=(",", ":")) + "\n", encoding="ascii")


def _convert_score(value: float) -> float:
    return value if math.isfinite(value) else 0.0  # the schema allows neither null nor NaN


def read_ster(path: StrPath) -> SteeringVector:
    document = read_json_object(path)
    if document.get("product") != "ster":
        raise InputError('it is not a steering vector: Ster\'s JSON has "product": "ster"')
    if (version := document.get("schema_version")) != 1:
        raise InputError(f"it has schema version {truncate_repr(version)}; only version 1 is supported")
    artifact, tensors = _SterArtifact.model_validate(document), {}
    for row in artifact.vectors:
        if (count := len(row.values)) != artifact.hidden_size:
            raise InputError(
                f"layer {row.layer} has {count} values, but hidden_size is {artifact.hidden_size}"
            )
        if row.layer in tensors:
            raise InputError(f"layer {row.layer} appears twice")
        tensors[row.layer] = torch.from_numpy(np.array(row.values)).float()  # faster than torch.tensor
        row.length = (row.margin or 0) / len(artifact.vectors)  # one gap in total, as `train` sets it
    are_unit = all(abs(tensor.norm() - 1) <= UNIT_NORM_TOLERANCE for tensor in tensors.values())
    if native_header := (artifact.metadata or {}).get(METADATA_KEY):
        header = VectorHeader.from_json(str(native_header))
    else:  # without positive margins, strength 1 adds the stored values, as Ster does
        are_unit &= all(row.length > 0 for row in artifact.vectors)
        header = VectorHeader(layers=[*artifact.vectors], shares_total=are_unit)
    # Ster's own fields take precedence, because other tools edit them and not the header.
    if (template := artifact.chat_template) and header.encoding.get("chat") != (template == "applied"):
        header.encoding |= {"chat": template == "applied", "chat_option": _CHAT_OPTIONS[template]}
    names = artifact.model, artifact.trait_name, artifact.method
    model_id, header.trait, header.method = (None if name == UNKNOWN else name for name in names)
    dtype = _DTYPES.get(artifact.precision or "", header.model.dtype)
    header.model = replace(header.model, id=model_id, revision=artifact.model_revision, dtype=dtype)
    return header.build_vector(tensors, are_unit)
