"""Tests that need a real GPU: full-size parity, offsets past 2³¹, streams, memory and gradients."""

from unittest import mock

import pytest
import torch
from torch.testing import assert_close

import steer_kernels as sk
from steer_kernels.backends import graphs
from steer_kernels.sweeps.concepts import sweep_concepts
from steer_kernels.tuning.tune import tune
from tests.support.activations import CASES, assert_fits, assert_sweeps, force_regime, make_sides
from tests.support.concepts import write_concepts
from tests.support.models import PAIRS, make_tiny_model, make_tiny_tokenizer

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("regime", "shape", "dtype"),
    [
        ("gram", (40, 128, 4096), torch.bfloat16),
        ("gram", (12, 50, 768), torch.float16),
        ("gram", (9, 250, 768), torch.float32),
        ("gram", (9, 509, 1001), torch.float16),
        ("gram", (3, 1000, 2048), torch.bfloat16),
        ("gram", (3, 1500, 2048), torch.bfloat16),
        ("gram", (2, 3000, 1024), torch.bfloat16),
        ("rows", (40, 700, 4096), torch.bfloat16),
        ("rows", (1, 9001, 577), torch.float32),
        ("rows", (2, 1000, 8192), torch.float16),
        ("rows", (1, 1000, 16384), torch.bfloat16),
    ],
    ids=str,
)
def test_full_size_parity_and_identical_bits(regime, shape, dtype):
    data = make_sides(*shape, dtype=dtype, device="cuda")
    with force_regime(regime):
        for method, options in CASES:
            assert_fits(*data, method, "triton", **options)
            first, *repeated = (sk.fit(*data, method, backend="triton", **options) for _ in range(4))
            assert all(torch.equal(first, other) for other in repeated)


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize("pairs", [101, 301])
def test_sweep_with_folds_and_permutations(backend, pairs):
    data = make_sides(5, pairs, 300, dtype=torch.bfloat16, device="cuda")
    assert_sweeps(*data, backend, folds=3, permutations=3, standardize=True)


def test_large_raw_activations():
    positive, negative = (100 * side for side in make_sides(8, 100, 768, device="cuda"))
    expected = sk.fit(positive.double(), negative.double(), "logistic", backend="reference")
    assert (sk.fit(positive, negative, "logistic") * expected).sum(-1).min() >= 0.999


@pytest.mark.parametrize("regime", ["gram", "rows"])
def test_offsets_past_32_bits(regime):
    small = make_sides(3, 32, 256, dtype=torch.bfloat16, device="cuda")
    storage = torch.empty(2**31 + 2**15, dtype=torch.bfloat16, device="cuda")
    strided = storage.as_strided((3, 32, 256), (2**30, 256, 1)).copy_(small[0])
    with force_regime(regime):
        for method, options in CASES:
            assert torch.equal(
                sk.fit(strided, small[1], method, **options), sk.fit(*small, method, **options)
            )


@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_tf32_and_autocast_do_not_change_the_result(backend):
    data = make_sides(4, 64, 512, device="cuda")
    baseline = sk.sweep(*data, backend=backend)
    torch.backends.cuda.matmul.allow_tf32 = True
    try:
        with torch.autocast("cuda"):
            actual = sk.sweep(*data, backend=backend)
        assert torch.backends.cuda.matmul.allow_tf32
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False
    assert list(actual.candidates) == list(baseline.candidates)
    assert torch.equal(actual.direction, baseline.direction)


def test_every_step_goes_to_the_callers_stream():
    data = make_sides(32, 256, 1024, dtype=torch.bfloat16, device="cuda")
    expected, square = sk.fit(*data, "logistic"), torch.randn(4096, 4096, device="cuda")
    torch.cuda.synchronize()
    for _ in range(20):  # a launch on the default stream would wait behind these
        square @ square
    with torch.cuda.stream(torch.cuda.Stream()):
        assert torch.equal(sk.fit(*data, "logistic"), expected)


@pytest.mark.parametrize("shape", [(5, 40, 300), (5, 200, 300), (24, 512, 256)], ids=str)
@pytest.mark.parametrize("options", [{}, {"folds": 3, "standardize": True, "center": False}], ids=str)
def test_a_replayed_sweep_has_the_eager_bits_on_new_values(shape, options):
    buffers = make_sides(*shape, device="cuda")
    for _ in range(2):
        earlier = sk.sweep(*buffers, **options)
    earlier_direction, graph_count = earlier.direction.clone(), len(graphs._graphs)
    data = make_sides(*shape, seed=1, device="cuda")
    for buffer, side in zip(buffers, data, strict=True):
        buffer.copy_(side)
    replayed = sk.sweep(*buffers, **options)
    assert len(graphs._graphs) == graph_count > 0
    with mock.patch.object(graphs, "_supports_graphs", lambda *_: False):
        eager = sk.sweep(*data, **options)
    assert list(replayed.candidates) == list(eager.candidates)
    assert torch.equal(replayed.direction, eager.direction)
    assert torch.equal(earlier.direction, earlier_direction)


def test_a_replayed_sweep_finds_pairs_that_became_duplicates():
    data = make_sides(3, 40, 64, device="cuda")
    for _ in range(2):
        sk.sweep(*data)
    for side in data:
        side[:, 20:] = side[:, :20].clone()
    assert_sweeps(*data, "auto")


def test_no_copy_of_the_input():
    data = make_sides(32, 512, 8192, dtype=torch.bfloat16, device="cuda")
    sk.sweep(*(side[:2] for side in data))  # another shape, so that the measured call is not a replay
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    sk.sweep(*data)
    assert torch.cuda.max_memory_allocated() - before < 32 * 1024**2 * 4 + 256e6


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_covariance_and_its_roots(dtype):
    weight = (torch.randn(50_257, 600, device="cuda") + 3).to(dtype)  # two chunks, and a ragged panel
    with torch.autocast("cuda"):
        geometry = sk.CausalGeometry.from_unembedding(weight)
    assert_close(geometry.covariance, torch.cov(weight.double().T, correction=0), rtol=0, atol=1e-12)
    identity = torch.eye(600, dtype=torch.float64, device="cuda")
    assert_close(
        geometry.inverse_sqrt @ geometry.covariance @ geometry.inverse_sqrt, identity, rtol=0, atol=1e-9
    )


def test_memory_beyond_the_weights_and_the_results_is_under_256_mb():
    weight = torch.randn(128_256, 2048, device="cuda", dtype=torch.bfloat16)
    sk.CausalGeometry.from_unembedding(weight[:, :64])  # cuBLAS keeps its workspace from here on
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    geometry = sk.CausalGeometry.from_unembedding(weight)
    assert torch.cuda.max_memory_allocated() - before - 3 * geometry.covariance.nbytes < 256e6


def test_a_sweep_begun_on_the_gpu_resumes_on_the_cpu(tmp_path):
    """Fake CUDA tensors are a subclass, whose bits the digest of the weights does not read."""
    rest = make_tiny_tokenizer(), write_concepts(tmp_path / "concepts", 1), tmp_path / "out"
    statuses = [sweep_concepts(make_tiny_model().to(device), *rest)[0].status for device in ("cuda", "cpu")]
    assert statuses == ["done", "reused"]


@pytest.mark.filterwarnings("ignore:nothing steers")  # a random model writes noise
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_tuning_gives_a_finite_vector(dtype):
    model = make_tiny_model(dtype=dtype).cuda()
    vector = tune(model, make_tiny_tokenizer(), PAIRS, steps=2, strengths=[1], max_new_tokens=4).vector
    assert all(0 < offset.norm() < torch.inf for offset in vector.offsets.values())
