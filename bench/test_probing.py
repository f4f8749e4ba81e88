"""A truth probe at every layer, with five stratified folds, on Marks and Tegmark's statements about cities.

Ours is `optimize(folds=5)` with its defaults: caa and logistic, with their scores and the winner's refit.
scikit-learn runs `cross_val_score` on `LogisticRegression` for each layer, in a process per core: with its
defaults, which stops at 100 iterations, before it has converged; behind a `StandardScaler`; and, only with
STEER_KERNELS_BENCH_FULL=1, for up to 1,000 iterations. The whole job uses its defaults, after padded
batches with `output_hidden_states` and no output head. The notes give each one's AUROC at its best layer.
The recipe's 300 steps are bound by arithmetic: only fewer steps are faster.

The last rows train caa on 100,000 texts through a tiny Llama, from running sums and from kept activations.
"""

import os
import warnings
from pathlib import Path

import pytest
import torch
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.parallel import Parallel, delayed

import steer_kernels as sk
from bench import capture_models
from bench.measure import CUDA, DEVICE, FULL, get_peak_memory, record_benchmark, reset_peak_memory
from tests.support.models import make_tiny_model, make_tiny_tokenizer

OWN_OPTIONS = {
    "steer_kernels": {},
    "steer_kernels, not standardized": {"standardize": False},
    "steer_kernels, 50 steps": {"steps": 50},
}
PEER_PROBES = {
    "scikit-learn": LogisticRegression(),
    "scikit-learn, scaled": make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000)),
}
if FULL:
    PEER_PROBES["scikit-learn, 1,000 iterations"] = LogisticRegression(max_iter=1000)
BATCH_SIZE = 512 if CUDA else 32  # the peer's best, as in the capture suite


@pytest.fixture(scope="module")
def cities():
    path = Path(os.environ.get("STEER_KERNELS_TEST_DATA", "")) / "cities.csv"
    if not path.is_file():
        pytest.skip("needs cities.csv in STEER_KERNELS_TEST_DATA")
    return *capture_models.load_benchmark_model("smollm2"), sk.load_labelled(path)


@pytest.fixture(scope="module")
def activations(cities):
    results = sk.capture(*cities)
    compute_peer_auroc(
        PEER_PROBES["scikit-learn"], results.rows[: 2 * torch.get_num_threads(), :, :2], results.labels
    )  # starts the workers
    return results


@pytest.fixture(scope="module")
def own_results():
    """Each group's `extra_info` for steer_kernels, which later contenders extend."""
    return {}


def compute_own_auroc(*inputs, **options):
    return max(row.auroc for row in sk.optimize(*inputs, folds=5, **options).candidates if not row.failed)


def compute_peer_auroc(probe, rows, labels):
    """Each worker has one BLAS thread."""
    scoring = delayed(cross_val_score)
    jobs = (scoring(probe, layer, labels, cv=5, scoring="roc_auc") for layer in rows.float().cpu().numpy())
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return max(folds.mean() for folds in Parallel(n_jobs=torch.get_num_threads())(jobs))


@torch.inference_mode()
def capture_hidden_states(model, tokenizer, texts):
    """[L, N, D] at each text's last token."""
    results = []
    for start in range(0, len(texts), BATCH_SIZE):
        batch = tokenizer(
            texts[start : start + BATCH_SIZE], padding=True, padding_side="right", return_tensors="pt"
        )
        states = model.base_model(
            **batch.to(DEVICE), output_hidden_states=True, use_cache=False
        ).hidden_states
        last = batch.attention_mask.sum(1) - 1
        results.append(torch.stack([layer[range(len(last)), last] for layer in states[1:]]))
    return torch.cat(results, 1)


def benchmark_probe(benchmark, own_results, run_once, group, contender, rounds):
    """Time `run_once`, and assert that our best AUROC, measured first, is within 0.02 of every peer's."""
    results = []
    record_benchmark(benchmark, lambda: results.append(run_once()), group, contender, rounds)
    benchmark.extra_info["auroc"] = round(float(results[-1]), 4)
    own_info = own_results.setdefault(group, benchmark.extra_info)
    name = contender.replace("steer_kernels", "ours")
    own_info["note"] = (
        f"{own_info['note']}; {name} {results[-1]:.3f}"
        if "note" in own_info
        else f"AUROC: {name} {results[-1]:.3f}"
    )
    assert (
        CUDA or contender in OWN_OPTIONS or own_info["auroc"] > results[-1] - 0.02
    )  # on a GPU the weights are random


@pytest.mark.parametrize("contender", [*OWN_OPTIONS, *PEER_PROBES])
def test_fitting(benchmark, own_results, activations, contender):
    def run_once():
        if contender in OWN_OPTIONS:
            return compute_own_auroc(activations, **OWN_OPTIONS[contender])
        return compute_peer_auroc(PEER_PROBES[contender], activations.rows, activations.labels)

    group = "fitting, smollm2, 30 × 1,496 × 576"
    benchmark_probe(benchmark, own_results, run_once, group, contender, 1)


@pytest.mark.parametrize("contender", ["steer_kernels", "output_hidden_states + scikit-learn"])
def test_whole_job(benchmark, own_results, cities, activations, contender):
    model, tokenizer, texts = cities
    first = capture_hidden_states(model, tokenizer, texts.texts[:4])  # it also warms the peer up
    assert torch.cosine_similarity(first[:-1], activations.rows[:-1, :4], dim=-1).min() > (
        0.95 if CUDA else 0.9999
    )

    def run_once():
        if contender in OWN_OPTIONS:
            return compute_own_auroc(*cities)
        return compute_peer_auroc(
            PEER_PROBES["scikit-learn"], capture_hidden_states(model, tokenizer, texts.texts), texts.labels
        )

    benchmark_probe(
        benchmark, own_results, run_once, "from texts to the best layer, smollm2, 1,496 texts", contender, 1
    )


@pytest.mark.parametrize("contender", ["steer_kernels", "steer_kernels, keeping the activations"])
def test_running_sums(benchmark, own_results, contender):
    model, tokenizer = make_tiny_model(hidden_size=128).to(DEVICE), make_tiny_tokenizer()
    numbers = [f"{number * 7919 % 10**6:06}" for number in range(100_000)]
    texts = sk.Labelled([f"{n} up" for n in numbers[:60_000]], [f"{n} no" for n in numbers[60_000:]])
    sk.train(model, tokenizer, sk.Labelled(texts.positive[:500], texts.negative[:500]))
    results, group, before = [], "train, tiny Llama, 100,000 labelled texts", reset_peak_memory()

    def run_once():
        inputs = (model, tokenizer, texts)
        results.append(sk.train(*inputs) if contender in OWN_OPTIONS else sk.train(sk.capture(*inputs)))

    record_benchmark(benchmark, run_once, group, contender, 1)
    benchmark.extra_info["extra_memory_mb"] = extra = round((get_peak_memory() - before) / 2**20)
    own_info, vector = own_results.setdefault(group, (benchmark.extra_info, results[0]))
    if contender not in OWN_OPTIONS:
        own_info["note"] = f"keeping them takes {extra} MB"
        torch.testing.assert_close(vector.offsets, results[0].offsets, atol=1e-4, rtol=1e-3)
