"""The served vectors, and the translation of a request's edits into the terms of an `EditTable`.

The table's axes are fixed at start-up: the unit directions of every vector, with both signs. A request
consists of indices and coefficients only, so no request allocates device memory.
"""

import hashlib
import reprlib
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, Self

import numpy as np
import torch
from torch.nn.functional import normalize

from steer_kernels.errors import InputError
from steer_kernels.models.identity import validate_vector_source
from steer_kernels.serving.options import DIGEST_KEY, ServingOptions
from steer_kernels.serving.schema import MAX_MAGNITUDE, EditRequest
from steer_kernels.steering.edits import Ablate, Add, Cap, Edit, plan_changes
from steer_kernels.steering.table import EditTable, Program
from steer_kernels.storage.loading import load
from steer_kernels.values.layers import format_layers, resolve_layers
from steer_kernels.values.model_info import ModelInfo
from steer_kernels.values.sites import require_residual_site
from steer_kernels.values.vector import SteeringVector

TERM_SIZE = 6  # the axis index, followed by the coefficients of `EditTable`


class EditPlanner:
    """Holds the served vectors. `layers` are the blocks to hook, and `axes` [axes, D] is the table's."""

    def __init__(self, options: ServingOptions, layer_count: int, width: int, dtype: torch.dtype) -> None:
        self.max_edits, self._layer_count, self._width = options.max_edits, layer_count, width
        self._max_shift = min(MAX_MAGNITUDE, torch.finfo(dtype).max / 4)
        self.vectors: dict[str, SteeringVector] = {}
        self._axis_slices: dict[str, slice] = {}
        axes, digest = [torch.zeros(width, dtype=torch.float32)], hashlib.sha256()
        for name, path in options.find_vector_files().items():
            vector = self.vectors[name] = replace(load(path), any_model=options.any_model)
            self.validate_vector(name, ModelInfo(layer_count=layer_count))
            directions = torch.stack([*vector.directions.values(), *vector.negative_directions.values()])
            digest.update(directions.numpy())
            units = normalize(directions.double()).float()
            self._axis_slices[name] = slice(len(axes), len(axes) + 2 * len(units))
            axes += [*units, *-units]
        self.axes = torch.stack(axes)
        layers = {layer for vector in self.vectors.values() for layer in vector.layers}
        if options.removal_layers is not None:
            layers.update(resolve_layers(options.removal_layers, layer_count))
        self.layers = sorted(layers)
        digest.update(repr(self.layers).encode())
        self.digest = digest.hexdigest()
        self._get_unit_terms = lru_cache(maxsize=256)(self._plan_unit_terms)

    @classmethod
    def from_config(cls, vllm_config: Any) -> Self:
        """Load the vectors. Raise if they differ from those that an earlier process of the engine loaded."""
        config, model = vllm_config.additional_config, vllm_config.model_config
        options = ServingOptions.from_config(config)
        planner = cls(options, model.get_total_num_hidden_layers(), model.get_hidden_size(), model.dtype)
        if config.get(DIGEST_KEY, planner.digest) != planner.digest:
            raise InputError(f"the vectors in {list(options.vectors)} changed during start-up; start again")
        return planner

    def validate_vector(self, name: str, model: ModelInfo) -> None:
        """Raise InputError unless the vector `name` can be applied to the block outputs of `model`."""
        vector = self.vectors[name]
        try:
            require_residual_site(vector.site, "serving")
            if vector.space != "residual":
                raise InputError(f'serving supports only space="residual", got space="{vector.space}"')
            validate_vector_source(model, self._width, vector)
        except InputError as error:
            raise InputError(f"cannot serve the vector {name!r}: {error}") from None

    def plan_terms(self, edits: Sequence[EditRequest]) -> np.ndarray | None:
        """Return the fp32 terms [layers, max_edits, TERM_SIZE] of `edits`, or None if they have no effect."""
        if len(edits) > self.max_edits:
            raise InputError(
                f"steering has {len(edits)} edits, but the server's max_edits is {self.max_edits}"
            )
        terms = np.zeros((len(self.layers), self.max_edits, TERM_SIZE), np.float64)
        for index, edit in enumerate(edits):
            unit_edit = edit.model_copy(update={"strength": -1.0 if edit.strength < 0 else 1.0})
            unit_terms = self._get_unit_terms(unit_edit)  # also validates an edit of strength 0
            if edit.strength:
                terms[:, index] = unit_terms
                terms[:, index, 1:3] *= abs(edit.strength)
        axis_indices, offsets, fractions, ceilings, *_ = np.moveaxis(terms, -1, 0)
        # A request that overflows writes NaN to cache blocks, which other requests later reuse.
        shift = np.sum(np.abs(offsets) + fractions * np.maximum(-ceilings, 0))
        if not shift <= self._max_shift:
            raise InputError(
                f"steering can move a hidden state by {shift:.3g}, but the limit for the model's dtype is "
                f"{self._max_shift:.3g}; use a smaller strength or a higher level"
            )
        if not axis_indices.any():
            return None
        order = np.argsort(axis_indices == 0, axis=1, kind="stable")  # the table's padding comes last
        return np.take_along_axis(terms, order[..., None], axis=1).astype(np.float32)

    def _build_edit(self, request: EditRequest) -> Edit:
        if (vector := self.vectors.get(request.vector_name)) is None:
            names = reprlib.Repr(maxlist=50, maxstring=80).repr(list(self.vectors))
            raise InputError(f"unknown vector {reprlib.repr(request.vector_name)}; expected one of {names}")
        if request.add is not None:
            selected = vector if request.layers is None else vector.select(request.layers)
            return Add(selected, request.strength, request.absolute, preserve_norm=request.preserve_norm)
        layers = None if request.layers is None else resolve_layers(request.layers, self._layer_count)
        return (
            Ablate(vector, layers=layers)
            if request.cap is None
            else Cap(vector, request.level, layers=layers)
        )

    def _plan_unit_terms(self, request: EditRequest) -> np.ndarray:
        """Return the term [layers, TERM_SIZE] that `steer` would apply, expressed on the fixed axes."""
        changes = plan_changes([self._build_edit(request)])
        if unhooked := set(changes).difference(self.layers):
            raise InputError(
                f"the server edits only layers {format_layers(self.layers)}, not {format_layers(unhooked)}; "
                "it must be started with those in removal_layers"
            )
        table = EditTable.from_programs([Program(changes)], self._layer_count, self._width)
        planned_axes = table.axes[table.axis_indices[self.layers, 1, 0]].double()
        offsets, fractions, ceilings, *others = table.coefficients[self.layers, 1, 0].double().unbind(1)
        # Each planned axis is a multiple of one fixed axis. The factor moves into the coefficients.
        axis_slice = self._axis_slices[request.vector_name]
        factors, indices = (planned_axes @ normalize(self.axes[axis_slice].double()).T).max(1)
        columns = [indices + axis_slice.start, offsets * factors, fractions * factors**2, ceilings / factors]
        return torch.stack([*columns, *others], 1).where(factors[:, None] > 0, 0).numpy()
