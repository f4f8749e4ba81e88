"""Select layers and a strength by their steering effect, without gradients."""

import reprlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any

from steer_kernels.calibration.inputs import split_given_vector, train_candidates
from steer_kernels.calibration.layer_selection import LayerSelection, add_repetition_guard
from steer_kernels.calibration.options import CalibrationOptions, CustomObjective
from steer_kernels.calibration.results import Calibration
from steer_kernels.calibration.search import SettingKey, SettingMetric, SettingSearch, StrengthsBySelection
from steer_kernels.datasets.pairs import load_pairs
from steer_kernels.elicitation.answer_pairs import detect_objective, encode_answers, resolve_objective
from steer_kernels.errors import InputError
from steer_kernels.evaluation import objectives
from steer_kernels.evaluation.answer_metrics import Answer
from steer_kernels.evaluation.answer_scoring import AnswerScorer
from steer_kernels.evaluation.holdout import (
    select_pairs,
)
from steer_kernels.evaluation.strength_search import StrengthSearch, warn_no_effect
from steer_kernels.evaluation.token_metrics import TokenMetricEvaluator
from steer_kernels.models.hooks import inference_context
from steer_kernels.models.types import Model, Tokenizer
from steer_kernels.options import accepts_options
from steer_kernels.probing.evaluate import set_threshold
from steer_kernels.report.progress import create_progress_bar
from steer_kernels.report.tables import Table
from steer_kernels.steering.edits import Add, plan_changes
from steer_kernels.steering.steer import apply_changes
from steer_kernels.text.encoding import encode_pairs
from steer_kernels.values.encoding import Encoding
from steer_kernels.values.pairs import PairSet
from steer_kernels.values.vector import SteeringVector

_TARGET_KL = 0.3  # of the top candidates: at 0.55, most answers were repetitive on the development traits
_MAX_SEARCHED_KL = 2.0


@accepts_options(CalibrationOptions)
def calibrate(
    model: Model, tokenizer: Tokenizer, pairs: Any, vector: SteeringVector | None = None, **keywords: Any
) -> Calibration:
    """Try single layers and bands within a KL budget, and select the setting with the most good answers.

    Args:
        model: A causal language model.
        tokenizer: Its tokenizer.
        pairs: Anything that `load_pairs` reads.
        vector: The directions to try. If None, they are trained on the pairs that are not held out, with
            the options of `train`. Unless `token` is given, both "last" and "mean" are tried. A given
            vector is scored on the pairs that it was not trained on, or else refitted as in `assess`.

    Returns:
        Every evaluated setting, the best one, and a vector whose strength 1 is that setting.

    Raises:
        InputError: An option is invalid, or no setting is within the budget and free of repetition.
        DegenerateError: A layer that was named yields no direction.

    Example:
        ```python
        result = sk.calibrate(model, tokenizer, sk.example_pairs("gloomy"), kl_budget=0.5)
        result.vector.save("gloomy.safetensors")
        ```
    """
    options, pairs = CalibrationOptions(**keywords), load_pairs(pairs)
    objective = (
        options.objective if callable(options.objective) else resolve_objective(pairs, options.objective)
    )
    if vector is None:
        inputs = train_candidates(model, tokenizer, pairs, options)
    else:
        inputs = split_given_vector(model, tokenizer, pairs, vector, options)
    vectors = inputs.vectors
    encoding = Encoding.from_recorded(next(iter(vectors.values())).encoding, token="last")
    encoded = encode_pairs(tokenizer, pairs, encoding)
    encoded.validate_context(model)
    neutral = objectives.encode_neutral_texts(model, tokenizer, encoded.encoding, options.neutral)

    @cache
    def build_scorer() -> AnswerScorer:
        # Sides that follow a prompt are answers, whichever objective scores them.
        is_named = not callable(objective) and not any(pair.prompt for pair in pairs)
        kind = str(objective) if is_named else detect_objective(pairs) or "answer"
        answers = encode_answers(model, tokenizer, pairs, encoding, kind)
        return AnswerScorer(model, tokenizer, answers, inputs.prompts, options.judge, options.max_new_tokens)

    def evaluate_answers(*key_lists: list[SettingKey]) -> list[list[Answer]]:
        return build_scorer().evaluate_settings(*([(vectors[k], s) for k, s in keys] for keys in key_lists))

    def add_guard(selection: LayerSelection, strength: float) -> LayerSelection:
        guarded = selection._replace(guard=True)
        vectors[guarded] = add_repetition_guard(model, tokenizer, vectors[selection], strength)
        return guarded

    def build_score_metric() -> SettingMetric:
        if callable(objective):
            return partial(
                _call_objective, objective, model, tokenizer, select_pairs(pairs, inputs.scored), vectors
            )
        tokenized = objectives.select_tokenized_pairs(encoded, inputs.scored)
        scoring = TokenMetricEvaluator(model, inputs.refitted) if inputs.refitted else evaluator
        if objective == "answer":
            return partial(scoring.evaluate_metric, objectives.build_answer_objective(tokenized))
        return partial(scoring.evaluate_metric, objectives.build_instruction_objective(model, tokenized))

    with inference_context(model):
        evaluator = TokenMetricEvaluator(model, vectors)
        search = SettingSearch(
            options.kl_budget,
            options.strengths,
            build_score_metric(),
            partial(evaluator.evaluate_metric, objectives.build_kl_metric(neutral)),
            StrengthSearch(evaluate_answers),
        )
        if callable(objective) or not options.max_new_tokens:
            for fraction in (0.25, 0.5, 1):
                search.search_strength_for_kl(
                    list(vectors), fraction * min(options.kl_budget, _MAX_SEARCHED_KL)
                )
            selected = search.select_by_score() if options.max_new_tokens else search.list_within_budget()[0]
        else:
            candidates = _list_candidates(search, list(vectors), add_guard if vector is None else None)
            selected = search.select_by_answers(candidates)

    if failure := not callable(objective) and _describe_failure(search, selected):
        warn_no_effect(pairs.trait, failure)
    keys = sorted(
        search.kls, key=lambda k: (len(k[0].layers), k[0].layers, str(k[0].token), k[0].guard, k[1])
    )
    rows = Table(search.build_row(key, key == selected) for key in keys)
    if not inputs.is_held_out:  # scores on training pairs ranked the candidates, but estimate nothing
        rows = Table(replace(row, score=None) for row in rows)
    best, name = rows[keys.index(selected)], "custom" if callable(objective) else objective
    record = {"objective": name, "strength": best.strength, "score": best.score, "kl": best.kl}
    scaled = vectors[selected[0]] * best.strength
    if best.guard:
        scaled = set_threshold(model, tokenizer, select_pairs(pairs, inputs.training), scaled)
    scaled = replace(scaled, weight=1.0, options={**scaled.options, "calibration": record})
    return Calibration(rows, best, scaled, name, options.kl_budget, steers=not failure)


