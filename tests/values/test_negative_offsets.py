"""Vectors whose negative strengths add offsets of their own."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import steer_kernels as sk
from tests.support.files import make_random_vector

OPPOSITE = make_random_vector([1, 2], seed=1)
VECTOR = make_random_vector([1, 2]).with_negative_offsets(OPPOSITE.offsets)
SYMMETRIC = make_random_vector([2, 3], seed=2)


def stack_offsets(vector, strength):
    offsets = vector.offsets if strength > 0 else vector.negative_offsets
    return abs(strength) * torch.stack([offsets.get(layer, torch.zeros(vector.width)) for layer in range(4)])


def test_positive_strengths_are_unaffected():
    assert_close(VECTOR.offsets, make_random_vector([1, 2]).offsets, rtol=0, atol=0)
    assert_close(VECTOR.negative_offsets, OPPOSITE.offsets)


@given(st.floats(-4, 4), st.floats(-4, 4), st.sampled_from([-1, 1]))
def test_arithmetic_equals_steering_with_each_operand(first, second, sign):
    total = OPPOSITE + first * VECTOR + second * SYMMETRIC
    parts = zip((OPPOSITE, VECTOR, SYMMETRIC), (sign, sign * first, sign * second), strict=True)
    expected = sum(stack_offsets(*part) for part in parts)
    assert_close(stack_offsets(total, sign), expected, rtol=1e-4, atol=1e-4)


def test_negation_drops_the_levels_of_replaced_directions():
    vector = SYMMETRIC.with_negative_offsets({2: OPPOSITE.offsets[2]})
    assert (-replace(vector, levels={2: (0, 1), 3: (0, 1)})).levels == {3: (-1, 0)}


def test_select_keeps_both_signs():
    assert_close(VECTOR.select(2).negative_offsets, OPPOSITE.select(2).offsets)


@pytest.mark.parametrize("suffix", ["safetensors", "gguf", "json"])
def test_files_keep_both_signs(suffix, tmp_path):
    VECTOR.save(tmp_path / f"v.{suffix}", model="owner/name")
    loaded = sk.load(tmp_path / f"v.{suffix}")
    assert_close((loaded.offsets, loaded.negative_offsets), (VECTOR.offsets, OPPOSITE.offsets))


@pytest.mark.parametrize("offset", [torch.zeros(VECTOR.width), torch.ones(1), OPPOSITE.offsets[1] / 0])
def test_invalid_negative_offset_is_rejected(offset):
    with pytest.raises(sk.InputError, match="direction of layer 1"):
        VECTOR.with_negative_offsets({1: offset})
