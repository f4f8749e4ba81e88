"""`train`, `optimize` and `evaluate`, from a model and from saved activations."""

from dataclasses import replace

import pytest
import torch

import steer_kernels as sk
from steer_kernels.capturing.capture import capture_prompts
from tests.support.capturing import record_passes
from tests.support.models import PAIRS, make_tiny_model, make_tiny_tokenizer
from tests.support.toy import assert_recorded_results

TOKENIZER = make_tiny_tokenizer(chat=True)


@pytest.fixture(scope="module")
def model():
    return make_tiny_model()


@pytest.fixture(scope="module")
def activations(model):
    return sk.capture(model, TOKENIZER, PAIRS)


@pytest.mark.parametrize("backend", ["reference", "torch", "auto"])
def test_recorded_results_of_ster(outside_data, backend):
    assert_recorded_results(outside_data / "toy", backend)


@pytest.mark.parametrize("method", ["caa", "pca", "logistic"])
def test_positives_project_higher_and_swapping_the_sides_negates(model, method):
    vector, swapped = (sk.train(model, TOKENIZER, p, method) for p in (PAIRS, [pair[::-1] for pair in PAIRS]))
    assert all(row.margin > 0 for row in sk.evaluate(model, TOKENIZER, PAIRS, vector))
    for layer, direction in vector.directions.items():
        torch.testing.assert_close(swapped.directions[layer], -direction, atol=1e-3, rtol=0)


def test_pca_is_the_principal_component(activations):
    differences = (activations.positive - activations.negative).double()
    components = torch.linalg.svd(differences - differences.mean(1, keepdim=True)).Vh[:, 0]
    for layer, direction in sk.train(activations, method="pca", steps=500).directions.items():
        assert (direction.double() @ components[layer]).abs() > 0.9999


def test_strength_one_is_one_gap_in_total(activations):
    vector = sk.train(activations, layers=[1, 3])
    for layer in (1, 3):
        torch.testing.assert_close(
            vector.offsets[layer], (activations.positive - activations.negative)[layer].mean(0) / 2
        )


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("caa", {"token": -2}),
        ("caa", {"token": "mean"}),
        ("caa", {"template_options": {"note": "Be brief."}}),
        ("caa", {"chat": False}),
        ("pca", {"center": False}),
        ("logistic", {"standardize": True}),
        ("logistic", {"steps": 3}),
    ],
)
def test_every_option_changes_the_vector_and_evaluate_follows_it(model, method, options):
    pairs = [sk.Pair(*sides, prompt="Well?") for sides in PAIRS]
    baseline, changed = (
        sk.train(model, TOKENIZER, pairs, method, 2, **keywords) for keywords in ({}, options)
    )
    assert not torch.allclose(baseline.directions[2], changed.directions[2], atol=1e-3)
    assert (changed.options | changed.encoding.to_json()).items() >= options.items()
    assert sk.evaluate(model, TOKENIZER, pairs, changed)[0].margin == pytest.approx(changed.margins[2])


def test_an_activations_file_replaces_the_model(model, tmp_path):
    pairs, path = (
        [sk.Pair(*sides, group=str(n % 4)) for n, sides in enumerate(PAIRS)],
        tmp_path / "a.safetensors",
    )
    sk.capture(model, TOKENIZER, pairs, layers="1..4").save(path)
    direct, saved = sk.optimize(model, TOKENIZER, pairs, layers="1..4", folds=2), sk.optimize(path, folds=2)
    assert saved.candidates == direct.candidates == saved.vector.candidates
    vector = sk.train(str(path), layers=[1, -1])
    assert vector.layers == (1, 3)
    assert sk.evaluate(path, vector=vector) == sk.evaluate(model, TOKENIZER, pairs, vector)


def test_optimize_passes_the_split_options_on(model):
    groups = list("aabbccdd")[::-1]
    activations = sk.capture(
        model, TOKENIZER, [sk.Pair(*sides, group=g) for sides, g in zip(PAIRS, "abcdabcd", strict=True)]
    )
    options = {"folds": 2, "shuffle": True, "seed": 3, "rank": "effect", "permutations": 19}
    for keywords in (None, groups):
        result = sk.optimize(activations, groups=keywords, **options)
        sweep_result = sk.sweep(
            activations.positive, activations.negative, groups=keywords or activations.groups, **options
        )
        assert (result.candidates, result.ties, result.p_value) == (
            sweep_result.candidates,
            sweep_result.ties,
            sweep_result.p_value,
        )
        assert torch.equal(result.vector.directions[result.best.layer], sweep_result.direction)
    assert "<table" in result._repr_html_()


