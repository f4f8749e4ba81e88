import copy
import math
import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from steer_kernels import InputError, SteeringVector
from steer_kernels.values.model_info import ModelInfo
from steer_kernels.values.pairs import Pair, hash_pairs
from steer_kernels.values.validation import validate_integer
from steer_kernels.values.vector import FINAL
from tests.support.files import MODEL, assert_same_vector, make_full_vector, make_random_vector

UNIT = torch.tensor([1.0, 0.0])
layer_sets = st.sets(st.integers(0, 5), min_size=1)


def stack_offsets(vector):
    return torch.stack([vector.offsets.get(layer, torch.zeros(vector.width)) for layer in range(6)])


@given(layer_sets, layer_sets, st.floats(-8, 8))
def test_arithmetic_acts_on_offsets(first, second, factor):
    a, b = make_random_vector(first), make_random_vector(second, seed=1)
    torch.testing.assert_close(stack_offsets(a + factor * b), stack_offsets(a) + factor * stack_offsets(b))
    torch.testing.assert_close(stack_offsets(a - b / 4), stack_offsets(a) - stack_offsets(b) / 4)
    torch.testing.assert_close(
        stack_offsets(sum([a, -b, b * torch.tensor(2.0)])), stack_offsets(a) + stack_offsets(b)
    )


def test_negation_flips_directions_and_keeps_lengths():
    vector = replace(make_full_vector(), trait="calm")
    for negated in (-vector, -1 * vector):
        assert torch.equal(negated.directions[1], -vector.directions[1])
        assert (negated.lengths, negated.trait) == (vector.lengths, "-calm")
    assert (-negated).trait == "calm"


def test_sum_keeps_model_and_drops_scores():
    total = make_random_vector(width=4, trait="kind") - replace(make_full_vector(), trait="calm")
    assert (total.model, total.trait, total.encoding) == (MODEL, "kind - calm", make_full_vector().encoding)
    assert not (total.margins or total.accuracies or total.candidates)


def test_invalid_arithmetic_is_rejected():
    vector = make_full_vector()
    for other, message in [
        (make_random_vector(width=5), "differ in width"),
        (make_random_vector([FINAL], 4, space="embedding"), "differ in space"),
        (replace(vector, model=replace(MODEL, fingerprint=(0.5, 0.25))), "different models"),
        (-vector, "zero at every layer"),
    ]:
        with pytest.raises(InputError, match=message):
            vector + other
    assert (vector + replace(vector, model=replace(MODEL, id="/a/copy"))).model == MODEL
    with pytest.raises(InputError, match="not finite"):
        vector * math.inf
    with pytest.raises(InputError, match="divided by zero"):
        vector / 0
    with pytest.raises(TypeError):
        vector * vector


def test_select_rescales_only_with_shares_total():
    a, b = (SteeringVector({k: UNIT}, {k: 3.0}, shares_total=True, margins={k: 3.0}) for k in (1, 2))
    assert (a + b).select(1).lengths == pytest.approx(a.lengths)
    assert SteeringVector.from_offsets((a + b).offsets).select(2).lengths == pytest.approx(b.lengths)


@pytest.mark.parametrize("dtype", ["float16", ">f4", "float64"])
def test_offsets_accept_numpy_arrays(dtype):
    vector = SteeringVector.from_offsets({np.int64(2): np.array([4, 0, 3], dtype)[::-1]})
    assert vector.offsets[2].tolist() == pytest.approx([3, 0, 4])


def test_select_keeps_one_gap_in_total():
    gaps = {0: 2.0, 1: 4.0, 2: 8.0, 3: 16.0}
    vector = SteeringVector(
        dict.fromkeys(gaps, UNIT), {k: gap / 4 for k, gap in gaps.items()}, margins=gaps, shares_total=True
    )
    assert vector.select(2).lengths == vector.select(-2).lengths == {2: 8.0}
    assert vector.select("1..3").lengths == {1: 2.0, 2: 4.0}
    assert vector.select([3, 0]).margins == {0: 2.0, 3: 16.0}
    assert vector.select("all").lengths == vector.lengths
    with pytest.raises(InputError, match="layer 2 is not among"):
        make_full_vector().select(2)
    with pytest.raises(InputError, match="has no layers"):
        make_random_vector([FINAL], space="embedding").select(3)


@pytest.mark.parametrize(
    ("directions", "lengths", "space", "message"),
    [
        ({}, {}, "residual", "at least one layer"),
        ({0: 2 * UNIT}, {0: 1}, "residual", "norm 2, not 1"),
        ({3: UNIT * math.nan}, {3: 1}, "residual", "layer 3 is not finite"),
        ({0: UNIT[None]}, {0: 1}, "residual", "one-dimensional"),
        ({0: UNIT.long()}, {0: 1}, "residual", "floats"),
        ({0: UNIT, 1: UNIT[:1]}, {0: 1, 1: 1}, "residual", "differ in width"),
        ({"0": UNIT}, {"0": 1}, "residual", "must be an integer"),
        ({-1: UNIT}, {-1: 1}, "residual", "no layer -1"),
        ({0: UNIT}, {0: 1}, "embedding", "one direction"),
        ({0: UNIT}, {0: 1}, "logits", "unknown space"),
        ({0: UNIT}, {1: 1}, "residual", "lengths are given for"),
        ({0: UNIT}, {0: math.nan}, "residual", "length of layer 0"),
    ],
)
def test_invalid_vectors_are_rejected(directions, lengths, space, message):
    with pytest.raises(InputError, match=message):
        SteeringVector(directions, lengths, space)


