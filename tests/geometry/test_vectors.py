"""Operations on vectors and concepts, which store their space and give vectors as results."""

from dataclasses import replace

import pytest
import torch
from torch.nn.functional import cosine_similarity
from torch.testing import assert_close

import steer_kernels as sk
from steer_kernels.models.identity import identify_model
from steer_kernels.values.encoding import Encoding
from tests.support.geometry import make_random_vector, make_word_pairs, make_word_tokenizer
from tests.support.models import WIDTH, make_tiny_model

A, B, C = (make_random_vector(WIDTH, [1, 2, 3], seed, trait=name) for seed, name in enumerate("abc"))


@pytest.fixture(scope="module")
def geometry():
    return sk.CausalGeometry.from_model(make_tiny_model("gpt2"), make_word_tokenizer())


def stack_offsets(vector):
    return torch.stack(list(vector.offsets.values())).squeeze(0)


def test_a_vector_is_equivalent_to_its_offsets_in_its_own_space(geometry):
    assert_close(
        geometry.inner(A, 2 * B), 2 * geometry.inner(stack_offsets(A), stack_offsets(B), space="residual")
    )
    assert_close(geometry.whiten(A), geometry.whiten(stack_offsets(A), space="residual"))
    assert_close(geometry.cosine(A, stack_offsets(B), space="residual"), geometry.cosine(A, B))
    assert_close(geometry.similarity([A, B, C])[:, 0, 2], geometry.cosine(A, C))
    assert_close(
        geometry.cosine(A, B, space="unembedding"),
        geometry.cosine(stack_offsets(A), stack_offsets(B), space="unembedding"),
    )


def test_vectors_are_compared_at_shared_layers_or_with_one_layer_each(geometry):
    assert_close(geometry.cosine(A, B.select([2, 3])), geometry.cosine(A, B)[1:])
    assert_close(geometry.cosine(A, B.select(2)), geometry.cosine(A, B)[1])
    assert_close(
        geometry.cosine(A.select(1), B.select(3)),
        geometry.cosine(stack_offsets(A)[0], stack_offsets(B)[2], space="residual"),
    )


def test_a_projected_vector_keeps_its_metadata_and_loses_its_scores(geometry):
    scored = replace(A, accuracies=dict.fromkeys(A.layers, 1.0), margins=A.lengths, encoding={"chat": True})
    remainder = geometry.project_out(scored, [B, C])
    assert_close(
        stack_offsets(remainder),
        geometry.project_out(stack_offsets(A), [stack_offsets(B), stack_offsets(C)], space="residual"),
    )
    assert (remainder.layers, remainder.trait, remainder.encoding, remainder.space) == (
        A.layers,
        "a",
        {"chat": True},
        "residual",
    )
    assert not remainder.accuracies and not remainder.margins
    assert geometry.project_out(A, B, space="unembedding").space == "residual"


@pytest.mark.parametrize(
    "operation",
    [lambda geometry, v: geometry.project_out(v, B), lambda geometry, v: geometry.orthogonalize([B, v])[1]],
    ids=["project_out", "orthogonalize"],
)
def test_a_result_keeps_the_typed_fields_and_loses_the_levels(geometry, operation):
    fields = {
        "model": identify_model(make_tiny_model("gpt2", seed=1)),
        "any_model": True,
        "encoding": Encoding(chat=True),
        "threshold_encoding": Encoding(chat=False),
        "shares_total": True,
        "removal_layers": (2,),
        "removal_only": True,
        "training_pairs": frozenset({"digest"}),
    }
    levels = dict.fromkeys(A.layers, (0.0, 1.0))
    vector = replace(A, levels=levels, token_levels=levels, negative_directions=C.directions, **fields)
    result = operation(geometry, vector)
    assert {name: getattr(result, name) for name in fields} == fields
    assert not result.levels and not result.token_levels and not result.negative_directions
    assert result.select(2).lengths[2] == pytest.approx(3 * result.lengths[2])


def test_an_operand_does_not_change_the_dtype_of_another(geometry):
    double = sk.SteeringVector.from_offsets({layer: row.double() for layer, row in B.offsets.items()})
    assert [v.directions[1].dtype for v in geometry.orthogonalize([A, double])] == [
        torch.float32,
        torch.float64,
    ]


def test_a_result_records_that_it_dropped_a_gradient(geometry):
    assert geometry.project_out(A, stack_offsets(B).requires_grad_(), space="residual").detached
    assert not geometry.project_out(A, B).detached


def test_a_one_layer_vector_is_projected_out_of_every_layer(geometry):
    assert (
        geometry.cosine(
            stack_offsets(geometry.project_out(A, B.select(2))), stack_offsets(B)[1], space="residual"
        )
        .abs()
        .max()
        < 1e-6
    )
    assert_close(geometry.project_out(A.select(2), B).directions[2], geometry.project_out(A, B).directions[2])


