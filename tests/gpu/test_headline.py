"""Parity of the default kernels at the shapes of the headline benchmarks."""

import pytest
import torch

from tests.support.activations import assert_fits, assert_sweeps, force_regime, make_sides

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("pairs", [128, 512])
def test_sweep(pairs):
    assert_sweeps(*make_sides(32, pairs, 4096, dtype=torch.bfloat16, device="cuda"), "triton")


@pytest.mark.parametrize("method", ["pca", "logistic"])
def test_many_pairs(method):
    with force_regime("rows"):
        assert_fits(*make_sides(2, 4096, 4096, dtype=torch.bfloat16, device="cuda"), method, "triton")
