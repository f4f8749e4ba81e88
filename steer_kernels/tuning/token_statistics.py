"""Which tokens carry the trait in the positive answers, and which carry the fact in a factual answer."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from heapq import nlargest
from itertools import pairwise
from statistics import fmean

from steer_kernels.models.types import Model, Tokenizer
from steer_kernels.text.encoding import Encoded
from steer_kernels.tuning.loss_terms import gather_answer_likelihoods, predict_answers

_MIN_TOKEN_WEIGHT = 0.15
_MAX_FACT_TOKEN_COUNT = 2  # of the answers that contain it
_CONTINUATION_WEIGHT = 0.25
_MAX_TRAIT_TOKENS = 48
_COUNT_DISCOUNT = 0.7  # so that a token that occurs once is weak evidence
_MIN_LOG_RATIO = 1.5
_DEFAULT_SURPRISAL, _MAX_SURPRISAL = 2.0, 10.0  # in nats


class TokenWeights:
    """Weighs a positive's token by how many more positives than negatives contain it."""

    def __init__(
        self, tokenizer: Tokenizer, positives: Sequence[Encoded], negatives: Sequence[Encoded]
    ) -> None:
        # A word's token at the start of an answer lacks the leading space.
        self._decode_token = cache(lambda token: str(tokenizer.decode([token])).strip())
        self._positive_counts, self._negative_counts = (
            Counter(word for text in side for word in set(self._list_words(text)))
            for side in (positives, negatives)
        )

    def weigh_answer(self, text: Encoded) -> list[float]:
        """Return a weight for each token of the answer. They sum to 1."""
        ratios = (
            (self._positive_counts[w] + 1) / (self._negative_counts[w] + 1) for w in self._list_words(text)
        )
        weights = [_MIN_TOKEN_WEIGHT + max(math.log(ratio), 0) for ratio in ratios]
        total = sum(weights)
        return [weight / total for weight in weights]

    def _list_words(self, text: Encoded) -> list[str]:
        return list(map(self._decode_token, text.ids[text.answer :]))


def weigh_uniformly(text: Encoded) -> list[float]:
    """Return an equal weight for each token of the answer. They sum to 1."""
    length = len(text.ids) - text.answer
    return [1 / length] * length


def weigh_fact_tokens(answers: Sequence[Encoded]) -> list[list[float]]:
    """Return a weight for each token of each factual answer. An answer's weights sum to 1, or all are 0.

    A token belongs to the fact if the prompt lacks it and few other answers have it. One that continues
    such a token weighs less, because the first decides the rest.
    """
    counts = Counter(token for text in answers for token in set(text.ids[text.answer :]))

    def weigh_answer(text: Encoded) -> list[float]:
        prompt, answer = text.ids[: text.answer], text.ids[text.answer :]
        is_fact = [counts[token] <= _MAX_FACT_TOKEN_COUNT and token not in prompt for token in answer]
        weights = [this * (_CONTINUATION_WEIGHT if last else 1) for last, this in pairwise([False, *is_fact])]
        return [weight / (sum(weights) or 1) for weight in weights]

    return list(map(weigh_answer, answers))


def measure_surprisals(model: Model, texts: Sequence[Encoded]) -> dict[int, float]:
    """Return the mean negative log-likelihood of the answers' tokens under the unsteered model, by ID."""
    by_token = defaultdict(list)
    for text, predictions in zip(texts, predict_answers(model, texts), strict=True):
        likelihoods = gather_answer_likelihoods(predictions, text).tolist()
        for token, likelihood in zip(text.ids[text.answer :], likelihoods, strict=True):
            by_token[token].append(min(-likelihood, _MAX_SURPRISAL))
    return {token: fmean(values) for token, values in by_token.items()}


def find_trait_tokens(
    positives: Iterable[Sequence[int]], others: Iterable[Sequence[int]], surprisals: Mapping[int, float]
) -> dict[int, tuple[float, float]]:
    """Return the tokens that are far more frequent in `positives` than in `others`. There may be none.

    Each maps to its weight and to its frequency in `positives`. The weights sum to 1. They grow with the
    squared surprisal, so that a predictable token, such as "am" after "I", counts for little.
    """
    counts, other_counts = (Counter(token for ids in side for token in ids) for side in (positives, others))
    total, other_total = counts.total(), max(other_counts.total(), 1)

    def compute_evidence(token: int) -> float:
        ratio = (counts[token] - _COUNT_DISCOUNT) / total / ((other_counts[token] + 0.5) / other_total)
        return (
            counts[token]
            * (math.log(ratio) - _MIN_LOG_RATIO)
            * surprisals.get(token, _DEFAULT_SURPRISAL) ** 2
        )

    tokens = [t for t in nlargest(_MAX_TRAIT_TOKENS, counts, compute_evidence) if compute_evidence(t) > 0]
    total_evidence = sum(map(compute_evidence, tokens))
    return {token: (compute_evidence(token) / total_evidence, counts[token] / total) for token in tokens}
