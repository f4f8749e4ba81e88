"""Find the matrices that write to the residual stream, by sending probe vectors through each block.

Neither names nor shapes identify them: a query projection has the width of the stream too.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from steer_kernels.baking.matrices import WeightMatrix, find_matrices
from steer_kernels.batching.passes import run_blocks
from steer_kernels.errors import InputError
from steer_kernels.models import structure
from steer_kernels.models.hooks import Hooks
from steer_kernels.models.types import Model

# An output probe dominates any norm's epsilon, and the stream probe does not absorb it in bf16.
_OUTPUT_SCALE, _STREAM_SCALE = 8.0, 2.0**-5
_RELATIVE_TOLERANCE = 0.02  # several roundings to bf16


@dataclass(frozen=True, eq=False)
class OutputProjection:
    """A matrix whose output y reaches the output of block `layer` as `gain * y`. Embeddings are layer -1."""

    matrix: WeightMatrix
    layer: int
    gain: Tensor
    is_normalized: bool = False  # y is divided by its root mean square first
    is_gated: bool = False  # y is scaled by a factor that depends on the token
    is_last: bool = False  # no other matrix of the block reads y


class _BlockResponse(NamedTuple):
    """A block's output under the probes, and each probed matrix's own output before it was replaced.

    Row 0 has no probe, and row 1 only the stream probe. Three rows for each matrix follow.
    """

    output: Tensor
    matrix_outputs: dict[WeightMatrix, Tensor]


def find_output_projections(model: Model, layers: Sequence[int]) -> list[OutputProjection]:
    """Return every output projection of `layers`. Raise if a block changes the stream in any other way."""
    blocks, width = structure.get_blocks(model), structure.get_hidden_size(model)
    names = {module: name for name, module in model.named_modules()}
    candidates = {layer: find_matrices(blocks[layer], width, names) for layer in layers}
    owners: dict[Tensor, WeightMatrix] = {}
    for matrix in (matrix for matrices in candidates.values() for matrix in matrices):
        if owners.setdefault(matrix.parameter, matrix) is not matrix:
            raise InputError(f"several blocks share {matrix.name}, so it cannot be edited; use `steer`")
    probes = _ProbeSet(width)
    # With every candidate's output replaced, one that only feeds another has no effect on the block's output.
    matrices = {
        layer: [m for slot, m in enumerate(candidates[layer]) if _get_rows(output, slot)[0].abs().max() > 0]
        for layer, (output, _) in probes.run_model(model, candidates).items()
    }
    responses = probes.run_model(model, matrices)
    return [projection for layer in layers for projection in probes.analyze_block(layer, responses[layer])]


def find_embedding_projection(model: Model) -> OutputProjection | str:
    """Return the token embeddings as a projection, or the reason why they cannot be edited."""
    module = model.get_input_embeddings()
    embedding = WeightMatrix(next(name for name, other in model.named_modules() if other is module), module)
    if any(weight is embedding.parameter for weight in structure.get_output_head(model).parameters()):
        return "the output head shares them"
    ids, block_inputs = torch.arange(8, device=structure.get_input_device(model))[:, None], []
    with Hooks(model) as hooks:
        hooks.add_pre_hook(
            structure.get_blocks(model)[0], lambda *call: block_inputs.append(_get_stream(*call))
        )
        run_blocks(model, {"input_ids": ids, "use_cache": False}, [0], lambda *_: None)
    rows = structure.gather_shards(embedding.parameter)[:8].flatten().float().cpu()
    stream = block_inputs[0].flatten().float().cpu()
    if rows.shape != stream.shape or _find_scale(stream, rows) is None:
        return "the first block's input is not a multiple of their rows"
    return OutputProjection(embedding, -1, torch.ones(structure.get_hidden_size(model)))


class _ProbeSet:
    """Replaces a matrix's output by `signs`, by `2 * signs`, and by `pattern` while the input is `stream`."""

    def __init__(self, width: int) -> None:
        columns = torch.arange(width, device="cpu")
        self.signs = _OUTPUT_SCALE * (1 - 2.0 * (columns % 2))
        # Neither has mean zero, so a norm that centres its input is detected.
        self.stream, pattern = _STREAM_SCALE * (columns % 3 > 0), (columns % 5 < 2).float()
        self.pattern = _OUTPUT_SCALE * pattern / pattern.square().mean().sqrt()

    def run_model(
        self, model: Model, matrices: Mapping[int, Sequence[WeightMatrix]]
    ) -> dict[int, _BlockResponse]:
        """Run one forward pass in which each block in `matrices` receives the probes as its input."""
        row_count, width = 2 + 3 * max(map(len, matrices.values())), len(self.signs)
        stream = self.signs.new_zeros(row_count, width)
        stream[1::3] = self.stream
        outputs: dict[WeightMatrix, Tensor] = {}
        responses: dict[int, _BlockResponse] = {}

        def replace_input(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            hidden = _get_stream(args, kwargs)
            if hidden.shape != (row_count, 1, width):
                raise InputError("the model's blocks mix several streams, so no matrix writes to just one")
            probes = stream.to(hidden, copy=True).view_as(hidden)
            return ((probes, *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": probes})

        def replace_output(matrix: WeightMatrix, slot: int, output: Any) -> Any:
            if not isinstance(output, Tensor) or math.prod(output.shape[:-1]) != row_count:
                return output
            if output.shape[-1] != width:  # one rank's part of the output cannot be added to the stream
                outputs[matrix] = torch.zeros_like(stream)
                return output
            outputs[matrix] = output.reshape(row_count, width).float().cpu()
            probes = torch.zeros_like(stream)
            _get_rows(probes, slot).copy_(torch.stack([self.signs, 2 * self.signs, self.pattern]))
            return probes.to(output).view(output.shape)

        def record_response(layer: int, hidden: Tensor) -> None:
            if missing := [matrix.name for matrix in matrices[layer] if matrix not in outputs]:
                raise InputError(f"{missing[0]} does not run on every token, so it cannot be probed")
            output = hidden[:, 0].to("cpu", torch.float32, copy=True)
            responses[layer] = _BlockResponse(output, {matrix: outputs[matrix] for matrix in matrices[layer]})

        ids = torch.zeros(row_count, 1, dtype=torch.long, device=structure.get_input_device(model))
        with Hooks(model) as hooks:
            for layer, block_matrices in matrices.items():
                hooks.add_pre_hook(structure.get_blocks(model)[layer], replace_input)
                for slot, matrix in enumerate(block_matrices):
                    hooks.add_post_hook(matrix.module, partial(replace_output, matrix, slot))
            run_blocks(model, {"input_ids": ids, "use_cache": False}, list(matrices), record_response)
        return responses

    def analyze_block(self, layer: int, response: _BlockResponse) -> list[OutputProjection]:
        """Derive the gain, normalisation and gating of each probed matrix from the block's response."""
        zero_response, stream = response.output[:2]
        if zero_response.any() or _find_scale(stream, self.stream) is None:
            raise InputError(
                f"block {layer} does more than add its matrices' outputs to the stream: it normalises the "
                "sum, or has a module that is neither a linear layer nor fused experts; use `steer`"
            )
        projections = []
        for slot, matrix in enumerate(response.matrix_outputs):
            single, double, mixed = _get_rows(response.output, slot)
            growth = _find_scale(double, single) or 0
            gate = _find_scale(mixed - stream, single / self.signs * self.pattern)
            if gate is None or min(abs(growth - 1), abs(growth - 2)) > _RELATIVE_TOLERANCE:
                raise InputError(
                    f"the output of {matrix.name} is centred, mixed or gated per channel before it reaches "
                    "the residual stream; use `steer`"
                )
            is_normalized, is_gated = growth < 1.5, abs(gate - 1) > _RELATIVE_TOLERANCE
            gain = single / (self.signs.sign() if is_normalized else self.signs)
            is_last = not any(
                (_get_rows(rows, slot)[0] - rows[0]).norm() > _RELATIVE_TOLERANCE * rows.norm(dim=1).max()
                for rows in response.matrix_outputs.values()
            )
            projections.append(OutputProjection(matrix, layer, gain, is_normalized, is_gated, is_last))
        return projections


def _get_rows(table: Tensor, slot: int) -> Tensor:
    """Return the three rows that probe the matrix at index `slot`."""
    return table[2 + 3 * slot : 5 + 3 * slot]


def _get_stream(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    return args[0] if args else kwargs["hidden_states"]


def _find_scale(values: Tensor, basis: Tensor) -> float | None:
    """Return the scalar c with `values = c * basis`, or None if there is none."""
    scale = values @ basis / (basis @ basis)
    return scale.item() if (values - scale * basis).norm() < _RELATIVE_TOLERANCE * values.norm() else None