def test_orthogonalize_gives_vectors_in_order(geometry):
    result = geometry.orthogonalize([A, B, C])
    assert [vector.trait for vector in result] == ["a", "b", "c"]
    assert_close(stack_offsets(result[0]), stack_offsets(A))
    assert_close(geometry.similarity(result), torch.eye(3).expand(3, 3, 3))


def test_concepts_and_their_steering_vectors_agree(geometry):
    first, second = geometry.concept(make_word_pairs(10)), geometry.concept(make_word_pairs(14))
    expected = geometry.cosine(first.direction, second.direction, space="unembedding")
    assert expected > 0.2
    assert_close(geometry.cosine(first, second), expected)
    assert_close(geometry.cosine(first.vector, second.vector), expected)
    assert_close(stack_offsets(geometry.to_steering(first)), stack_offsets(first.vector))

    separated = stack_offsets(geometry.to_steering(geometry.project_out(first, second)))
    assert_close(torch.stack([first.direction, second.direction]) @ separated, torch.tensor([1.0, 0.0]))


def test_compare_gives_both_metrics_and_marks_extrapolations(geometry):
    results = sk.compare(geometry, {"a": A, "b": B, "<i>c": C})
    assert [(r.layer, r.extrapolation) for r in results] == [(1, True), (2, True), (3, False)]
    stacked = torch.stack([stack_offsets(vector)[0] for vector in (A, B, C)])
    for cosines, median, expected in [
        (results[0].euclidean, results[0].median_euclidean, cosine_similarity(stacked[:, None], stacked, -1)),
        (results[0].causal, results[0].median_causal, geometry.similarity(stacked, space="residual")),
    ]:
        assert_close(torch.tensor(cosines), expected)
        assert median == pytest.approx(expected[[0, 0, 1], [1, 2, 2]].abs().median().item(), abs=1e-6)
    assert "&lt;i&gt;c" in results[0]._repr_html_()
    (mixed,) = sk.compare(geometry, {"a": A.select(1), "b": B.select(3)})
    assert (mixed.layer, mixed.extrapolation) == (None, True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda geometry: geometry.cosine(A, stack_offsets(B)), "a bare tensor needs space="),
        (
            lambda geometry: geometry.cosine(A, stack_offsets(B), space="embedding"),
            "two different spaces, residual and embedding",
        ),
        (
            lambda geometry: geometry.cosine(A, geometry.concept(make_word_pairs(10))),
            "two different spaces, residual and unembedding",
        ),
        (
            lambda geometry: geometry.project_out(A, geometry.concept(make_word_pairs(10)).vector),
            "two different spaces",
        ),
        (lambda geometry: geometry.to_steering(A), "not one in the residual space"),
        (lambda geometry: geometry.cosine(A, make_random_vector(8, [1], trait="thin")), "'thin' has width 8"),
        (
            lambda geometry: geometry.whiten(
                replace(A, model=identify_model(make_tiny_model("gpt2", seed=1)))
            ),
            "another model",
        ),
        (lambda geometry: geometry.cosine(A.select([1, 2]), B.select(3)), "no layer in common"),
        (lambda geometry: geometry.project_out(A, B.select([1, 2])), "'b' has no direction at layer 3"),
        (lambda geometry: geometry.project_out(A, -A), "nothing is left of 'a'"),
        (
            lambda geometry: geometry.project_out(A.select(1), stack_offsets(B), space="residual"),
            "cannot hold a batch",
        ),
        (lambda geometry: geometry.orthogonalize([A, B, replace(A - B, trait="sum")]), "dependent: 'sum'"),
        (lambda geometry: geometry.orthogonalize([A, B.select([1, 2])]), "the same layers"),
        (lambda geometry: sk.compare(geometry, {"a": A}), "at least two"),
        (lambda geometry: sk.compare(None, {"a": A, "b": B}), "geometry must be a CausalGeometry"),
        (lambda geometry: geometry.concept(make_word_pairs(10), name=3), "name must be a string"),
        (lambda geometry: geometry.similarity(A), "rows must be a list"),
        (lambda geometry: sk.plot_similarity([]), "non-empty list"),
        (lambda geometry: sk.plot_similarity(sk.compare(geometry, {"a": A, "b": B})[0]), "non-empty list"),
        (
            lambda geometry: sk.plot_similarity(
                sk.compare(geometry, {"a": A, "b": B}) + sk.compare(geometry, {"a": A, "c": C})
            ),
            "from one `compare`",
        ),
        (lambda geometry: sk.compare(geometry, {"a": A, "b": stack_offsets(B)}), "for tensors"),
    ],
)
def test_invalid_vectors_are_rejected_with_their_cause(geometry, call, message):
    with pytest.raises(sk.InputError, match=message):
        call(geometry)
