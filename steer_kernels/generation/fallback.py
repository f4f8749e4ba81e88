"""Decoding with `model.generate`, for the models and requests that the decode loop cannot serve exactly."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import batched, groupby
from typing import Any

import torch
from torch import Tensor

from steer_kernels.batching.passes import copy_indices_to_device
from steer_kernels.generation.requests import Completion, DecodingJob, Request, project_last_tokens
from steer_kernels.generation.sampling import Assignment, TokenSelector, draw_uniforms
from steer_kernels.models import structure
from steer_kernels.models.hooks import Hooks
from steer_kernels.models.types import Model
from steer_kernels.steering.changes import Changes
from steer_kernels.steering.edits import plan_changes
from steer_kernels.steering.overflow import detect_overflow
from steer_kernels.steering.points import add_point_hook
from steer_kernels.steering.positions import Positions
from steer_kernels.steering.steer import apply_changes
from steer_kernels.values.validation import validate_strengths
from steer_kernels.values.vector import HookPoint


class _LastTokenScored(Exception):
    """Ends the forward pass that serves only to score the last token."""


def decode_with_transformers(
    model: Model, requests: Mapping[int, Request], job: DecodingJob, batch_size: int
) -> Iterator[tuple[int, Completion]]:
    """Yield the key and the completion of each request."""
    # Left padding shifts positions and enters the recurrent state, unless the model accounts for it.
    parameters = inspect.signature(structure.get_decoder(model).forward).parameters
    supports_padding = "position_ids" in parameters and not getattr(model, "_is_stateful", False)
    rope_switch = structure.get_rope_switch_length(model) or float("inf")

    def can_pad(request: Request) -> bool:
        return supports_padding and request.prompt_length + job.options.max_new_tokens <= rope_switch

    def get_group(key: int) -> tuple[int, int]:
        request = requests[key]
        if can_pad(request):
            return 0, 0
        # transformers mixes up the rows' states while it decodes RWKV.
        is_single = request.contrast_ids is not None or model.config.model_type == "rwkv"
        return request.prompt_length, key if is_single else -1

    ordered = sorted(requests, key=lambda key: (get_group(key), requests[key].prompt_length))
    for _, group in groupby(ordered, get_group):
        for keys in batched(group, batch_size):
            batch = [requests[key] for key in keys]
            yield from zip(keys, _decode_batch(model, batch, job, can_pad(batch[0])), strict=True)


def _decode_batch(model: Model, batch: list[Request], job: DecodingJob, can_pad: bool) -> list[Completion]:
    from transformers import LogitsProcessorList

    rows: list[tuple[Request, Sequence[int]]] = []
    assignments = []
    for request in batch:
        indices = range(len(rows), len(rows) + len(request.prompts))
        assignments.append(Assignment(request, indices, draw_uniforms(request, job)))
        rows += [(request, prompt) for prompt in request.prompts]
    selector = TokenSelector(job.options, assignments, len(rows), job.step_count)
    contrast = None if can_pad or batch[0].contrast_ids is None else _UnbatchedRow(model, rows.pop()[1])
    selected: list[Tensor] = []
    device = structure.get_input_device(model)
    weights = {point: values.to(device) for point, values in job.watch.weights.items()} if job.watch else {}
    projections: dict[HookPoint, list[Tensor]] = {point: [] for point in weights}

    def select_tokens(_: Tensor, logits: Tensor) -> Tensor:
        """Leave one token in each row for greedy search to find."""
        all_logits = torch.cat([logits, contrast.compute_logits(selected)]) if contrast else logits
        selected.append(selector(all_logits)[: len(logits)])
        if job.on_token:
            job.emit_token(selected[-1].tolist())
        return torch.full_like(logits, -torch.inf).scatter_(-1, selected[-1][:, None], 0.0)

    def record_projection(point: HookPoint, hidden: Tensor) -> None:
        if len(projections[point]) < len(selected):  # a looped block is read once
            projections[point].append(project_last_tokens(hidden, weights[point]))
        if all(len(steps) == job.options.max_new_tokens for steps in projections.values()):
            raise _LastTokenScored

    changes = _plan_row_changes([request for request, _ in rows])
    with (
        apply_changes(model, changes, _build_positions([request for request, _ in rows], job)),
        detect_overflow(model),
        Hooks(model) as hooks,
        suppress(_LastTokenScored),
    ):
        for point in weights:
            add_point_hook(hooks, point, record_projection)
        model.generate(  # type: ignore[operator]
            **_build_arguments(model, [prompt for _, prompt in rows], job),
            logits_processor=LogitsProcessorList([select_tokens]),
        )
    ids = torch.stack(selected, 1).tolist()
    tables = [torch.stack(steps, 1).cpu() for steps in projections.values() if steps]
    scores = torch.cat(tables, 2).flatten(1).tolist() if tables else [[]] * len(ids)
    return [job.build_completion(ids[indices[0]], scores[indices[0]]) for _, indices, _ in assignments]


def _build_positions(rows: Sequence[Request], job: DecodingJob) -> Positions:
    """Return the positions of the options, or else the rows' masks, padded on the left like the prompts."""
    if not (masks := [row.mask for row in rows if row.mask is not None]):
        return Positions(job.options.positions)
    width = max(map(len, masks))
    return Positions([[False] * (width - len(mask)) + list(mask) for mask in masks])


def _plan_row_changes(rows: Sequence[Request]) -> Changes:
    """Give each distinct list of edits a strength per row, which is 0 in the rows of other lists."""
    return plan_changes(
        replace(edit, strength=[strength * row.strength * (tuple(row.edits) == edits) for row in rows])
        for edits in dict.fromkeys(tuple(row.edits) for row in rows)
        for edit in edits
        for strength in validate_strengths(edit.strength)
    )


def _build_arguments(model: Model, prompts: Sequence[Sequence[int]], job: DecodingJob) -> dict[str, Any]:
    """Pad the prompts without the tokenizer, and override all of the checkpoint's generation settings."""
    pad_id, width = min(job.stop_ids, default=0), max(map(len, prompts))
    ids = [[pad_id] * (width - len(prompt)) + list(prompt) for prompt in prompts]
    mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]
    input_ids, attention_mask = copy_indices_to_device([ids, mask], structure.get_input_device(model))
    stored = model.generation_config.to_diff_dict().keys() - {"transformers_version", "bos_token_id"}
    return {name: None for name in stored if not name.startswith("_")} | {
        "input_ids": input_ids,
        "attention_mask": attention_mask,
        "max_new_tokens": job.step_count,
        "pad_token_id": pad_id,
        "eos_token_id": sorted(job.stop_ids) or None,
        "do_sample": False,
        "num_beams": 1,
        "num_return_sequences": 1,
        "use_cache": True,
    }


class _UnbatchedRow:
    """The contrast prompt of a model that cannot batch prompts of different lengths, with its own cache."""

    def __init__(self, model: Model, prompt: Sequence[int]) -> None:
        self._model, self._prompt = model, copy_indices_to_device(prompt, structure.get_input_device(model))
        self._state: dict[str, Any] = {}

    def compute_logits(self, selected: Sequence[Tensor]) -> Tensor:
        """Return the logits [1, V] after the tokens in `selected`, of which only the last is new."""
        ids = selected[-1] if self._state else torch.cat([self._prompt, *selected])
        output = self._model(input_ids=ids[None], use_cache=True, **self._state)
        names = output.keys() & {"cache", "past_key_values", "cache_params", "state"}
        self._state = {name: output[name] for name in names}
        return output.logits[:, -1].float()
