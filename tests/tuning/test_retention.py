"""What tuning does to retain an answer's length and facts, and to steer in both directions."""

from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from torch.testing import assert_close

import steer_kernels as sk
from steer_kernels.baking.plans import plan_addition
from steer_kernels.datasets.examples import load_judged_facts
from steer_kernels.elicitation.answer_generation import AnswerGenerator
from steer_kernels.evaluation.answer_metrics import Answer, AnswerMetrics
from steer_kernels.evaluation.retention import RetentionEvaluator, RetentionMetrics, RetentionSearch
from steer_kernels.text.encoding import Encoded
from steer_kernels.tuning.options import TuneOptions
from steer_kernels.tuning.trainer import OffsetTrainer
from steer_kernels.tuning.training_texts import TrainingTexts
from steer_kernels.tuning.tune import STRENGTH_GRID
from steer_kernels.values.encoding import Encoding
from tests.support.models import make_tiny_model, make_tiny_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:nothing steers")

TOKENIZER = make_tiny_tokenizer(chat=True)
PAIRS = [sk.Pair("Calm sea.", "Wild sky!", "Look.")]
QUICK = {"steps": 1, "strengths": [1], "max_new_tokens": 2}


@pytest.fixture(scope="module")
def model():
    return make_tiny_model()


@pytest.fixture(scope="module")
def vector(model):
    return sk.tune(model, TOKENIZER, PAIRS, **QUICK).vector


def search_strength(damage, brevity_sign=0):
    """Return the selected strength, if the trait appears from 0.45 and `damage` applies above 0.65."""

    def evaluate_settings(settings, _):
        strengths = (0, *(strength for _, strength in settings))
        return [[Answer("", s, s >= 0.45, False, True, "")] for s in strengths]

    def measure_answers(_, answers, __):
        rows = [RetentionMetrics(**vars(AnswerMetrics.from_answers(a)), length=1, facts=1) for a in answers]
        return [replace(row, **damage) if row.strength > 0.65 else row for row in rows]

    scorer = SimpleNamespace(evaluate_settings=evaluate_settings)
    search = RetentionSearch(scorer, SimpleNamespace(measure_answers=measure_answers), brevity_sign)
    search.evaluate_settings([(None, 1.0)])
    search.explore_grid(None, STRENGTH_GRID)
    return search, max(search.metrics, key=search.rank_setting)[1]


@pytest.mark.parametrize("damage", [{"facts": 0.8}, {"length": 0.6}, {"on_topic": 0.7}])
def test_search_descends_until_the_answers_are_retained(damage):
    assert search_strength(damage)[1] == 0.65


@pytest.mark.parametrize(("brevity_sign", "expected"), [(1, 1), (-1, 0.65)])
def test_short_answers_are_acceptable_only_for_the_sign_of_brevity(brevity_sign, expected):
    assert search_strength({"length": 0.1}, brevity_sign)[1] == expected


@pytest.mark.parametrize(
    ("options", "effective_step", "expected_steps", "expected_weight"),
    [({}, 0, 39, 0.3), ({}, 40, 71, 1.2), ({}, 99, 71, 0.3), ({"steps": 5}, 99, 6, 0.3)],
)
def test_a_weak_trait_is_trained_again_on_the_same_texts(
    model, monkeypatch, options, effective_step, expected_steps, expected_weight
):
    steps, generate_facts = [], Mock(return_value=[])
    monkeypatch.setattr(OffsetTrainer, "step", lambda _, terms, __: steps.append(terms))
    monkeypatch.setattr(TrainingTexts, "generate_factual_answers", generate_facts)
    monkeypatch.setattr(RetentionSearch, "describe_loss", lambda *_: None)

    def judge(_, answers):
        return [len(steps) > effective_step] * len(answers)

    tuned = sk.tune(model, TOKENIZER, PAIRS, judge, max_new_tokens=2, **options)
    assert (len(steps), tuned.vector.options["pair_weight"]) == (expected_steps, expected_weight)
    assert generate_facts.call_count == 1
    strengths = [row.strength for row in tuned.candidates]
    assert strengths == sorted(set(strengths))  # the rows of one training


