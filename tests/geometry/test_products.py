"""The operations on tensors, against their formulas."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import cosine_similarity
from torch.testing import assert_close

import steer_kernels as sk
from tests.support.geometry import make_skewed_matrix, sample_normal

D = 12
WEIGHT = sample_normal(200, D) @ make_skewed_matrix(D) + 1
SIGMA = torch.cov(WEIGHT.T, correction=0)
METRIC_MATRICES = {"unembedding": SIGMA.inverse(), "embedding": SIGMA}

seeds = st.integers(1, 10_000)
spaces = st.sampled_from(list(METRIC_MATRICES))
batches = st.lists(st.integers(1, 3), max_size=2)


@pytest.fixture(scope="module")
def geometry():
    return sk.CausalGeometry.from_unembedding(WEIGHT)


def compute_inner(u, v, space):
    return (u @ METRIC_MATRICES[space] * v).sum(-1)


@given(seeds, spaces, batches)
def test_operations_follow_their_formulas_and_broadcast(geometry, seed, space, batch):
    u, v = sample_normal(*batch, 1, D, seed=seed), sample_normal(4, D, seed=seed + 1)
    uv, uu, vv = compute_inner(u, v, space), compute_inner(u, u, space), compute_inner(v, v, space)
    assert_close(geometry.inner(u, v, space=space), uv)
    assert_close(geometry.cosine(u, v, space=space), uv / (uu * vv).sqrt())
    assert_close(
        geometry.whiten(u, space=space),
        u @ (geometry.inverse_sqrt if space == "unembedding" else geometry.sqrt),
    )
    assert_close(geometry.project_out(u, v, space=space), u - (uv / vv)[..., None] * v)
    assert_close(geometry.to_steering(u), u @ METRIC_MATRICES["unembedding"])


@given(seeds, spaces, batches, st.integers(1, D))
def test_orthogonalize_is_gram_schmidt_in_order(geometry, seed, space, batch, count):
    rows = sample_normal(*batch, count, D, seed=seed)
    expected = []
    for row in rows.unbind(-2):
        for previous in expected:
            row = (
                row
                - (compute_inner(row, previous, space) / compute_inner(previous, previous, space))[..., None]
                * previous
            )
        expected.append(row)
    result = geometry.orthogonalize(rows, space=space)
    assert_close(result, torch.stack(expected, -2))
    assert_close(geometry.similarity(result, space=space), torch.eye(count).double().expand(*batch, -1, -1))
    pairwise = geometry.cosine(rows[..., None, :], rows[..., None, :, :], space=space)
    assert_close(geometry.similarity(rows, space=space), pairwise)


@given(seeds, spaces, st.integers(1, D - 1))
def test_several_directions_are_projected_out_together(geometry, seed, space, count):
    u, basis = sample_normal(5, D, seed=seed), sample_normal(count, D, seed=seed + 1)
    dual = basis @ METRIC_MATRICES[space]
    expected = u - torch.linalg.solve(dual @ basis.T, dual @ u.T).T @ basis
    assert_close(geometry.project_out(u, list(basis), space=space), expected)


@given(seeds)
def test_causal_cosines_are_invariant_to_a_change_of_basis_and_euclidean_ones_are_not(geometry, seed):
    a, rows = make_skewed_matrix(D, seed), sample_normal(6, D, seed=seed + 1)
    transformed = sk.CausalGeometry.from_unembedding(WEIGHT @ a.T)
    for space, transformed_rows in {"unembedding": rows @ a.T, "embedding": rows @ a.inverse()}.items():
        assert_close(
            transformed.similarity(transformed_rows, space=space), geometry.similarity(rows, space=space)
        )
        euclidean = [cosine_similarity(x[:, None], x, dim=-1) for x in (rows, transformed_rows)]
        assert (euclidean[0] - euclidean[1]).abs().max() > 0.2


@given(seeds)
def test_steering_directions_keep_the_cosines_of_their_concepts(geometry, seed):
    gammas = sample_normal(5, D, seed=seed)
    steering = geometry.similarity(geometry.to_steering(gammas), space="embedding")
    assert_close(steering, geometry.similarity(gammas, space="unembedding"))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
def test_results_are_fp32_or_fp64_and_inputs_are_not_modified(geometry, dtype):
    rows = sample_normal(3, D).to(dtype)
    results = [geometry.to_steering(rows)]
    results += [
        op(rows, space="embedding") for op in (geometry.whiten, geometry.similarity, geometry.orthogonalize)
    ]
    results += [
        op(rows[0], rows[1], space="embedding")
        for op in (geometry.inner, geometry.cosine, geometry.project_out)
    ]
    assert {result.dtype for result in results} == {torch.promote_types(dtype, torch.float32)}
    assert torch.equal(rows, sample_normal(3, D).to(dtype))


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_scale_does_not_make_a_direction_zero_or_dependent(geometry, scale):
    rows = sample_normal(3, D).float()
    scales = torch.tensor([[scale], [1], [1 / scale]])
    expected = geometry.orthogonalize(rows, space="unembedding")
    assert_close(geometry.orthogonalize(rows * scales, space="unembedding") / scales, expected)


def test_gradients_flow_to_the_directions(geometry):
    u, v = sample_normal(D).requires_grad_(), sample_normal(D, seed=1).requires_grad_()
    assert torch.autograd.gradcheck(lambda *uv: geometry.project_out(*uv, space="embedding"), (u, v))


U, V = sample_normal(2, D).float()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda geometry: geometry.cosine(U, V), "a bare tensor needs space="),
        (lambda geometry: geometry.orthogonalize([U, V]), "a bare tensor needs space="),
        (lambda geometry: geometry.whiten(U, space="hidden"), 'unknown space "hidden"'),
        (lambda geometry: geometry.whiten(U, space="residual"), "needs the final norm"),
        (lambda geometry: geometry.cosine(U, 0 * V, space="embedding"), "zero vector"),
        (lambda geometry: geometry.project_out(U, 0 * V, space="embedding"), "zero vector"),
        (lambda geometry: geometry.similarity([U, 0 * V], space="embedding"), "zero vector"),
        (lambda geometry: geometry.to_steering(0 * U), "zero vector"),
        (
            lambda geometry: geometry.inner(U, V[:5], space="embedding"),
            "width 5, but the embedding space has width 12",
        ),
        (lambda geometry: geometry.inner(U, V / 0, space="embedding"), "non-finite"),
        (
            lambda geometry: geometry.inner(sample_normal(2, D), sample_normal(3, D), space="embedding"),
            "do not broadcast",
        ),
        (
            lambda geometry: geometry.orthogonalize([U, V, U - 0.3 * V], space="unembedding"),
            "dependent: row 2",
        ),
        (
            lambda geometry: geometry.orthogonalize([x.bfloat16() for x in (U, V, U + V)], space="embedding"),
            "dependent",
        ),
        (
            lambda geometry: geometry.orthogonalize(sample_normal(D + 1, D), space="embedding"),
            "dependent: row 12",
        ),
        (lambda geometry: geometry.project_out(U, [V, 3 * V], space="embedding"), "dependent: row 1"),
        (lambda geometry: geometry.project_out(U, [], space="embedding"), "no directions"),
        (lambda geometry: geometry.similarity(U, space="embedding"), r"\[\.\.\., K, D\]"),
        (lambda geometry: geometry.whiten("calm", space="embedding"), "not str"),
        (lambda geometry: geometry.whiten(U[0], space="embedding"), r"shape \[\.\.\., D\]"),
        (lambda geometry: geometry.concept([("a", "b")]), "needs a tokenizer"),
    ],
)
def test_invalid_input_is_rejected_with_its_cause(geometry, call, message):
    with pytest.raises(sk.InputError, match=message):
        call(geometry)
