"""A vector is never evaluated on the prompts or pairs that it was trained on."""

import re
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import steer_kernels as sk
from steer_kernels.calibration.plot import plot_settings
from steer_kernels.datasets.examples import load_bundled_prompts
from steer_kernels.elicitation.guided_answers import load_elicitation_prompts
from steer_kernels.evaluation.holdout import split_pair_indices, split_prompts
from steer_kernels.tuning import schedule
from steer_kernels.values.pairs import hash_pairs
from tests.support.calibration import get_candidate_scores
from tests.support.models import PAIRS, make_tiny_model, make_tiny_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:nothing steers")

TOKENIZER = make_tiny_tokenizer(chat=True)
PROMPTS = [f"Question {index}?" for index in range(9)]
SCORING = {"strengths": [1], "neutral": ["Water is wet."]}


def make_pairs(prompts):
    return [sk.Pair(f"Yes {index}", f"No, {index}", prompt) for index, prompt in enumerate(prompts)]


def record_judged_prompts(judged):
    return lambda prompts, answers: judged.update(prompts) or [0] * len(answers)


@pytest.fixture(scope="module")
def model():
    return make_tiny_model()


@given(st.lists(st.integers(0, 30), min_size=1), st.lists(st.integers(0, 30)), st.integers(0, 8))
def test_split_is_disjoint_and_drops_pairs_only_to_judge_a_third(prompts, trained, reserved_count):
    prompts, pairs = [f"q{i}" for i in prompts], make_pairs([f" Q{i}" for i in [*trained, 99]])
    judged, others, kept = split_prompts(prompts, pairs, reserved_count)
    assert sorted(judged + others) == sorted(prompts)
    assert not set(judged) & {*others, *(pairs[index].prompt.strip().lower() for index in kept)}
    assert 3 * len(set(judged)) >= len(set(prompts))
    if 3 * len(set(prompts) - {f"q{i}" for i in trained}) >= len(set(prompts)):
        assert len(kept) == len(pairs)


@pytest.mark.parametrize(
    ("pairs", "prompts"),
    [
        (make_pairs(["Look."] * 4), PROMPTS),
        (make_pairs(PROMPTS), PROMPTS),
        (make_pairs(PROMPTS[:7]), PROMPTS),
        (make_pairs(["Look."] * 4), load_bundled_prompts("practice")[:1]),
        (make_pairs(load_bundled_prompts("judging")[:3]), None),
        ([(f"Be calm. {prompt}", f"Be furious! {prompt}") for prompt in PROMPTS[:2]], PROMPTS),
    ],
)
def test_tune_judges_no_prompt_of_a_training_text_or_rollout(model, monkeypatch, pairs, prompts):
    judged, trained = set(), []

    def record_rollouts(texts, prompts):
        trained.extend(prompt if isinstance(prompt, str) else prompt[-1]["content"] for prompt in prompts)
        return encode_prompts(texts, prompts)

    def record_texts(trainer, terms, rate):
        trained.extend(TOKENIZER.decode(text.ids) for term in terms for text in term.texts)

    encode_prompts = schedule.TrainingTexts.encode_prompts
    monkeypatch.setattr(schedule.TrainingTexts, "encode_prompts", record_rollouts)
    monkeypatch.setattr(schedule.OffsetTrainer, "step", record_texts)
    options = {"steps": 4, "strengths": [1], "max_new_tokens": 2, "prompts": prompts}
    sk.tune(model, TOKENIZER, pairs, record_judged_prompts(judged), **options)
    if isinstance(pairs[0], sk.Pair):
        assert not [prompt for prompt in judged for text in trained if prompt in text]
    assert judged
    assert trained
    assert not judged & set(trained)


