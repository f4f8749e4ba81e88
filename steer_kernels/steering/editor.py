"""Applies planned changes during the forward passes of a model."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from steer_kernels.errors import InputError
from steer_kernels.models import structure
from steer_kernels.models.hooks import Hooks
from steer_kernels.models.types import Model
from steer_kernels.steering.changes import Changes, PerDeviceTensor, Removal
from steer_kernels.steering.kernels import load_edit_kernel
from steer_kernels.steering.points import add_point_hook, is_block_output, split_point
from steer_kernels.steering.positions import PassInputs, PassTracker, Positions, parse_pass_inputs
from steer_kernels.steering.table import EditTable, Program
from steer_kernels.values.vector import FINAL, HookPoint


class _PassState(threading.local):
    """What one hook point hands to the next within a thread's forward pass."""

    def __init__(self, changes: Changes) -> None:
        self.reset(changes)

    def reset(self, changes: Changes) -> None:
        self.pending_points = set(changes) - {FINAL}
        # In 16 bits a small addition is lost to rounding, so the next edited layer adds what this one lost.
        self.remainder: Tensor | None = None
        self.token_programs: Tensor | None = None

    @property
    def needs_remainder(self) -> bool:
        return any(map(is_block_output, self.pending_points))


class Editor:
    """Holds the changes of one `with` block. Its methods are the bodies of the hooks."""

    def __init__(
        self, model: Model, hooks: Hooks, changes: Changes, positions: Positions, row_count: int = 1
    ) -> None:
        self.changes, self._model, self._row_count = changes, model, row_count
        self._config, self._is_masked = structure.get_text_config(model), positions.mode != "all"
        self._has_removals = any(isinstance(c, Removal) for planned in changes.values() for c in planned)
        needs_tracker = self._has_removals or row_count > 1 or self._is_masked
        self.tracker = PassTracker(model, hooks, positions, row_count) if needs_tracker else None
        self._state = _PassState(changes)
        self._kernel: Callable[..., Any] | None = None

    def enable_kernel(self) -> None:
        """Use the fused kernel where it can run. The changes must be built-in and constant."""
        device, dtype = structure.get_input_device(self._model), structure.get_compute_dtype(self._model)
        width, layer_count = structure.get_hidden_size(self._model), len(structure.get_blocks(self._model))
        if device.type == "cuda" and (kernel := load_edit_kernel(device, dtype, width)):
            programs = [Program(self.changes, row) for row in range(self._row_count)]
            self._kernel, self._kernel_variant = kernel, (device, dtype, width)
            self._table = EditTable.from_programs(programs, layer_count, width).to_device(device)
            self._row_programs = PerDeviceTensor(torch.arange(1, self._row_count + 1, device="cpu")[:, None])

    def add_hooks(self, hooks: Hooks) -> None:
        """The edits run before other hooks, so that those record the edited hidden states."""
        decoder = structure.get_decoder(self._model)
        hooks.add_pre_hook(decoder, lambda *inputs: self.start_pass(lambda: parse_pass_inputs(*inputs)))
        hooks.add_post_hook(decoder, lambda _: self.finish_pass())
        for point in self.changes:
            add_point_hook(hooks, point, self.edit_hidden, first=True)

    def start_pass(self, read_inputs: Callable[[], PassInputs]) -> None:
        self._state.reset(self.changes)
        if self.tracker:
            self.tracker.start_pass(read_inputs())

    def finish_pass(self) -> None:
        layer_count = getattr(self._config, "num_hidden_layers", None)  # early-exit drafting lowers it
        pending_layers = (split_point(point)[0] for point in self._state.pending_points)
        if missed := [k for k in pending_layers if layer_count is None or k < layer_count]:
            raise InputError(
                f"the model did not call block {min(missed)}, so it was not steered there; "
                "select other layers of the vector"
            )

    def edit_hidden(self, point: HookPoint, hidden: Tensor) -> Tensor:
        """Return the edited hidden states [B, T, D] of `point`."""
        state = self._state
        state.pending_points.discard(point)
        if self._can_use_kernel(point, hidden):
            return self._launch_kernel(point, hidden)
        remainder = state.remainder if is_block_output(point) else None
        exact = hidden if remainder is None else hidden + remainder.to(hidden.device)
        for change in self.changes[point]:
            delta = change(exact)
            if self.tracker and self._is_masked:  # the head may receive only the last tokens
                delta = delta.where(self.tracker.masks.selected[:, -hidden.shape[1] :].to(hidden.device), 0)
            if self.tracker and isinstance(change, Removal) and point != FINAL:
                delta = delta * self.tracker.masks.after_first_token.to(hidden.device)
            exact = exact + delta
        edited = exact.to(hidden.dtype)
        if is_block_output(point):
            is_lossy = edited.dtype != exact.dtype and state.needs_remainder
            state.remainder = (exact - edited).detach() if is_lossy else None
        return edited

    def _can_use_kernel(self, point: HookPoint, hidden: Tensor) -> bool:
        return (
            self._kernel is not None
            and point != FINAL
            and not torch.is_grad_enabled()
            and (hidden.device, hidden.dtype, hidden.shape[-1]) == self._kernel_variant
        )

    def _launch_kernel(self, point: HookPoint, hidden: Tensor) -> Tensor:
        assert self._kernel
        state = self._state
        if state.token_programs is None:
            programs = positions = self._row_programs.broadcast_to_batch(hidden)
            if self.tracker and self._is_masked:
                programs = programs * self.tracker.masks.selected[..., 0]
            if self.tracker and self._has_removals:
                positions = self.tracker.masks.after_first_token[..., 0].long()
            state.token_programs = torch.stack([x.expand(hidden.shape[:2]) for x in (programs, positions)])
        remainder = None
        if is_block_output(point):
            if state.remainder is None and hidden.dtype != torch.float32 and state.needs_remainder:
                state.remainder = torch.zeros(hidden.shape, dtype=torch.float32, device=hidden.device)
            remainder = None if state.remainder is None else state.remainder.to(hidden.device).flatten(0, 1)
        table = self._table.select_point(point)
        edited, _ = self._kernel(hidden.flatten(0, 1), table, *state.token_programs.flatten(1), remainder)
        if not state.needs_remainder:
            state.remainder = None
        return edited.view_as(hidden)
