"""KL divergence and likelihood of next-token predictions, under many steering settings at once."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import batched
from typing import Any

import torch
from torch import Tensor

from steer_kernels.batching.cached_forward import CachedForwardPass, find_cacheable_layers
from steer_kernels.batching.passes import Batch, run_batches
from steer_kernels.batching.planning import plan_batches
from steer_kernels.batching.sparse_attention import skip_masked_keys
from steer_kernels.models import structure
from steer_kernels.models.types import Model
from steer_kernels.report.progress import create_progress_bar
from steer_kernels.steering.edits import Add, plan_changes
from steer_kernels.steering.overflow import detect_overflow
from steer_kernels.steering.steer import apply_changes
from steer_kernels.values.vector import FINAL, SteeringVector

_MIN_LOG_PROBABILITY = -1e6

type TokenReducer = Callable[[Tensor], Tensor]
"""Maps log-probabilities [T, V], which it may overwrite, to the values [T, ...] of each token."""


def compute_log_probabilities(logits: Tensor) -> Tensor:
    """Return fp32 log-probabilities, clamped to a finite minimum so that a masked token adds 0 to a KL.

    fp32 `logits` are overwritten unless they require a gradient: on a CPU, allocation dominates the cost.
    """
    logits = logits.float()
    if logits.requires_grad:
        return logits.log_softmax(-1).clamp_min(_MIN_LOG_PROBABILITY)
    return torch.log_softmax(logits, -1, out=logits).clamp_min_(_MIN_LOG_PROBABILITY)


def gather_log_likelihoods(log_probabilities: Tensor, targets: Tensor) -> Tensor:
    """Return the log-likelihood [T] of the token ids `targets` [T] under `log_probabilities` [T, V]."""
    return log_probabilities.gather(1, targets[:, None])[:, 0]


def build_kl_function(reference: Tensor) -> TokenReducer:
    """Return a function from log-probabilities [T, V], which it overwrites, to KL(reference || them) [T].

    `reference` holds log-probabilities [T, V], and is exponentiated once for all calls.
    """
    probabilities = reference.exp()
    return lambda log_probabilities: -log_probabilities.sub_(reference).mul_(probabilities).sum(-1)


@dataclass(frozen=True, eq=False)
class TokenMetric[Result]:
    """A function of per-sequence sums over the predictions at `spans` of the sequences `ids`.

    `build_reducer` takes the indices of a batch's sequences and their unsteered log-probabilities.
    `compute_result` takes the unsteered sums and the steered sums.
    """

    description: str
    ids: Sequence[list[int]]
    spans: Sequence[range]
    build_reducer: Callable[[Sequence[int], Tensor], TokenReducer]
    compute_result: Callable[[Tensor, Tensor], Result]


class TokenMetricEvaluator[Key: Hashable]:
    """Evaluates token metrics under each of `vectors`. Use it inside `inference_context`.

    The unsteered pass of a metric is kept between calls, if its texts fit the limits of one pass.
    """

    def __init__(self, model: Model, vectors: Mapping[Key, SteeringVector]) -> None:
        self._model, self._vectors = model, vectors
        first_layers = set(map(self._get_first_layer, vectors)) - {-1}
        self._cached_layers = find_cacheable_layers(model, sorted(first_layers))
        self._prepared: dict[Hashable, tuple[CachedForwardPass, TokenReducer, Tensor]] = {}

    def evaluate_metric[Result](
        self, metric: TokenMetric[Result], strengths: Mapping[Key, Sequence[float]]
    ) -> dict[tuple[Key, float], Result]:
        """Return the result of each key at each of its strengths, which run as rows of one batch."""
        settings = [(key, strength) for key in strengths for strength in strengths[key] if strength]
        sums: dict[int, Tensor] = {}
        max_scored, max_tokens = get_token_limits(self._model)
        is_small = sum(map(len, metric.spans)) <= max_scored and sum(map(len, metric.ids)) <= max_tokens

        def evaluate_batch(batch: Batch) -> None:
            cache_key = metric, *batch.members
            prepared = self._prepared.get(cache_key) or self._run_unsteered(metric, batch)
            if is_small:
                self._prepared[cache_key] = prepared
            forward_pass, reduce, baseline = prepared
            values = [baseline]
            copy_count = max(
                min(max_scored // max(len(baseline), 1), max_tokens // math.prod(batch.shape)), 1
            )
            for key in strengths:
                for rows in batched(filter(None, strengths[key]), copy_count):
                    with apply_changes(self._model, plan_changes([Add(self._vectors[key])], rows)):
                        logits = forward_pass.compute_logits(len(rows), after=self._get_first_layer(key))
                    values += [reduce(compute_log_probabilities(row)) for row in logits]
                    bar.update(len(rows) * len(batch.members))
            by_member = torch.stack(values, 1).cpu().split([len(metric.spans[m]) for m in batch.members])
            sums.update(zip(batch.members, (part.double().sum(0) for part in by_member), strict=True))

        batches = plan_batches(self._model, metric.ids, token_budget=min(max_scored, max_tokens))
        with create_progress_bar(len(settings) * len(metric.ids), metric.description, " texts") as bar:
            run_batches(batches, evaluate_batch, None)
        unsteered, *steered = torch.stack([sums[member] for member in sorted(sums)], 1)
        steered_sums = dict(zip(settings, steered, strict=True))
        return {
            (key, strength): metric.compute_result(unsteered, steered_sums.get((key, strength), unsteered))
            for key in strengths
            for strength in strengths[key]
        }

    def _run_unsteered(
        self, metric: TokenMetric[Any], batch: Batch
    ) -> tuple[CachedForwardPass, TokenReducer, Tensor]:
        """Return the pass with its lower blocks cached, the batch's reducer, and its unsteered values."""
        forward_pass = CachedForwardPass(self._model, batch, metric.spans)
        with detect_overflow(self._model):
            log_probabilities = compute_log_probabilities(forward_pass.record_outputs(self._cached_layers))
        reduce = metric.build_reducer(batch.members, log_probabilities)
        return forward_pass, reduce, reduce(log_probabilities.clone())

    def _get_first_layer(self, key: Key) -> int:
        """Return the last block inside which the vector changes nothing, which can be -1."""
        layer, site = self._vectors[key].layers[0], self._vectors[key].site
        return len(structure.get_blocks(self._model)) - 1 if layer == FINAL else layer - (site != "residual")


def get_token_limits(model: Model) -> tuple[int, int]:
    """Return the maximum numbers of scored tokens and of input tokens in one pass."""
    # Logits dominate the memory of a pass: 256 MB of them at a time on a CPU, 1 GB on a GPU.
    max_logits = 2**26 if structure.get_input_device(model).type == "cpu" else 2**28
    sizes = structure.get_vocabulary_size(model), 16 * structure.get_hidden_size(model)
    return max(max_logits // sizes[0], 1), max(max_logits // sizes[1], 1)


def predict_unsteered(model: Model, ids: Sequence[list[int]], spans: Sequence[range]) -> Tensor:
    """Return the log-probabilities [T, V] at `spans`, in the order of `ids`."""
    predictions: dict[int, Tensor] = {}

    def predict_batch(batch: Batch) -> None:
        rows = compute_log_probabilities(CachedForwardPass(model, batch, spans).record_outputs())
        predictions.update(
            zip(batch.members, rows.split([len(spans[m]) for m in batch.members]), strict=True)
        )

    with detect_overflow(model):
        batches = plan_batches(model, ids)
        with skip_masked_keys(model):
            run_batches(batches, predict_batch, None)
    return torch.cat([predictions[member] for member in range(len(ids))])
