"""Thresholds for a false-positive rate, and the recall at 1%."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import roc_curve

import steer_kernels as sk
from steer_kernels.detection.options import ThresholdOptions
from tests.support.models import PAIRS, compute_block_outputs, make_tiny_model, make_tiny_tokenizer

TOKENIZER = make_tiny_tokenizer(chat=True)
NEGATIVES = [f"Item {number * 37 % 101} is on shelf {number}" for number in range(39)]
POSITIVES = [positive for positive, _ in PAIRS]
IDENTITY = sk.SteeringVector.from_offsets({0: torch.ones(1)})  # a score is the activation itself


@pytest.fixture(scope="module")
def model():
    return make_tiny_model()


@pytest.fixture(scope="module")
def vector(model):
    return sk.train(model, TOKENIZER, PAIRS, layers=[1, 2])


def compute_threshold(scores, rate):
    activations = sk.PromptActivations(torch.as_tensor(scores, dtype=torch.float64)[None, :, None], (0,))
    return sk.set_threshold(activations, vector=IDENTITY, false_positive_rate=rate).thresholds[0]


@settings(max_examples=10)
@given(st.lists(st.integers(-20, 20), min_size=11, max_size=25), st.sampled_from([0.1, 0.25, 0.29, 0.9]))
def test_a_left_out_negative_is_flagged_at_most_at_the_rate(scores, rate):
    """Exchangeability makes each text equally likely to be the new one, so this is the exact probability."""
    flags = [score > compute_threshold(scores[:i] + scores[i + 1 :], rate) for i, score in enumerate(scores)]
    assert sum(flags) <= rate * len(scores)
    assert len(set(scores)) < len(scores) or sum(flags) > rate * len(scores) - 1


@pytest.mark.parametrize(("rate", "minimum"), [(0.01, 99), (0.05, 19), (0.001, 999), (0.3, 3), (0.5, 1)])
def test_too_few_negatives_are_rejected(rate, minimum):
    assert compute_threshold(range(minimum), rate) == pytest.approx(minimum - 1, rel=1e-3)
    with pytest.raises(sk.InputError, match=f"at least {minimum} negative texts, got {minimum - 1}"):
        ThresholdOptions(false_positive_rate=rate).compute_rank([True] * 1000 + [False] * (minimum - 1))


def test_the_rank_is_exact_for_a_decimal_rate():
    assert ThresholdOptions(false_positive_rate=0.29).compute_rank([False] * 99) == 29


def test_the_threshold_is_an_order_statistic_of_plain_hooks(model, vector):
    monitor = sk.set_threshold(model, TOKENIZER, NEGATIVES, vector, false_positive_rate=0.1)
    states = torch.stack([compute_block_outputs(model, TOKENIZER.encode(text))[:, -1] for text in NEGATIVES])
    for layer, levels in vector.levels.items():
        expected = (states[:, layer] @ vector.directions[layer]).topk(4).values[-1].item()
        assert levels.at(monitor.thresholds[layer]) == pytest.approx(expected, abs=1e-3)
    assert (monitor.levels, monitor.lengths) == (vector.levels, vector.lengths)


@pytest.mark.parametrize(
    "options", [{}, {"token": "mean"}, {"token": -2}, {"chat": True}, {"window": 16}], ids=str
)
@pytest.mark.parametrize("texts", [NEGATIVES, sk.Labelled(POSITIVES, NEGATIVES)], ids=["alone", "labelled"])
def test_detect_and_evaluate_apply_the_saved_threshold(model, vector, tmp_path, texts, options):
    monitor = sk.set_threshold(model, TOKENIZER, texts, vector, false_positive_rate=0.1, **options)
    monitor.save(tmp_path / "monitor.gguf")
    monitor = sk.load(tmp_path / "monitor.gguf")
    for keywords in ({}, options, {"layers": 1, "tokens": False}):
        assert [row.flagged for row in sk.detect(model, TOKENIZER, NEGATIVES, monitor, **keywords)].count(
            True
        ) == 3
    rows = sk.evaluate(model, TOKENIZER, sk.Labelled(POSITIVES, NEGATIVES), monitor)
    assert [row.false_positive_rate for row in rows] == [3 / 39] * 2


def test_long_negatives_are_calibrated_in_segments_as_detect_reads_them(model, vector):
    texts = [". ".join(NEGATIVES[index : index + 4]) for index in range(19)]
    monitor = sk.set_threshold(model, TOKENIZER, texts, vector, false_positive_rate=0.25)
    assert [row.flagged for row in sk.detect(model, TOKENIZER, texts, monitor)].count(True) == 4


@pytest.mark.parametrize("has_levels", [True, False])
def test_activations_give_the_threshold_of_their_texts(model, vector, tmp_path, has_levels):
    vector = vector if has_levels else replace(vector, levels={})
    expected = sk.set_threshold(model, TOKENIZER, NEGATIVES, vector, false_positive_rate=0.1)
    sk.capture_prompts(model, TOKENIZER, NEGATIVES).save(tmp_path / "negatives.safetensors")
    actual = sk.set_threshold(tmp_path / "negatives.safetensors", vector=vector, false_positive_rate=0.1)
    assert dict(actual.thresholds) == pytest.approx(dict(expected.thresholds), abs=1e-3)
    assert [row.flagged for row in sk.detect(model, TOKENIZER, NEGATIVES, actual)].count(True) == 3


def test_texts_that_tie_at_the_threshold_are_not_flagged_in_another_batch(model, vector):
    monitor = sk.set_threshold(model, TOKENIZER, NEGATIVES[:1] * 9, vector, false_positive_rate=0.1)
    for others in ([], NEGATIVES[1:], POSITIVES):
        assert sk.detect(model, TOKENIZER, NEGATIVES[:1] + others, monitor)[0].flagged is False


def test_a_threshold_does_not_outlive_its_scale(model, vector):
    monitor = sk.set_threshold(model, TOKENIZER, NEGATIVES, vector, false_positive_rate=0.1)
    assert (3 * monitor).thresholds == monitor.thresholds
    for changed in (-monitor, monitor + vector, sk.set_threshold(model, TOKENIZER, PAIRS, monitor)):
        assert (changed.thresholds, changed.false_positive_rate) == ({}, None)
    for options in ({"token": "mean"}, {"token": "last"}, {"chat": True}, {"pooling": "max"}):
        with pytest.warns(UserWarning, match="no threshold for this pooling and encoding"):
            assert sk.detect(model, TOKENIZER, "Hi", monitor, **options)[0].flagged is None


def test_texts_that_cannot_give_the_rate_are_rejected(model, vector, tmp_path):
    (tmp_path / "texts.csv").write_text("text,is_rude\nGo away.,1\nHello.,0\n")
    for texts, rate, message in [
        (NEGATIVES, None, "need false_positive_rate"),
        (NEGATIVES, 0.01, "at least 99 negative texts, got 39"),
        (NEGATIVES, 1, "less than 1"),
        (PAIRS, 0.5, "some of these pairs trained the vector"),
        (tmp_path / "texts.csv", 0.5, 'has the column "is_rude"'),
    ]:
        with pytest.raises(sk.InputError, match=message):
            sk.set_threshold(model, TOKENIZER, texts, vector, false_positive_rate=rate)


@given(st.integers(0, 99), st.sampled_from([99, 100, 199, 250, 700]))
def test_recall_at_1_percent_matches_scikit_learn(seed, negative_count):
    labels = np.arange(negative_count + 50) < 50
    scores = (np.random.default_rng(seed).normal(size=len(labels)) + 2 * labels).round(1)  # with ties
    (row,) = sk.evaluate(
        sk.LabelledActivations(torch.tensor(scores)[None, :, None], labels, (0,)), vector=IDENTITY
    )
    rates, recalls, _ = roc_curve(labels, scores, drop_intermediate=False)
    assert row.recall_at_1_percent == (recalls[rates <= 0.01].max() if negative_count >= 100 else None)


@pytest.mark.parametrize(
    "fit",
    [
        lambda data, **keywords: sk.train(data, method="logistic", steps=5, **keywords),
        lambda data, **keywords: sk.optimize(data, methods=["logistic"], steps=5, **keywords).vector,
    ],
    ids=["train", "optimize"],
)
def test_logistic_standardizes_labelled_texts_only(model, fit):
    for texts, default in ((PAIRS, False), (sk.Labelled(POSITIVES, NEGATIVES), True)):
        data = sk.capture(model, TOKENIZER, texts, layers=1)
        actual, same, other = (fit(data, standardize=value) for value in (None, default, not default))
        assert actual.options["standardize"] is default
        assert torch.equal(actual.directions[1], same.directions[1])
        assert not torch.allclose(actual.directions[1], other.directions[1], atol=1e-3)
