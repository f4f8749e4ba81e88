"""Seeded activations, and their comparison with the reference backend."""

from contextlib import contextmanager
from functools import cache
from types import ModuleType
from unittest import mock

import pytest
import torch

import steer_kernels as sk
from steer_kernels.backends import registry

TOLERANCE = 2e-5
CASES = [
    ("caa", {}),
    ("pca", {}),
    ("pca", {"center": False}),
    ("logistic", {}),
    ("logistic", {"standardize": True}),
]


def make_sides(layers, pairs, width, *, seed=0, dtype=torch.float32, device="cpu"):
    """Return rows in logistic's stable range, whose differences have a mean and a dominant component."""
    generator = torch.Generator(device).manual_seed(seed)

    def sample_normal(*shape):
        return torch.randn(layers, *shape, generator=generator, device=device)

    trait, component = sample_normal(1, width), sample_normal(1, width)
    spread = torch.linspace(-1, 1, pairs, device=device)[
        torch.randperm(pairs, generator=generator, device=device)
    ]
    negative = sample_normal(pairs, width).add_(sample_normal(1, width)).mul_(width**-0.5)
    positive = (
        sample_normal(pairs, width).mul_(0.3).add_(0.4 * trait).addcmul_(3 * spread[:, None], component)
    )
    return positive.mul_(width**-0.5).add_(negative).to(dtype), negative.to(dtype)


def compute_distance(a, b):
    return float((a.double() - b.double()).norm(dim=-1).max())


def assert_fits(positive, negative, method, backend, **options):
    actual = sk.fit(positive, negative, method, backend=backend, **options)
    expected = sk.fit(positive.double(), negative.double(), method, backend="reference", **options)
    assert actual.shape == expected.shape
    assert compute_distance(actual, expected) < TOLERANCE


def assert_sweeps(positive, negative, backend, **options):
    actual = sk.sweep(positive, negative, backend=backend, **options)
    expected = sk.sweep(positive.double(), negative.double(), backend="reference", **options)
    for actual_value, expected_value in zip(actual.candidates, expected.candidates, strict=True):
        for name, value in vars(expected_value).items():
            approximate = (
                pytest.approx(value, rel=1e-3, abs=TOLERANCE, nan_ok=True) if type(value) is float else value
            )
            assert getattr(actual_value, name) == approximate, (name, actual_value, expected_value)
        assert actual_value.margin == pytest.approx(expected_value.margin, abs=TOLERANCE, nan_ok=True)
    assert vars(actual.refit) == pytest.approx(vars(expected.refit), rel=1e-4)
    assert (actual.p_value, actual.ties) == (expected.p_value, expected.ties)
    assert compute_distance(actual.direction, expected.direction) < TOLERANCE


@contextmanager
def force_regime(name):
    """Force "gram", "rows", or "mixed": a Gram matrix for pca only."""
    load = registry.load_backend

    def prefers_gram(workload):
        return name == "gram" or (name == "mixed" and workload.parts == 1)

    @cache
    def load_forced_backend(backend):
        loaded = load(backend)
        members = {key: getattr(loaded, key) for key in dir(loaded) if not key.startswith("_")}
        forced_backend = ModuleType(f"{backend} in the {name} regime")
        vars(forced_backend).update(members, prefers_gram=prefers_gram)
        return forced_backend

    with mock.patch.object(registry, "load_backend", load_forced_backend):
        yield
