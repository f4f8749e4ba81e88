"""The fast backends against the fp64 reference, and the reference against independent implementations."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression
from torch.nn.functional import normalize

import steer_kernels as sk
from steer_kernels.backends import library
from steer_kernels.backends.torch import blocks, products
from steer_kernels.fitting import cross_validation, planning
from tests.support.activations import (
    CASES,
    TOLERANCE,
    assert_fits,
    assert_sweeps,
    compute_distance,
    force_regime,
    make_sides,
)

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
VIEWS = [
    lambda x: x,
    lambda x: x.mT.contiguous().mT,
    lambda x: x.repeat_interleave(2, -1)[..., ::2],
    lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
]
shared_fixture = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


@shared_fixture
@given(
    st.integers(2, 70), st.integers(2, 90), *map(st.sampled_from, (DTYPES, CASES, VIEWS)), st.integers(0, 99)
)
def test_ragged_shapes(fast_backend, pairs, width, dtype, case, view, seed):
    positive, negative = make_sides(2, pairs, width, seed=seed, dtype=dtype)
    assert_fits(view(positive), negative, case[0], fast_backend, **case[1])


@settings(shared_fixture, max_examples=10)
@given(st.integers(10, 40), st.sampled_from([None, 2, 5]), st.booleans(), st.booleans(), st.integers(0, 99))
def test_sweeps(fast_backend, pairs, folds, standardize, center, seed):
    options = {"standardize": standardize, "center": center, "steps": 20, "shuffle": True, "seed": seed}
    assert_sweeps(
        *make_sides(2 + seed % 4, pairs, 19, seed=seed), fast_backend, folds=folds, permutations=5, **options
    )


@pytest.mark.parametrize("method", ["caa", "logistic"])
def test_one_pair(fast_backend, method):
    assert_fits(*make_sides(3, 1, 5), method, fast_backend)


def test_a_gram_matrix_for_pca_beside_rows_for_logistic():
    with force_regime("mixed"):
        assert_sweeps(*make_sides(3, 30, 12), "auto", folds=3, standardize=True, permutations=3, steps=20)


@pytest.mark.parametrize("lanes", [4, 8, 16])
@pytest.mark.parametrize("options", [{}, {"folds": 5, "permutations": 6, "standardize": True}])
def test_each_instruction_set(monkeypatch, lanes, options):
    monkeypatch.setattr(library, "LANES", lanes)
    assert_sweeps(*make_sides(2, 45, 130), "native", steps=30, **options)


def test_small_blocks_and_groups(fast_backend, monkeypatch):
    monkeypatch.setattr(blocks, "_CPU_BLOCK_ELEMENTS", 100)
    monkeypatch.setattr(blocks, "_MIN_BLOCK_WIDTH", 64)
    monkeypatch.setattr(products, "_MAX_STORED_ELEMENTS", 100)
    monkeypatch.setattr(planning, "_UNCHECKED_BYTES", 100)
    monkeypatch.setattr(cross_validation, "_BATCH_ELEMENTS", 100)
    positive, negative = make_sides(5, 40, 150)
    positive[3] += 0.05
    assert_sweeps(positive, negative, fast_backend, permutations=5, steps=8, standardize=True)
    assert_fits(positive, negative, "logistic", fast_backend, steps=8)


@pytest.mark.parametrize(("method", "options"), [CASES[0], CASES[1], CASES[4]])
def test_a_large_common_offset_causes_no_cancellation(fast_backend, method, options):
    positive, negative = make_sides(2, 30, 64)
    assert_fits(positive + 30, negative + (29 if method == "pca" else 30), method, fast_backend, **options)


def test_fp64_stays_fp64():
    positive, negative = make_sides(2, 20, 30, dtype=torch.float64)
    for method, options in CASES:
        actual = sk.fit(positive, negative, method, **options)
        assert (
            compute_distance(actual, sk.fit(positive, negative, method, backend="reference", **options))
            < 1e-12
        )


def test_pca_is_the_top_singular_vector(backend):
    positive, negative = make_sides(1, 40, 25)
    differences = (positive - negative)[0].double()
    top = torch.linalg.svd(differences - differences.mean(0)).Vh[0]
    top *= (top @ differences.mean(0)).sign()
    assert compute_distance(sk.fit(positive, negative, "pca", backend=backend), top) < TOLERANCE


def test_logistic_converges_to_scikit_learns_optimum(backend):
    positive, negative = (side[0] for side in make_sides(1, 30, 6))
    classifier = LogisticRegression(alpha=0.1 * 60, fit_intercept=False, tol=1e-12)
    classifier.fit(torch.cat([positive, negative]).double(), [1] * 30 + [0] * 30)
    actual = sk.fit(positive, negative, "logistic", backend=backend, learning_rate=1.0, decay=0.0, l2=0.1)
    assert compute_distance(actual, normalize(torch.from_numpy(classifier.coef_))) < TOLERANCE


@pytest.mark.hub
def test_real_activations(fast_backend, gpt2_activations):
    positive, negative = gpt2_activations
    for method, options in (CASES[0], CASES[2], CASES[4]):
        assert_fits(positive, negative, method, fast_backend, **options)
    actual = sk.fit(positive, negative, "logistic", backend=fast_backend).double()
    expected = sk.fit(positive.double(), negative.double(), "logistic", backend="reference")
    assert compute_distance(actual[:3], expected[:3]) < 1e-3
    assert (actual * expected).sum(-1).min() >= 0.999

    differences = (positive - negative).double()
    values = torch.linalg.svdvals(differences - differences.mean(1, keepdim=True))
    clear = values[:, 1] < 0.9 * values[:, 0]
    assert_fits(positive[clear], negative[clear], "pca", fast_backend)
