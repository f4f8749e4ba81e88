"""Token selection on the device: greedy, sampled and guided. Nothing here reads a value on the host."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from steer_kernels.batching.passes import copy_indices_to_device
from steer_kernels.generation.options import DecodingOptions
from steer_kernels.generation.requests import DecodingJob, Request
from steer_kernels.models.types import Model
from steer_kernels.steering.changes import PerDeviceTensor

_MIN_PROBABILITY_RATIO = 0.03  # guidance selects no token that is less likely, relative to the likeliest


def create_seeds(model: Model, count: int, seed: int | None) -> list[int]:
    """Return a seed per prompt. Without `seed`, they come from torch's global generator.

    All ranks of a tensor-parallel model get the first rank's seeds, because they compute one text together.
    """
    generator = None if seed is None else torch.Generator().manual_seed(seed)
    seeds = torch.randint(2**62, (count,), generator=generator, device="cpu")
    if (mesh := getattr(model, "_device_mesh", None)) is not None:
        seeds = seeds.to(mesh.device_type)
        for dimension, name in enumerate(mesh.mesh_dim_names or [None]):
            if name != "fsdp":  # data-parallel ranks have prompts of their own
                torch.distributed.broadcast(seeds, group=mesh.get_group(dimension), group_src=0)
    return seeds.tolist()


def draw_uniforms(request: Request, job: DecodingJob) -> Tensor:
    """Return the request's random number for each step, in (0, 1], so that probability 0 is never reached."""
    step_count = job.step_count if job.options.temperature else 0
    return 1 - torch.rand(step_count, generator=torch.Generator().manual_seed(request.seed), device="cpu")


class Assignment(NamedTuple):
    """A request, its rows of the logits (the contrast row second), and its unused random numbers."""

    request: Request
    rows: Sequence[int]
    uniforms: Tensor


class TokenSelector:
    """Selects a token for each of `row_count` rows of logits, for up to `step_count` consecutive steps."""

    def __init__(
        self, options: DecodingOptions, assignments: Sequence[Assignment], row_count: int, step_count: int
    ) -> None:
        self._options, self._step = options, 0
        guided = [assignment for assignment in assignments if len(assignment.rows) == 2]
        self._guidance = _Guidance(guided) if guided else None
        if options.temperature:
            uniforms = torch.ones(step_count, row_count, 1, device="cpu")
            for _, rows, values in assignments:
                uniforms[: len(values), rows[0], 0] = values[:step_count]
            self._uniforms = PerDeviceTensor(uniforms)

    def __call__(self, logits: Tensor) -> Tensor:
        """Map logits [rows, V] to token IDs [rows]."""
        if self._guidance:
            logits = self._guidance.adjust_logits(logits)
        tokens = self._sample_tokens(logits.float()) if self._options.temperature else logits.argmax(-1)
        return self._guidance.copy_to_contrast_rows(tokens) if self._guidance else tokens

    def _sample_tokens(self, logits: Tensor) -> Tensor:
        from transformers import TopPLogitsWarper

        temperature = max(self._options.temperature, torch.finfo(torch.float32).tiny)
        scaled = (logits - logits.amax(-1, keepdim=True)) / temperature
        if self._options.top_p < 1:
            scaled = TopPLogitsWarper(self._options.top_p)(None, scaled)
        cumulative = scaled.exp().cumsum(-1)
        targets = self._uniforms.get_copy(logits.device)[self._step] * cumulative[:, -1:]
        self._step += 1
        return torch.searchsorted(cumulative, targets)[:, 0].clamp_max(logits.shape[-1] - 1)


class _Guidance:
    """Classifier-free guidance, for the requests that have a contrast prompt."""

    def __init__(self, assignments: Sequence[Assignment]) -> None:
        requests, host = [assignment.request for assignment in assignments], torch.device("cpu")
        own_tokens = [
            (index, token)
            for index, request in enumerate(requests)
            for token in set(request.ids).difference(request.prompts[1])
        ]
        self._rows, self._own_tokens = (
            PerDeviceTensor(copy_indices_to_device(pairs, host).view(-1, 2).T.contiguous())
            for pairs in ([assignment.rows for assignment in assignments], own_tokens)
        )
        self._weights = PerDeviceTensor(torch.tensor([[float(r.guidance)] for r in requests], device=host))

    def adjust_logits(self, logits: Tensor) -> Tensor:
        rows = self._rows.get_copy(logits.device)
        positive, contrast = logits[rows].float().log_softmax(-1)
        shift = self._weights.get_copy(logits.device) * (positive - contrast)
        # Tokens that occur only in the instruction are not promoted, or the model would repeat it.
        own_tokens = tuple(self._own_tokens.get_copy(logits.device))
        shift[own_tokens] = shift[own_tokens].clamp_max(0)
        unlikely = positive < positive.amax(-1, keepdim=True) + math.log(_MIN_PROBABILITY_RATIO)
        return logits.float().index_copy(0, rows[0], (positive + shift).masked_fill(unlikely, -math.inf))

    def copy_to_contrast_rows(self, tokens: Tensor) -> Tensor:
        rows, contrast_rows = self._rows.get_copy(tokens.device)
        return tokens.index_copy(0, contrast_rows, tokens[rows])
