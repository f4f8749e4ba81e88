"""The behavior of `fit` and `score` on every backend."""

import math
import subprocess
import sys

import pytest
import torch

import steer_kernels as sk
from steer_kernels.backends import registry
from tests.support.activations import CASES, TOLERANCE, assert_fits, compute_distance, make_sides

METHODS = ["caa", "pca", "logistic"]
DEGENERATE = "training produced a zero or non-finite direction"


@pytest.mark.parametrize("method", METHODS)
def test_any_leading_axes(backend, method):
    positive, negative = (side.unflatten(0, (2, 3)) for side in make_sides(6, 9, 11))
    batched = sk.fit(positive, negative, method, backend=backend)
    assert (batched.shape, batched.dtype) == ((2, 3, 11), torch.float32)
    single = sk.fit(positive[1, 2], negative[1, 2], method, backend=backend)
    assert single.shape == (11,)
    assert compute_distance(batched[1, 2], single) < TOLERANCE


@pytest.mark.parametrize(("method", "options"), CASES)
def test_positives_project_higher_and_swapping_negates(backend, method, options):
    positive, negative = make_sides(2, 12, 20)
    direction = sk.fit(positive, negative, method, backend=backend, **options)
    assert (sk.score(positive, negative, direction).margin > 0).all()
    assert (
        compute_distance(sk.fit(negative, positive, method, backend=backend, **options), -direction)
        < TOLERANCE
    )


@pytest.mark.parametrize("method", ["caa", "pca"])
@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_the_result_is_scale_invariant(backend, method, scale):
    positive, negative = make_sides(2, 12, 20)
    scaled = sk.fit(positive * scale, negative * scale, method, backend=backend)
    assert compute_distance(scaled, sk.fit(positive, negative, method, backend=backend)) < TOLERANCE


@pytest.mark.parametrize(
    ("method", "option"),
    [
        ("pca", {"steps": 1}),
        ("pca", {"center": False}),
        ("logistic", {"steps": 3}),
        ("logistic", {"learning_rate": 0.5}),
        ("logistic", {"decay": 1.0}),
        ("logistic", {"l2": 0.5}),
        ("logistic", {"standardize": True}),
    ],
)
def test_every_option_has_an_effect_and_matches_the_reference(fast_backend, method, option):
    data = make_sides(1, 12, 20)
    assert (
        compute_distance(
            sk.fit(*data, method, backend=fast_backend, **option), sk.fit(*data, method, backend=fast_backend)
        )
        > 1e-3
    )
    assert_fits(*data, method, fast_backend, **option)


@pytest.mark.parametrize("method", METHODS)
def test_the_result_is_independent_of_global_precision_settings(backend, method):
    positive, negative = make_sides(2, 20, 64)
    baseline = sk.fit(positive, negative, method, backend=backend)
    before = positive.clone()
    torch.set_float32_matmul_precision("medium")
    torch.set_default_dtype(torch.float64)
    try:
        with torch.autocast("cpu"):
            repeated = sk.fit(positive.requires_grad_(), negative, method, backend=backend)
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")
        torch.set_default_dtype(torch.float32)
    assert torch.equal(baseline, repeated)
    assert torch.equal(positive, before)
    assert not repeated.requires_grad


@pytest.mark.parametrize("method", ["caa", "logistic"])
@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
def test_a_mean_of_rounding_noise_is_zero(backend, method, scale):
    positive, negative = (side * scale for side in make_sides(2, 9, 16))
    negative[1] = positive[1].roll(1, 0)
    with pytest.raises(ValueError, match=f"{DEGENERATE} at layer 7"):
        sk.fit(positive, negative, method, backend=backend, layers=[3, 7])


@pytest.mark.parametrize("pairs", [1, 6])
def test_pca_of_equal_differences_is_rejected(backend, pairs):
    _, negative = make_sides(1, pairs, 16)
    with pytest.raises(ValueError, match=f"{DEGENERATE} at layer 0"):
        sk.fit(negative + torch.linspace(0.1, 1, 16), negative, "pca", backend=backend)


def test_pca_of_a_zero_mean_starts_from_the_first_coordinate(backend):
    positive = torch.tensor([[3.0, 4, 0], [-3, -4, 0], [0, 0, 1], [0, 0, -1]])
    zeros = torch.zeros_like(positive)
    assert (
        compute_distance(sk.fit(positive, zeros, "pca", backend=backend), torch.tensor([0.6, 0.8, 0]))
        < TOLERANCE
    )
    with pytest.raises(ValueError, match=DEGENERATE):
        sk.fit(positive * torch.tensor([0, 1, 1]), zeros, "pca", backend=backend)


