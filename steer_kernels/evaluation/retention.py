"""How much of the unsteered model's answers a vector retains: their length, facts and topic."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import batched, compress, cycle
from statistics import fmean, median
from typing import cast

from steer_kernels.datasets.examples import load_judged_facts
from steer_kernels.elicitation.answer_generation import AnswerGenerator
from steer_kernels.evaluation.answer_metrics import Answer, AnswerMetrics
from steer_kernels.evaluation.answer_scoring import AnswerScorer
from steer_kernels.evaluation.strength_search import StrengthSearch
from steer_kernels.generation.requests import Request
from steer_kernels.models.types import Model, Tokenizer
from steer_kernels.text.decoding import AnswerDecoder
from steer_kernels.values.encoding import Encoding
from steer_kernels.values.vector import SteeringVector

_MIN_LENGTH = 0.7
_MIN_FACTS = 0.85  # any change to the answers flips one or two of the least certain facts
_MIN_BREVITY_FACTS = 0.75  # the unsteered model names some facts only after its first sentence
_MAX_TOPIC_DECREASE = 0.25  # in the fraction of answers, below the unsteered model's
_MIN_KNOWN_FACTS = 4
_FACT_TOKENS = 40
_EPSILON = 1e-9

type Setting = tuple[SteeringVector, float]
"""A vector and its strength."""


@dataclass(frozen=True)
class RetentionMetrics(AnswerMetrics):
    """The answer metrics, and the following.

    Attributes:
        length: The median length of the answers in characters, relative to the unsteered model's.
        facts: The fraction of bundled questions that are still answered correctly, among those that the
            unsteered model answers correctly. None if there are fewer than four.
    """

    length: float
    facts: float | None


class RetentionEvaluator:
    """Measures settings against the unsteered model. A fact counts if the start of the answer names it."""

    def __init__(self, model: Model, tokenizer: Tokenizer, encoding: Encoding, max_new_tokens: int) -> None:
        self._facts, self._decoder = load_judged_facts(), AnswerDecoder(tokenizer)
        prompts, token_count = [row.prompt for row in self._facts], min(max_new_tokens, _FACT_TOKENS)
        self._generator = AnswerGenerator(model, tokenizer, prompts, encoding, token_count)

    def measure_answers(
        self, settings: Sequence[Setting], answers: Sequence[Sequence[Answer]], baseline: Sequence[Answer]
    ) -> list[RetentionMetrics]:
        """Return the metrics of each setting's `answers`. `baseline` are the unsteered answers."""
        baseline_length, *lengths = (
            median(len(a.text) for a in group) or 1 for group in (baseline, *answers)
        )
        return [
            RetentionMetrics(
                **vars(AnswerMetrics.from_answers(group)), length=length / baseline_length, facts=facts
            )
            for group, length, facts in zip(answers, lengths, self._measure_facts(settings), strict=True)
        ]

    def _measure_facts(self, settings: Sequence[Setting]) -> list[float | None]:
        """Return `facts` under each setting, from one generation call."""
        if (known_count := sum(self._is_known)) < _MIN_KNOWN_FACTS:
            return [None] * len(settings)
        steered = [setting for setting in settings if setting[1]]
        requests = [request for setting in steered for request in self._generator.build_requests(*setting)]
        verdicts = self._check_facts(requests, self._is_known * len(steered)) if steered else []
        fractions = map(fmean, batched(verdicts, known_count))
        return [next(fractions) if strength else 1.0 for _, strength in settings]

    @cached_property
    def _is_known(self) -> list[bool]:
        return self._check_facts(list(map(Request, self._generator.prompt_ids)), [True] * len(self._facts))

    def _check_facts(self, requests: Sequence[Request], mask: Sequence[bool]) -> list[bool]:
        """Return whether each masked answer names its fact. `requests` cycle through the questions."""
        rows = list(compress(zip(requests, cycle(row.fact.casefold() for row in self._facts)), mask))

        def has_fact(prompt_ids: Sequence[int], fact: str, new_ids: list[int]) -> bool:
            return fact in self._decoder.split_answer(prompt_ids, new_ids).final.casefold()

        requests = [replace(r, is_sufficient=partial(has_fact, r.ids, fact)) for r, fact in rows]
        answers = self._generator.generate_answers(requests, require_final=False)
        return [fact in answer.casefold() for (_, fact), answer in zip(rows, answers, strict=True)]


class RetentionSearch(StrengthSearch[SteeringVector]):
    """A search that also rejects lost facts, length and topic."""

    # Below the trained strength the trait fades faster than the model's own verdicts show.
    min_descent_gain = 0.4

    def __init__(self, scorer: AnswerScorer, evaluator: RetentionEvaluator, brevity_sign: int) -> None:
        """Answers may be short at the strengths whose sign is `brevity_sign`, which is 0 for none."""
        super().__init__(scorer.evaluate_settings)
        self._evaluator, self._brevity_sign = evaluator, brevity_sign

    def measure_answers(
        self, settings: Sequence[Setting], answers: Sequence[Sequence[Answer]], baseline: Sequence[Answer]
    ) -> list[RetentionMetrics]:
        return self._evaluator.measure_answers(settings, answers, baseline)

    def describe_loss(self, setting: Setting) -> str | None:
        """Return what the answers at `setting` lose against the unsteered model's, or None."""
        metrics, on_topic = cast(RetentionMetrics, self.metrics[setting]), self.baseline.on_topic
        is_brevity = self._brevity_sign * setting[1] > 0
        min_facts = _MIN_BREVITY_FACTS if is_brevity else _MIN_FACTS
        if metrics.facts is not None and metrics.facts < min_facts - _EPSILON:
            return f"it retains only {metrics.facts:.0%} of the unsteered model's facts"
        if metrics.length < _MIN_LENGTH and not is_brevity:
            return f"its answers have only {metrics.length:.0%} of the unsteered length"
        if metrics.on_topic < on_topic - _MAX_TOPIC_DECREASE - _EPSILON:
            return f"{metrics.on_topic:.0%} of its answers are on topic, against {on_topic:.0%} unsteered"
        return None

    def is_acceptable(self, setting: Setting) -> bool:
        return super().is_acceptable(setting) and not self.describe_loss(setting)

    def rank_setting(self, setting: Setting) -> tuple[bool, float, float]:
        """A tie in good answers goes to the smaller strength."""
        return self.is_acceptable(setting), self.metrics[setting].good, -setting[1]