@pytest.mark.parametrize("scale", [1e-30, 1.0, 1e30])
def test_offsets_of_any_scale_become_unit_directions(scale):
    offset = torch.tensor([3.0, 4.0], requires_grad=True) * scale
    vector = SteeringVector.from_offsets({2: offset, 0: torch.zeros(2), 1: UNIT.bfloat16()})
    assert vector.layers == (1, 2)
    assert vector.lengths[2] == pytest.approx(5 * scale, rel=1e-6, abs=0)
    torch.testing.assert_close(vector.directions, {1: UNIT, 2: torch.tensor([0.6, 0.8])})
    assert not vector.directions[2].requires_grad


def test_repr_is_one_line():
    vector = make_random_vector([3, *range(8, 16)], trait="calm", model=MODEL)
    assert repr(vector) == "SteeringVector(trait='calm', layers='3,8..16', width=8, model='owner/name')"


@pytest.mark.parametrize(
    "name", ["directions", "lengths", "options", "accuracies", "margins", "levels", "token_levels"]
)
@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda v: pickle.loads(pickle.dumps(v))])
def test_vector_and_its_copies_are_immutable(name, duplicate):
    vector = duplicate(make_full_vector())
    for mapping in (getattr(vector, name), vector.encoding.template_options):
        key = next(iter(mapping))
        for method, arguments in [
            ("__setitem__", (key, math.nan)),
            *((method, (key,)) for method in ("__delitem__", "pop", "setdefault")),
            *((method, ({},)) for method in ("update", "__ior__")),
            *((method, ()) for method in ("clear", "popitem")),
        ]:
            with pytest.raises(TypeError, match="read-only"):
                getattr(mapping, method)(*arguments)
    assert_same_vector(vector, make_full_vector())


def test_vector_does_not_alias_its_arguments():
    direction, options, candidates = UNIT.clone(), {"steps": 1}, [make_full_vector().candidates[1]]
    vector = SteeringVector({0: direction}, {0: 1}, options=options, candidates=candidates)
    direction.zero_(), options.clear(), candidates.clear()
    assert (vector.directions[0].tolist(), vector.options, len(vector.candidates)) == (
        [1, 0],
        {"steps": 1},
        1,
    )


@pytest.mark.parametrize("shares_total", [False, True])
@pytest.mark.parametrize(
    "record",
    [
        {"method": "caa"},
        {"method": None},
        {"margins": {4: 1.0}},
        {"options": {"mode": "project"}},
        {"model": MODEL},
    ],
)
def test_records_do_not_change_behaviour(shares_total, record):
    vector = make_random_vector(range(10), model=ModelInfo(layer_count=10), shares_total=shares_total)
    changed = replace(vector, **record)
    assert changed.select(4).lengths == vector.select(4).lengths
    assert changed.removal_layers == vector.removal_layers == (3, 4, 5, 6, 7)
    changed.validate_addable()


@given(st.sets(st.integers(0, 9), min_size=1) | st.builds(range, st.integers(0, 9), st.just(10)))
def test_removal_layers_do_not_depend_on_how_layers_were_chosen(layers):
    model = ModelInfo(layer_count=10)
    expected = (3, 4, 5, 6, 7) if set(layers) >= set(range(2, 10)) else tuple(sorted(layers))
    selected = make_random_vector(range(10), model=model).select(layers)
    total = sum(make_random_vector([layer], model=model) for layer in layers)
    for vector in (selected, total, make_random_vector(layers, model=model), -2 * selected.for_any_model()):
        assert vector.removal_layers == expected


def test_for_any_model_changes_only_the_check():
    vector = make_full_vector()
    assert_same_vector(vector.for_any_model(), replace(vector, any_model=True))
    other = replace(vector, model=replace(MODEL, fingerprint=(9.0, 9.0)))
    for total, model, any_model in [
        (vector.for_any_model() + other, other.model, False),
        (vector.for_any_model() + other.for_any_model(), MODEL, True),
        (make_random_vector(width=4) + vector.for_any_model(), MODEL, True),
    ]:
        assert (total.model, total.any_model) == (model, any_model)


def test_token_levels_follow_levels():
    vector = make_full_vector()
    assert (-vector).token_levels == {4: (-4.5, -3.0)}
    assert (3 * vector).select(4).token_levels == vector.token_levels
    assert not (replace(vector, levels={}).token_levels or (vector + vector).token_levels)
    with pytest.raises(InputError, match="levels must be finite"):
        replace(vector, levels={1: (0, math.nan)})


def test_lost_gradient_is_recorded():
    parameter, vector = torch.nn.Parameter(UNIT.clone()), make_random_vector(width=2)
    learned = SteeringVector.from_offsets({1: 2 * parameter})
    assert all(v.detached for v in (learned, -learned.select(1), vector + learned, vector / parameter[0]))
    with torch.no_grad():
        assert not SteeringVector.from_offsets({1: parameter}).detached
    assert not (2 * vector).detached


def test_training_pair_digests_survive_swapping_and_addition():
    pairs = [Pair("a", "b"), Pair("b", "a"), Pair("a", "b", prompt="c"), Pair("ab", "")]
    first, swapped, *others = hash_pairs(pairs)
    assert first == swapped and len({first, *others}) == 3
    total = make_random_vector(training_pairs={first}) - make_random_vector(seed=1, training_pairs=others)
    assert total.select(1).training_pairs == {first, *others}


def test_validate_integer_returns_int():
    for value in (3, np.int64(3), np.uint8(3), np.array(3), torch.tensor(3)):
        assert repr(validate_integer("seed", value)) == "3"
    for value in (0, True, np.True_, 3.0, "3", None, torch.tensor([3])):
        with pytest.raises(InputError, match="seed must be an integer of at least 1"):
            validate_integer("seed", value)
