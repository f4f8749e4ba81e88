"""From pairs to a selected vector on the device, with the backend that users get."""

import warnings
from functools import partial

import pytest
import torch

import steer_kernels as sk
from steer_kernels.backends import first_use
from tests.support.activations import TOLERANCE, assert_sweeps, compute_distance, force_regime, make_sides
from tests.support.models import PAIRS, make_tiny_model, make_tiny_tokenizer

pytestmark = pytest.mark.gpu


@pytest.fixture
def verified_variants(monkeypatch):
    """The variants that pass their first use, as in a new process."""
    monkeypatch.setattr(first_use.TRITON_OR_TORCH, "passed", passed := set())
    return passed


def test_pairs_become_the_references_vector_through_the_kernels(verified_variants):
    """With every default, and so with all 300 steps."""
    model, tokenizer = make_tiny_model().cuda(), make_tiny_tokenizer()
    actual = sk.optimize(model, tokenizer, PAIRS)
    expected = sk.optimize(model, tokenizer, PAIRS, backend="reference")
    assert {variant.primitive for variant in verified_variants} >= {
        "compute_gram",
        "iterate_power",
        "run_descent",
    }
    assert (actual.best.layer, actual.best.method) == (expected.best.layer, expected.best.method)
    for name in ("accuracy", "margin"):
        actual_value, expected_value = (
            [getattr(row, name) for row in result.candidates] for result in (actual, expected)
        )
        assert actual_value == pytest.approx(expected_value, abs=TOLERANCE)
    offsets = (result.vector.offsets[actual.best.layer] for result in (actual, expected))
    assert compute_distance(*(offset / offset.norm() for offset in offsets)) < TOLERANCE


@pytest.mark.parametrize("regime", ["gram", "rows"])
@pytest.mark.parametrize("options", [{}, {"standardize": True}], ids=str)
def test_labelled_texts_of_unequal_numbers_get_the_references_candidates(regime, options):
    model, tokenizer = make_tiny_model().cuda(), make_tiny_tokenizer()
    positives, negatives = zip(*PAIRS, strict=True)
    texts = sk.Labelled([*positives, *(f"{text} Again." for text in positives[:3])], negatives)
    with force_regime(regime):
        actual, expected = (
            sk.optimize(model, tokenizer, texts, layers=[1], steps=4, backend=backend, **options)
            for backend in ("auto", "reference")
        )
    actual_value, expected_value = (
        [row.margin for row in result.candidates] for result in (actual, expected)
    )
    assert actual_value == pytest.approx(expected_value, abs=TOLERANCE)


def test_past_512_pairs_the_loops_stay_on_the_kernels(verified_variants, monkeypatch):
    data = make_sides(1, 520, 16, dtype=torch.bfloat16, device="cuda")
    with force_regime("gram"):
        assert_sweeps(*data, "auto", steps=2)
        for loop in ("iterate_power", "run_descent"):
            monkeypatch.setattr(first_use.torch_backend, loop, None)
        assert sk.sweep(*data, steps=2).best.accuracy > 0.5


@pytest.mark.parametrize("regime", ["gram", "rows"])
def test_the_torch_backend_never_uses_triton(monkeypatch, regime):
    monkeypatch.setattr(first_use.CheckedKernels, "_resolve_backend", None)
    model, tokenizer = make_tiny_model().cuda(), make_tiny_tokenizer()
    with force_regime(regime):
        assert_sweeps(*make_sides(5, 20, 16, device="cuda"), "torch", steps=3)
        assert sk.train(model, tokenizer, PAIRS, method="pca", steps=3, backend="torch").layers
        assert sk.optimize(model, tokenizer, PAIRS, steps=3, backend="torch").vector.layers


@pytest.mark.parametrize(
    ("call", "limit"),
    [
        (partial(sk.sweep, steps=3), 1),
        # A permutation test first reads a sample of each row, to find repeated pairs.
        (partial(sk.sweep, steps=3, folds=2, permutations=2, standardize=True), 2),
        (sk.fit, 1),
        *((partial(sk.fit, method=method, steps=3), 1) for method in ("pca", "logistic")),
    ],
)
def test_reads_from_the_device(call, limit):
    data = make_sides(2, 50, 16, dtype=torch.bfloat16, device="cuda")
    for _ in range(2):  # the first call checks the kernels, and the second captures a graph
        call(*data)
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True) as recorded:
            warnings.simplefilter("always")
            call(*data)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert 1 <= sum("synchronizing CUDA operation" in str(warning.message) for warning in recorded) <= limit