def test_a_collapsed_first_step_is_replaced_unless_it_is_the_last(backend):
    positive = torch.tensor([[2.0, 1, 5], [-2, -1, 5], [1, -1.5, 5], [-1, 1.5, 5]])
    zeros = torch.zeros_like(positive)
    one_step_from_the_basis = torch.tensor([10.0, 1, 0]) / math.sqrt(101)
    assert (
        compute_distance(sk.fit(positive, zeros, "pca", backend=backend, steps=2), one_step_from_the_basis)
        < TOLERANCE
    )
    with pytest.raises(ValueError, match=DEGENERATE):
        sk.fit(positive, zeros, "pca", backend=backend, steps=1)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_non_finite_activations_name_the_layer(backend, method, value):
    positive, negative = make_sides(3, 5, 8, dtype=torch.float16)
    negative[2, 1, 1] = value
    with pytest.raises(ValueError, match=r"at layer 2 are non-finite.*bf16"):
        sk.fit(positive, negative, method, backend=backend)


ONES = torch.ones(4, 3)


@pytest.mark.parametrize(
    ("arguments", "keywords", "message"),
    [
        ((ONES, ONES, "ridge"), {}, 'unknown training method "ridge"; expected caa, pca, or logistic'),
        ((ONES, ONES[:3]), {}, r"positive is \[4, 3\] and negative is \[3, 3\]"),
        ((ONES[:0], ONES[:0]), {}, "not empty"),
        ((ONES[0], ONES[0]), {}, "pairs, width"),
        ((ONES.int(), ONES), {}, "floating-point"),
        ((ONES.numpy(), ONES), {}, "must be a torch tensor"),
        ((ONES, ONES.to("meta")), {}, "one device"),
        ((ONES, ONES), {"steps": 3}, "does not apply to caa"),
        ((ONES, ONES, "pca"), {"step": 3}, 'unknown option "step"'),
        ((ONES, ONES, "pca"), {"steps": 0}, "at least 1"),
        ((ONES, ONES, "logistic"), {"l2": math.nan}, "finite number"),
        ((ONES, ONES), {"backend": "cuda"}, 'unknown backend "cuda"'),
        ((ONES, ONES), {"backend": "triton"}, "the triton backend cannot run"),
        ((ONES.double(), ONES), {"backend": "native"}, "the tensors are fp64"),
    ],
)
def test_invalid_input_is_rejected(arguments, keywords, message):
    with pytest.raises(ValueError, match=message):
        sk.fit(*arguments, **keywords)


def test_without_the_native_loops_auto_uses_torch(monkeypatch):
    monkeypatch.setattr(registry, "_is_installed", lambda name: False)
    assert registry.select_backend("auto", torch.device("cpu"), ()) == "torch"
    assert "C++ compiler" in registry.list_backend_availability()["native"]
    assert "not installed" in registry.list_backend_availability()["triton"]


def test_score():
    positive = torch.tensor([[3.0, 9], [1, 9], [0, 9], [-2, 9]])
    actual = sk.score(positive, torch.zeros(4, 2), torch.tensor([1.0, 0]))
    assert [actual.accuracy, actual.margin, actual.effect] == pytest.approx(
        [0.5, 0.5, 0.5 / math.sqrt(13 / 3)]
    )
    assert sk.score(positive[:1], torch.zeros(1, 2), torch.ones(2)).effect.isnan()
    assert sk.score(*make_sides(3, 4, 2), torch.ones(2)).margin.shape == (3,)
    with pytest.raises(ValueError, match="must broadcast to"):
        sk.score(positive, positive, torch.ones(3))
    with pytest.raises(ValueError, match="direction is non-finite"):
        sk.score(positive, positive, torch.tensor([torch.nan, 0]))


def test_fitting_on_a_cpu_imports_neither_triton_nor_transformers():
    program = (
        "import sys, steer_kernels as sk; assert 'torch' not in sys.modules; import torch;"
        "sk.sweep(torch.randn(2, 8, 4), torch.randn(2, 8, 4));"
        "print([name for name in ('triton', 'transformers') if name in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[]"


@pytest.mark.parametrize("method", ["caa", "pca", "logistic"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_non_finite_value_is_found_in_any_pair(method, value):
    for pair in range(20):
        positive, negative = make_sides(2, 20, 8)
        positive[1, pair, 3] = negative[1, pair, 3] = value
        with pytest.raises(ValueError, match="at layer 1 are non-finite"):
            sk.fit(positive, negative, method, **{} if method == "caa" else {"steps": 2})
