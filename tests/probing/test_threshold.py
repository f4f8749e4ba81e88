"""`set_threshold` changes how a vector detects, and nothing about how it steers."""

import pytest
import torch

import steer_kernels as sk
from tests.support.models import PAIRS, make_tiny_model, make_tiny_tokenizer

TOKENIZER = make_tiny_tokenizer(chat=True)
TEXTS = sk.Labelled(*map(list, zip(*PAIRS, strict=True)))


@pytest.fixture(scope="module")
def model():
    return make_tiny_model()


@pytest.fixture(scope="module")
def chat_vector(model):
    pairs = [sk.Pair(*sides, prompt="Well?") for sides in PAIRS]
    return sk.train(model, TOKENIZER, pairs, template_options={"note": "Be brief."})


@pytest.mark.parametrize(
    "keywords", [{}, {"chat": False}, {"token": "mean"}, {"chat": True, "template_options": {"note": "Hi"}}]
)
def test_generation_is_unchanged_also_after_saving(model, chat_vector, tmp_path, keywords):
    updated = sk.set_threshold(model, TOKENIZER, TEXTS, chat_vector, **keywords)
    updated.save(tmp_path / "v.safetensors")

    def generate_answers(vector):
        variants = [(vector, False), (vector, True), (vector.select([1, 2]), False)]
        return [
            sk.generate(model, TOKENIZER, "Why?", v, ablate=ablate, max_new_tokens=6)[0].text
            for v, ablate in variants
        ]

    expected = generate_answers(chat_vector)
    for vector in (updated, sk.load(tmp_path / "v.safetensors")):
        assert (vector.encoding, vector.training_pairs) == (chat_vector.encoding, chat_vector.training_pairs)
        torch.testing.assert_close(vector.offsets, chat_vector.offsets)
        assert generate_answers(vector) == expected


def test_evaluate_and_a_second_threshold_use_the_encoding_of_the_first(model, chat_vector):
    updated = sk.set_threshold(model, TOKENIZER, TEXTS, chat_vector, token=-2)
    scores = sk.evaluate(model, TOKENIZER, TEXTS, updated)
    assert {row.layer: row.threshold_accuracy for row in scores} == updated.accuracies
    assert scores == sk.evaluate(model, TOKENIZER, TEXTS, updated, token=-2)
    assert sk.set_threshold(model, TOKENIZER, TEXTS, updated).levels == updated.levels


def test_a_threshold_from_activations_keeps_the_steering_encoding(model, chat_vector):
    activations = sk.capture(model, TOKENIZER, TEXTS, token="mean")
    updated = sk.set_threshold(activations, vector=chat_vector)
    assert (updated.encoding, updated.detection_encoding) == (chat_vector.encoding, activations.encoding)
