"""The KL and perplexity of variants of a model, such as a baked one, relative to a reference variant."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from steer_kernels.batching.passes import copy_indices_to_device
from steer_kernels.evaluation.token_metrics import (
    build_kl_function,
    compute_log_probabilities,
    gather_log_likelihoods,
)
from steer_kernels.models import structure
from steer_kernels.models.hooks import Hooks
from steer_kernels.models.types import Model
from steer_kernels.report.progress import create_progress_bar


class ScoredRow(NamedTuple):
    """Token ids, of which those after index `start` are scored."""

    ids: list[int]
    start: int


class ModelVariant(NamedTuple):
    """A model, and a context manager that attaches its hooks."""

    model: Model
    attach_hooks: Callable[[], AbstractContextManager[None]] = nullcontext

    def predict_row(self, row: ScoredRow) -> Tensor:
        """Return the log-probabilities [T, V] of the scored tokens, on the model's device."""
        with self.attach_hooks():
            ids = copy_indices_to_device([row.ids[:-1]], structure.get_input_device(self.model))
            return compute_log_probabilities(
                self.model(input_ids=ids, use_cache=False).logits[0, row.start :]
            )


class ModelDistance(NamedTuple):
    """The mean KL from the reference to a variant, and the variant's own perplexity."""

    kl: float
    perplexity: float
    token_count: int


def measure_distances(
    reference: ModelVariant, variants: Sequence[ModelVariant], rows: Sequence[ScoredRow]
) -> list[ModelDistance]:
    """Return the distance from `reference` to each of `variants` on `rows`."""
    totals, token_count = torch.zeros(len(variants), 2, dtype=torch.float64), 0
    with create_progress_bar(len(rows), "Checking", " texts") as bar:
        for row in rows:
            expected = reference.predict_row(row)
            compute_kl = build_kl_function(expected)
            targets = copy_indices_to_device(row.ids[row.start + 1 :], expected.device)
            for total, variant in zip(totals, variants, strict=True):
                predicted = variant.predict_row(row).to(expected.device)
                nll = -gather_log_likelihoods(predicted, targets).sum()
                total += torch.stack([compute_kl(predicted).sum(), nll]).cpu()
            token_count += len(targets)
            bar.update()
    means = totals / token_count
    return [ModelDistance(max(kl.item(), 0.0), nll.exp().item(), token_count) for kl, nll in means]


def is_within_tolerance(
    kl: float, baseline_kl: float, tolerance: float, reference: ModelVariant, rows: Sequence[ScoredRow]
) -> bool:
    """Return whether `kl` is at most `tolerance * baseline_kl`, plus the KL that rounding noise explains.

    The noise is measured by scaling the embeddings by one ulp, and counts up to half of `baseline_kl`.
    """
    if kl <= tolerance * baseline_kl or (tolerance == math.inf and math.isfinite(kl)):
        return True
    if not kl < baseline_kl / 2:
        return False

    @contextmanager
    def perturb_embeddings() -> Iterator[None]:
        scale = 1 + torch.finfo(structure.get_compute_dtype(reference.model)).eps
        with reference.attach_hooks(), Hooks(reference.model) as hooks:
            hooks.add_post_hook(reference.model.get_input_embeddings(), lambda output: output * scale)
            yield

    (noise,) = measure_distances(reference, [ModelVariant(reference.model, perturb_embeddings)], rows)
    return kl <= tolerance * baseline_kl + 2 * noise.kl
