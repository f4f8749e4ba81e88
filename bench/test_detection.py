"""`detect` at the middle layer, tokenisation included, against the usual baseline: a padded forward pass.

That pass takes batches of 32 texts in their given order, with `output_hidden_states`, and projects every
token. Short texts are model-written sentences, and long ones join 2 to 12 of them. We gain least where
a vector that was trained on last tokens reads long texts, since it reads them twice: whole for their tokens,
and by sentences for their scores. `tokens=False` saves the first. The tiny model shows the cost of all
else, and the memory of a large job.
"""

import json
import random
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import steer_kernels as sk
from bench import capture_models
from bench.measure import BOTH_WAYS, CUDA, get_peak_memory, record_benchmark, reset_peak_memory
from tests.support.models import make_tiny_model, make_tiny_tokenizer

TRAITS = json.loads(Path(__file__).with_name("sentences.json").read_text(encoding="utf-8"))["traits"]
SENTENCES = [sentence for trait in TRAITS.values() for side in trait.values() for sentence in side]
COUNTS = {"short": 4096, "long": 1024} if CUDA else {"short": 96, "long": 16}


def build_texts(kind):
    rng, (minimum, maximum) = random.Random(0), (1, 1) if kind == "short" else (2, 12)
    # The number keeps texts from sharing a prefix, which we would compute only once.
    joined = (" ".join(rng.sample(SENTENCES, rng.randint(minimum, maximum))) for _ in range(COUNTS[kind]))
    return [f"{number} {text}" for number, text in enumerate(joined)]


@pytest.fixture(scope="module", params=["smollm2", "gpt2"])
def model_with_vectors(request):
    model, tokenizer = capture_models.load_benchmark_model(request.param)
    pairs = list(zip(*TRAITS["praise"].values(), strict=True))[:8]
    middle = model.config.num_hidden_layers // 2 - 1
    vectors = {
        token: sk.train(model, tokenizer, pairs, layers=middle, token=token) for token in ("last", "mean")
    }
    return request.param, model, tokenizer, vectors


@torch.no_grad()
def run_padded_pass(model, tokenizer, texts, vector):
    (layer,), token_scores = vector.layers, []
    negative, positive = vector.levels[layer]
    for start in range(0, len(texts), 32):
        batch = tokenizer(texts[start : start + 32], padding=True, padding_side="right", return_tensors="pt")
        hidden = model(**batch.to(model.device), output_hidden_states=True, use_cache=False).hidden_states
        scores = (hidden[layer + 1].float() @ vector.directions[layer] - negative) / (positive - negative)
        token_scores += [
            row[:length] for row, length in zip(scores.cpu(), batch.attention_mask.sum(1), strict=True)
        ]
    return token_scores


@pytest.mark.parametrize("contender", [*BOTH_WAYS, "padded pass"])
@pytest.mark.parametrize(("kind", "token"), [("short", "last"), ("long", "mean"), ("long", "last")])
def test_one_vector(benchmark, model_with_vectors, kind, token, contender):
    name, model, tokenizer, vectors = model_with_vectors
    texts, vector = build_texts(kind), vectors[token]
    actual, baseline = (run(model, tokenizer, texts[:2], vector) for run in (sk.detect, run_padded_pass))
    for row, expected in zip(actual, baseline, strict=True):
        assert row.token_scores[1:] == pytest.approx(expected[1:].tolist(), abs=0.2 if CUDA else 1e-3)
    run = sk.detect if contender in BOTH_WAYS else run_padded_pass
    group = f"detect, {name}, {len(texts)} {kind} texts, token={token}"
    record_benchmark(
        benchmark,
        lambda: run(model, tokenizer, texts, vector),
        group,
        contender,
        2 if run is sk.detect else 1,
    )


def test_without_token_scores(benchmark, model_with_vectors):
    name, model, tokenizer, vectors = model_with_vectors
    texts = build_texts("long")
    group = f"detect, {name}, {len(texts)} long texts, token=last"
    run_detect = lambda: sk.detect(model, tokenizer, texts, vectors["last"], tokens=False)  # noqa: E731
    record_benchmark(benchmark, run_detect, group, "steer_kernels, tokens=False", 2)


def test_a_hundred_vectors(benchmark, model_with_vectors):
    name, model, tokenizer, vectors = model_with_vectors
    texts, one = build_texts("short"), vectors["last"]
    (layer,) = one.layers
    many = [replace(one, directions={layer: one.directions[layer].roll(shift)}) for shift in range(100)]
    single, batched = (
        sk.detect(model, tokenizer, texts[:4], given).scores[:, -1] for given in (many[-1], many)
    )
    torch.testing.assert_close(single, batched, atol=1e-3, rtol=1e-3)
    group = f"detect, {name}, {len(texts)} short texts, token=last"
    record_benchmark(
        benchmark, lambda: sk.detect(model, tokenizer, texts, many), group, "steer_kernels, 100 vectors", 2
    )


@pytest.mark.skipif(CUDA, reason="measures the host's memory")
@pytest.mark.parametrize("count", [10_000, 100_000])
def test_many_texts(benchmark, count):
    model, tokenizer = make_tiny_model(num_hidden_layers=2), make_tiny_tokenizer()
    texts = [f"{number * 7919 % 10**6:06} is up" for number in range(count)]
    vector = sk.train(model, tokenizer, [("It is up", "It is no")], layers=0)
    sk.detect(model, tokenizer, texts[:5000], vector)
    before = reset_peak_memory()
    record_benchmark(
        benchmark,
        lambda: sk.detect(model, tokenizer, texts, vector),
        f"detect, tiny Llama, {count:,} texts",
        "steer_kernels",
        1,
    )
    benchmark.extra_info["note"] = f"{(get_peak_memory() - before) / 1e6:.0f} MB at the peak, scores included"
