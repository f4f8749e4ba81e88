"""Whole calls with their defaults, and `tune`'s steps against autograd through the whole hooked model.

A step has four pairs and two neutral texts. Late steps also have two long rollouts. Each measurement covers
the first three of a batch's five or so steps. The baseline has frozen weights and one padded batch for each
loss term, and its unsteered predictions are not timed.
"""

import pytest
import torch

import steer_kernels as sk
from bench import capture_models
from bench.measure import BOTH_WAYS, CUDA, record_benchmark
from steer_kernels.evaluation.objectives import encode_neutral_texts
from steer_kernels.text.encoding import encode_pairs
from steer_kernels.tuning.options import TuneOptions
from steer_kernels.tuning.trainer import OffsetTrainer, freeze_parameters
from steer_kernels.values.encoding import Encoding
from tests.support.models import make_tiny_tokenizer
from tests.support.tuning import build_loss_terms, compute_reference_gradient, predict_answers

STEP_COUNT = 3
PAIRS = sk.example_pairs("poetic")


@pytest.fixture(scope="module")
def chat_model():
    model, tokenizer = capture_models.load_benchmark_model("smollm2")
    return model.float().requires_grad_(False), make_tiny_tokenizer(chat=True) if CUDA else tokenizer


@pytest.mark.filterwarnings("ignore:nothing steers")  # on a GPU the weights are random
@pytest.mark.parametrize("contender", BOTH_WAYS)
def test_tune(benchmark, chat_model, contender):
    record_benchmark(
        benchmark, lambda: sk.tune(*chat_model, PAIRS), "tune, smollm2, 20 pairs", contender, rounds=1
    )


@pytest.mark.filterwarnings("ignore:nothing steers")
@pytest.mark.parametrize("call", ["calibrate", "assess", "elicit"])
def test_other_calls(benchmark, chat_model, call):
    vector = sk.train(*chat_model, PAIRS, layers="12..21")
    arguments = {"calibrate": [PAIRS], "assess": [PAIRS, vector], "elicit": ["Be gloomy."]}[call]
    group = f"{call}, smollm2, {'24 prompts' if call == 'elicit' else '20 pairs'}"
    record_benchmark(
        benchmark, lambda: getattr(sk, call)(*chat_model, *arguments), group, "steer_kernels", rounds=1
    )


@pytest.fixture(scope="module", params=["early", "late"])
def steps(request, chat_model):
    """Return the group's name and two functions that compute the same gradients."""
    model, tokenizer = chat_model
    pairs = encode_pairs(tokenizer, PAIRS[:4], Encoding(token="mean"))
    positives, negatives = pairs.texts[:4], pairs.texts[4:]
    neutral, others = (
        encode_neutral_texts(model, tokenizer, pairs.encoding)[part] for part in (slice(2), slice(6, 8))
    )
    rollouts = [text._replace(ids=text.ids[: text.answer] + (text.ids[text.answer :] * 2)) for text in others]
    rollouts = [
        text._replace(ids=text.ids + list(range(100, 132))) for text in rollouts if request.param == "late"
    ]
    layers = TuneOptions().resolve_layers(model.config.num_hidden_layers)
    start = 0.1 * torch.randn(
        len(layers), model.config.hidden_size, generator=torch.Generator().manual_seed(0)
    )
    with freeze_parameters(model):
        trainer = OffsetTrainer(model, layers, start)
        terms = build_loss_terms(model, positives, negatives, neutral, rollouts)
        reference = torch.cat(predict_answers(model, neutral, {}))

    def run_trainer(step_count=STEP_COUNT):
        with freeze_parameters(model):
            trainer.cache_lower_blocks(terms)
            return [trainer.compute_gradient(terms) for _ in range(step_count)]

    def run_autograd(step_count=STEP_COUNT):
        texts = positives, negatives, neutral, rollouts
        return [
            compute_reference_gradient(model, layers, start, *texts, reference) for _ in range(step_count)
        ]

    (actual,), (expected,) = run_trainer(1), run_autograd(1)
    assert (actual - expected).norm() < 1e-3 * expected.norm()
    return f"tune, smollm2, {STEP_COUNT} {request.param} steps", run_trainer, run_autograd


@pytest.mark.parametrize("contender", [*BOTH_WAYS, "plain autograd"])
def test_steps(benchmark, steps, contender):
    group, run_trainer, run_autograd = steps
    record_benchmark(
        benchmark, run_trainer if contender in BOTH_WAYS else run_autograd, group, contender, rounds=3
    )
