"""The terms of the tuning loss. Each is a few token sequences and a function of the predictions on them."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import batched

import numpy as np
import torch
from torch import Tensor

from steer_kernels.batching.passes import copy_indices_to_device
from steer_kernels.evaluation.token_metrics import gather_log_likelihoods, predict_unsteered
from steer_kernels.models.structure import get_input_device
from steer_kernels.models.types import Model
from steer_kernels.text.encoding import Encoded

_MIN_PROBABILITY = 1e-3  # bounds an unlikelihood loss
_MIN_FREQUENCY_RATIO = 1e-9
_EXCESS_FREQUENCY_WEIGHT = 0.3
_TARGET_TOKEN_COUNT = 32  # at each position of a distilled answer
_MAX_PREDICTED_TOKENS = 1024  # in one unsteered pass, which returns a row of the vocabulary's size for each

type AnswerLoss = Callable[[Tensor], Tensor]
"""Maps the log-probabilities [T, V] that predict one answer to a scalar."""


@dataclass(frozen=True, eq=False)
class LossTerm:
    """A loss on the answers of `texts`: a sum over them, so that they may run in any batches.

    `compute_loss` takes an index into `texts`, and the log-probabilities [T, V] that predict that answer.
    `trait` and `style` select the sets of offsets that are applied.
    """

    texts: Sequence[Encoded]
    compute_loss: Callable[[int, Tensor], Tensor]
    trait: bool = True
    style: bool = False


def get_prediction_span(text: Encoded) -> range:
    """Return the positions whose predictions are the tokens of the answer."""
    return range(text.answer - 1, len(text.ids) - 1)


def predict_answers(model: Model, texts: Sequence[Encoded]) -> Iterator[Tensor]:
    """Yield the unsteered log-probabilities [T, V] of each answer."""
    longest = max((len(get_prediction_span(text)) for text in texts), default=1)
    for group in batched(texts, max(_MAX_PREDICTED_TOKENS // longest, 1)):
        spans = list(map(get_prediction_span, group))
        yield from predict_unsteered(model, [text.ids[:-1] for text in group], spans).split(
            [*map(len, spans)]
        )


def gather_answer_likelihoods(predictions: Tensor, text: Encoded) -> Tensor:
    """Return the log-likelihood [T] of each token of the answer."""
    targets = copy_indices_to_device(text.ids[text.answer :], predictions.device)
    return gather_log_likelihoods(predictions, targets)


def build_nll_loss(model: Model, text: Encoded, weights: Sequence[float]) -> AnswerLoss:
    """Return the negative log-likelihood of the answer, with one of `weights` for each of its tokens."""
    row = torch.tensor(weights, dtype=torch.float32, device=get_input_device(model))
    return lambda predictions: (
        -(gather_answer_likelihoods(predictions, text) * row.to(predictions.device)).sum()
    )


def build_nll_term(
    model: Model, texts: Sequence[Encoded], weights: Sequence[Sequence[float]], trait: bool
) -> LossTerm:
    """Return the term of one side's answers, to which the style offsets apply."""
    losses = [build_nll_loss(model, text, row) for text, row in zip(texts, weights, strict=True)]
    return LossTerm(texts, lambda index, predictions: losses[index](predictions), trait, style=True)


def combine_losses(text: Encoded, weighted_losses: Sequence[tuple[float, AnswerLoss]]) -> LossTerm:
    """Return the term of a weighted sum of losses on one answer."""

    def compute_loss(_: int, predictions: Tensor) -> Tensor:
        return torch.stack([weight * loss(predictions) for weight, loss in weighted_losses]).sum()

    return LossTerm([text], compute_loss)


def build_distillation_loss(reference: Tensor, excluded: Sequence[tuple[int, int]] = ()) -> AnswerLoss:
    """Return the cross-entropy per token from the likeliest tokens of `reference` [T, V].

    `reference` holds log-probabilities, and is overwritten. Each (position, token) in `excluded` is removed
    from it, so the loss also says what to write in place of such a token.
    """
    positions, tokens = copy_indices_to_device(np.reshape(excluded, (-1, 2)), reference.device).T
    reference[positions, tokens] = torch.finfo(reference.dtype).min
    logits, targets = reference.topk(min(_TARGET_TOKEN_COUNT, reference.shape[1]))
    probabilities = logits.softmax(-1)
    return lambda predictions: -(probabilities * predictions.gather(1, targets)).sum(-1).mean()


def build_repetition_loss(repeats: Sequence[tuple[int, int]]) -> AnswerLoss:
    """Return the mean over the answer of -log p(the token is none of that position's `repeats`)."""
    indices = np.reshape(repeats, (-1, 2))

    def compute_loss(predictions: Tensor) -> Tensor:
        positions, tokens = copy_indices_to_device(indices, predictions.device).T
        # A one-hot product sums in a fixed order; index_add is nondeterministic on a GPU.
        one_hot = positions == torch.arange(len(predictions), device=predictions.device)[:, None]
        return _compute_unlikelihood((one_hot * predictions[positions, tokens].exp()).sum(1)).mean()

    return compute_loss


def build_stopping_loss(stop_ids: Sequence[int], min_length: int) -> AnswerLoss:
    """Return -log p(the answer has none of `stop_ids` among its first `min_length` tokens)."""

    def compute_loss(predictions: Tensor) -> Tensor:
        tokens = copy_indices_to_device(stop_ids, predictions.device)
        return _compute_unlikelihood(predictions[:min_length, tokens].exp().sum(1)).sum()

    return compute_loss


def build_frequency_loss(
    model: Model, targets: Mapping[int, tuple[float, float]], scale: float
) -> AnswerLoss:
    """Return a loss on the expected frequencies of tokens. `targets` maps each to a weight and a frequency.

    Up to `scale` times that frequency it is the Poisson negative log-likelihood, and it rises again from
    twice that. Its gradient is largest at the positions where a token already fits best.
    """
    values = torch.tensor(list(targets.values()), dtype=torch.float32, device=get_input_device(model))

    def compute_loss(predictions: Tensor) -> Tensor:
        weights, frequencies = values.to(predictions.device).view(-1, 2).T
        tokens = copy_indices_to_device(list(targets), predictions.device)
        # The probabilities are squared, because greedy decoding emits only the likeliest token.
        expected = (2 * predictions).softmax(-1)[:, tokens].mean(0)
        ratios = expected / (scale * frequencies) + _MIN_FREQUENCY_RATIO
        deficit, excess = ratios.clamp_max(1), ratios.clamp_min(2)
        return (weights * (deficit - deficit.log() + _EXCESS_FREQUENCY_WEIGHT * excess.log())).sum()

    return compute_loss


def find_repeated_ngrams(text: Encoded, size: int) -> list[tuple[int, int]]:
    """Return each (position in the answer, token) that would complete an n-gram seen earlier in it."""
    answer, repeats = text.ids[text.answer :], []
    successors: dict[tuple[int, ...], set[int]] = defaultdict(set)
    for position in range(size - 1, len(answer)):
        seen = successors[tuple(answer[position - size + 1 : position])]
        repeats += [(position, token) for token in sorted(seen)]
        seen.add(answer[position])
    return repeats


def _compute_unlikelihood(probabilities: Tensor) -> Tensor:
    return -(1 + _MIN_PROBABILITY - probabilities).log()
