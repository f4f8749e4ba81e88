"""The decode loop: it admits requests to free slots, steps all rows, and retires the finished ones.

The host holds the state of every sequence. Between two reads of results, the device runs on its own.
"""

from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from steer_kernels.batching.passes import copy_indices_to_device
from steer_kernels.generation.prefill import Row
from steer_kernels.generation.requests import Completion, DecodingJob, Request
from steer_kernels.generation.runner import Runner
from steer_kernels.generation.sampling import Assignment, TokenSelector, draw_uniforms

STEPS_PER_READ = 8
_INITIAL_ANSWER_CAPACITY = 256  # the cache grows if answers really get longer
_CAPACITY_STEP = 128
_CHEAP_ROW_COUNT = 64  # on a GPU, a step's time hardly depends on the rows below this


@dataclass(eq=False)
class _Sequence:
    key: int
    request: Request
    rows: list[Row]
    uniforms: Tensor | None = None
    ids: list[int] = field(default_factory=list)
    projections: list[float] = field(default_factory=list)


def _build_rows(request: Request, program: int, positions: str) -> list[Row]:
    return [
        Row(tuple(ids), [program * is_steered for is_steered in request.select_tokens(len(ids), positions)])
        for ids in request.prompts
    ]


def round_row_count(row_count: int) -> int:
    """Round up to one of the few batch sizes that get a graph: a power of 2, or a multiple of 32."""
    return 1 << (row_count - 1).bit_length() if row_count <= 32 else -(-row_count // 32) * 32


class DecodeLoop:
    """Decodes `requests` in at most `max_rows` slots. `programs` maps each to its edits in the table."""

    def __init__(
        self,
        runner: Runner,
        job: DecodingJob,
        requests: Mapping[int, Request],
        programs: Mapping[int, int],
        max_rows: int,
    ) -> None:
        self._runner, self._workspace, self._job = runner, runner.workspace, job
        sequences = [
            _Sequence(key, request, _build_rows(request, programs[key], job.options.positions))
            for key, request in requests.items()
        ]
        self._queue = deque(sorted(sequences, key=lambda sequence: sequence.rows[0].prefix))
        self._active: list[_Sequence] = []
        self._uses_graphs, self._row_count = self._workspace.replayer is not None, 0
        is_asynchronous = self._uses_graphs or self._workspace.device.type != "cpu"
        self._steps_per_read = STEPS_PER_READ if is_asynchronous and not job.on_token else 1
        row_counts = [len(sequence.rows) for sequence in sequences]
        self._slot_count = round_row_count(sum(row_counts)) if self._uses_graphs else sum(row_counts)
        self._slot_count = max(min(self._slot_count, max_rows), *row_counts)
        prompt_length = max(request.prompt_length for request in requests.values())
        self._max_length = prompt_length + job.step_count - 1
        self._workspace.reserve_slots(
            self._slot_count, self._round_capacity(prompt_length + _INITIAL_ANSWER_CAPACITY)
        )

    def __iter__(self) -> Iterator[tuple[int, Completion]]:
        job = self._job
        while self._queue or self._active:
            if admitted := self._admit_sequences():
                self._prefill_sequences(admitted)
            else:
                self._run_steps()
            self._workspace.overflow.raise_on_overflow()
            active, self._active = self._active, []
            for sequence in active:
                latest_ids = sequence.ids[-self._steps_per_read :]
                is_open = len(sequence.ids) < job.step_count and job.stop_ids.isdisjoint(latest_ids)
                is_sufficient = sequence.request.is_sufficient
                if is_open and not (is_sufficient and is_sufficient(sequence.ids)):
                    self._active.append(sequence)
                else:
                    yield sequence.key, job.build_completion(sequence.ids, sequence.projections)

    def _admit_sequences(self) -> list[_Sequence]:
        """Assign free slots to queued sequences, once enough are free to justify a prefill pass."""
        if not self._queue:
            return []
        occupied = {row.slot for sequence in self._active for row in sequence.rows}
        free_slots = deque(slot for slot in range(self._slot_count) if slot not in occupied)
        if len(free_slots) < min(self._slot_count // 4, len(self._queue)):
            return []
        admitted = []
        while self._queue and len(self._queue[0].rows) <= len(free_slots):
            admitted.append(sequence := self._queue.popleft())
            sequence.uniforms = draw_uniforms(sequence.request, self._job)
            for row in sequence.rows:
                row.slot = free_slots.popleft()
        return admitted

    def _prefill_sequences(self, sequences: list[_Sequence]) -> None:
        rows = [row for sequence in sequences for row in sequence.rows]
        indices = {row: index for index, row in enumerate(rows)}
        ids = self._create_selector(sequences, indices, len(rows), 1)(
            self._runner.prefill_rows(rows)
        ).tolist()
        for sequence in sequences:
            sequence.ids.append(ids[indices[sequence.rows[0]]])
            self._job.emit_token(sequence.ids)
        self._active += sequences

    def _run_steps(self) -> None:
        """Run up to `_steps_per_read` steps. Tokens that a row selects after its end are dropped."""
        workspace, job = self._workspace, self._job
        step_count = min(self._steps_per_read, job.step_count - min(len(s.ids) for s in self._active))
        inputs = {
            row: (sequence.ids[-1], len(row.prompt) + len(sequence.ids) - 1, row.programs[-1])
            for sequence in self._active
            for row in sequence.rows
        }
        length, row_count = (
            max(position for _, position, _ in inputs.values()),
            self._select_row_count(len(inputs)),
        )
        if (final_length := min(length + step_count, self._max_length)) > workspace.cache.capacity:
            workspace.extend_capacity(self._round_capacity(2 * final_length))
        self._runner.compact_rows(list(inputs), row_count, length)
        columns = [(0, 0, 0)] * row_count
        for row, column in inputs.items():
            columns[row.slot] = column
        workspace.step_inputs[:, :row_count] = copy_indices_to_device(columns, workspace.device).T
        ids, positions, _ = workspace.step_inputs[:, :row_count]
        selector = self._create_selector(
            self._active, {row: row.slot for row in inputs}, row_count, step_count
        )
        results = []
        for step in range(step_count):
            logits, *scores = self._runner.run_step(row_count, min(length + step + 1, final_length))
            selected = selector(logits).to(workspace.device)
            results.append(selected[:, None])
            results += [values.to(workspace.device, copy=True).view(torch.int32) for values in scores]
            ids.copy_(selected)
            positions.add_(1).clamp_max_(final_length - 1)
        # One read: the scores travel as integers with the same bits.
        table = torch.cat(results, 1).cpu().unflatten(1, (step_count, -1))
        new_ids, projections = (
            table[..., 0].tolist(),
            table[..., 1:].flatten(1).int().view(torch.float32).tolist(),
        )
        for sequence in self._active:
            sequence.ids += new_ids[sequence.rows[0].slot]
            sequence.projections += projections[sequence.rows[0].slot]
            job.emit_token(sequence.ids)

    def _select_row_count(self, active_count: int) -> int:
        """Each batch size needs a graph of its own, so with graphs the batch shrinks only by halves."""
        if not self._uses_graphs:
            return active_count
        rounded = min(round_row_count(active_count), self._slot_count)
        if rounded > self._row_count:
            self._row_count = rounded
        elif self._row_count >= 2 * max(rounded, _CHEAP_ROW_COUNT):
            self._row_count = max(rounded, _CHEAP_ROW_COUNT)
        return self._row_count

    def _create_selector(
        self, sequences: list[_Sequence], indices: Mapping[Row, int], row_count: int, step_count: int
    ) -> TokenSelector:
        assignments = [
            Assignment(
                sequence.request,
                [indices[row] for row in sequence.rows],
                sequence.uniforms[len(sequence.ids) :],
            )
            for sequence in sequences
            if sequence.uniforms is not None
        ]
        return TokenSelector(self._job.options, assignments, row_count, step_count)

    def _round_capacity(self, length: int) -> int:
        length = min(length, self._max_length)
        return -(-length // _CAPACITY_STEP) * _CAPACITY_STEP if self._uses_graphs else length
