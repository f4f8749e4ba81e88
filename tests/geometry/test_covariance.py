"""Σ, its roots, and singular cases."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import steer_kernels as sk
from steer_kernels.geometry import covariance
from steer_kernels.geometry.checksums import Checksums
from tests.support.geometry import sample_normal

DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.float16]


@given(st.integers(2, 1200), st.integers(1, 200), st.sampled_from(DTYPES), st.booleans())
def test_covariance_equals_torch_cov(count, width, dtype, transposed):
    weight = (sample_normal(width, count).T if transposed else sample_normal(count, width)).add(3).to(dtype)
    before = weight.clone()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(covariance, "_CPU_CHUNK_BYTES", 1)
        sigma = sk.CausalGeometry.from_unembedding(weight).covariance
    assert_close(sigma, torch.cov(weight.double().T, correction=0).reshape(width, width), rtol=0, atol=1e-13)
    assert torch.equal(sigma, sigma.T)
    assert torch.equal(weight, before)


def test_a_large_common_offset_causes_no_cancellation():
    weight = sample_normal(2000, 8).float().double()
    baseline, shifted = (sk.CausalGeometry.from_unembedding(w) for w in (weight, weight + 2.0**26))
    assert_close(shifted.covariance, baseline.covariance, rtol=0, atol=1e-9)
    assert shifted.rank == 8


def test_an_unrepresentative_sample_costs_no_accuracy():
    weight = sample_normal(5120, 8)
    weight[::10] += 1000  # exactly the rows from which the shift is estimated
    mean, actual = covariance.compute_moments(weight)
    assert_close(mean, weight.mean(0), rtol=1e-13, atol=0)
    assert_close(actual, torch.cov(weight.T, correction=0), rtol=1e-13, atol=0)


def test_the_roots_of_an_ill_conditioned_covariance():
    rotation = torch.linalg.qr(sample_normal(24, 24, seed=1)).Q
    geometry = sk.CausalGeometry.from_unembedding(
        (sample_normal(500, 24) * torch.logspace(0, -3, 24) @ rotation).float()
    )
    assert geometry.rank == 24
    assert_close(geometry.sqrt @ geometry.sqrt, geometry.covariance, rtol=0, atol=1e-13)
    assert_close(
        geometry.inverse_sqrt @ geometry.covariance @ geometry.inverse_sqrt,
        torch.eye(24).double(),
        rtol=0,
        atol=1e-9,
    )


def test_autocast_and_gradients_do_not_affect_the_covariance():
    weight = sample_normal(100, 8).float()
    with torch.autocast("cpu"):
        sigma = sk.CausalGeometry.from_unembedding(torch.nn.Parameter(weight)).covariance
    assert torch.equal(sigma, sk.CausalGeometry.from_unembedding(weight).covariance)
    assert not sigma.requires_grad


def test_a_device_without_fp64_falls_back_to_the_cpu(monkeypatch):
    def raise_type_error(*args, **kwargs):
        raise TypeError("Cannot convert a MPS Tensor to float64 dtype")

    assert covariance.select_fp64_device(torch.device("meta")).type == "meta"
    monkeypatch.setattr(torch, "zeros", raise_type_error)
    assert covariance.select_fp64_device(torch.device("mps")).type == "cpu"


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("scale", [1e-3, 1, 100])
@pytest.mark.parametrize(
    ("weight", "rank"),
    [
        (sample_normal(10, 32), 9),
        (sample_normal(32, 32)[:24], 23),
        (torch.cat([sample_normal(300, 29), torch.full((300, 3), 0.7)], 1), 29),
        (sample_normal(300, 5) @ sample_normal(5, 32, seed=1) + 2, 5),
    ],
    ids=["few rows", "nearly square", "constant columns", "low rank"],
)
def test_a_singular_covariance_is_handled_on_its_support(weight, rank, scale, dtype):
    geometry = sk.CausalGeometry.from_unembedding((scale * weight).to(dtype))
    assert geometry.rank == rank
    assert f"rank={rank}" in repr(geometry)
    # The inverse root is no larger than that of the exact rows, so rounding noise was not inverted.
    smallest = torch.linalg.eigvalsh(torch.cov(scale * weight.T, correction=0))[-rank]
    assert torch.linalg.matrix_norm(geometry.inverse_sqrt, 2) < 1.05 * smallest**-0.5
    projector = geometry.inverse_sqrt @ geometry.covariance @ geometry.inverse_sqrt
    assert_close(projector @ projector, projector, rtol=0, atol=1e-9)
    assert geometry.similarity(sample_normal(4, 32), space="unembedding").isfinite().all()


def test_a_low_rank_product_made_in_fp32_has_its_true_rank():
    weight = sample_normal(2000, 200).float() @ sample_normal(200, 256, seed=1).float()
    assert sk.CausalGeometry.from_unembedding(weight).rank == 200


@pytest.mark.parametrize("space", ["unembedding", "embedding"])
def test_directions_outside_the_support(space):
    rotation = torch.linalg.qr(sample_normal(8, 8, seed=1)).Q
    geometry = sk.CausalGeometry.from_unembedding((sample_normal(100, 6) @ rotation[:6]).float())
    inside, outside = rotation[0].float(), rotation[7].float()
    assert geometry.cosine(inside, inside + 50 * outside, space=space) == pytest.approx(1)
    with pytest.raises(sk.InputError, match="rank 6 of 8"):
        geometry.cosine(inside, outside, space=space)
    with pytest.raises(sk.InputError, match="linearly dependent"):
        geometry.orthogonalize([inside, inside + outside], space=space)


def test_one_row_has_rank_zero():
    geometry = sk.CausalGeometry.from_unembedding(sample_normal(1, 4))
    assert geometry.rank == 0
    assert not geometry.inverse_sqrt.any()


@pytest.mark.parametrize(
    ("weight", "message"),
    [
        (torch.ones(5), r"shape \[V, D\]"),
        (torch.ones(5, 3, dtype=torch.int8), "floating-point"),
        (torch.ones(0, 3), "no values"),
        (torch.ones(5, 3, device="meta"), "no values"),
        (torch.full((5, 3), torch.nan), "non-finite"),
    ],
)
def test_a_bad_unembedding_is_rejected(weight, message):
    with pytest.raises(sk.InputError, match=message):
        sk.CausalGeometry.from_unembedding(weight)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "change",
    [
        lambda w: w[7, 9].copy_(torch.nextafter(w[7, 9], w[7, 9] + 1)),
        lambda w: w.mul_(2),
        lambda w: w[:, :2].neg_(),
        lambda w: w.copy_(w.flip(0)),
        lambda w: w.copy_(w.flip(1)),
    ],
    ids=["last bit", "doubled", "two columns negated", "rows reordered", "columns reordered"],
)
def test_checksums_detect_a_change(dtype, change):
    weight = sample_normal(64, 512).to(dtype)
    before = Checksums.from_rows(weight)
    assert before.to_bytes() == Checksums.from_rows(weight.clone()).to_bytes()
    change(weight)
    assert before.to_bytes() != Checksums.from_rows(weight).to_bytes()
