"""The edits of the decode loop, where each token of a pass has a program of its own."""

import torch
from torch import Tensor

from steer_kernels.generation.requests import Watch, project_last_tokens
from steer_kernels.generation.workspace import Workspace
from steer_kernels.models import structure
from steer_kernels.models.types import Model
from steer_kernels.steering.kernels import load_edit_kernel
from steer_kernels.steering.points import is_block_output
from steer_kernels.steering.table import EditTable, apply_edits
from steer_kernels.values.vector import FINAL, HookPoint

_MAX_TABULATED_PROGRAMS = 256


class TokenEditor:
    """Applies the workspace's edit table, and scores tokens for a `Watch`."""

    def __init__(self, model: Model, workspace: Workspace, table: EditTable, watch: Watch | None) -> None:
        workspace.load_table(table)
        self._workspace, self._kernel = workspace, None
        self._weights = workspace.load_score_weights(watch.weights if watch else {})
        self._kernel_variant = (
            workspace.device,
            structure.get_compute_dtype(model),
            structure.get_hidden_size(model),
        )
        term_counts = zip(table.points, table.axis_indices.count_nonzero(2).amax(1).tolist(), strict=True)
        self._term_counts = {point: count for point, count in term_counts if count}
        self._has_removals, self._preserves_norms = (bool(table.coefficients[..., k].any()) for k in (1, 4))
        if workspace.device.type == "cuda" and (self._term_counts or watch or workspace.replayer):
            self._kernel = load_edit_kernel(*self._kernel_variant)
        layout: object = (self._has_removals, self._preserves_norms, *self._term_counts.items())
        if self._kernel and workspace.replayer:
            # The kernel reads its terms at run time, so a graph with every block serves any vector.
            points = [point for point in table.points if is_block_output(point) or point in self._term_counts]
            assert workspace.table
            self._term_counts = dict.fromkeys(points, workspace.table.axis_indices.shape[2])
            self._has_removals, self._preserves_norms, layout = True, True, tuple(points)
        self.points = list(self._term_counts | self._weights)
        self.graph_key = (layout, *((point, len(weights)) for point, weights in self._weights.items()))
        """Identifies the operations that the edits add to a step."""
        self._carries_remainder = sum(map(is_block_output, self._term_counts)) > 1
        # On a CPU each operation's dispatch counts, so a lone addition is reduced to a lookup of its offset.
        is_simple = workspace.device.type == "cpu" and table.axis_indices.shape[1] <= _MAX_TABULATED_PROGRAMS
        self._offsets: dict[HookPoint, Tensor] = {}
        if is_simple and not (workspace.replayer or self._has_removals or self._preserves_norms):
            for point, count in self._term_counts.items():
                if count == 1 and point != FINAL:
                    axes, axis_indices, coefficients = table.select_point(point)
                    self._offsets[point] = axes[axis_indices[:, 0]] * coefficients[:, 0, :1]
        self._tables: dict[tuple[HookPoint, torch.device], EditTable] = {}

    @property
    def scores(self) -> Tensor | None:
        """The projections [rows, vectors] of the step that has just run, if there is a watch."""
        columns = [self._projections[point].to(self._workspace.device) for point in self._weights]
        return torch.cat(columns, 1) if len(columns) > 1 else next(iter(columns), None)

    def start_pass(self, programs: Tensor, positions: Tensor, last_programs: Tensor) -> None:
        """Set the program and position of each token, and the program of each token that reaches the head."""
        self._programs, self._positions, self._last_programs = programs, positions, last_programs
        self._remainder: Tensor | None = None
        self._projections: dict[HookPoint, Tensor] = {}

    def edit_hidden(self, point: HookPoint, hidden: Tensor) -> Tensor:
        # A looped block is read once.
        weights = None if point in self._projections else self._weights.get(point)
        if point in self._offsets and hidden.is_cpu and hidden.dtype == torch.float32:
            hidden = hidden + self._offsets[point][self._programs, : hidden.shape[-1]].view_as(hidden)
        elif point in self._term_counts:
            score_axis = weights[0].to(hidden.device) if weights is not None and len(weights) == 1 else None
            hidden, scores = self._apply_table(point, hidden, score_axis)
            if scores is not None:
                self._projections[point], weights = scores[:, None], None
        if weights is not None:
            self._projections[point] = project_last_tokens(hidden, weights)
        return hidden

    def _apply_table(
        self, point: HookPoint, hidden: Tensor, score_axis: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        tokens, device, remainder = hidden.flatten(0, 1), hidden.device, None
        if is_block_output(point):
            if self._remainder is None and self._carries_remainder and hidden.element_size() == 2:
                self._remainder = torch.zeros(tokens.shape, dtype=torch.float32, device=device)
            remainder = self._remainder = None if self._remainder is None else self._remainder.to(device)
        # FINAL has no first token to spare.
        programs, positions = (
            (self._last_programs,) * 2 if point == FINAL else (self._programs, self._positions)
        )
        table, arguments = self._get_table(point, device), (programs.to(device), positions.to(device))
        if (
            self._kernel
            and point != FINAL
            and (device, tokens.dtype, tokens.shape[1]) == self._kernel_variant
        ):
            edited, scores = self._kernel(tokens, table, *arguments, remainder, score_axis)
        else:
            edited, scores = apply_edits(
                tokens,
                table._replace(axis_indices=table.axis_indices[:, : self._term_counts[point]]),
                *arguments,
                remainder,
                score_axis,
                has_removals=self._has_removals,
                preserves_norms=self._preserves_norms,
            )
        return edited.view_as(hidden), scores

    def _get_table(self, point: HookPoint, device: torch.device) -> EditTable:
        if (point, device) not in self._tables:
            assert self._workspace.table
            self._tables[point, device] = self._workspace.table.select_point(point).to_device(device)
        return self._tables[point, device]
