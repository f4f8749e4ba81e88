"""Translate an edit into low-rank updates, and into the hooks that the baked model must match."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from steer_kernels.baking.options import BakeFormat
from steer_kernels.baking.projections import (
    OutputProjection,
    find_embedding_projection,
    find_output_projections,
)
from steer_kernels.baking.updates import LowRankUpdate
from steer_kernels.errors import InputError
from steer_kernels.models import structure
from steer_kernels.models.hooks import Hooks
from steer_kernels.models.types import Model
from steer_kernels.steering.edits import Ablate, Edit, compute_orthonormal_basis, plan_changes
from steer_kernels.steering.steer import apply_changes
from steer_kernels.values.validation import validate_strengths

_MIN_RELATIVE_GAIN = 0.05  # a norm's gain below this fraction of its root mean square is not inverted
_CHUNK_SIZE = 2**24  # weights converted to fp32 at a time


@dataclass(frozen=True)
class BakePlan:
    """The updates for an edit. `notes` name the parts of the model that are left unchanged."""

    edit: Literal["add", "remove"]
    output_format: BakeFormat
    updates: list[LowRankUpdate]
    attach_hooks: Callable[[], AbstractContextManager[None]]  # those that the weights can reproduce
    steer_model: Callable[[], AbstractContextManager[None]]  # those of `steer`
    notes: tuple[str, ...] = ()

    @property
    def updates_to_fit(self) -> list[LowRankUpdate]:
        """The updates with a constant that no bias can store. Serving engines load no adapter's biases."""
        return [
            update
            for update in self.updates
            if update.constant is not None
            and (self.output_format != "checkpoint" or update.matrix.bias is None or update.is_relative)
        ]


def plan_addition(
    model: Model, edits: Sequence[Edit], strength: float, output_format: BakeFormat
) -> BakePlan:
    """Assign each layer's offset to a projection whose output no other part of its block reads."""
    changes = plan_changes(edits, strength)
    zeros = torch.zeros(1, 1, structure.get_hidden_size(model))
    offsets = {layer: shift(zeros).flatten() for layer, (shift,) in changes.items()}
    if not (layers := sorted(layer for layer, offset in offsets.items() if offset.any())):
        raise InputError(f"vector adds zero at strength={strength:g}, so there is nothing to bake")
    projections = [p for p in find_output_projections(model, layers) if p.is_last and not p.is_gated]

    def rank_projection(projection: OutputProjection) -> tuple[bool, bool, int]:
        """A bias is exact. A dense matrix sees every token, and more inputs fit a constant better."""
        matrix = projection.matrix
        return (
            output_format == "checkpoint" and matrix.bias is not None,
            not matrix.is_fused,
            matrix.shape[-1],
        )

    updates = []
    for layer in layers:
        if not (best := max((p for p in projections if p.layer == layer), key=rank_projection, default=None)):
            raise InputError(f"no matrix writes directly to the output of block {layer}; use `steer`")
        # After a norm, this holds only while the offset is small relative to the matrix's output.
        squared_gain = best.gain.square().clamp_min(_MIN_RELATIVE_GAIN**2 * best.gain.square().mean())
        lora_b = (offsets[layer] * best.gain / squared_gain)[:, None]
        lora_a = torch.zeros(*best.matrix.shape[:-2], 1, best.matrix.shape[-1])
        updates.append(LowRankUpdate(best.matrix, layer, lora_b, lora_a, torch.ones(1), best.is_normalized))
    steer_model = partial(apply_changes, model, changes)
    return BakePlan("add", output_format, updates, steer_model, steer_model)


def plan_removal(model: Model, edit: Ablate, strength: float, output_format: BakeFormat) -> BakePlan:
    """Project the directions out of every matrix that writes to the residual stream."""
    fraction = strength * validate_strengths(edit.strength)[0]
    if not fraction or not edit.hook_points:
        raise InputError(f"nothing is removed at strength={fraction:g}, so there is nothing to bake")
    projections, notes = find_output_projections(model, range(len(structure.get_blocks(model)))), []
    embedding = find_embedding_projection(model)
    if isinstance(embedding, OutputProjection) and output_format == "peft":
        embedding = "vLLM ignores or rejects an adapter's embedding factors; merge=True edits them"
    if isinstance(embedding, OutputProjection):
        projections.insert(0, embedding)
    else:
        notes.append(f"The embeddings are unchanged, because {embedding}.")
    # An output y reaches the stream as gain * y, so y must be orthogonal to gain * direction.
    bases = {
        p: compute_orthonormal_basis(_get_directions(edit, p.layer) * p.gain).float() for p in projections
    }
    dtype = structure.get_compute_dtype(model)
    updates = [_build_removal(projection, basis, fraction, dtype) for projection, basis in bases.items()]
    attach_hooks = partial(_project_outputs, model, bases, fraction)
    steer_model = partial(apply_changes, model, plan_changes([edit], strength))
    return BakePlan("remove", output_format, updates, attach_hooks, steer_model, tuple(notes))


def _get_directions(edit: Ablate, block: int) -> Tensor:
    """Return [K, D]: each vector's direction at the layer nearest to `block` among those where it acts."""
    directions = [
        vector.directions[
            min(set(layers) & set(vector.layers) or vector.layers, key=lambda k: (abs(k - block), k))
        ]
        for vector in edit.vectors
        if (layers := edit.get_layers(vector))
    ]
    return torch.stack([direction.cpu().double() for direction in directions])


def _build_removal(
    projection: OutputProjection, basis: Tensor, fraction: float, dtype: torch.dtype
) -> LowRankUpdate:
    weights, bias = projection.matrix.get_weights(dtype), projection.matrix.bias
    chunks = weights.split(max(_CHUNK_SIZE // weights[..., 0].numel(), 1), -1)
    lora_a = torch.cat([basis.to(chunk.device) @ chunk.float() for chunk in chunks], -1)
    bias = None if bias is None else structure.gather_shards(bias).float().cpu()
    constant = bias @ basis.T if bias is not None and bias.any() else None
    return LowRankUpdate(projection.matrix, projection.layer, -fraction * basis.T, lora_a.cpu(), constant)


@contextmanager
def _project_outputs(
    model: Model, bases: Mapping[OutputProjection, Tensor], fraction: float
) -> Iterator[None]:
    """Remove the directions from each projection's output. `steer` removes them from the residual sum."""

    def project_output(basis: Tensor, output: Tensor) -> Tensor:
        basis = basis.to(output.device)
        return (output - fraction * (output.float() @ basis.T) @ basis).to(output.dtype)

    with Hooks(model) as hooks:
        for projection, basis in bases.items():
            hooks.add_post_hook(projection.matrix.module, partial(project_output, basis))
        yield
