"""The path from the last block to the logits: the final norm's linear part, unembedding and logit scale.

Model families differ in all three, so each is measured by running the module.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from steer_kernels.errors import InputError
from steer_kernels.models import structure
from steer_kernels.models.hooks import Hooks, inference_context
from steer_kernels.models.structure import get_output_head
from steer_kernels.models.types import Model


@dataclass(frozen=True, eq=False)
class PathToHead:
    """The linear part of the map from the last block's output to the head's input."""

    gain: Tensor
    centers: bool
    projection: Tensor | None  # [head width, block width]

    def __call__(self, directions: Tensor) -> Tensor:
        if self.centers:
            directions = directions - directions.mean(-1, keepdim=True)
        directions = directions * self.gain
        return directions if self.projection is None else directions @ self.projection.T

    @property
    def typical_gain(self) -> Tensor:
        """The factor by which the path scales the norm of a random direction."""
        matrix = self.gain if self.projection is None else self.projection * self.gain
        return matrix.norm() / len(self.gain) ** 0.5

    def to(self, device: torch.device) -> "PathToHead":
        """Return a copy in fp64 on `device`."""
        projection = None if self.projection is None else self.projection.to(device).double()
        return PathToHead(self.gain.to(device).double(), self.centers, projection)


def get_head_width(model: Model) -> int:
    """Return the width of the head's input: that of the blocks, unless a projection lies between them."""
    return _find_linear(get_output_head(model)).in_features


def is_offloaded(module: nn.Module) -> bool:
    from accelerate.utils import has_offloaded_params

    return any(map(has_offloaded_params, module.modules()))


def get_unembedding(model: Model) -> Tensor:
    """Return the head's matrix [V, D], with padding rows. For a plain head it is the weight, not a copy."""
    return _read_matrix(get_output_head(model))


def measure_path_to_head(model: Model) -> PathToHead | None:
    """Return the path, or None if the widths differ and no single projection maps one to the other."""
    width, norm, projection = structure.get_hidden_size(model), structure.get_final_norm(model), None
    if (head_width := get_head_width(model)) != width:
        for child in structure.get_decoder(model).children():
            if (getattr(child, "in_features", None), getattr(child, "out_features", None)) == (
                width,
                head_width,
            ):
                projection = _read_matrix(child)
        if projection is None:
            return None
    if norm is None:
        return PathToHead(torch.ones(width), False, projection)
    return PathToHead(*_measure_norm(norm, width), projection)


def measure_logit_scale(model: Model) -> float:
    """Return the factor applied after the head, as in Cohere and Granite; for a soft cap, its slope at 0."""
    step = 2.0**-6

    def replace_logits(logits: Tensor) -> Tensor:
        probe = torch.zeros_like(logits, dtype=torch.float32)
        probe[:, 1] = step
        return probe

    tokens = torch.zeros(1, 2, dtype=torch.long, device=structure.get_input_device(model))
    with inference_context(model), Hooks(model) as hooks:
        hooks.add_post_hook(get_output_head(model), replace_logits)
        logits = model(input_ids=tokens, use_cache=False).logits[0].float()
    return (logits[1] - logits[0]).nanmedian().item() / step


def _find_linear(module: nn.Module) -> nn.Linear:
    """Return `module` itself, or the linear layer inside an adapter."""
    for submodule in module.modules():
        if isinstance(submodule, nn.Linear):
            return submodule
    raise InputError(f"the output head is a {type(module).__name__}, not a linear layer")


def _read_matrix(linear: nn.Module) -> Tensor:
    base = _find_linear(linear)
    weight = structure.read_weight(base)
    if weight.is_meta:
        raise InputError(
            "the model's weights are on the meta device, so they hold no values; load a checkpoint"
        )
    if type(linear) is nn.Linear:
        return weight
    # An adapter or a quantised layer does not compute `x @ weight.T`, so apply it to the identity matrix.
    dtype = weight.dtype if weight.is_floating_point() else torch.float16
    identity = torch.eye(base.in_features, dtype=dtype, device=weight.device)
    with structure.evaluation_mode(linear), torch.autocast(weight.device.type, enabled=False):
        return linear.forward(identity).sub_(linear.forward(identity[:1] * 0)).T


@torch.no_grad()
def _measure_norm(norm: nn.Module, width: int) -> tuple[Tensor, bool]:
    """Return the gain, which families store as w or as 1 + w, and whether the norm subtracts the mean."""
    with structure.materialize_weights(norm):
        weights = {name: structure.gather_shards(weight).float() for name, weight in norm.named_parameters()}
        device = next((weight.device for weight in weights.values()), None)
        signs = 1.0 - 2 * (torch.arange(width, device=device) % 2)
        # Large, so that the norm's epsilon is negligible.
        probes = 1024 * torch.stack([0 * signs, signs, signs + 1]).unsqueeze(0)
        at_zero, at_signs, shifted = torch.func.functional_call(norm, weights, (probes,))[0].to(signs.device)
    centers = bool((shifted - at_signs).norm() <= 1e-3 * (at_signs - at_zero).norm())
    inputs = signs - signs.mean() if centers else signs  # an odd width has a nonzero mean
    return (at_signs - at_zero) / inputs * inputs.square().mean().sqrt(), centers
