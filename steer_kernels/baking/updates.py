"""Low-rank updates of weight matrices: the representation that every output format is written from."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from steer_kernels.baking.matrices import WeightMatrix
from steer_kernels.baking.parallel import run_on_first_rank
from steer_kernels.baking.regression import fit_coefficients, predict_outputs
from steer_kernels.batching.padded import PaddedBatch
from steer_kernels.batching.passes import run_blocks
from steer_kernels.models import structure
from steer_kernels.models.hooks import Hooks
from steer_kernels.models.types import Model
from steer_kernels.report.progress import create_progress_bar

type LoraFactors = Mapping[WeightMatrix, tuple[Tensor, Tensor]]
"""LoRA's A [E, R, I] and B [E, D, R] for each matrix. All experts share one B."""


@dataclass(frozen=True, eq=False)
class LowRankUpdate:
    """Adds `lora_b @ (lora_a @ x + constant)` to a matrix's output. The tensors are fp32, on the CPU.

    `lora_b` is [D, R], `lora_a` [E, R, I], and `constant` [E, R], or [R] if all experts share it.
    """

    matrix: WeightMatrix
    layer: int
    lora_b: Tensor
    lora_a: Tensor
    constant: Tensor | None = None
    is_relative: bool = False  # `constant` is in units of the output's root mean square


def build_factors(updates: Sequence[LowRankUpdate]) -> tuple[int, LoraFactors]:
    """Return the largest rank, and all factors zero-padded to it: serving engines need a single rank."""
    rank, factors = max(update.lora_b.shape[1] for update in updates), {}
    for update in updates:
        padding = rank - update.lora_b.shape[1]
        lora_b = pad(update.lora_b, (0, padding)).expand(*update.lora_a.shape[:-2], -1, -1)
        factors[update.matrix] = pad(update.lora_a, (0, 0, 0, padding)), lora_b
    return rank, factors


def fit_constants(
    model: Model, updates: Sequence[LowRankUpdate], rows: Sequence[list[int]]
) -> dict[LowRankUpdate, LowRankUpdate]:
    """Map each update to one without a constant, whose `lora_a` predicts the constant from the inputs.

    Call it with the edit's hooks attached, so that the inputs are those of the baked model. All `rows` form
    one batch and each fit runs inside the forward pass, so only one layer's inputs are in memory at a time.
    """
    if not updates:
        return {}
    inputs = PaddedBatch(rows, list(range(len(rows)))).build_inputs(model)
    mask, fitted = inputs["attention_mask"], {}
    text_indices = torch.where(mask > 0, torch.arange(len(rows), device=mask.device)[:, None], -1).flatten()

    def fit_update(update: Any, forward: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        output, matrix_inputs = forward(*args, **kwargs), update.matrix.compute_inputs(args, kwargs)
        constant, indices = update.constant.to(output.device), text_indices.to(output.device)
        if constant.ndim == 1:
            targets = constant.expand(len(indices), -1)
        else:  # each expert's bias is weighted by its routing weight
            weights = [expert._replace(rows=expert.routing_weights[:, None]) for expert in matrix_inputs]
            targets = predict_outputs(weights, constant[..., None], len(indices))
        if update.is_relative:
            targets = targets * output.reshape(len(indices), -1).float().square().mean(1, keepdim=True).sqrt()
        columns = (fit_coefficients(matrix_inputs, column, indices).cpu() for column in targets.T)
        lora_a = run_on_first_rank(model, lambda: torch.stack(list(columns), 1))
        fitted[update] = replace(update, lora_a=update.lora_a + lora_a.view_as(update.lora_a), constant=None)
        return output

    layers = range(max(update.layer for update in updates) + 1)
    with Hooks(model) as hooks, create_progress_bar(len(layers), "Fitting", " layers") as bar:
        for update in updates:
            hooks.wrap_method(update.matrix.module, "forward", partial(fit_update, update))
        run_blocks(model, inputs, layers, lambda *_: bar.update())
    return fitted


@contextmanager
def attach_factors(model: Model, factors: LoraFactors) -> Iterator[None]:
    """Apply LoRA `factors` to `model` through hooks, for the duration of the block."""

    def run_adapted(
        matrix: WeightMatrix, forward: Callable[..., Tensor], *args: Any, **kwargs: Any
    ) -> Tensor:
        output = forward(*args, **kwargs)
        lora_a, lora_b = (part.to(output.device).reshape(-1, *part.shape[-2:]) for part in factors[matrix])
        if matrix.is_embedding:  # some models scale the lookup, and the update with it
            scale = output.float().norm() / structure.gather_shards(matrix.parameter)[args[0]].float().norm()
            values = scale * lora_a[0].T[args[0].flatten()]
        else:
            values = predict_outputs(matrix.compute_inputs(args, kwargs), lora_a, output[..., 0].numel())
        return (output + (values @ lora_b[0].T).view_as(output)).to(output.dtype)

    with Hooks(model) as hooks:
        for matrix in factors:
            hooks.wrap_method(matrix.module, "forward", partial(run_adapted, matrix))
        yield
