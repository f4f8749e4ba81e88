"""Routes requests to the decode loop or to `model.generate`, and sizes the loop's batch from free memory."""

import math
from collections.abc import Generator, Iterator, Mapping
from functools import cache
from itertools import groupby

from steer_kernels.fitting.planning import get_free_bytes
from steer_kernels.generation.fallback import decode_with_transformers
from steer_kernels.generation.loop import DecodeLoop
from steer_kernels.generation.requests import Completion, DecodingJob, Request
from steer_kernels.generation.runner import Runner
from steer_kernels.generation.support import ModelProfile, get_model_profile, has_foreign_hooks
from steer_kernels.generation.token_editor import TokenEditor
from steer_kernels.generation.workspace import Workspace, acquire_workspace
from steer_kernels.models import structure
from steer_kernels.models.hooks import get_active_hooks
from steer_kernels.models.types import Model
from steer_kernels.steering.edits import plan_changes
from steer_kernels.steering.table import EditTable, Program

# Beyond these row counts the matrix products gain no more efficiency.
_MAX_CPU_ROWS, _MAX_ACCELERATOR_ROWS = 128, 512
_UNMEASURED_ROWS = 32  # where the cache's size is unknown, or ranks would disagree about free memory
_CPU_TOKEN_BUDGET, _ACCELERATOR_TOKEN_BUDGET = 2048, 16384  # tokens in one prefill pass
_MEMORY_FRACTION = 0.5
_LOGIT_BYTES = 32  # per vocabulary entry and row, with the temporaries of nucleus sampling


class Dispatcher:
    """Decodes the requests of one call, and remembers the batch size for a retry with less memory."""

    def __init__(self, model: Model, job: DecodingJob) -> None:
        self._model, self._job = model, job
        self._row_limit, self._token_budget_divisor, self._row_count = job.options.batch_size, 1, 1

    def halve_batch(self) -> bool:
        """Halve the batch that ran out of memory. Return False if it was a single row."""
        self._row_limit, self._token_budget_divisor = self._row_count // 2, 2 * self._token_budget_divisor
        return self._row_limit > 0

    def decode_requests(
        self, requests: Mapping[int, Request]
    ) -> Generator[tuple[int, Completion], None, None]:
        """Yield the key and the completion of each request, in the order in which they finish."""
        model, job = self._model, self._job
        has_hooks = has_foreign_hooks(model.modules())
        has_block_hooks = has_hooks and has_foreign_hooks(structure.get_blocks(model).modules())
        # An enclosing `steer` finds the answers through `model.generate`, and a watch must see its edits.
        needs_fallback = any(hooks.needs_whole_rows for hooks in get_active_hooks(model))
        profile = None if needs_fallback or (job.watch and has_block_hooks) else get_model_profile(model)

        def get_length_class(key: int) -> int:
            """Every slot is as long as the longest text, so texts of very different lengths run apart."""
            length = requests[key].prompt_length + job.options.max_new_tokens
            if profile is None or length > profile.max_length or requests[key].has_transform:
                return -1
            return max(math.ceil(math.log(length / 1024, 4)), 0)

        for length_class, keys in groupby(sorted(requests, key=get_length_class), get_length_class):
            group = {key: requests[key] for key in keys}
            if profile is None or length_class < 0:
                self._row_count = min(self._row_limit or _UNMEASURED_ROWS, len(group))
                yield from decode_with_transformers(model, group, job, self._row_count)
            else:
                yield from self._run_loop(group, profile, has_hooks, has_block_hooks)

    def _run_loop(
        self, requests: Mapping[int, Request], profile: ModelProfile, has_hooks: bool, has_block_hooks: bool
    ) -> Iterator[tuple[int, Completion]]:
        model, job = self._model, self._job
        table, programs = _build_edit_table(model, requests)
        # A hook runs only while a graph is recorded, and a block's hook expects one text in each row.
        with acquire_workspace(model, allows_graphs=not has_hooks) as workspace:
            is_cpu = workspace.device.type == "cpu"
            token_budget = (
                _CPU_TOKEN_BUDGET if is_cpu else _ACCELERATOR_TOKEN_BUDGET
            ) // self._token_budget_divisor
            max_rows = self._row_limit or self._fit_row_count(workspace, profile, requests)
            self._row_count = min(max_rows, sum(len(request.prompts) for request in requests.values()))
            editor = TokenEditor(model, workspace, table, job.watch)
            runner = Runner(
                model, workspace, editor, not (profile.is_recurrent or has_block_hooks), token_budget
            )
            with runner.attach():
                yield from DecodeLoop(runner, job, requests, programs, max_rows)

    def _fit_row_count(
        self, workspace: Workspace, profile: ModelProfile, requests: Mapping[int, Request]
    ) -> int:
        """Return how many rows fit in memory if every answer reaches `max_new_tokens`."""
        if getattr(self._model, "_device_mesh", None) is not None:
            return _UNMEASURED_ROWS
        length = max(request.prompt_length for request in requests.values()) + self._job.step_count
        logit_bytes = _LOGIT_BYTES * structure.get_vocabulary_size(self._model)
        row_bytes = length * profile.column_bytes + 3 * profile.state_bytes + logit_bytes
        available_bytes = _MEMORY_FRACTION * (get_free_bytes(workspace.device) + workspace.count_bytes())
        limit = _MAX_CPU_ROWS if workspace.device.type == "cpu" else _MAX_ACCELERATOR_ROWS
        row_count = max(min(int(available_bytes // row_bytes), limit), 1)
        return row_count if row_count < 32 else row_count // 32 * 32  # so that it rarely varies between calls


def _build_edit_table(model: Model, requests: Mapping[int, Request]) -> tuple[EditTable, dict[int, int]]:
    """Return the table of all distinct edits and strengths, and each request's program in it."""
    settings = {key: (tuple(r.edits), r.strength) for key, r in requests.items() if r.edits and r.strength}
    indices = {setting: index for index, setting in enumerate(dict.fromkeys(settings.values()), 1)}
    plan = cache(
        plan_changes
    )  # once for each sign, because a vector can have other offsets for negative ones
    programs = [
        Program(plan(edits, math.copysign(1, value)), strength=abs(value)) for edits, value in indices
    ]
    table = EditTable.from_programs(
        programs, len(structure.get_blocks(model)), structure.get_hidden_size(model)
    )
    return table, {key: indices[settings[key]] if key in settings else 0 for key in requests}