@pytest.mark.parametrize(
    ("workflow", "count", "options", "message"),
    [
        ("train", 8, {"method": "ridge"}, 'unknown training method "ridge"; expected caa, pca, or logistic'),
        ("train", 8, {"stepz": 3}, 'unknown option "stepz"'),
        ("train", 8, {"backend": "fast"}, "backend"),
        ("train", 8, {"layers": "2..9"}, "out of range"),
        ("optimize", 3, {}, "optimization requires at least four contrastive pairs"),
        ("optimize", 8, {"folds": 20}, "folds"),
        ("optimize", 8, {"rank": "best"}, "rank"),
        ("optimize", 8, {"backend": "fast"}, "backend"),
        ("evaluate", 8, {"vector": "calm.safetensors"}, "needs a SteeringVector"),
    ],
)
def test_invalid_options_are_rejected_before_any_pass(model, workflow, count, options, message):
    with record_passes(model) as seen, pytest.raises(sk.InputError, match=message):
        getattr(sk, workflow)(model, TOKENIZER, PAIRS[:count], **options)
    assert seen == []


def test_sides_that_are_the_same_hold_no_direction(model):
    with pytest.raises(sk.InputError, match=r"zero or non-finite direction.*layer 2"):
        sk.train(model, TOKENIZER, [(text, text) for text, _ in PAIRS], layers=2)


def test_evaluate_rejects_a_vector_from_another_model(model, activations):
    vector = sk.train(make_tiny_model(seed=1), TOKENIZER, PAIRS)
    for inputs in ((model, TOKENIZER, PAIRS), (activations,)):
        with pytest.raises(sk.InputError, match="another model"):
            sk.evaluate(*inputs, vector=vector)


def test_invalid_calls_with_activations_are_rejected(model, activations):
    for call, message in [
        (lambda: sk.train(activations, token="mean"), "already captured"),
        (lambda: sk.train(activations, TOKENIZER, PAIRS), "activations alone"),
        (lambda: sk.train(model), "needs its tokenizer and pairs"),
        (lambda: sk.train(activations.select("0..2"), layers=3), "not among the layers held"),
        (lambda: sk.train(capture_prompts(model, TOKENIZER, ["a"])), "single prompts"),
    ]:
        with pytest.raises(sk.InputError, match=message):
            call()


@pytest.mark.parametrize("options", [{}, {"share_prefixes": False, "token_budget": 64}])
def test_repeated_texts_stay_together_also_in_bf16_and_from_a_file(tmp_path, options):
    model, path = make_tiny_model().bfloat16(), tmp_path / "a.safetensors"
    sk.capture(model, TOKENIZER, PAIRS * 3, **options).save(path)
    once, thrice = sk.optimize(model, TOKENIZER, PAIRS, holdout=0.25), sk.optimize(path, holdout=0.25)
    assert (once.held_out, thrice.held_out) == (2, 6)
    rows = sk.load_activations(path).positive
    assert torch.equal(rows[:, :8], rows[:, 16:])


@pytest.mark.parametrize("method", ["caa", "pca", "logistic"])
def test_default_layers_without_a_direction_are_omitted(activations, method):
    positive = activations.positive.clone()
    positive[:2] = activations.negative[:2]
    degenerate = replace(activations, positive=positive)
    with pytest.warns(UserWarning, match=r"hold no direction for these texts: \[0, 1\]"):
        vector = sk.train(degenerate, method=method)
    assert vector.lengths == pytest.approx(
        sk.train(activations, method=method, layers=[2, 3]).lengths, rel=1e-3
    )
    with pytest.raises(sk.DegenerateError, match="at layer 1"):
        sk.train(degenerate, method=method, layers="1..4")
    with pytest.raises(sk.DegenerateError, match="at every layer"):
        sk.train(degenerate.select("0..2"), method=method)
