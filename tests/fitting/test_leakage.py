"""Held-out scores are valid with duplicate pairs, identical sides and outliers."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import steer_kernels as sk
from steer_kernels.fitting.duplicates import identify_pair_texts
from steer_kernels.fitting.splits import SplitPlan
from tests.support.activations import make_sides


def sample_noise(pairs, seed=0, dtype=torch.float32):
    return torch.randn(2, 2, pairs, 64, generator=torch.Generator().manual_seed(seed)).to(dtype)


def add_rounding_noise(rows):
    return rows * (1 + 1e-6 * torch.randn(rows.shape, generator=torch.Generator().manual_seed(1)))


REPEATS = {
    "duplicated": lambda p, n: (torch.cat([p, p], 1), torch.cat([n, n], 1)),
    "in bf16": lambda p, n: (torch.cat([p, p], 1).bfloat16(), torch.cat([n, n], 1).bfloat16()),
    "rounded otherwise": lambda p, n: (
        torch.cat([p, add_rounding_noise(p)], 1),
        torch.cat([n, add_rounding_noise(n)], 1),
    ),
    "each positive with two negatives": lambda p, n: (torch.cat([p, p], 1), torch.cat([n, n.flip(2)], 1)),
    "behind empty columns": lambda p, n: (
        torch.nn.functional.pad(x.repeat(1, 2, 1), (16, 0)) for x in (p, n)
    ),
}


@pytest.mark.parametrize("repeat", REPEATS)
def test_repeated_noise_is_rarely_significant(repeat):
    options = {"methods": "caa", "folds": 5, "permutations": 39}
    p_values = [sk.sweep(*REPEATS[repeat](*sample_noise(20, seed)), **options).p_value for seed in range(20)]
    assert sum(p <= 0.05 for p in p_values) <= 3


def test_duplicating_every_pair_does_not_change_the_scores(backend):
    data = make_sides(2, 15, 12)
    once = sk.sweep(*data, backend=backend, steps=20, permutations=9)
    twice = sk.sweep(*REPEATS["duplicated"](*data), backend=backend, steps=20, permutations=9)
    assert (once.held_out, twice.held_out, once.p_value) == (3, 6, twice.p_value)
    for first, second in zip(once.candidates, twice.candidates, strict=True):
        assert (first.accuracy, first.margin) == pytest.approx((second.accuracy, second.margin), abs=1e-5)


def test_similar_rows_are_not_duplicates():
    positive, negative = sample_noise(30)
    assert identify_pair_texts(positive + 1e5, negative + 1e5) is None
    positive[:, 1] = positive[:, 0]
    positive[0, 1, 40] += 0.1
    assert identify_pair_texts(positive, negative) is None


def test_sides_that_barely_differ_are_not_equal():
    negative = sample_noise(10)[0]
    assert sk.sweep(negative + 4e-6, negative, methods="caa").best.accuracy == 1


@given(st.lists(st.tuples(st.integers(0, 40), st.integers(0, 40)), min_size=4, max_size=20), st.booleans())
def test_no_split_separates_duplicates_in_either_order(texts, shuffle):
    texts = texts + [sides[::-1] for sides in texts[::2]]
    if len(set(map(frozenset, texts))) < 2:
        return
    first, second = SplitPlan(folds=2, shuffle=shuffle, texts=texts).select_held_out_pairs(len(texts))
    assert not {frozenset(texts[pair]) for pair in first} & {frozenset(texts[pair]) for pair in second}


def test_duplicates_merge_user_groups():
    texts = [(2 * pair, 2 * pair + 1) for pair in (0, 1, 2, 3, 0, 4)]
    assert SplitPlan(groups="aabbcc", texts=texts).compute_group_ids(6) == [0, 0, 1, 1, 0, 0]


def test_a_baseline_that_all_pairs_share_merges_no_groups():
    assert SplitPlan(texts=[(pair, "-") for pair in range(10)], permutations=9).select_held_out_pairs(10) == [
        [8, 9]
    ]


def test_every_text_paired_with_every_other_gets_no_p_value():
    positive, negative = sample_noise(4)
    crossed = positive.repeat(1, 4, 1), negative.repeat_interleave(4, 1)
    assert sk.sweep(*crossed).held_out == 1  # the one pair that shares no text with a training pair
    with pytest.raises(sk.InputError, match="chained together by the texts that they share"):
        sk.sweep(*crossed, permutations=9)


@pytest.mark.parametrize(
    "groups",
    [
        [1.0, 1.0, math.nan, math.nan],
        np.array([1, 1, np.nan, np.nan]),
        pd.Series(["a", "a", None, None], dtype="string"),
        [*torch.tensor([7, 7, 8, 9])],
    ],
)
def test_groups_accept_arrays_and_series(groups):
    assert SplitPlan(groups=groups).compute_group_ids(4) == [0, 0, 1, 2]


@pytest.mark.parametrize(
    ("order", "options", "message"),
    [
        ([0, 0, 0, 0], {}, "a holdout needs at least 2 different pairs, not 1"),
        ([0, 1, 2, 0, 1, 2], {"folds": 5}, "5 folds need at least 5 different pairs, not 3"),
        ([*range(8), 8, 8], {"rank": "effect"}, "two held-out pairs that differ"),
        ([0, 1, 2, 3], {"groups": [[0], [1], [2], [3]]}, "one name or number"),
    ],
)
def test_too_few_pairs_are_rejected(order, options, message):
    with pytest.raises(sk.InputError, match=message):
        sk.sweep(*sample_noise(10)[:, :, order], **options)


def test_holding_out_only_equal_sides_is_rejected():
    positive, negative = make_sides(2, 10, 8)
    positive[:, 8:] = negative[:, 8:] = positive[:, :2]
    with pytest.raises(sk.InputError, match="such as pair 9, has the same text on both sides"):
        sk.sweep(positive, negative)


@pytest.mark.parametrize("outliers", [[0], [39], [3, 35], list(range(28))])
@pytest.mark.parametrize("size", [1e3, 1e5])
def test_outlier_rows_do_not_change_other_scores(fast_backend, outliers, size):
    positive, negative = sample_noise(40)
    positive += 0.5
    positive[1, outliers] += size * sample_noise(40, seed=1)[0, 0, : len(outliers)]
    options = {"methods": ["caa", "pca"], "folds": 5, "permutations": 4, "steps": 8}
    actual = sk.sweep(positive, negative, backend=fast_backend, **options)
    expected = sk.sweep(positive.double(), negative.double(), backend="reference", **options)
    for actual_value, expected_value in zip(actual.candidates, expected.candidates, strict=True):
        assert (actual_value.accuracy, actual_value.selected) == (
            expected_value.accuracy,
            expected_value.selected,
        )
        assert (actual_value.margin, actual_value.effect) == pytest.approx(
            (expected_value.margin, expected_value.effect), rel=1e-3
        )
    assert (actual.p_value, actual.direction.dtype) == (expected.p_value, torch.float32)
    assert actual.refit.accuracy == expected.refit.accuracy


@pytest.mark.parametrize("pair", [0, 1, 7])
def test_the_noise_floor_depends_on_all_pairs(backend, pair):
    positive, negative = sample_noise(40)
    positive[:, pair] = negative[:, pair] = 1e8
    with pytest.raises(sk.DegenerateError):
        sk.fit(positive, negative, backend=backend)
