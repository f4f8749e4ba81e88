"""`train` from texts to directions, tokenisation included, beside repeng and steering-vectors.

The peers run on the same torch and transformers as we do. By default each runs at the batch sizes that
were its best; STEER_KERNELS_BENCH_SCAN=1 tries others too. probelab is absent: it captures through mirin,
which is not on PyPI.
"""

import os
from unittest import mock

import numpy as np
import pytest
import torch

import steer_kernels as sk
from bench import capture_models, capture_pairs
from bench.measure import BOTH_WAYS, CUDA, record_benchmark
from steer_kernels.batching import tree_check
from tests.support.models import compute_block_outputs, make_tiny_model, make_tiny_tokenizer

MODELS = ["smollm2", "gpt2", "llama-8b"] if CUDA else ["smollm2", "gpt2"]
COUNTS = (
    {"cities": 512, "personas": 192, "questions": 64, "unrelated": 192}
    if CUDA
    else {"cities": 48, "personas": 16, "questions": 4, "unrelated": 12}
)
# Texts in a batch. On a CPU the peers were fastest, to within 5%, with a few hundred tokens in one.
BEST_BATCH_SIZES = {"cities": 32, "personas": 8, "questions": 4, "unrelated": 16}
PEERS = ("repeng", "steering-vectors")


def get_batch_sizes(peer, kind):
    if os.environ.get("STEER_KERNELS_BENCH_SCAN"):
        return (1, 2, 4, 8, 16, 32, 64, 256, 1024)
    if CUDA:  # repeng's time goes to a copy per text and layer, whatever the batch
        return (256,) if peer == "repeng" else (64, 512)
    return (BEST_BATCH_SIZES[kind],)


@pytest.fixture(scope="module", params=MODELS)
def loaded_model(request):
    name = request.param
    yield name, *capture_models.load_benchmark_model(name)
    if CUDA:
        torch.cuda.empty_cache()


def render_pairs(tokenizer, pairs):
    def render_text(text):
        if isinstance(text, str):
            return text
        return tokenizer.apply_chat_template(text, tokenize=False, continue_final_message=True)

    return [(render_text(pair.positive), render_text(pair.negative)) for pair in pairs]


def train_with_steer_kernels(model, tokenizer, pairs, layers="all"):
    """Every contender returns the mean difference at layer 1, for the check."""
    return sk.train(model, tokenizer, pairs, layers=layers).directions.get(1)


def train_with_repeng(model, tokenizer, pairs, batch_size):
    with mock.patch.object(np, "float_", np.float64, create=True):  # its annotations predate NumPy 2
        peer = pytest.importorskip("repeng")
    entries = [peer.DatasetEntry(*sides) for sides in render_pairs(tokenizer, pairs)]
    captured = {}
    peer.ControlVector.train(
        model,
        tokenizer,
        entries,
        batch_size=batch_size,
        transform_hiddens=lambda rows: captured.update(rows) or rows,
    )
    return torch.from_numpy(captured[1][::2] - captured[1][1::2]).mean(0)


def train_with_steering_vectors(model, tokenizer, pairs, batch_size):
    peer = pytest.importorskip("steering_vectors")
    vector = peer.train_steering_vector(
        model, tokenizer, render_pairs(tokenizer, pairs), batch_size=batch_size
    )
    return vector.layer_activations[1]


def check_direction(contender, model, tokenizer, pairs):
    """Compare with single runs. This also warms the contender up."""
    actual = contender(model, tokenizer, pairs).float().cpu()
    references, texts = vars(model).setdefault("single_runs", {}), sum(render_pairs(tokenizer, pairs), ())
    if texts not in references:
        rows = torch.stack(
            [compute_block_outputs(model, tokenizer(text).input_ids)[1, -1].float() for text in texts]
        )
        references[texts] = (rows[::2] - rows[1::2]).mean(0).cpu()
    assert torch.cosine_similarity(actual, references[texts], dim=0) > (0.95 if CUDA else 0.9999)


