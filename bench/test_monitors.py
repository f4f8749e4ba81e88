"""`set_threshold` by false-positive rate, with each pooling, against a padded pass and a sort of its scores.

The tiny model shows the cost of everything but the model, on many texts.
"""

import pytest
import torch

import steer_kernels as sk
from bench import capture_models
from bench.measure import record_benchmark
from bench.test_detection import SENTENCES, TRAITS, run_padded_pass
from steer_kernels.detection.options import DEFAULT_WINDOW
from tests.support.models import make_tiny_model, make_tiny_tokenizer


@pytest.fixture(scope="module", params=[("smollm2", 99), ("tiny Llama", 9_999)], ids=str)
def job(request):
    name, text_count = request.param
    if name == "smollm2":
        model, tokenizer = capture_models.load_benchmark_model(name)
    else:
        model, tokenizer = make_tiny_model(), make_tiny_tokenizer()
        tokenizer.pad_token = tokenizer.eos_token
    pairs = list(zip(*TRAITS["praise"].values(), strict=True))[:8]
    vector = sk.train(model, tokenizer, pairs, layers=model.config.num_hidden_layers // 2 - 1, token="mean")
    # The number keeps texts from sharing a prefix, which we would compute only once.
    texts = [f"{index * 7919 % 10**4} {SENTENCES[index % len(SENTENCES)]}" for index in range(text_count)]
    return name, (model, tokenizer, texts, vector)


def compute_peer_threshold(arguments, pooling):
    rows = [row[1:] for row in run_padded_pass(*arguments)]
    if pooling == "max":
        rows = [row.unfold(0, min(DEFAULT_WINDOW, len(row)), 1).mean(1).max() for row in rows]
    return torch.stack([row.mean() for row in rows]).topk((len(rows) + 1) // 100).values[-1]


@pytest.mark.parametrize("contender", ["steer_kernels", "padded pass"])
@pytest.mark.parametrize("pooling", ["mean", "max"])
def test_threshold(benchmark, job, pooling, contender):
    name, arguments = job
    calls = {
        "steer_kernels": lambda: sk.set_threshold(*arguments, false_positive_rate=0.01, pooling=pooling),
        "padded pass": lambda: compute_peer_threshold(arguments, pooling),
    }
    group = f"set_threshold, {name}, {len(arguments[2]):,} negatives, pooling={pooling}"
    record_benchmark(benchmark, calls[contender], group, contender, 1)
