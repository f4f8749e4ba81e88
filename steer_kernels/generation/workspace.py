"""The tensors and graphs of the decode loop. On CUDA they are kept between calls, while memory is ample."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from steer_kernels.fitting.planning import get_free_bytes
from steer_kernels.generation import graphs
from steer_kernels.generation.cache import SlotCache
from steer_kernels.models import structure
from steer_kernels.models.types import Model
from steer_kernels.steering.overflow import OverflowDetector
from steer_kernels.steering.table import EditTable
from steer_kernels.values.vector import HookPoint

_MIN_TABLE_SIZES = (256, 64, 2)  # axes, programs and terms: enough for a search over vectors and strengths
_RETAINED_FRACTION = 0.25  # of the device's free memory


class Workspace:
    """It holds no reference to the model. Replacing any buffer discards the graphs."""

    def __init__(self, model: Model, replayer: graphs.StepReplayer | None = None) -> None:
        self.device, self.replayer = structure.get_input_device(model), replayer
        self.overflow = OverflowDetector(model)
        self.release_buffers()

    def release_buffers(self) -> None:
        self.table: EditTable | None = None
        self._score_weights: dict[tuple[HookPoint, int], Tensor] = {}
        self._allocate_slots(0, 0)

    def reserve_slots(self, slot_count: int, capacity: int) -> None:
        """Provide an empty cache of at least this size, reusing the present one if it suffices."""
        if slot_count > self.cache.slot_count or capacity > self.cache.capacity:
            union = max(slot_count, self.cache.slot_count), max(capacity, self.cache.capacity)
            # Growing in both dimensions lets calls of alternating shapes keep their graphs.
            is_affordable = union[0] * union[1] <= 4 * slot_count * capacity
            self._allocate_slots(*(union if is_affordable else (slot_count, capacity)))

    def extend_capacity(self, capacity: int) -> None:
        self._clear_graphs()
        self.cache.extend_capacity(capacity)

    def load_table(self, table: EditTable) -> None:
        """Make `table` the current edits. For graphs, it is copied into buffers at fixed addresses."""
        if self.replayer is None:
            self.table = table.to_device(self.device)
            return
        (axis_count, width), (point_count, program_count, term_count) = (
            table.axes.shape,
            table.axis_indices.shape,
        )
        if self.table is None or any(
            size > limit
            for new, old in zip(table, self.table, strict=True)
            for size, limit in zip(new.shape, old.shape, strict=True)
        ):
            self._clear_graphs()
            sizes = (axis_count, program_count, term_count)
            axis_count, *shape = (
                max(1 << (n - 1).bit_length(), m) for n, m in zip(sizes, _MIN_TABLE_SIZES, strict=True)
            )
            shapes = [(axis_count, width), (point_count, *shape), (point_count, *shape, 5)]
            self.table = EditTable(
                *(x.new_zeros(size, device=self.device) for x, size in zip(table, shapes, strict=True))
            )
        for buffer, values in zip(self.table, table.to_device(self.device), strict=True):
            buffer.zero_()[tuple(map(slice, values.shape))] = values

    def load_score_weights(self, weights: Mapping[HookPoint, Tensor]) -> dict[HookPoint, Tensor]:
        """Return copies on the device. Each hook point and number of vectors has a fixed address."""
        return {
            point: self._score_weights.setdefault(
                (point, len(values)), torch.empty_like(values, device=self.device)
            ).copy_(values, non_blocking=self.device.type == "cuda")
            for point, values in weights.items()
        }

    def count_bytes(self) -> int:
        column_bytes, state_bytes = self.cache.count_bytes()
        table_bytes = self.table.axes.nbytes if self.table else 0
        return self.cache.slot_count * (self.cache.capacity * column_bytes + state_bytes) + table_bytes

    def _allocate_slots(self, slot_count: int, capacity: int) -> None:
        self._clear_graphs()
        self.cache = SlotCache(slot_count, capacity)
        self.step_inputs = torch.zeros(3, slot_count, dtype=torch.long, device=self.device)
        """The token, position and program of each slot."""

    def _clear_graphs(self) -> None:
        if self.replayer:
            self.replayer.clear_graphs()


_RETAINED: WeakKeyDictionary[nn.Module, tuple[list[object], Workspace]] = WeakKeyDictionary()


@contextmanager
def acquire_workspace(model: Model, allows_graphs: bool) -> Iterator[Workspace]:
    """Yield the model's retained workspace if the model has not changed since, else a new one.

    After an exception it is discarded, because its cache may hold non-finite values.
    """
    graph_type, blocks = graphs.select_graph_type(model), structure.get_blocks(model)
    previous_state, workspace = _RETAINED.pop(blocks, ([], None))
    if graph_type is None or not allows_graphs:
        del workspace
        yield Workspace(model)
        return
    state = graphs.describe_model_state(model)
    if workspace is None or state != previous_state:
        workspace = Workspace(model, graphs.StepReplayer(partial(graph_type, model.device)))
    yield workspace
    has_graphs = workspace.replayer and not workspace.replayer.has_failed
    if not has_graphs or workspace.count_bytes() > _RETAINED_FRACTION * get_free_bytes(workspace.device):
        workspace.release_buffers()
    _RETAINED[blocks] = state, workspace
