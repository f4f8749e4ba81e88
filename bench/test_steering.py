"""The overhead of `steer` in `model.generate`, and the scoring in `calibrate` against plain passes."""

import math
from contextlib import nullcontext
from dataclasses import replace
from statistics import median
from timeit import timeit

import pytest
import torch

import steer_kernels as sk
from bench import capture_models, capture_pairs
from bench.measure import CUDA, record_benchmark
from steer_kernels.datasets.examples import example_pairs, load_neutral_conversations
from tests.support.calibration import get_candidate_scores, score_candidates_naively
from tests.support.models import make_tiny_tokenizer
from tests.support.steering import make_random_ids, make_random_vector

NEW_TOKENS = 16
STRENGTHS = (0.5, 1.0, 1.5, 2.0, 3.0)


@pytest.fixture(scope="module", params=["smollm2", "llama-8b"] if CUDA else ["smollm2", "gpt2"])
def generator(request):
    return request.param, capture_models.load_benchmark_model(request.param)[0]


@pytest.mark.parametrize("contender", ["unsteered", "steer_kernels"])
def test_generation(benchmark, generator, contender):
    """Entering and leaving `steer` is timed too."""
    name, model = generator
    vector = make_random_vector(
        [model.config.num_hidden_layers // 2], width=model.config.hidden_size, scale=20
    )
    ids = make_random_ids(1, 16).to(model.device)
    options = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "pad_token_id": 0}

    def run(steered=contender == "steer_kernels"):
        with sk.steer(model, vector) if steered else nullcontext():
            return model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **options)

    assert not torch.equal(run(steered=True), run(steered=False))
    record_benchmark(
        benchmark, run, f"generate {NEW_TOKENS} tokens, steered at one layer, {name}", contender, rounds=5
    )
    if contender == "steer_kernels":
        benchmark.extra_info["time_over_unsteered_taking_turns"] = measure_interleaved_ratio(run)


def measure_interleaved_ratio(run, turns=5):
    """Timing drift exceeds the cost of steering, so each ratio comes from two consecutive runs."""

    def measure_run(steered):
        return timeit(lambda: run(steered).tolist(), number=1)

    return median(measure_run(True) / measure_run(False) for _ in range(turns))


@pytest.fixture(scope="module")
def chat_model():
    model, tokenizer = capture_models.load_benchmark_model("smollm2")
    if CUDA:
        tokenizer = make_tiny_tokenizer(chat=True)
        tokenizer.pad_token = tokenizer.eos_token
    return model.float(), tokenizer


@pytest.fixture(scope="module", params=["answer", "instruction"])
def job(request, chat_model):
    """Two implementations of the same scores, checked against each other."""
    (model, tokenizer), objective = chat_model, request.param
    pairs = (
        list(example_pairs("poetic"))[:4] if objective == "answer" else capture_pairs.build_persona_pairs(4)
    )
    # The plain passes take long on a CPU. Layers 7 and 22 skip as many blocks as all 30 do on average.
    layers = [2, 7, 14, 22, 27] if CUDA else [7, 22]
    neutral = load_neutral_conversations()[: 8 if CUDA else 4]
    # Scores on training pairs are not reported, so the record of them is cleared.
    vector = replace(sk.train(model, tokenizer, pairs, layers=layers), training_pairs=frozenset())

    def run_ours(strengths=STRENGTHS):
        options = {"strengths": strengths, "neutral": neutral, "holdout": 1, "kl_budget": math.inf}
        return get_candidate_scores(
            sk.calibrate(model, tokenizer, pairs, vector, max_new_tokens=0, **options)
        )

    def run_naively(strengths=STRENGTHS):
        return score_candidates_naively(model, tokenizer, pairs, vector, strengths, neutral, objective)

    torch.testing.assert_close(run_ours([2]), run_naively([2]), rtol=2e-3, atol=2e-3)
    group = f"calibrate, smollm2, {(len(layers) + 1) * len(STRENGTHS)} settings, {objective} objective"
    return group, {"steer_kernels": run_ours, "a forward pass per candidate": run_naively}


@pytest.mark.parametrize("contender", ["steer_kernels", "a forward pass per candidate"])
def test_calibrate(benchmark, job, contender):
    group, contenders = job
    record_benchmark(benchmark, contenders[contender], group, contender, rounds=1)