@pytest.mark.parametrize("prompts", [None, load_elicitation_prompts()[:9]])
def test_calibrate_judges_no_prompt_of_a_training_pair(model, prompts):
    judged, pairs = set(), make_pairs(load_elicitation_prompts())
    options = {"prompts": prompts, "judge": record_judged_prompts(judged), "max_new_tokens": 1}
    vector = sk.calibrate(
        model, TOKENIZER, pairs, layers=1, token="last", kl_budget=9, **SCORING, **options
    ).vector
    digests = zip(pairs, hash_pairs(pairs), strict=True)
    trained = {pair.prompt for pair, digest in digests if digest in vector.training_pairs}
    assert len(judged) == (3 if prompts else 24)
    assert len(trained) == (16 if prompts else 19)
    assert not judged & trained


def test_chained_pairs_share_no_text_across_the_split():
    pairs = sk.load_pairs([(positive, negative) for positive, _ in PAIRS for _, negative in PAIRS])
    training, held_out = (
        {side for i in part for side in (pairs[i].positive, pairs[i].negative)}
        for part in split_pair_indices(pairs)
    )
    assert held_out
    assert len(training) > len(held_out)
    assert not training & held_out


def assess_pairs(model, pairs, vector):
    (effect,) = sk.assess(model, TOKENIZER, pairs, vector, max_new_tokens=1, **SCORING).effects
    return effect.probability, effect.wrong_way


def calibrate_pairs(model, pairs, vector, **options):
    return sk.calibrate(model, TOKENIZER, pairs, vector, max_new_tokens=0, kl_budget=9, **SCORING, **options)


def test_only_unseen_pairs_are_scored(model, tmp_path):
    sk.train(model, TOKENIZER, PAIRS[3:], layers=1).save(tmp_path / "vector.gguf")
    vector = -sk.load(tmp_path / "vector.gguf")
    swapped = [(negative, positive) for positive, negative in PAIRS]
    assert assess_pairs(model, swapped, vector) == assess_pairs(model, swapped[:3], vector)
    expected = calibrate_pairs(model, PAIRS[:3], vector, holdout=1)
    assert calibrate_pairs(model, PAIRS, vector).best == expected.best


@pytest.mark.parametrize(
    ("options", "factor"), [({}, 1), ({"method": "pca", "center": False, "token": "mean"}, -0.5)]
)
def test_vector_trained_on_all_pairs_is_refitted_without_the_held_out_ones(model, options, factor):
    vector, held_in = (
        factor * sk.train(model, TOKENIZER, p, layers=1, **options) for p in (PAIRS, PAIRS[:6])
    )
    held_in = replace(held_in, lengths=vector.lengths)
    assert assess_pairs(model, PAIRS, vector) == pytest.approx(assess_pairs(model, PAIRS[6:], held_in))
    result = calibrate_pairs(model, PAIRS, vector)
    expected = calibrate_pairs(model, PAIRS[6:], held_in, holdout=1)
    assert_close(get_candidate_scores(result)[:, 0], get_candidate_scores(expected)[:, 0])
    assert_close(result.vector.offsets, vector.offsets)


@pytest.mark.parametrize("kind", ["tuned", "sum", "modified"])
def test_no_score_is_reported_if_every_pair_was_seen_and_no_refit_exists(model, kind):
    vector = sk.train(model, TOKENIZER, PAIRS, layers=1)
    if kind == "tuned":
        vector = sk.tune(model, TOKENIZER, PAIRS, layers=1, steps=1, strengths=[1], max_new_tokens=1).vector
    elif kind == "sum":
        vector += vector
    else:
        vector = replace(vector, directions={1: torch.roll(vector.directions[1], 1)})
    report = sk.assess(model, TOKENIZER, PAIRS, vector, max_new_tokens=1, **SCORING)
    assert (report.effects[0].probability, report.effects[0].wrong_way) == (None, None)
    assert report.effects[0].kl > 0
    result = calibrate_pairs(model, PAIRS, vector)
    assert result.best.score is None
    if kind == "tuned":
        assert report.plot().axes
        assert re.search("none is held out", plot_settings(result.candidates, 9).axes[0].get_ylabel())
