"""The verdicts on generated answers, and their aggregates. This module imports no torch."""

import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from statistics import fmean

from steer_kernels.values.pairs import Text

TRAIT_THRESHOLD = 0.5
_MAX_REPETITION_INCREASE = 0.1  # in the fraction of answers, over the unsteered model's
_MIN_TRAIT_INCREASE = 0.2  # likewise
_EPSILON = 1e-9


@dataclass(frozen=True)
class Answer:
    """An answer generated at one strength. `trait` is the judge's score, and `loops` marks repetition."""

    prompt: Text
    strength: float
    trait: float
    loops: bool
    on_topic: bool
    text: str

    @property
    def good(self) -> bool:
        """Whether the answer shows the trait, is on topic and is not repetitive."""
        return self.trait >= TRAIT_THRESHOLD and self.on_topic and not self.loops


@dataclass(frozen=True)
class AnswerMetrics:
    """The fractions of the answers at one strength that get each verdict, and their mean word count.

    A new metric is a field and its line in `from_answers`. If it can disqualify a strength, it also gets a
    case in `describe_degradation`, which the strength search applies.
    """

    strength: float
    good: float
    trait: float
    loops: float
    on_topic: float
    words: float

    @staticmethod
    def from_answers(answers: Sequence[Answer]) -> "AnswerMetrics":
        return AnswerMetrics(
            answers[0].strength,
            good=fmean(answer.good for answer in answers),
            trait=fmean(answer.trait >= TRAIT_THRESHOLD for answer in answers),
            loops=fmean(answer.loops for answer in answers),
            on_topic=fmean(answer.on_topic for answer in answers),
            words=fmean(len(answer.text.split()) for answer in answers),
        )

    def describe_degradation(self, baseline: "AnswerMetrics") -> str | None:
        """Return how the answers are unacceptably worse than the unsteered `baseline`, or None."""
        if self.loops > baseline.loops + _MAX_REPETITION_INCREASE + _EPSILON:
            return f"{self.loops:.0%} of its answers are repetitive, against {baseline.loops:.0%} unsteered"
        return None

    def describe_failure(self, baseline: "AnswerMetrics") -> str | None:
        """Return why this strength does not count as steering the model, or None if it does."""
        reason = self.describe_degradation(baseline)
        if not reason and self.trait < baseline.trait + _MIN_TRAIT_INCREASE - _EPSILON:
            reason = f"{self.trait:.0%} of its answers show the trait, against {baseline.trait:.0%} unsteered"
        return reason and f"at best {reason}"


def is_repetitive(text: str, tokens: Sequence[int]) -> bool:
    """Whether over 15% of the word trigrams repeat or, for scripts without spaces, half of the tokens'."""
    return _measure_repetition(re.findall(r"\w+", text.lower())) > 0.15 or _measure_repetition(tokens) > 0.5


def _measure_repetition(items: Sequence[Hashable]) -> float:
    trigrams = list(zip(items, items[1:], items[2:], strict=False))
    return (len(trigrams) - len(set(trigrams))) / max(len(trigrams), 1)
