"""Token metrics: the effect of steering on held-out pairs, and its cost on neutral text."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from steer_kernels.batching.passes import copy_indices_to_device
from steer_kernels.batching.prefixes import count_common_prefix
from steer_kernels.datasets.examples import load_neutral_conversations
from steer_kernels.errors import InputError
from steer_kernels.evaluation.token_metrics import (
    TokenMetric,
    TokenReducer,
    build_kl_function,
    gather_log_likelihoods,
    predict_unsteered,
)
from steer_kernels.models.types import Model, Tokenizer
from steer_kernels.text.encoding import Encoded, EncodedTexts, encode_texts
from steer_kernels.values.encoding import Encoding
from steer_kernels.values.pairs import Text


class TokenizedPair(NamedTuple):
    """The token ids of a pair, and its 1-based number for error messages."""

    number: int
    positive: list[int]
    negative: list[int]


def select_tokenized_pairs(pairs: EncodedTexts, indices: Sequence[int]) -> list[TokenizedPair]:
    texts, count = pairs.texts, len(pairs.texts) // 2
    return [TokenizedPair(index + 1, texts[index].ids, texts[count + index].ids) for index in indices]


def build_answer_objective(pairs: Sequence[TokenizedPair]) -> TokenMetric[float]:
    """Return the metric of the mean gain in log p(positive) - log p(negative), in nats."""
    return build_preference_metric(pairs, lambda unsteered, steered: (steered - unsteered).mean().item())


def build_preference_metric[Result](
    pairs: Sequence[TokenizedPair], compute_result: Callable[[Tensor, Tensor], Result]
) -> TokenMetric[Result]:
    """`compute_result` takes each pair's log p(positive) - log p(negative), unsteered and steered.

    The sums start at the first token in which the sides differ. The first token of a text has no prediction.
    """
    starts = [max(count_common_prefix(pair.positive, pair.negative), 1) for pair in pairs] * 2
    ids = [pair.positive for pair in pairs] + [pair.negative for pair in pairs]
    if all(len(side) <= start for side, start in zip(ids, starts, strict=True)):
        raise InputError("the held-out pairs have no token to predict; give each pair a prompt")

    def compare_sides(unsteered: Tensor, steered: Tensor) -> Result:
        return compute_result(*(sums[: len(pairs)] - sums[len(pairs) :] for sums in (unsteered, steered)))

    def build_reducer(members: Sequence[int], baseline: Tensor) -> TokenReducer:
        targets = copy_indices_to_device([t for m in members for t in ids[m][starts[m] :]], baseline.device)
        return lambda log_probabilities: gather_log_likelihoods(log_probabilities, targets)

    spans = [range(start - 1, len(text) - 1) for text, start in zip(ids, starts, strict=True)]
    return TokenMetric(
        "Scoring pairs", [text[:-1] or text for text in ids], spans, build_reducer, compare_sides
    )


def build_instruction_objective(model: Model, pairs: Sequence[TokenizedPair]) -> TokenMetric[float]:
    """Return the metric of the fraction of KL(positive || negative) that steering the negative removes.

    The divergence is summed over the suffix that both sides share.
    """
    lengths = [count_common_prefix(pair.positive[::-1], pair.negative[::-1]) for pair in pairs]
    if 0 in lengths:
        raise InputError(
            f"the sides of pair {pairs[lengths.index(0)].number} do not end in the same tokens, "
            'which objective="instruction" compares; use objective="answer"'
        )

    def get_suffix_spans(sides: list[list[int]], members: Sequence[int]) -> list[range]:
        return [range(len(ids) - lengths[m], len(ids)) for ids, m in zip(sides, members, strict=True)]

    def build_reducer(members: Sequence[int], _: Tensor) -> TokenReducer:
        positives = [pairs[member].positive for member in members]
        return build_kl_function(predict_unsteered(model, positives, get_suffix_spans(positives, members)))

    def compute_fraction(unsteered: Tensor, steered: Tensor) -> float:
        if not unsteered.sum() > 0:
            raise InputError("both sides of the held-out pairs give equal predictions; use sides that differ")
        return 1 - (steered.sum() / unsteered.sum()).item()

    negatives = [pair.negative for pair in pairs]
    spans = get_suffix_spans(negatives, range(len(pairs)))
    return TokenMetric("Scoring pairs", negatives, spans, build_reducer, compute_fraction)


def encode_neutral_texts(
    model: Model, tokenizer: Tokenizer, encoding: Encoding, texts: Sequence[Text] | None = None
) -> list[Encoded]:
    """Encode `texts`, or else the bundled ones: as conversations if the pairs' `encoding` is templated."""
    if texts is None:
        texts = [chat if encoding.templated else chat[-1]["content"] for chat in load_neutral_conversations()]
    options = None if all(isinstance(text, str) for text in texts) else encoding.template_options
    try:
        encoded = encode_texts(tokenizer, texts, Encoding(template_options=options), answers=True)
        encoded.validate_context(model)
    except InputError as error:
        raise InputError(f"in the neutral text, {error}") from None
    return encoded.texts


def build_kl_metric(texts: Sequence[Encoded]) -> TokenMetric[float]:
    """Return the metric of KL(unsteered || steered) per token of plain texts and of last messages."""
    spans = [range(max(text.answer - 1, 0), len(text.ids)) for text in texts]

    def compute_mean(_: Tensor, steered: Tensor) -> float:
        return (steered.sum() / sum(map(len, spans))).clamp_min(0).item()  # rounding can make it negative

    ids = [text.ids for text in texts]
    return TokenMetric("Measuring KL", ids, spans, lambda _, rows: build_kl_function(rows), compute_mean)


def build_kl_and_perplexity_metric(texts: Sequence[Encoded]) -> TokenMetric[tuple[float, float]]:
    """Return the metric of `build_kl_metric` and the perplexity of the same tokens, from one pass."""
    kl_metric = build_kl_metric(texts)
    if not (target_count := sum(len(span) - 1 for span in kl_metric.spans)):
        raise InputError("neutral has no token to predict; give texts of at least two tokens")

    def build_reducer(members: Sequence[int], baseline: Tensor) -> TokenReducer:
        # The last position of a text has no target, which -1 marks.
        successors = [t for m in members for t in (*texts[m].ids[kl_metric.spans[m].start + 1 :], -1)]
        targets, compute_kl = copy_indices_to_device(successors, baseline.device), build_kl_function(baseline)

        def reduce(log_probabilities: Tensor) -> Tensor:
            likelihoods = gather_log_likelihoods(log_probabilities, targets.clamp_min(0)) * (targets >= 0)
            return torch.stack([compute_kl(log_probabilities), likelihoods], 1)

        return reduce

    def compute_result(unsteered: Tensor, steered: Tensor) -> tuple[float, float]:
        kl = kl_metric.compute_result(unsteered[:, 0], steered[:, 0])
        return kl, (-steered[:, 1].sum() / target_count).exp().item()

    return TokenMetric(kl_metric.description, kl_metric.ids, kl_metric.spans, build_reducer, compute_result)
