"""Whole calls through the public API, on a Llama of 8B parameters with random bf16 weights. GPU only.

Each time is that of the second call, so it excludes kernel compilation. *GPU busy* is the mean utilisation
that `nvidia-smi` sampled while the call ran repeatedly for at least a second. Random weights never emit the
end token, so every answer runs to its limit.
"""

import statistics
import subprocess
import time
from contextlib import contextmanager

import pytest
import torch

import steer_kernels as sk
from bench import capture_models, capture_pairs
from bench.measure import CUDA, measure_seconds, record_benchmark

pytestmark = [
    pytest.mark.skipif(not CUDA, reason="needs a CUDA device"),
    pytest.mark.filterwarnings("ignore:nothing steers"),  # a random model generates noise
]

PAIRS = sk.example_pairs("poetic")
CITY_PAIRS = capture_pairs.build_city_pairs(512)
TEXTS = [f"{CITY_PAIRS[index % 512].positive} {index}" for index in range(5000)]


def build_generate_call(prompt_count):
    return lambda model, tokenizer, vector: sk.generate(model, tokenizer, TEXTS[:prompt_count], vector)


CALLS = {
    "train, 512 pairs": lambda model, tokenizer, _: sk.train(model, tokenizer, CITY_PAIRS),
    "optimize, 512 pairs": lambda model, tokenizer, _: sk.optimize(model, tokenizer, CITY_PAIRS),
    "detect, 5,000 texts": lambda model, tokenizer, vector: sk.detect(model, tokenizer, TEXTS, vector),
    **{f"generate 64 tokens, batch of {count}": build_generate_call(count) for count in (1, 32, 256)},
    "tune, two strengths": lambda model, tokenizer, _: sk.tune(model, tokenizer, PAIRS, strengths=[1, 1.25]),
    "calibrate": lambda model, tokenizer, _: sk.calibrate(model, tokenizer, PAIRS),
    "assess": lambda model, tokenizer, vector: sk.assess(model, tokenizer, PAIRS, vector),
    "elicit": lambda model, tokenizer, _: sk.elicit(model, tokenizer, "Be gloomy."),
}


@pytest.fixture(scope="module")
def call_arguments():
    model, tokenizer = capture_models.load_benchmark_model("llama-8b")
    return model, tokenizer, sk.train(model, tokenizer, CITY_PAIRS[:64], layers="12..20")


@contextmanager
def sample_utilisation():
    """Yield a list that holds the GPU's utilisation samples, in percent, once the block has ended."""
    samples, device_id = [], f"GPU-{torch.cuda.get_device_properties(0).uuid}"
    query = ["--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", "--loop-ms=50"]
    with subprocess.Popen(["nvidia-smi", f"--id={device_id}", *query], stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()  # the first sample predates the block
            yield samples
        finally:
            process.terminate()
        samples += [int(line) for line in process.stdout if line.strip().isdigit()]


@pytest.mark.parametrize("name", CALLS)
def test_workflow(benchmark, call_arguments, name):
    results = []

    def run_call():
        results[:] = [CALLS[name](*call_arguments)]

    first_call_seconds = measure_seconds(run_call)
    with sample_utilisation() as samples:
        deadline = time.perf_counter() + 1
        record_benchmark(benchmark, run_call, name, "steer_kernels", rounds=1)
        while time.perf_counter() < deadline:
            measure_seconds(run_call)
    assert results[0] is not None
    utilisation = f"{statistics.fmean(samples):.0f}%" if samples else "not reported"
    benchmark.extra_info["note"] = f"GPU busy {utilisation}; first call {first_call_seconds:.2g} s"
