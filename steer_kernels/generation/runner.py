"""The forward passes of the decode loop: prefills and steps, with each token's own edits."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, batched, groupby

import torch
from torch import Tensor

from steer_kernels.batching.passes import copy_indices_to_device
from steer_kernels.batching.prefix_tree import count_common_prefix
from steer_kernels.generation.attention import AttentionPass, StepAttention, redirect_attention
from steer_kernels.generation.cache import PassCache
from steer_kernels.generation.native import patch_linear_layers
from steer_kernels.generation.prefill import PrefillAttention, Row, Segment
from steer_kernels.generation.rotary import fuse_rotary_embedding
from steer_kernels.generation.token_editor import TokenEditor
from steer_kernels.generation.workspace import Workspace
from steer_kernels.models import structure
from steer_kernels.models.hooks import Hooks
from steer_kernels.models.types import Model
from steer_kernels.steering.points import add_point_hook
from steer_kernels.values.vector import FINAL


class Runner:
    """Runs a model on the slots of a workspace, inside `attach`."""

    def __init__(
        self,
        model: Model,
        workspace: Workspace,
        editor: TokenEditor | None,
        packs_prompts: bool,
        token_budget: int,
    ) -> None:
        """Without `packs_prompts`, a prefill is a plain batch of prompts of equal length."""
        self._model, self.workspace, self._editor = model, workspace, editor
        self._packs_prompts, self._token_budget = packs_prompts, token_budget
        self._cache_keyword = structure.get_cache_keyword(model)
        self._last_indices: Tensor | None = None
        self._prefixes: dict[int, tuple[int, ...]] = {}  # of the slots whose prompt is still in the cache
        self.last_attention: AttentionPass | None = None

    @contextmanager
    def attach(self) -> Iterator[None]:
        with Hooks(self._model) as hooks, redirect_attention(self._model):
            if self._editor:
                for point in self._editor.points:
                    add_point_hook(hooks, point, self._editor.edit_hidden, first=True)
                self.workspace.overflow.add_hooks(hooks)
            if self.workspace.device.type == "cpu":
                patch_linear_layers(self._model, hooks)
            hooks.add_hidden_hook(FINAL, self.select_last_tokens, first=True)
            yield

    def prefill_rows(self, rows: Sequence[Row]) -> Tensor:
        """Fill the rows' slots with their prompts, and return the logits [rows, V] of their last tokens."""
        passes = self._plan_packed_passes(rows) if self._packs_prompts else self._plan_plain_passes(rows)
        logits: dict[Row, Tensor] = {}
        for segments, donor_slot in passes:
            outputs = self._run_prefill(segments, donor_slot)
            logits.update(zip((segment.row for segment in segments), outputs, strict=True))
            self._prefixes.update({row.slot: row.prefix for row, _ in segments})
        return torch.stack([logits[row] for row in rows])

    def compact_rows(self, rows: Sequence[Row], row_count: int, length: int) -> None:
        """Move `rows`, of at most `length` tokens, into the first `row_count` slots. Free the others."""
        occupied = {row.slot for row in rows}
        free_slots = (slot for slot in range(row_count) if slot not in occupied)
        prefixes, moves = {row: self._prefixes[row.slot] for row in rows}, []
        for row in rows:
            if row.slot >= row_count:
                moves.append((row.slot, next(free_slots)))
                row.slot = moves[-1][1]
        if moves:
            self.workspace.cache.move_slots(copy_indices_to_device(moves, self.workspace.device).T, length)
        self._prefixes = {row.slot: prefix for row, prefix in prefixes.items()}

    def run_step(self, row_count: int, key_count: int) -> tuple[Tensor, ...]:
        """Feed the first `row_count` columns of `step_inputs`, whose positions are below `key_count`.

        Returns the logits [rows, V], followed by the scores [rows, vectors] if there is a watch.
        """
        workspace, replayer = self.workspace, self.workspace.replayer
        if replayer is None or replayer.has_failed or self._editor is None:
            return self._compute_step(row_count, key_count)

        def compute_static_step() -> tuple[Tensor, ...]:
            with fuse_rotary_embedding(structure.get_blocks(self._model)[0]):
                return self._compute_step(row_count, workspace.cache.capacity)

        key = (row_count, self._editor.graph_key)
        return replayer.run_step(key, compute_static_step, workspace.cache.states)

    def _compute_step(self, row_count: int, key_count: int) -> tuple[Tensor, ...]:
        cache, editor = self.workspace.cache, self._editor
        ids, positions, programs = self.workspace.step_inputs[:, :row_count].clone()  # a hook may keep them
        if editor:
            editor.start_pass(programs, positions, programs)
        self._last_indices = None
        attention = StepAttention(cache, positions, key_count, use_kernel=editor is not None)
        logits = self._call_model(
            ids[:, None], positions[:, None], attention, cache.get_step_cache(row_count)
        )
        scores = editor.scores if editor else None
        return (logits,) if scores is None else (logits, scores)

    def _run_prefill(self, segments: Sequence[Segment], donor_slot: int) -> Tensor:
        columns: list[list[int]] = [[], [], []]
        for row, start in segments:
            columns[0] += row.prompt[start:]
            columns[1] += range(start, len(row.prompt))
            columns[2] += row.programs[start:-1]
        ids, positions, programs = copy_indices_to_device(columns, self.workspace.device)
        ends = accumulate(segment.token_count for segment in segments)
        row_values = [(end - 1, r.programs[-2], r.slot) for end, (r, _) in zip(ends, segments, strict=True)]
        self._last_indices, last_programs, slots = copy_indices_to_device(row_values, self.workspace.device).T
        if self._editor:
            self._editor.start_pass(programs, positions, last_programs)
        shape = (1 if self._packs_prompts else len(segments), -1)
        attention = PrefillAttention(self.workspace.cache, segments, donor_slot)
        pass_cache = PassCache(config=self._model.config)
        logits = self._call_model(ids.view(shape), positions.view(shape), attention, pass_cache)
        self.workspace.cache.store_states(pass_cache, slots)
        return logits

    def _call_model(
        self, ids: Tensor, positions: Tensor, attention: AttentionPass, cache: PassCache
    ) -> Tensor:
        self.last_attention = attention
        with attention.activate():
            output = self._model(
                input_ids=ids,
                position_ids=positions,
                use_cache=True,
                return_dict=True,
                output_hidden_states=False,
                output_attentions=False,
                **{self._cache_keyword: cache},
            )
        return output.logits[:, -1]

    def select_last_tokens(self, _: object, hidden: Tensor) -> Tensor:
        """Reduce the head's input in a prefill to each row's last token, as [rows, 1, D]."""
        if self._last_indices is None:
            return hidden
        return hidden.flatten(0, 1)[self._last_indices.to(hidden.device), None]

    def _plan_packed_passes(self, rows: Sequence[Row]) -> Iterator[tuple[list[Segment], int]]:
        """Yield each pass with its donor slot. A pass is planned after the one before it has run."""
        pending = sorted(rows, key=lambda row: row.prefix)[::-1]
        while pending:
            row = pending.pop()
            prefix = row.prefix
            matches = ((count_common_prefix(prefix, other), slot) for slot, other in self._prefixes.items())
            match_length, donor_slot = max(matches, default=(0, 0))
            segments = [Segment(row, match_length)]
            token_count = segments[0].token_count
            while pending:
                segment = Segment(pending[-1], count_common_prefix(prefix, pending[-1].prefix))
                if (token_count := token_count + segment.token_count) > self._token_budget:
                    break
                segments.append(segment)
                prefix = pending.pop().prefix
            yield segments, donor_slot

    def _plan_plain_passes(self, rows: Sequence[Row]) -> Iterator[tuple[list[Segment], int]]:
        for length, group in groupby(
            sorted(rows, key=lambda row: len(row.prompt)), lambda row: len(row.prompt)
        ):
            for batch in batched(group, max(self._token_budget // length, 1)):
                yield [Segment(row, 0) for row in batch], 0
