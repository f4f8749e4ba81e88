"""Convert tensors, vectors and concepts to fp64 tensors in one space, and convert results back."""

from collections.abc import Sequence
from dataclasses import replace
from typing import get_args

import torch
from torch import Tensor

from steer_kernels.errors import InputError
from steer_kernels.geometry.concepts import Concept
from steer_kernels.values.sites import require_residual_site
from steer_kernels.values.vector import Space, SteeringVector

type Direction = Tensor | SteeringVector | Concept
type Operand = Tensor | SteeringVector


def parse_direction(direction: Direction) -> Operand:
    """Validate `direction`. A concept becomes a vector in the unembedding space."""
    if isinstance(direction, Concept):
        return replace_offsets(direction.vector, direction.direction, space="unembedding")
    if not isinstance(direction, Tensor | SteeringVector):
        raise InputError(f"a direction must be a tensor, vector or concept, not {type(direction).__name__}")
    if isinstance(direction, Tensor) and (direction.ndim == 0 or direction.is_complex()):
        raise InputError(f"a direction must be real, of shape [..., D]; got {direction!r:.60}")
    if isinstance(direction, SteeringVector):
        require_residual_site(direction.site, "the causal inner product")
    return direction


def parse_directions(directions: Direction | Sequence[Direction]) -> list[Operand]:
    """Parse each item of a sequence, or a single direction."""
    if isinstance(directions, Sequence) and not directions:
        raise InputError("no directions were given: the list is empty")
    return list(map(parse_direction, directions if isinstance(directions, Sequence) else [directions]))


def resolve_space(operands: Sequence[Operand], space: Space | None) -> Space:
    """Return the common space of `operands`. `space="unembedding"` overrides a vector's own space."""
    if space is not None and space not in get_args(Space):
        raise InputError(f'unknown space "{space}"; expected unembedding, embedding, or residual')
    own_spaces = [operand.space for operand in operands if isinstance(operand, SteeringVector)]
    if space is None and len(own_spaces) < len(operands):
        raise InputError('a bare tensor needs space="unembedding", "embedding" or "residual"')
    spaces = list(dict.fromkeys(own_spaces if space in (None, "unembedding") else [*own_spaces, space]))
    if len(spaces) > 1:
        hint = "; a concept's steering vector is in the embedding space" if "embedding" in own_spaces else ""
        raise InputError(f"the directions are in two different spaces, {spaces[0]} and {spaces[1]}{hint}")
    return space or own_spaces[0]


def find_shared_layers(operands: Sequence[Operand]) -> list[int]:
    """Return the layers that all vectors have, or [] if each has one layer, since those always match."""
    layer_sets = [set(operand.layers) for operand in operands if isinstance(operand, SteeringVector)]
    if all(len(layers) == 1 for layers in layer_sets):
        return []
    if not (shared_layers := sorted(set.intersection(*layer_sets))):
        raise InputError("the vectors have no layer in common; select one layer of each to compare those")
    return shared_layers


def convert_to_tensor(operand: Operand, layers: Sequence[int], device: torch.device) -> Tensor:
    """Return `operand` in fp64 on `device`. A vector gives its offsets: [D] for one layer, else [L, D]."""
    if isinstance(operand, Tensor):
        return operand.to(device).double()
    layers = operand.layers if len(operand.layers) == 1 else layers
    if missing_layers := [layer for layer in layers if layer not in operand.directions]:
        raise InputError(f"{format_name(operand)} has no direction at layer {missing_layers[0]}")
    rows = [operand.directions[layer].to(device).double() * operand.lengths[layer] for layer in layers]
    return torch.stack(rows).squeeze(0)


def validate_tensors(tensors: Sequence[Tensor]) -> None:
    """Raise unless `tensors` are finite and their shapes broadcast."""
    shapes = list(dict.fromkeys(tuple(tensor.shape) for tensor in tensors))
    try:
        torch.broadcast_shapes(*shapes)
    except RuntimeError:
        raise InputError(f"directions of shapes {' and '.join(map(str, shapes))} do not broadcast") from None
    if not torch.stack([tensor.isfinite().all() for tensor in tensors]).all():
        raise InputError("a direction has non-finite values")


def stack_rows(tensors: Sequence[Tensor]) -> Tensor:
    """Broadcast K tensors [..., D] and stack them as [..., K, D]."""
    return torch.stack(torch.broadcast_tensors(*tensors), -2)


def get_prototype(operand: Operand) -> Tensor:
    """Return a tensor with the width, dtype and device of `operand`."""
    return operand if isinstance(operand, Tensor) else operand.directions[operand.layers[0]]


def compute_tolerance(operands: Sequence[Operand]) -> float:
    """Return the largest machine epsilon of the operands' dtypes, and at least 1e-6."""
    dtypes = {get_prototype(operand).dtype for operand in operands}
    return max([1e-6, *(torch.finfo(dtype).eps for dtype in dtypes if dtype.is_floating_point)])


def cast_result(result: Tensor, operands: Sequence[Operand]) -> Tensor:
    """Return `result` on the first operand's device: in fp64 if any operand is, else in fp32."""
    has_fp64 = any(get_prototype(operand).dtype == torch.float64 for operand in operands)
    return result.to(torch.float64 if has_fp64 else torch.float32).to(get_prototype(operands[0]).device)


def replace_offsets(vector: SteeringVector, offsets: Tensor, space: Space | None = None) -> SteeringVector:
    """Return `vector` with new `offsets`, and without the scores and levels measured on the old ones."""
    if offsets.numel() != len(vector.layers) * offsets.shape[-1]:
        raise InputError(f"one vector cannot hold a batch of results of shape {list(offsets.shape)}")
    offsets = offsets.reshape(len(vector.layers), -1).double()
    norms = offsets.norm(dim=-1)
    return replace(
        vector,
        directions=dict(zip(vector.layers, cast_result(offsets / norms[:, None], [vector]), strict=True)),
        lengths=dict(zip(vector.layers, norms.tolist(), strict=True)),
        space=space or vector.space,
        accuracies={},
        margins={},
        levels={},
        thresholds={},
        threshold_window=None,
        false_positive_rate=None,
        negative_directions={},
        candidates=(),
    )


def get_trait(operand: Operand) -> str | None:
    return operand.trait if isinstance(operand, SteeringVector) else None


def format_name(operand: Operand) -> str:
    return repr(trait) if (trait := get_trait(operand)) else "a direction"
