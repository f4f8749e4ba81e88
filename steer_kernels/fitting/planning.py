"""Select the backend and the regime, and split the layers into groups that fit in memory."""

from collections.abc import Sequence
from dataclasses import dataclass

import psutil
import torch
from torch import Tensor

from steer_kernels.backends import registry
from steer_kernels.backends.base import (
    Backend,
    Workload,
    get_working_dtype,
    has_contiguous_rows,
    pad_row_count,
)
from steer_kernels.fitting.recipes import Recipe
from steer_kernels.fitting.solver import ReferenceSolver, Solver, SpanSolver
from steer_kernels.fitting.spans import GramSpan, RowSpan

_UNCHECKED_BYTES = 2**28  # Gram matrices up to this size are allocated without querying the free memory
_PART_COUNTS = {"pca": 1, "logistic": 2}


@dataclass(frozen=True)
class SolverPlan:
    backend: Backend | None  # None selects the reference
    gram_parts: int  # 0: no Gram matrix; 1: of the differences; 2: of the midpoints too
    parts: int
    shifted: bool
    streams: bool  # whether a loop reads the rows at every step
    layer_groups: tuple[slice, ...]
    capturable: bool  # whether a CUDA graph may replay it: it never reads the device, and needs little memory

    def create_solver(self, positive: Tensor, negative: Tensor, train_count: int | None = None) -> Solver:
        """Return a solver for these sides. Pairs from index `train_count` on must be in no training split."""
        if self.backend is None:
            return ReferenceSolver(positive, negative)
        data, train_count = (positive, negative, self.backend), train_count or positive.shape[1]
        if self.gram_parts == self.parts:
            gram = GramSpan(*data, self.parts, self.shifted, train_count)
            return SpanSolver(gram, gram)
        rows = RowSpan(*data, self.parts, self.shifted, train_count)
        return SpanSolver(GramSpan(*data, 1, False, train_count) if self.gram_parts else rows, rows)


def plan_solver(
    positive: Tensor, negative: Tensor, recipes: Sequence[Recipe], split_count: int, name: str
) -> SolverPlan:
    """Return the plan. `name` comes from `registry.select_backend`."""
    layer_count, pair_count, width = positive.shape
    steps_by_parts = {
        _PART_COUNTS[recipe.method]: recipe.steps for recipe in recipes if recipe.method in _PART_COUNTS
    }
    parts, shifted = max(steps_by_parts, default=1), any(recipe.standardize for recipe in recipes)
    if name == "reference":
        return SolverPlan(None, 0, parts, shifted, True, (slice(0, layer_count),), False)

    backend, is_contiguous = registry.load_backend(name), has_contiguous_rows(positive, negative)
    uses_kernels = name.startswith("triton")
    for gram_parts in sorted(steps_by_parts, reverse=True):
        workload = Workload(
            layer_count,
            pair_count,
            width,
            split_count,
            gram_parts,
            steps_by_parts[gram_parts],
            positive.dtype,
            positive.device,
            is_contiguous,
        )
        # The block of centered differences is stored in addition to the full matrix.
        layer_bytes = (
            (gram_parts**2 + 1)
            * pad_row_count(pair_count) ** 2
            * get_working_dtype(positive, negative).itemsize
        )
        if backend.prefers_gram(workload) and (
            group_size := _compute_group_size(layer_bytes, layer_count, positive.device)
        ):
            layer_groups = tuple(
                slice(start, min(start + group_size, layer_count))
                for start in range(0, layer_count, group_size)
            )
            capturable = uses_kernels and layer_bytes * layer_count <= _UNCHECKED_BYTES
            return SolverPlan(
                backend, gram_parts, parts, shifted, gram_parts < parts, layer_groups, capturable
            )
    capturable = (
        uses_kernels and _PART_COUNTS["pca"] not in steps_by_parts
    )  # Lanczos tests for convergence on the host
    return SolverPlan(backend, 0, parts, shifted, bool(steps_by_parts), (slice(0, layer_count),), capturable)


def _compute_group_size(layer_bytes: int, layer_count: int, device: torch.device) -> int:
    """Return how many layers can hold their Gram matrices at once, or 0 if not even one fits."""
    if layer_bytes * layer_count <= _UNCHECKED_BYTES:
        return layer_count
    target_size = (
        layer_count
        if device.type == "cuda"
        else max(_UNCHECKED_BYTES // layer_bytes, torch.get_num_threads())
    )
    return min(layer_count, target_size, get_free_bytes(device) // 2 // layer_bytes)


def get_free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return psutil.virtual_memory().available
    cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached_bytes
