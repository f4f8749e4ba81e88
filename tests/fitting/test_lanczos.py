"""pca on many pairs: the recipe's iterate, from few products."""

from unittest import mock

import pytest
import torch

import steer_kernels as sk
from steer_kernels.backends import native
from tests.support.activations import (
    TOLERANCE,
    assert_fits,
    assert_sweeps,
    compute_distance,
    force_regime,
    make_sides,
)


@pytest.fixture(params=["torch", "native", "native, past the cache"])
def backend_name(request, monkeypatch):
    if "cache" in request.param:
        monkeypatch.setattr(native, "_MAX_LANCZOS_ELEMENTS", 0)
    with force_regime("rows"):
        yield request.param.split(",")[0]


def sample_noise(*shape):
    return torch.randn(2, *shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("center", [True, False])
@pytest.mark.parametrize("steps", [1, 2, 3, 7, 64, 400])
def test_noise_gives_the_iterate_and_not_the_eigenvector(backend_name, steps, center):
    assert_fits(*sample_noise(2, 300, 120), "pca", backend_name, steps=steps, center=center)


def test_a_clear_component_takes_few_products(monkeypatch):
    monkeypatch.setattr(native, "_MAX_LANCZOS_ELEMENTS", 0)
    with (
        force_regime("rows"),
        mock.patch.object(native, "multiply_scatter", wraps=native.multiply_scatter) as multiply_scatter,
    ):
        assert_fits(*make_sides(3, 200, 64), "pca", "native")
    assert 0 < multiply_scatter.call_count <= 5


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_layers_that_converge_at_different_times(backend_name, dtype):
    positive, negative = make_sides(5, 531, 75, dtype=dtype)
    positive[1], negative[3] = sample_noise(531, 75)
    assert_fits(positive, negative, "pca", backend_name)


def test_splits_with_swapped_sides(backend_name):
    assert_sweeps(*make_sides(2, 43, 50), backend_name, methods="pca", folds=3, permutations=4)


def test_a_start_near_a_smaller_eigenvector_does_not_converge_early(backend_name):
    basis = torch.linalg.qr(torch.cat([torch.ones(100, 1), sample_noise(100, 40)[0]], 1)).Q[:, 1:]
    differences = basis * torch.tensor([1.0, 3.0, 2.0, *[0.5] * 37])
    differences[:, 0] += 1
    differences[:, 1] += 1e-7
    actual = sk.fit(differences, torch.zeros_like(differences), "pca", backend=backend_name)
    assert compute_distance(actual.abs(), torch.eye(40)[1]) < TOLERANCE


@pytest.mark.parametrize("scale", [1e-12, 1e12])
def test_the_products_neither_overflow_nor_underflow(backend_name, scale):
    positive, negative = make_sides(2, 50, 40)
    assert_fits(positive * scale, negative * scale, "pca", backend_name)
