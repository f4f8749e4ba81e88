"""A uniform view of the weight matrices of Linear, Conv1D, Embedding and fused expert modules.

Shapes: E experts, D outputs, I inputs, T tokens. Only fused experts have the dimension E.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from steer_kernels.baking.parallel import gather_inputs
from steer_kernels.models import structure


class MatrixInputs(NamedTuple):
    """The `rows` [t, I] that a matrix, or one of its experts, multiplied for `token_indices` [t].

    An expert's rows are scaled by `routing_weights` [t], as the router scales its output.
    """

    token_indices: Tensor
    rows: Tensor
    routing_weights: Tensor


@dataclass(frozen=True, eq=False)
class WeightMatrix:
    """A module's matrix; for fused experts, the down projection. `name` is the module's qualified name."""

    name: str
    module: Any

    @property
    def is_fused(self) -> bool:
        """Whether the module implements transformers' fused experts interface, without per-expert norms."""
        has_weights = isinstance(getattr(self.module, "down_proj", None), Tensor)
        has_norm = getattr(self.module, "has_post_expert_norm", False)
        return has_weights and hasattr(self.module, "is_transposed") and not has_norm

    @property
    def is_embedding(self) -> bool:
        return isinstance(self.module, nn.Embedding)

    @property
    def is_transposed(self) -> bool:
        """Whether the parameter is stored as [E, I, D]."""
        return self.module.is_transposed if self.is_fused else not isinstance(self.module, nn.Linear)

    @property
    def weight_name(self) -> str:
        return f"{self.name}.{'down_proj' if self.is_fused else 'weight'}"

    @property
    def bias_name(self) -> str:
        return f"{self.name}.{'down_proj_bias' if self.is_fused else 'bias'}"

    @property
    def parameter(self) -> nn.Parameter:
        return self.module.down_proj if self.is_fused else self.module.weight

    @property
    def bias(self) -> Tensor | None:
        """The bias [E, D], if the module has one."""
        return getattr(self.module, "down_proj_bias" if self.is_fused else "bias", None)

    @property
    def shape(self) -> tuple[int, ...]:
        """The logical shape [E, D, I]. A quantised Linear packs its weight into another shape."""
        if isinstance(self.module, nn.Linear):
            return self.module.out_features, self.module.in_features
        return tuple(self.orient_tensor(torch.empty(self.parameter.shape, device="meta")).shape)

    def orient_tensor(self, stored: Tensor) -> Tensor:
        """Return a view [E, D, I] of a tensor that has the parameter's layout."""
        return stored.mT if self.is_transposed else stored

    def get_weights(self, dtype: torch.dtype) -> Tensor:
        """Return the weights [E, D, I]. A quantised Linear is evaluated on an identity matrix of `dtype`."""
        if not isinstance(self.module, nn.Linear) or type(self.module) is nn.Linear:
            return self.orient_tensor(structure.gather_shards(self.parameter))
        identity = torch.eye(self.shape[-1], dtype=dtype, device=self.parameter.device)
        return (self.module(identity) - self.module(0 * identity[:1])).T

    def compute_inputs(self, args: Sequence[Tensor], kwargs: Mapping[str, Tensor]) -> list[MatrixInputs]:
        """Return the matrix's fp32 inputs for a call of its module: one entry, or one per expert."""
        hidden, *routing = (*args, *kwargs.values())
        rows = hidden.reshape(-1, hidden.shape[-1])
        if not self.is_fused:
            if rows.shape[1] != self.shape[1]:  # tensor parallelism splits them between the ranks
                rows = gather_inputs(rows, self.parameter)
            ones = torch.ones(len(rows), device=rows.device)
            return [MatrixInputs(torch.arange(len(rows), device=rows.device), rows.float(), ones)]
        # No hook can observe the activations inside fused experts, so they are recomputed.
        experts, (expert_indices, top_weights), inputs = self.module, routing, []
        name = "gate_up_proj" if experts.has_gate else "up_proj"
        activate = experts._apply_gate if experts.has_gate else experts.act_fn
        biases = structure.read_weight(experts, f"{name}_bias") if experts.has_bias else None
        for index, weight in enumerate(self.orient_tensor(structure.read_weight(experts, name))):
            tokens, slots = torch.where(expert_indices == index)
            routing_weights = top_weights[tokens, slots].float()
            activations = activate(linear(rows[tokens], weight, None if biases is None else biases[index]))
            inputs.append(
                MatrixInputs(tokens, activations.float() * routing_weights[:, None], routing_weights)
            )
        return inputs


def find_matrices(block: nn.Module, width: int, names: Mapping[nn.Module, str]) -> list[WeightMatrix]:
    """Return the matrices in `block` that have `width` outputs."""
    from transformers.pytorch_utils import Conv1D

    matrices = (WeightMatrix(names[module], module) for module in block.modules())
    return [
        matrix
        for matrix in matrices
        if (matrix.is_fused or isinstance(matrix.module, nn.Linear | Conv1D)) and matrix.shape[-2] == width
    ]
