"""Measure a vector's effect at each strength: on generated answers, held-out pairs and neutral text."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import TYPE_CHECKING, Any

from torch import Tensor

from steer_kernels.datasets.examples import load_bundled_prompts
from steer_kernels.datasets.pairs import load_pairs
from steer_kernels.elicitation.answer_pairs import encode_answers, resolve_objective
from steer_kernels.errors import InputError
from steer_kernels.evaluation import objectives
from steer_kernels.evaluation.answer_metrics import Answer
from steer_kernels.evaluation.answer_scoring import AnswerScorer
from steer_kernels.evaluation.holdout import (
    find_unseen_pairs,
    select_judged_prompts,
    select_pairs,
)
from steer_kernels.evaluation.options import AssessOptions, Judge
from steer_kernels.evaluation.plot import plot_effects
from steer_kernels.evaluation.refit import refit_vector
from steer_kernels.evaluation.retention import RetentionEvaluator, RetentionMetrics
from steer_kernels.evaluation.token_metrics import TokenMetricEvaluator
from steer_kernels.models.hooks import inference_context
from steer_kernels.models.types import Model, Tokenizer
from steer_kernels.options import accepts_options
from steer_kernels.report.tables import Table
from steer_kernels.steering.steer import resolve_edits
from steer_kernels.values.encoding import Encoding
from steer_kernels.values.vector import SteeringVector

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class Effect(RetentionMetrics):
    """A row of `Assessment.effects`: the answer metrics at one strength, and the following.

    Attributes:
        probability: The mean probability of the positive answer, given one of a pair's two answers.
            It and `wrong_way` are None if the vector was trained on every pair and cannot be refitted.
        wrong_way: The fraction of the pairs in which that probability moves against the strength's sign.
        kl: KL(unsteered || steered) on the neutral text, in nats per token.
        perplexity: The perplexity of the neutral text.
    """

    probability: float | None
    wrong_way: float | None
    kl: float
    perplexity: float


@dataclass(frozen=True, repr=False)
class Assessment:
    """The result of `assess`.

    Attributes:
        effects: A row for each strength.
        answers: Every judged answer, ordered by prompt and then by strength.
        trait: The name of the trait.
    """

    effects: Table[Effect]
    answers: Table[Answer]
    trait: str | None

    def plot(self) -> "Figure":
        """Plot the effects against the strength.

        Returns:
            A matplotlib figure with a panel each for answers, pairs and neutral text.

        Raises:
            InputError: matplotlib is not installed.

        Example:
            ```python
            sk.assess(model, tokenizer, pairs, vector).plot().savefig("effects.png")
            ```
        """
        return plot_effects(self.effects, self.trait)

    def __repr__(self) -> str:
        return f"{self.effects!r}\n\n{self.answers[: len(self.effects)]!r}"

    def _repr_html_(self) -> str:
        return self.effects._repr_html_() + self.answers[: len(self.effects)]._repr_html_()


@accepts_options(AssessOptions)
def assess(
    model: Model,
    tokenizer: Tokenizer,
    pairs: Any,
    vector: SteeringVector,
    strengths: Sequence[float] = AssessOptions.strengths,
    prompts: Any = None,
    judge: Judge | None = None,
    **keywords: Any,
) -> Assessment:
    """Steer at each strength, and measure the effect on generated answers, pairs and neutral text.

    Args:
        model: A causal language model.
        tokenizer: Its tokenizer.
        pairs: Anything that `load_pairs` reads. They define the trait. Those that the vector was not
            trained on are scored; if there are none, its recipe is refitted without a fifth of them.
        vector: The vector to assess.

    Returns:
        A row of metrics for each strength, and every judged answer.

    Raises:
        InputError: An option is invalid, the vector does not fit the model, or a text exceeds the context.

    Example:
        ```python
        print(sk.assess(model, tokenizer, pairs, vector, strengths=[-1, 0, 1]))
        ```
    """
    options = AssessOptions(strengths=strengths, prompts=prompts, judge=judge, **keywords)
    pairs, strengths = load_pairs(pairs), options.strengths
    objective = resolve_objective(pairs, options.objective)
    validate_single_vector(model, vector)
    prompts = options.prompts or select_judged_prompts(
        load_bundled_prompts("judging"), pairs, vector.training_pairs
    )
    with inference_context(model):
        encoding = Encoding.from_recorded(vector.encoding)
        encoded = encode_answers(model, tokenizer, pairs, encoding, objective)
        neutral = objectives.encode_neutral_texts(model, tokenizer, encoded.encoding, options.neutral)
        scorer = AnswerScorer(model, tokenizer, encoded, prompts, judge, options.max_new_tokens)
        scored_vector, scored = vector, find_unseen_pairs(pairs, vector.training_pairs)
        if not scored and (refit := refit_vector(model, tokenizer, pairs, vector)):
            scored_vector, scored = refit
        evaluator = TokenMetricEvaluator(model, {"given": vector, "scored": scored_vector})
        costs = evaluator.evaluate_metric(
            objectives.build_kl_and_perplexity_metric(neutral), {"given": strengths}
        )
        preferences = {}
        if scored:
            if len(scored) < len(pairs):
                encoded = encode_answers(model, tokenizer, select_pairs(pairs, scored), encoding, objective)
            tokenized = objectives.select_tokenized_pairs(encoded, range(len(encoded.texts) // 2))
            metric = objectives.build_preference_metric(tokenized, _summarize_preferences)
            preferences = evaluator.evaluate_metric(metric, {"scored": strengths})
        settings = [(vector, strength) for strength in strengths]
        baseline, *answers = scorer.evaluate_settings(settings)
        retention = RetentionEvaluator(model, tokenizer, encoded.encoding, options.max_new_tokens)
        answer_metrics = retention.measure_answers(settings, answers, baseline)
    effects = []
    for strength, metrics in zip(strengths, answer_metrics, strict=True):
        probability, increased, decreased = preferences.get(("scored", strength), [None] * 3)
        wrong_way = decreased if strength >= 0 else increased  # at strength 0, neither
        kl, perplexity = costs["given", strength]
        effects.append(
            Effect(
                **vars(metrics), probability=probability, wrong_way=wrong_way, kl=kl, perplexity=perplexity
            )
        )
    return Assessment(Table(effects), Table(chain(*zip(*answers, strict=True))), pairs.trait or vector.trait)


def validate_single_vector(model: Model, vector: object) -> None:
    """Raise unless `vector` is one SteeringVector that can be added in `model`."""
    if not isinstance(vector, SteeringVector):
        raise InputError(f"vector must be a SteeringVector, got {type(vector).__name__}; load reads a file")
    resolve_edits(model, vector)


def _summarize_preferences(unsteered: Tensor, steered: Tensor) -> list[float]:
    """Return the positive answer's mean probability, and the fractions of pairs where it rose and fell."""
    return [v.double().mean().item() for v in (steered.sigmoid(), steered > unsteered, steered < unsteered)]
