"""Applies each request's terms to its own tokens in a flattened batch.

The hooks read buffers at fixed addresses and never branch on a request, so compiled code and CUDA graphs
serve every batch. Nothing here reads a value from the device.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from steer_kernels.serving.planning import TERM_SIZE, EditPlanner
from steer_kernels.steering.kernels import load_edit_kernel
from steer_kernels.steering.table import EditTable, apply_edits


class PlannedSteering(NamedTuple):
    """What the front end sends to the workers. The range of token positions is half-open."""

    terms: bytes  # from `EditPlanner.plan_terms`
    start_position: int
    stop_position: int


class BatchEditor:
    """The request in slot i has program i + 1. `positions` is the engine's buffer of token positions."""

    def __init__(self, planner: EditPlanner, slot_count: int, positions: Tensor, dtype: torch.dtype) -> None:
        self._layers, self._positions, self._device = planner.layers, positions, positions.device
        self._terms_shape = (len(planner.layers), planner.max_edits, TERM_SIZE)
        table_shape = (len(planner.layers), slot_count + 1, planner.max_edits)
        self._table = EditTable(
            planner.axes.to(self._device),
            positions.new_zeros(table_shape, dtype=torch.int32),
            positions.new_zeros((*table_shape, TERM_SIZE - 1), dtype=torch.float32),
        )
        self._position_ranges = positions.new_zeros(slot_count + 1, 2)
        self._token_programs = torch.zeros_like(positions)
        self._token_indices = torch.arange(len(positions), dtype=torch.int32, device=self._device)
        width, is_lossy = planner.axes.shape[1], dtype != torch.float32 and len(planner.layers) > 1
        self._remainder = (
            positions.new_zeros(len(positions), width, dtype=torch.float32) if is_lossy else None
        )
        self._is_slot_steered = np.zeros(slot_count, bool)
        self._has_programs = False
        load_edit_kernel(self._device, dtype, width)  # its check cannot run while a CUDA graph is captured

    def add_hook(self, block: nn.Module, layer: int) -> None:
        """Edit the output of `block`. Call it before the first pass, which compiles the model."""
        index = self._layers.index(layer)
        table = self._table.axes, self._table.axis_indices[index], self._table.coefficients[index]
        vars(block)["steering_buffers"] = (*table, self._token_programs, self._positions, self._remainder)
        block.register_forward_hook(_edit_block_output, prepend=True)

    def assign_slots(self, steerings: Mapping[int, PlannedSteering | None]) -> None:
        """Store the steering of new or resumed requests, by slot."""
        changed = {slot: value for slot, value in steerings.items() if value or self._is_slot_steered[slot]}
        if not changed:
            return
        terms = np.zeros((len(changed), *self._terms_shape), np.float32)
        position_ranges = np.zeros((len(changed), 2), np.int64)
        for row, (slot, steering) in enumerate(changed.items()):
            self._is_slot_steered[slot] = steering is not None
            if steering:
                terms[row] = np.frombuffer(steering.terms, np.float32).reshape(self._terms_shape)
                position_ranges[row] = steering.start_position, steering.stop_position
        programs, values = self._upload_array(np.array(list(changed)) + 1), self._upload_array(terms)
        self._table.axis_indices[:, programs] = values[..., 0].transpose(0, 1).int()
        self._table.coefficients[:, programs] = values[..., 1:].transpose(0, 1)
        self._position_ranges[programs] = self._upload_array(position_ranges)

    def prepare_batch(self, batch: Any) -> None:
        """Give each token of vLLM's `InputBatch` its program: 0 if it is padding or is not steered."""
        if not self._is_slot_steered[batch.idx_mapping_np].any():
            if self._has_programs:
                self._token_programs.zero_()
            self._has_programs = False
            return
        # On the device, because with speculative decoding the host has only upper bounds.
        token_count, row_ends = batch.num_tokens_after_padding, batch.query_start_loc[1 : batch.num_reqs + 1]
        rows = torch.searchsorted(row_ends, self._token_indices[:token_count], right=True)
        programs = nn.functional.pad(batch.idx_mapping + 1, (0, 1))[rows]
        positions, (starts, stops) = self._positions[:token_count], self._position_ranges[programs].unbind(1)
        torch.mul(
            programs, (starts <= positions) & (positions < stops), out=self._token_programs[:token_count]
        )
        if self._remainder is not None:
            self._remainder[:token_count].zero_()
        self._has_programs = True

    def _upload_array(self, array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(array)
        return (tensor.pin_memory() if self._positions.is_cuda else tensor).to(
            self._device, non_blocking=True
        )


# The update of `remainder` is not declared, because the compiler would then copy the whole buffer. Only this
# operator reads it, and its calls are ordered by `hidden`.
@torch.library.custom_op("steer_kernels::edit_tokens", mutates_args=())
def _edit_tokens(
    hidden: Tensor,
    axes: Tensor,
    axis_indices: Tensor,
    coefficients: Tensor,
    programs: Tensor,
    positions: Tensor,
    remainder: Tensor | None,
) -> Tensor:
    rows, table = hidden.flatten(0, -2), EditTable(axes, axis_indices, coefficients)
    kernel, count = load_edit_kernel(rows.device, rows.dtype, rows.shape[1]) or apply_edits, len(rows)
    remainder = None if remainder is None else remainder[:count]
    edited, _ = kernel(rows, table, programs[:count], positions[:count], remainder)
    return edited.contiguous().view(hidden.shape)


_edit_tokens.register_fake(lambda hidden, *_: hidden.new_empty(hidden.shape))


def _edit_block_output(block: Any, _: Any, output: Tensor | tuple[Tensor, Tensor]) -> Any:
    """A transformers block returns the residual stream. A vLLM block returns two summands of it."""
    if isinstance(output, Tensor):
        return _edit_tokens(output, *block.steering_buffers)
    mlp_output, residual = output
    return torch.zeros_like(mlp_output), _edit_tokens(mlp_output + residual, *block.steering_buffers)