@pytest.mark.parametrize(("limit", "expected"), [(1, 1), (0.3, 0.25), (0, 0.1)])
def test_negative_offsets_are_scaled_down_until_their_answers_are_acceptable(
    model, monkeypatch, limit, expected
):
    def tune_with_limit(limit):
        monkeypatch.setattr(RetentionSearch, "is_acceptable", lambda _, setting: setting[1] >= -limit)
        return sk.tune(model, TOKENIZER, PAIRS, **QUICK | {"strengths": [2]}).vector.negative_offsets[2]

    assert_close(tune_with_limit(limit), expected * tune_with_limit(1))


def test_tie_goes_to_the_smaller_strength():
    search, _ = search_strength({"trait": 2})
    search.evaluate_settings([(None, 0.65)])
    assert max(search.metrics, key=search.rank_setting) == (None, 0.65)


def test_only_facts_that_the_unsteered_model_knows_count(model, vector, monkeypatch):
    facts = [row.fact for row in load_judged_facts()]
    replies = iter([facts[:5] + [""] * (len(facts) - 5), [facts[0].upper(), facts[1], "", "", facts[5]]])
    monkeypatch.setattr(AnswerGenerator, "generate_answers", lambda *_, **__: next(replies))
    answers, baseline = ([Answer("", s, 1, False, True, text)] for s, text in ((1, "abc"), (0, "abcd" * 3)))
    evaluator = RetentionEvaluator(model, TOKENIZER, vector.encoding, 2)
    (metrics,) = evaluator.measure_answers([(vector, 1)], [answers], baseline)
    assert (metrics.facts, metrics.length) == (0.4, 0.25)


@pytest.mark.parametrize(
    ("negative", "is_brevity"), [("Yes, it is.", False), ("Yes, it is, and it was before.", True)]
)
def test_stop_token_is_learned_only_for_brevity(model, monkeypatch, negative, is_brevity):
    steps = []
    monkeypatch.setattr(OffsetTrainer, "step", lambda _, terms, __: steps.append(terms))
    monkeypatch.setattr(model.generation_config, "eos_token_id", TOKENIZER.encode("?")[-1])
    sk.tune(model, TOKENIZER, [sk.Pair("Yes, it's.", negative, "Is it?")], **QUICK)
    (positive,) = steps[-1][0].texts
    assert TOKENIZER.decode(positive.ids).endswith("?") == is_brevity


def test_opening_is_the_first_sentence_of_the_own_answer_and_has_no_loss(model):
    def encode_answer(answer):
        return Encoded(TOKENIZER.encode(f"Q:{answer}", add_special_tokens=False), range(0), 2)

    texts = TrainingTexts(model, TOKENIZER, Encoding())
    text = texts.insert_opening(encode_answer("Calm."), encode_answer("It is 2.5 m. More"))
    assert TOKENIZER.batch_decode([text.ids[: text.answer], text.ids[text.answer :]]) == [
        "Q:It is 2.5 m.",
        " Calm.",
    ]
    assert texts.insert_opening(encode_answer("Calm."), encode_answer("x" * 300 + ".")) == encode_answer(
        "Calm."
    )


def test_default_steps_grow_with_the_pairs():
    assert [TuneOptions().resolve_steps(count) for count in (20, 200, 10**6)] == [32, 50, 128]


def test_negative_strength_adds_the_negative_offsets_in_hooks_and_baking(model, vector):
    assert not torch.allclose(vector.negative_offsets[2], -vector.offsets[2])
    opposite = sk.SteeringVector.from_offsets(vector.negative_offsets)

    def compute_logits(*steering):
        with torch.no_grad(), sk.steer(model, *steering):
            return model(torch.tensor([[5, 6, 7]] * 2)).logits

    def plan_updates(steering, strength):
        return [u.lora_b for u in plan_addition(model, [sk.Add(steering)], strength, "peft").updates]

    expected = torch.stack([compute_logits(opposite, 2)[0], compute_logits(vector, 1)[1]])
    assert_close(compute_logits(vector, [-2, 1]), expected)
    assert_close(plan_updates(vector, -2), plan_updates(opposite, 2))