@pytest.mark.parametrize("contender", BOTH_WAYS)
@pytest.mark.parametrize("kind", COUNTS)
def test_ours(benchmark, loaded_model, kind, contender):
    name, model, tokenizer = loaded_model
    pairs = capture_pairs.BUILDERS[kind](COUNTS[kind])
    check_direction(train_with_steer_kernels, model, tokenizer, pairs[:2])
    train_with_steer_kernels(model, tokenizer, pairs)
    group = f"train, {name}, {len(pairs)} {kind} pairs"
    record_benchmark(
        benchmark, lambda: train_with_steer_kernels(model, tokenizer, pairs), group, contender, 3
    )


@pytest.mark.parametrize(
    ("kind", "peer", "batch_size"),
    [(kind, peer, size) for kind in COUNTS for peer in PEERS for size in get_batch_sizes(peer, kind)],
)
def test_peer(benchmark, loaded_model, kind, peer, batch_size):
    name, model, tokenizer = loaded_model
    pairs = capture_pairs.BUILDERS[kind](COUNTS[kind])

    def train_with_peer(model, tokenizer, pairs):
        return {"repeng": train_with_repeng, "steering-vectors": train_with_steering_vectors}[peer](
            model, tokenizer, pairs, batch_size
        )

    check_direction(train_with_peer, model, tokenizer, pairs[:2])
    group = f"train, {name}, {len(pairs)} {kind} pairs"
    rounds = 2 if CUDA and peer != "repeng" else 1
    record_benchmark(
        benchmark,
        lambda: train_with_peer(model, tokenizer, pairs),
        group,
        peer,
        rounds,
        batch_size=batch_size,
    )


def test_first_call(benchmark, loaded_model):
    """Includes the check that prefix trees are exact, whose result the other cases find cached."""
    name, model, tokenizer = loaded_model
    pairs = capture_pairs.build_city_pairs(COUNTS["cities"])
    check_direction(train_with_steer_kernels, model, tokenizer, pairs[:2])
    tree_check._CHECK_RESULTS.clear()
    group = f"train, {name}, {len(pairs)} cities pairs, a model's first call"
    record_benchmark(
        benchmark, lambda: train_with_steer_kernels(model, tokenizer, pairs), group, "steer_kernels", 1
    )


@pytest.mark.parametrize("contender", ["steer_kernels", "steer_kernels, all layers"])
def test_one_middle_layer(benchmark, loaded_model, contender):
    name, model, tokenizer = loaded_model
    pairs, middle = capture_pairs.build_city_pairs(COUNTS["cities"]), model.config.num_hidden_layers // 2 - 1
    alone, among_all = (sk.train(model, tokenizer, pairs[:4], layers=layers) for layers in (middle, "all"))
    torch.testing.assert_close(alone.directions[middle], among_all.directions[middle])
    layers = middle if contender == "steer_kernels" else "all"
    group = f"train layer {middle} only, {name}, {len(pairs)} cities pairs"
    record_benchmark(
        benchmark,
        lambda: train_with_steer_kernels(model, tokenizer, pairs, layers),
        group,
        contender,
        3 if CUDA else 2,
    )


@pytest.mark.skipif(CUDA, reason="measures planning, which runs on the host")
@pytest.mark.parametrize("count", [10_000, 100_000])
def test_many_pairs(benchmark, count):
    model, tokenizer = make_tiny_model(num_hidden_layers=2), make_tiny_tokenizer()
    pairs = [
        sk.Pair(f"{number * 7919 % 10**6:06} up", f"{number * 7919 % 10**6:06} no") for number in range(count)
    ]
    check_direction(train_with_steer_kernels, model, tokenizer, pairs[:8])
    record_benchmark(
        benchmark,
        lambda: train_with_steer_kernels(model, tokenizer, pairs),
        f"train, tiny Llama, {count:,} pairs",
        "steer_kernels",
        1,
    )
