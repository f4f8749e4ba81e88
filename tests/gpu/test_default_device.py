"""Making CUDA torch's default device changes no result, wherever the model is."""

import pytest
import torch
from torch.testing import assert_close

import steer_kernels as sk
from tests.support.geometry import make_word_pairs, make_word_tokenizer
from tests.support.models import PAIRS, make_tiny_model, make_tiny_tokenizer
from tests.support.steering import compute_logits, make_random_ids, make_random_vector

pytestmark = pytest.mark.gpu

VECTOR, IDS = make_random_vector(), make_random_ids()


def run_addition(model):
    with sk.steer(model, VECTOR, [0, 1]):
        return compute_logits(model, IDS.to(model.device))


def run_ablation_and_addition(model):
    with sk.steer(model, [sk.Ablate(VECTOR), sk.Add(VECTOR)], positions="answer", prompt_length=[2, 5]):
        return compute_logits(model, IDS.to(model.device))


def build_concept(model):
    concept = sk.CausalGeometry.from_model(model, make_word_tokenizer()).concept(make_word_pairs(10))
    return concept.direction, concept.vector.offsets


def sample_answers(model):
    options = {"max_new_tokens": 4, "temperature": 0.8, "top_p": 0.9, "seed": 0}
    rows = sk.generate(model, make_tiny_tokenizer(), ["The sea", "A"], VECTOR, [0, 1], **options)
    return [list(map(ord, row.text)) for row in rows]


def run_train(model):
    return sk.train(model, make_tiny_tokenizer(), PAIRS, method="logistic", steps=3).offsets


def run_optimize(model):
    return sk.optimize(model, make_tiny_tokenizer(), PAIRS, steps=3, permutations=2).vector.offsets


def run_optimize_on_labels(model):
    texts = sk.Labelled(*zip(*PAIRS, strict=True))
    return sk.optimize(model, make_tiny_tokenizer(), texts, layers=[1], steps=3).vector.offsets


def run_evaluate(model):
    return [row.margin for row in sk.evaluate(model, make_tiny_tokenizer(), PAIRS, VECTOR)]


STEERING = [run_addition, run_ablation_and_addition, build_concept, sample_answers]
FITTING = [run_train, run_optimize, run_optimize_on_labels, run_evaluate]


@pytest.mark.parametrize("device", ["cuda", "cpu"])
@pytest.mark.parametrize("operation", STEERING + FITTING)
def test_the_default_device_changes_no_result(operation, device):
    model = make_tiny_model().to(device)
    with torch.device("cuda"):
        actual = operation(model)
    assert_close(actual, operation(model))
