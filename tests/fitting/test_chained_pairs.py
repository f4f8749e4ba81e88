"""Held-out scores stay unbiased when shared texts chain the pairs together."""

from itertools import combinations, product

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

import steer_kernels as sk
from steer_kernels.fitting.chained_pairs import select_separable_pairs
from steer_kernels.fitting.splits import SplitPlan


def make_crossed_sides(text_count, seed, shift=0.0):
    """Pair every positive with every negative."""
    positive, negative = torch.randn(2, 1, text_count, 64, generator=torch.Generator().manual_seed(seed))
    return (positive + shift).repeat(1, text_count, 1), negative.repeat_interleave(text_count, 1)


@pytest.mark.parametrize("keywords", [{}, {"folds": 5}, {"folds": 2, "shuffle": True}])
def test_crossed_noise_scores_at_chance(keywords):
    results = [sk.sweep(*make_crossed_sides(10, seed), methods="caa", **keywords) for seed in range(30)]
    assert sum(result.best.accuracy for result in results) / 30 == pytest.approx(0.5, abs=0.15)


def test_a_real_trait_is_found_and_refitted_on_all_pairs():
    sides = make_crossed_sides(10, 0, shift=1.0)
    result = sk.sweep(*sides, methods="caa")
    assert (result.best.accuracy, result.held_out) == (1, 4)
    torch.testing.assert_close(result.direction, sk.fit(*sides)[0])
    assert result.refit.margin == pytest.approx(sk.score(*sides, result.direction[None]).margin.item())


def test_too_few_disjoint_pairs_are_rejected():
    with pytest.raises(sk.InputError, match=r"only 3 have none in common.*or pass folds=3"):
        sk.sweep(*make_crossed_sides(3, 0), folds=4)


@given(
    st.lists(st.tuples(st.integers(0, 14), st.integers(5, 19)), max_size=40),
    st.booleans(),
    st.sampled_from([None, 2, 3]),
)
def test_no_text_occurs_in_two_folds(extra_pairs, shuffle, folds):
    texts = extra_pairs + list(product(range(7), range(10, 17)))
    selection = select_separable_pairs(SplitPlan(folds=folds, shuffle=shuffle, texts=texts), len(texts))
    assume(selection)
    indices, splits = selection
    blocks = splits.select_held_out_pairs(len(indices))
    if folds is None:
        blocks.append(set(range(len(indices))) - set(blocks[0]))
    block_texts = [{text for position in block for text in texts[indices[position]]} for block in blocks]
    assert all(block_texts)
    assert all(first.isdisjoint(second) for first, second in combinations(block_texts, 2))
