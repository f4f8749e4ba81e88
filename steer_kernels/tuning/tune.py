"""Train steering offsets by gradient descent, then select their strength on generated answers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from steer_kernels.datasets.examples import load_bundled_prompts
from steer_kernels.datasets.pairs import load_pairs
from steer_kernels.elicitation.answer_pairs import build_answer_pairs, resolve_objective
from steer_kernels.elicitation.guided_answers import load_elicitation_prompts
from steer_kernels.elicitation.reasoning import encode_without_reasoning
from steer_kernels.evaluation.answer_metrics import Answer
from steer_kernels.evaluation.answer_scoring import AnswerScorer, capture_pair_states, get_scoring_layer
from steer_kernels.evaluation.holdout import exclude_prompts, select_pairs, split_prompts
from steer_kernels.evaluation.options import Judge
from steer_kernels.evaluation.retention import RetentionEvaluator, RetentionMetrics, RetentionSearch
from steer_kernels.evaluation.strength_search import warn_no_effect
from steer_kernels.models import structure
from steer_kernels.models.identity import identify_model
from steer_kernels.models.layers import resolve_model_layers
from steer_kernels.models.types import Model, Tokenizer
from steer_kernels.options import accepts_options
from steer_kernels.report.tables import Table
from steer_kernels.text.encoding import encode_pairs
from steer_kernels.tuning.options import TuneOptions
from steer_kernels.tuning.schedule import ROLLOUT_PROMPT_COUNT
from steer_kernels.tuning.trainer import freeze_parameters
from steer_kernels.tuning.training import OffsetTraining
from steer_kernels.tuning.training_texts import detect_brevity, split_sides
from steer_kernels.values.encoding import Encoding
from steer_kernels.values.pairs import Pair, Text, hash_pairs
from steer_kernels.values.vector import Levels, SteeringVector

STRENGTH_GRID = (0.02, 0.1, 0.25, 0.45, 0.65, 0.85, 1.0, 1.15, 1.35, 1.7, 2.4)
_NEGATIVE_STRENGTHS = (-1.0, -0.5, -0.25, -0.1)
_INITIAL_STRENGTHS = (1.0,)
# A trait without a vocabulary of its own stays weak at the first weight, and is trained again at the second.
_PAIR_WEIGHTS = (0.3, 1.2)
_MIN_TRAIT_WITHOUT_RETRY = 0.4  # as a fraction of the judged answers
_RECORDED_OPTIONS = ("batch_size", "learning_rate", "seed")


@dataclass(frozen=True)
class TuningCandidate(RetentionMetrics):
    """A row of `Tuning.candidates`: the answer metrics at a multiple of the trained offsets."""

    selected: bool = False


@dataclass(frozen=True, repr=False)
class Tuning:
    """The result of `tune`.

    Attributes:
        candidates: A row for the unsteered model, and one for each evaluated strength.
        best: The selected row.
        vector: The offsets, scaled so that strength 1 is the selected strength.
        answers: The judged answers at that strength.
        steers: False if they show the trait hardly more than the unsteered model's, are repetitive, or lose
            length, facts or topic.
    """

    candidates: Table[TuningCandidate]
    best: TuningCandidate
    vector: SteeringVector
    answers: Table[Answer]
    steers: bool

    def __repr__(self) -> str:
        return repr(self.candidates)

    def _repr_html_(self) -> str:
        return self.candidates._repr_html_()


@accepts_options(TuneOptions)
def tune(
    model: Model, tokenizer: Tokenizer, pairs: Any, judge: Judge | None = None, **keywords: Any
) -> Tuning:
    """Train a vector that makes the model write like the positive side of `pairs`.

    Args:
        model: A causal language model. Its weights, `requires_grad` flags and mode are left unchanged.
        tokenizer: Its tokenizer.
        pairs: Anything that `load_pairs` reads.

    Returns:
        The vector, the metrics of each evaluated strength, and the answers at the selected one.

    Raises:
        InputError: An option is invalid, a text exceeds the context, or the model passes no finite gradient.
        DegenerateError: Both sides of the pairs give the same hidden states.

    Example:
        ```python
        tuned = sk.tune(model, tokenizer, sk.example_pairs("poetic"))
        tuned.vector.save("poetic.safetensors")
        ```
    """
    options, pairs = TuneOptions(judge=judge, **keywords), load_pairs(pairs)
    objective = resolve_objective(pairs, options.objective)
    layers = resolve_model_layers(model, options.get_layers(len(structure.get_blocks(model))))
    with freeze_parameters(model):
        encoding = Encoding(options.chat, template_options=options.template_options)
        answer_pairs, encoding = build_answer_pairs(model, tokenizer, pairs, encoding, objective)
        judged_prompts, rollout_prompts, kept = _split_training_data(answer_pairs, options)
        encoded = encode_without_reasoning(encode_pairs, tokenizer, [answer_pairs[i] for i in kept], encoding)
        encoded.validate_context(model)
        captured = sorted({*layers, scoring_layer := get_scoring_layer(model)})
        states = dict(
            zip(captured, capture_pair_states(model, encoded.texts, captured).unbind(1), strict=True)
        )
        scorer = AnswerScorer(
            model, tokenizer, encoded, judged_prompts, judge, options.max_new_tokens, states[scoring_layer]
        )
        if scorer.can_fail:  # before the training, not after it
            scorer.evaluate_settings([])
        steered_states = {layer: states[layer] for layer in layers}
        training = OffsetTraining(model, tokenizer, encoded, steered_states, rollout_prompts, options)
        record = {name: getattr(options, name) for name in _RECORDED_OPTIONS} | {"steps": training.step_count}
        negative_offsets = training.train_offsets(-1, _PAIR_WEIGHTS[0])

        def train_vector(pair_weight: float) -> SteeringVector:
            vector = SteeringVector.from_offsets(
                training.train_offsets(1, pair_weight),
                model=identify_model(model),
                trait=pairs.trait,
                method="tune",
                options=record | {"pair_weight": pair_weight},
                encoding=encoded.encoding,
                training_pairs=hash_pairs(select_pairs(pairs, kept) if objective == "answer" else pairs),
            )
            return _add_levels(vector.with_negative_offsets(negative_offsets), states)

        retention = RetentionEvaluator(model, tokenizer, encoded.encoding, options.max_new_tokens)
        brevity_sign = sum(sign * detect_brevity(tokenizer, split_sides(encoded, sign)) for sign in (1, -1))
        search = RetentionSearch(scorer, retention, brevity_sign)
        can_retry = not (options.steps or options.strengths or brevity_sign > 0)
        tuning, failure = _select_training(train_vector, search, options.strengths, can_retry)
    if failure:
        warn_no_effect(pairs.trait, failure)
    return tuning


def _select_training(
    train_vector: Callable[[float], SteeringVector],
    search: RetentionSearch,
    strengths: Sequence[float] | None,
    can_retry: bool,
) -> tuple[Tuning, str | None]:
    """Train at the first pair weight, and at the second if the trait is weak. Return the better result."""
    trained = train_vector(_PAIR_WEIGHTS[0])
    first_strengths = *(strengths or _INITIAL_STRENGTHS), _NEGATIVE_STRENGTHS[0]  # in one generation call
    search.evaluate_settings(
        [(trained, strength) for strength in first_strengths], strengths or STRENGTH_GRID
    )
    negative = trained * _select_negative_strength(search, trained)
    attempts = [_select_strength(search, trained, strengths, negative)]
    if can_retry and attempts[0][0].best.trait < _MIN_TRAIT_WITHOUT_RETRY:
        attempts.append(_select_strength(search, train_vector(_PAIR_WEIGHTS[1]), strengths, negative))
    return max(attempts, key=lambda attempt: (attempt[0].steers, attempt[0].best.good))


def _select_strength(
    search: RetentionSearch,
    trained: SteeringVector,
    strengths: Sequence[float] | None,
    negative: SteeringVector,
) -> tuple[Tuning, str | None]:
    """Return the result at the best strength, and why it does not steer if it does not.

    At strength -1, its vector adds the offsets of `negative`.
    """
    grid = strengths or STRENGTH_GRID
    search.evaluate_settings([(trained, strength) for strength in strengths or _INITIAL_STRENGTHS], grid)
    search.explore_grid(trained, grid)
    settings = [(trained, strength) for strength in grid if (trained, strength) in search.metrics]
    selected = max(filter(search.is_acceptable, settings), key=search.rank_setting, default=settings[0])
    rows = [
        TuningCandidate(**vars(search.metrics[setting]), selected=setting == selected) for setting in settings
    ]
    best = rows[settings.index(selected)]
    failure = best.describe_failure(search.baseline) or search.describe_loss(selected)
    record = {**trained.options, "strength": best.strength, "good": best.good}
    vector = replace(trained * best.strength, weight=1.0, options=record).with_negative_offsets(
        negative.offsets
    )
    candidates = Table([TuningCandidate(**vars(search.baseline)), *rows])
    return Tuning(candidates, best, vector, Table(search.answers[selected]), steers=not failure), failure


def _select_negative_strength(search: RetentionSearch, vector: SteeringVector) -> float:
    """Return the negative strength of the largest magnitude that does not degrade the answers."""
    for strength in _NEGATIVE_STRENGTHS[:-1]:
        search.evaluate_settings([(vector, strength)])
        if search.is_acceptable((vector, strength)):
            return strength
    return _NEGATIVE_STRENGTHS[-1]


def _split_training_data(
    pairs: Sequence[Pair], options: TuneOptions
) -> tuple[list[Text], list[Text], list[int]]:
    """Return the judged prompts, the rollout prompts and the indices of the training pairs.

    No judged prompt is answered by a rollout or by a training pair.
    """
    prompts = options.prompts or load_bundled_prompts("judging")
    judged, others, kept = split_prompts(prompts, pairs, ROLLOUT_PROMPT_COUNT if options.prompts else 0)
    if options.prompts and others:
        return judged, others, kept
    return judged, exclude_prompts(load_elicitation_prompts(), judged), kept


def _add_levels(vector: SteeringVector, states: Mapping[int, Tensor]) -> SteeringVector:
    """Return `vector` with the levels and accuracies of the pairs' hidden `states` [2, N, D] by layer."""
    levels, accuracies = {}, {}
    for layer, direction in vector.directions.items():
        positive, negative = states[layer] @ direction.cpu().double()
        levels[layer] = Levels(negative.mean().item(), positive.mean().item())
        accuracies[layer] = (positive > negative).double().mean().item()
    return replace(vector, levels=levels, accuracies=accuracies)
