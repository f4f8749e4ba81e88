"""Labelled rows: the recipes, the stratified splits and the scores."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import balanced_accuracy_score, roc_auc_score
from torch.nn.functional import normalize

import steer_kernels as sk
from steer_kernels.backends import registry
from steer_kernels.fitting import labelled_sweep, planning
from steer_kernels.fitting.projections import compute_auroc
from steer_kernels.fitting.splits import SplitPlan
from tests.support.activations import TOLERANCE, compute_distance
from tests.support.labelled import assert_labelled_fits, make_labelled_activations

CASES = [
    ("caa", {}),
    ("logistic", {"steps": 30, "standardize": False}),
    ("logistic", {"steps": 30, "standardize": True}),
]


@pytest.mark.parametrize(("method", "options"), CASES)
@pytest.mark.parametrize(("count", "dtype"), [(2, torch.float32), (33, torch.bfloat16), (50, torch.float32)])
def test_fits_match_the_reference(fast_backend, method, options, count, dtype):
    assert_labelled_fits(
        make_labelled_activations(2, count, 40, dtype=dtype), method, fast_backend, **options
    )


@pytest.mark.parametrize(("method", "options"), CASES[::2])
def test_a_large_common_offset_causes_no_cancellation(fast_backend, method, options):
    activations = make_labelled_activations(2, 41, 64)
    assert_labelled_fits(
        sk.LabelledActivations(activations.rows + 30, activations.labels, activations.layers),
        method,
        fast_backend,
        **options,
    )


def test_caa_is_the_difference_of_the_means_and_its_levels_are_theirs(backend):
    activations = make_labelled_activations(1, 21, 24)
    vector, positive, negative = (
        sk.train(activations, backend=backend),
        activations.positive[0].mean(0),
        activations.negative[0].mean(0),
    )
    torch.testing.assert_close(vector.offsets[0], positive - negative)
    assert vector.levels[0] == pytest.approx(
        [float(mean @ vector.directions[0]) for mean in (negative, positive)], abs=1e-5
    )


@pytest.mark.parametrize("method", ["caa", "logistic"])
def test_stacked_pairs_give_the_pairs_direction(fast_backend, method):
    activations = make_labelled_activations(2, 40, 24)
    stacked = sk.LabelledActivations(activations.rows, [1] * 20 + [0] * 20, activations.layers)
    expected = sk.fit(stacked.positive, stacked.negative, method, backend=fast_backend)
    assert (
        compute_distance(
            torch.stack(
                [
                    *sk.train(
                        stacked, method=method, standardize=False, backend=fast_backend
                    ).directions.values()
                ]
            ),
            expected,
        )
        < TOLERANCE
    )


def test_the_backend_reads_the_rows_in_place(monkeypatch):
    activations, real, read = make_labelled_activations(3, 31, 24), registry.load_backend("torch"), set()

    class RecordingBackend:
        def __getattr__(self, name):
            def call_primitive(*arguments):
                if name not in ("prefers_gram", "run_descent"):
                    read.update(side.untyped_storage().data_ptr() for side in arguments[:2])
                return getattr(real, name)(*arguments)

            return call_primitive

    monkeypatch.setattr(registry, "load_backend", lambda name: RecordingBackend())
    sk.optimize(activations, folds=3, standardize=True, steps=3)
    assert read == {activations.rows.untyped_storage().data_ptr()}


def test_candidates_are_fits_scored_against_their_own_thresholds(backend):
    activations = make_labelled_activations(1, 61, 24)
    rows, labels = activations.rows[0], np.array(activations.labels)
    for candidate in sk.optimize(activations, folds=3, steps=10, backend=backend).candidates:
        distances, options = np.zeros(61), {} if candidate.method == "caa" else {"steps": 10}
        for block in SplitPlan(folds=3).select_held_out_texts(activations.labels):
            training_indices = np.setdiff1d(range(61), block)
            vector = sk.train(
                sk.LabelledActivations(rows[None, training_indices], labels[training_indices], (0,)),
                method=candidate.method,
                **options,
            )
            distances[block] = (rows[block] @ vector.directions[0]).numpy() - vector.levels[0].threshold
        margin, variance = (
            distances[labels].mean() - distances[~labels].mean(),
            distances[labels].var(ddof=1) + distances[~labels].var(ddof=1),
        )
        expected = (
            balanced_accuracy_score(labels, distances > 0),
            roc_auc_score(labels, distances),
            margin,
            margin / variance**0.5,
        )
        assert (candidate.accuracy, candidate.auroc, candidate.margin, candidate.effect) == pytest.approx(
            expected, rel=1e-4
        )


def test_groups_of_layers_and_batches_of_permutations_change_nothing(fast_backend, monkeypatch):
    activations, options = (
        make_labelled_activations(5, 45, 24, shift=0.1),
        {"steps": 5, "permutations": 9, "standardize": True},
    )
    expected = sk.optimize(activations, backend="reference", **options)
    monkeypatch.setattr(planning, "_UNCHECKED_BYTES", 100)
    monkeypatch.setattr(labelled_sweep, "_BATCH_ELEMENTS", 100)
    actual = sk.optimize(activations, backend=fast_backend, **options)
    assert (actual.p_value, actual.best.layer, actual.best.method) == (
        expected.p_value,
        expected.best.layer,
        expected.best.method,
    )
    assert (
        compute_distance(*(result.vector.directions[actual.best.layer] for result in (actual, expected)))
        < TOLERANCE
    )


@given(st.lists(st.booleans(), min_size=1, max_size=60), st.sampled_from([None, 2, 5]), st.booleans())
def test_every_split_keeps_the_labels_proportion(labels, folds, shuffle):
    labels = sorted([*labels, *[True, False] * 5])
    blocks = SplitPlan(folds=folds, shuffle=shuffle).select_held_out_texts(labels)
    for block in blocks:
        for label in (True, False):
            assert abs([labels[text] for text in block].count(label) - labels.count(label) / (folds or 5)) < 1
    if folds:
        assert sorted(text for block in blocks for text in block) == list(range(len(labels)))


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 14)), max_size=40))
def test_no_split_separates_a_group(texts):
    labels, groups = zip(*texts, (True, 20), (False, 21), (True, 22), (False, 23), strict=True)
    first, second = SplitPlan(folds=2, groups=groups).select_held_out_texts(labels)
    assert not {groups[text] for text in first} & {groups[text] for text in second}
    assert len(first) + len(second) == len(labels)


@pytest.mark.parametrize("kind", ["plain", "duplicated", "groups of one label", "groups of both"])
def test_noise_is_rarely_significant_and_a_trait_is(kind):
    def compute_p_value(seed, shift):
        generator = torch.Generator().manual_seed(seed)
        rows, labels, groups = torch.randn(2, 48, 24, generator=generator), torch.arange(48) < 16, None
        if kind.startswith("groups"):
            groups = torch.arange(48) // 4 if kind == "groups of one label" else torch.arange(48) % 16
            rows += 2 * torch.randn(2, 16, 24, generator=generator)[:, groups]
        rows[:, labels] += shift
        if kind == "duplicated":
            rows, labels = rows.repeat(1, 2, 1), labels.repeat(2)
        activations = sk.LabelledActivations(rows, labels, (0, 1))
        return sk.optimize(
            activations, methods="caa", folds=2, groups=groups, permutations=39, seed=seed
        ).p_value

    assert sum(compute_p_value(seed, 0) <= 0.1 for seed in range(30)) <= 7
    assert compute_p_value(0, 4) <= 0.05


@given(st.lists(st.tuples(st.integers(0, 5), st.booleans()), max_size=30))
def test_auroc_counts_a_tie_half(rows):
    values, labels = map(np.array, zip(*rows, (2, True), (2, False), strict=True))
    assert compute_auroc(values, labels) == pytest.approx(roc_auc_score(labels, values))


def test_a_layer_whose_means_are_equal_fails(backend):
    activations = make_labelled_activations(2, 20, 24)
    activations.rows[0] = normalize(activations.rows[0, :1]) / 3
    result = sk.optimize(activations, backend=backend, steps=3)
    assert [row.failed for row in result.candidates] == [True, True, False, False]
    with pytest.raises(sk.DegenerateError, match="at layer 0"):
        sk.train(activations, method="logistic", layers=[0, 1], backend=backend, steps=3)
    activations.rows[1, 7, 3] = torch.inf
    for call in (sk.train, sk.optimize):
        with pytest.raises(sk.InputError, match="at layer 1 are non-finite"):
            call(activations, backend=backend)


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        ("1000", {}, "a holdout needs at least 2 different texts or groups with each label"),
        ("11100000", {"folds": 4}, "4 folds need at least 4 .* there are 3 positive and 5 negative"),
        ("11110000", {"groups": "aaaabbbb"}, "groups with each label"),
        ("11110000", {"groups": "ab"}, "groups names 2 texts, but there are 8"),
        ("11110000", {"permutations": 9}, "at least two held-out texts with each label"),
        ("11110000", {"methods": ["caa", "pca"]}, "pca needs pairs"),
        ("11110000", {"center": False}, "pca needs pairs"),
        ("1111", {}, "both values must occur"),
        ("1102", {}, "true or false"),
    ],
)
def test_invalid_input_is_rejected(labels, options, message):
    with pytest.raises(sk.InputError, match=message):
        sk.optimize(
            sk.LabelledActivations(
                make_labelled_activations(1, len(labels), 4).rows, list(map(int, labels)), (0,)
            ),
            **options,
        )
