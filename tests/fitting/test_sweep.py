"""The selection rule, the splits and the permutation test."""

import csv
import math
import statistics

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import steer_kernels as sk
from steer_kernels.fitting.splits import SplitPlan
from tests.support.activations import TOLERANCE, compute_distance, make_sides


def test_candidates_are_fits_scored_on_the_last_fifth(backend):
    positive, negative = make_sides(3, 14, 20)
    result = sk.sweep(positive, negative, backend=backend, layers=[4, 5, 9])
    assert [(c.layer, c.method) for c in result.candidates[2:4]] == [(4, "logistic"), (5, "caa")]
    for index, candidate in enumerate(result.candidates):
        p, n = positive[index // 3], negative[index // 3]
        held_out_score = sk.score(p[11:], n[11:], sk.fit(p[:11], n[:11], candidate.method))
        assert candidate.accuracy == pytest.approx(float(held_out_score.accuracy))
        assert candidate.margin == pytest.approx(float(held_out_score.margin), abs=TOLERANCE)

    best = max(result.candidates, key=lambda c: (c.accuracy, c.margin))
    assert [c for c in result.candidates if c.selected] == [result.best] == [best]
    p, n = positive[[4, 5, 9].index(best.layer)], negative[[4, 5, 9].index(best.layer)]
    assert compute_distance(result.direction, sk.fit(p, n, best.method)) < TOLERANCE
    assert result.refit.margin == pytest.approx(float(sk.score(p, n, result.direction).margin), abs=TOLERANCE)


def test_a_full_tie_goes_to_the_earliest_layer(backend):
    positive, negative = (side.expand(3, -1, -1) for side in make_sides(1, 10, 8))
    result = sk.sweep(positive, negative, methods="caa", layers=[7, 2, 5], backend=backend)
    assert (result.best.layer, result.ties) == (2, 2)


def test_ranking_by_effect_ignores_the_scale_of_a_layer():
    noise = torch.randn(2, 20, 8, generator=torch.Generator().manual_seed(0))
    positive = torch.stack([1 + 0.01 * noise[0], 100 + 20 * noise[1]])
    winners = [sk.sweep(positive, 0 * positive, rank=rank).best.layer for rank in ("accuracy", "effect")]
    assert winners == [1, 0]


def test_degenerate_candidates_are_listed_and_cannot_win(backend):
    positive, negative = make_sides(3, 10, 8)
    negative[0, :8] = positive[0, :8].roll(1, 0)  # only the training pairs' mean is zero
    positive[1, :8] = negative[1, :8] + 1  # only the training pairs' differences are equal
    result = sk.sweep(positive, negative, backend=backend)
    failed = [c for c in result.candidates if c.failed]
    assert [(c.layer, c.method) for c in failed] == [(0, "caa"), (0, "logistic"), (1, "pca")]
    assert all(math.isnan(c.accuracy) and not c.selected for c in failed)
    with pytest.raises(ValueError, match="zero or non-finite direction at every layer"):
        sk.sweep(positive, positive, backend=backend)


@pytest.mark.parametrize("layers", [slice(None), slice(0, 8, 2)])
def test_a_pair_with_equal_sides_is_not_counted_as_correct(backend, layers):
    positive, negative = make_sides(8, 20, 16)
    positive += 1
    positive[layers, 17:] = negative[layers, 17:]
    candidates = sk.sweep(positive, negative, methods=["caa", "logistic"], backend=backend).candidates
    assert {c.accuracy for c in candidates if c.layer in range(8)[layers]} == {0.25}


def test_folds_pool_their_held_out_pairs(backend):
    positive, negative = (side[0] for side in make_sides(1, 12, 10))
    best = sk.sweep(positive[None], negative[None], methods="caa", folds=3, backend=backend).best
    folds = []
    for block in torch.arange(12).split(4):
        train = [pair for pair in range(12) if pair not in block]
        folds.append((positive - negative)[block] @ sk.fit(positive[train], negative[train]))
    pooled = torch.cat(folds)
    assert best.effect == pytest.approx(float(pooled.mean() / pooled.std()), rel=1e-4)
    assert best.margin_std == pytest.approx(statistics.stdev(float(s.mean()) for s in folds), rel=1e-4)


@given(st.lists(st.integers(0, 8), min_size=4, max_size=40), st.sampled_from([None, 2, 3]), st.booleans())
def test_splits_keep_groups_together_and_leave_no_side_empty(groups, folds, shuffle):
    plan = SplitPlan(folds=folds, groups=groups, shuffle=shuffle)
    if len(set(groups)) < (folds or 2):
        with pytest.raises(ValueError, match="groups"):
            plan.select_held_out_pairs(len(groups))
        return
    blocks = plan.select_held_out_pairs(len(groups))
    for block in blocks:
        rest = {name for pair, name in enumerate(groups) if pair not in block}
        assert block and rest and not rest & {groups[pair] for pair in block}
    if folds:
        assert sorted(pair for block in blocks for pair in block) == list(range(len(groups)))


@given(st.integers(4, 3000))
def test_the_first_four_fifths_train(pairs):
    assert SplitPlan().select_held_out_pairs(pairs) == [list(range(4 * pairs // 5, pairs))]


def test_shuffling_follows_the_seed():
    first, repeated, other = (
        SplitPlan(shuffle=True, seed=seed).select_held_out_pairs(30) for seed in (1, 1, 2)
    )
    assert first == repeated != other


def test_noise_is_rarely_significant_and_a_trait_is():
    def compute_p_value(seed, shift):
        positive, negative = torch.randn(2, 4, 30, 12, generator=torch.Generator().manual_seed(seed))
        return sk.sweep(positive + shift, negative, permutations=39, seed=seed).p_value

    assert sum(compute_p_value(seed, 0) < 0.05 for seed in range(200)) <= 20
    assert compute_p_value(0, 2) == 1 / 40


def test_permutations_swap_entire_groups():
    positive, negative = make_sides(1, 24, 10)
    options = {"methods": "caa", "folds": 2, "permutations": 99}
    assert sk.sweep(positive + 1, negative, **options).p_value == 0.01
    # Two groups allow four permutations, and two of them change no score.
    assert 0.3 < sk.sweep(positive + 1, negative, groups=torch.arange(24) // 12, **options).p_value < 0.7


@pytest.mark.parametrize(
    ("pairs", "keywords", "message"),
    [
        (3, {}, "optimization requires at least four contrastive pairs"),
        (8, {"holdout": 1}, "greater than 0 and less than 1"),
        (8, {"holdout": 0.2, "folds": 2}, "a holdout or folds, not both"),
        (8, {"holdout": 0.99}, "leaves none"),
        (8, {"folds": 9}, "9 folds need at least 9 pairs, not 8"),
        (8, {"groups": [1, 2]}, "groups names 2 pairs"),
        (8, {"permutations": 10**9}, "at least 0 and at most 100,000"),
        (4, {"permutations": 9}, "at least two held-out pairs"),
        (4, {"rank": "effect"}, "at least two held-out pairs"),
        (8, {"rank": "margin"}, "rank must be one of"),
        (8, {"layers": [1]}, "layers names 1 layers"),
    ],
)
def test_invalid_input_is_rejected(pairs, keywords, message):
    with pytest.raises(ValueError, match=message):
        sk.sweep(*make_sides(2, pairs, 4), **keywords)


@pytest.mark.hub
def test_truth_is_significant_in_a_real_model(outside_data):
    from steer_kernels.models.loading import load_model, load_tokenizer

    with (outside_data / "cities.csv").open() as file:
        rows = list(csv.DictReader(file))
    statements = {(row["city"], row["label"]): row["statement"] for row in rows}
    pairs = [(text, statements[city, "0"]) for (city, label), text in statements.items() if label == "1"]
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    result = sk.optimize(load_model(name, device="cpu"), load_tokenizer(name), pairs[:120], permutations=199)
    assert result.p_value < 0.01
