"""The unembedding's covariance against `torch.cov`, alone and with both of its roots.

On a CPU the larger shape takes a minute and 5 GB, so it runs only with STEER_KERNELS_BENCH_FULL=1.
"""

import pytest
import torch

import steer_kernels as sk
from bench.measure import CUDA, DEVICE, FULL, get_peak_memory, reset_peak_memory, synchronize_after
from steer_kernels.geometry.covariance import compute_moments

SHAPES = [(50_257, 768, torch.float32)]  # GPT-2
if CUDA or FULL:
    SHAPES.append((128_256, 2048, torch.bfloat16))  # Llama 3.2 1B


def compute_roots(weight):
    geometry = sk.CausalGeometry.from_unembedding(weight)
    return geometry.covariance, geometry.sqrt, geometry.inverse_sqrt


def compute_torch_covariance(weight):
    return (torch.cov(weight.double().T, correction=0),)


def compute_torch_roots(weight):
    (covariance,) = compute_torch_covariance(weight)
    values, vectors = torch.linalg.eigh(covariance)
    return covariance, vectors * values.sqrt() @ vectors.T, vectors * values.rsqrt() @ vectors.T


CASES = {
    ("covariance", "steer_kernels"): lambda weight: compute_moments(weight)[1:],
    ("covariance", "torch.cov"): compute_torch_covariance,
    ("covariance and roots", "steer_kernels"): compute_roots,
    ("covariance and roots", "torch.cov + eigh"): compute_torch_roots,
}


@pytest.fixture(scope="module", params=SHAPES, ids=lambda shape: f"{shape[0]}x{shape[1]}")
def weight(request):
    row_count, width, dtype = request.param
    torch.manual_seed(0)
    return torch.randn(row_count, width, dtype=dtype, device=DEVICE).add_(0.5)


def assert_correct(weight, covariance, *roots):
    (expected,) = compute_torch_covariance(weight[:, ::16])
    torch.testing.assert_close(covariance[::16, ::16], expected, rtol=0, atol=1e-12)
    if roots:
        sqrt, inverse_sqrt = roots
        torch.testing.assert_close(covariance @ inverse_sqrt, sqrt, rtol=0, atol=1e-9)
        torch.testing.assert_close(sqrt @ sqrt, covariance, rtol=0, atol=1e-9)


@pytest.mark.parametrize(("operation", "contender"), CASES)
def test_covariance(benchmark, weight, operation, contender):
    run = synchronize_after(CASES[operation, contender])
    row_count, width = weight.shape
    is_slow = DEVICE == "cpu" and width > 1000
    warmup_weight = weight[: 2 * width] if is_slow else weight
    assert_correct(warmup_weight, *run(warmup_weight))

    benchmark.group = f"{operation}, {row_count:,} × {width:,}"
    before = reset_peak_memory()
    # The peak is that of one call: over several rounds it would include the previous round's results.
    results = benchmark.pedantic(run, (weight,), rounds=1) if is_slow else run(weight)
    extra_bytes = get_peak_memory() - before - sum(result.nbytes for result in results)
    if not is_slow:
        benchmark.pedantic(run, (weight,), rounds=5)
    benchmark.extra_info.update(contender=contender, extra_memory_mb=round(extra_bytes / 1e6))
    assert_correct(weight, *results)
    assert contender != "steer_kernels" or extra_bytes < 256e6