def _list_candidates(
    search: SettingSearch,
    selections: list[LayerSelection],
    add_guard: Callable[[LayerSelection, float], LayerSelection] | None,
) -> list[SettingKey]:
    """Return the settings to judge on answers. With `add_guard`, they include a guarded copy of the band."""
    target_kl = min(search.kl_budget, _TARGET_KL)
    search.search_strength_for_kl(selections, target_kl)
    candidates = search.select_top_candidates(target_kl)
    selection, strength = candidates[0]
    if add_guard and len(selection.layers) > 1:
        guarded = add_guard(selection, strength)
        search.measure_settings((guarded, s) for s in search.strengths or [strength])
        if search.kls[guarded, strength] > search.kl_budget:
            search.search_strength_for_kl([guarded], search.kl_budget)
        within = [key for key in search.list_within_budget() if key[0] == guarded]
        candidates += sorted(within, key=lambda key: abs(key[1] - strength))[:1]
    return candidates


def _describe_failure(search: SettingSearch, selected: SettingKey) -> str | None:
    if metrics := search.answer_search.metrics.get(selected):
        return metrics.describe_failure(search.answer_search.baseline)
    if search.scores[selected] <= 0:
        return "no setting within the budget steers towards the positive side"
    return None


def _call_objective(
    objective: CustomObjective,
    model: Model,
    tokenizer: Tokenizer,
    pairs: PairSet,
    vectors: Mapping[LayerSelection, SteeringVector],
    strengths: StrengthsBySelection,
) -> dict[SettingKey, float]:
    keys, scores = [(selection, s) for selection in strengths for s in strengths[selection]], {}
    with create_progress_bar(len(keys), "Scoring", " settings") as bar:
        for selection, strength in keys:
            with apply_changes(model, plan_changes([Add(vectors[selection], strength)])):
                score = objective(model, tokenizer, pairs)
            try:
                scores[selection, strength] = float(score)
            except (TypeError, ValueError, RuntimeError):
                raise InputError(f"objective must return one number, got {reprlib.repr(score)}") from None
            bar.update()
    return scores
