"""Labelled texts, thresholds and corpora too large to keep, from a model."""

import pandas as pd
import pytest
import torch
from sklearn.metrics import balanced_accuracy_score, roc_auc_score

import steer_kernels as sk
from steer_kernels.capturing import corpus
from steer_kernels.capturing.buffer import ActivationBuffer
from steer_kernels.probing import source, train
from tests.support.capturing import record_passes
from tests.support.models import PAIRS, make_tiny_model, make_tiny_tokenizer

TOKENIZER = make_tiny_tokenizer()
CALM, WILD = map(list, zip(*PAIRS, strict=True))
TEXTS = sk.Labelled(CALM, WILD[:5], trait="calm")


@pytest.fixture(scope="module")
def model():
    return make_tiny_model()


@pytest.fixture
def force_streaming(monkeypatch):
    def force_streaming():
        monkeypatch.setattr(source, "_MAX_STORED_BYTES", 0)
        monkeypatch.setattr(source, "get_free_bytes", lambda device: 0)
        monkeypatch.setattr(source, "_TOKEN_LEVEL_SAMPLE_SIZE", 1)
        monkeypatch.setattr(corpus, "ActivationBuffer", create_sample_buffer)

    def create_sample_buffer(layers, sizes, *arguments, **keywords):
        assert sum(sizes) <= 2, "the activations of the corpus were stored"
        return ActivationBuffer(layers, sizes, *arguments, **keywords)

    return force_streaming


def assert_same_rows(actual, expected):
    for actual_row, expected_row in zip(actual.records(), expected.records(), strict=True):
        assert actual_row.pop("recall_at_1_percent", None) == expected_row.pop("recall_at_1_percent", None)
        assert actual_row == pytest.approx(expected_row, rel=1e-3)


def test_capture_keeps_the_positives_then_the_negatives(model):
    activations, paired = sk.capture(model, TOKENIZER, TEXTS), sk.capture(model, TOKENIZER, PAIRS)
    torch.testing.assert_close(activations.positive, paired.positive)
    torch.testing.assert_close(activations.negative, paired.negative[:, :5])
    assert (activations.trait, activations.negative.untyped_storage().data_ptr()) == (
        "calm",
        activations.rows.data_ptr(),
    )


def test_a_frame_a_file_and_saved_activations_give_one_result(model, tmp_path):
    frame = pd.DataFrame({"statement": WILD[:5] + CALM, "label": [0] * 5 + [1] * 8})
    frame.to_csv(tmp_path / "calm.csv", index=False)
    sk.capture(model, TOKENIZER, TEXTS).save(tmp_path / "acts.safetensors")
    expected = sk.optimize(model, TOKENIZER, TEXTS, folds=2)
    assert {row.method for row in expected.candidates} == {"caa", "logistic"}
    for inputs in (
        (model, TOKENIZER, frame),
        (model, TOKENIZER, tmp_path / "calm.csv"),
        [tmp_path / "acts.safetensors"],
    ):
        assert sk.optimize(*inputs, folds=2).candidates == expected.candidates
    expected.vector.save(tmp_path / "v.safetensors")
    stored = sk.load(tmp_path / "v.safetensors")
    assert (stored.levels, stored.candidates) == (expected.vector.levels, expected.candidates)


@pytest.mark.parametrize("texts", [TEXTS, PAIRS], ids=["labelled", "pairs"])
def test_evaluate_agrees_with_scikit_learn(model, texts):
    vector, activations = sk.train(model, TOKENIZER, PAIRS[:3]), sk.capture(model, TOKENIZER, texts)
    labels = [1] * activations.positive.shape[1] + [0] * activations.negative.shape[1]
    for row in sk.evaluate(model, TOKENIZER, texts, vector):
        values = (
            torch.cat([activations.positive[row.layer], activations.negative[row.layer]])
            @ vector.directions[row.layer]
        )
        assert row.auroc == pytest.approx(roc_auc_score(labels, values))
        flagged = values > vector.levels[row.layer].threshold
        assert row.threshold_accuracy == pytest.approx(balanced_accuracy_score(labels, flagged))
        assert texts is PAIRS or row.accuracy == row.threshold_accuracy


def test_a_vector_without_levels_gets_them_from_labelled_texts(model):
    trained = sk.train(model, TOKENIZER, TEXTS)
    imported = sk.SteeringVector.from_offsets(trained.offsets)
    before = sk.evaluate(model, TOKENIZER, TEXTS, imported)
    assert {(row.accuracy, row.threshold_accuracy) for row in before} == {(None, None)}
    updated = sk.set_threshold(model, TOKENIZER, TEXTS, imported)
    assert (updated.lengths, updated.accuracies) == (imported.lengths, trained.accuracies)
    assert all(updated.levels[k] == pytest.approx(trained.levels[k], abs=1e-5) for k in trained.layers)
    negated = sk.set_threshold(model, TOKENIZER, TEXTS, -imported)
    assert negated.accuracies == trained.accuracies
    with pytest.raises(sk.InputError, match="the same level at every layer"):
        sk.set_threshold(model, TOKENIZER, sk.Labelled(CALM[:1], CALM[:1]), imported)


def test_pca_on_labelled_texts_is_rejected_before_any_pass(model):
    with record_passes(model) as passes, pytest.raises(sk.InputError, match="pca needs pairs"):
        sk.train(model, TOKENIZER, TEXTS, "pca")
    assert passes == []


@pytest.mark.parametrize(
    "texts", [TEXTS, [*PAIRS, ("It is noon.", "It is noon.")]], ids=["labelled", "pairs"]
)
def test_running_sums_and_projections_match_stored_activations(model, force_streaming, texts):
    options = {"token_budget": 64, "token": -2}
    expected = sk.train(model, TOKENIZER, texts, **options)
    scores = sk.evaluate(model, TOKENIZER, texts, expected)
    force_streaming()
    actual = sk.train(model, TOKENIZER, texts, **options)
    for layer in expected.layers:
        torch.testing.assert_close(actual.offsets[layer], expected.offsets[layer])
        assert actual.levels[layer] == pytest.approx(expected.levels[layer], abs=1e-5)
    assert (actual.accuracies, actual.encoding) == (expected.accuracies, expected.encoding)
    assert_same_rows(sk.evaluate(model, TOKENIZER, texts, expected, token_budget=64), scores)


def test_running_sums_record_the_accuracy_sample_size(model, force_streaming, monkeypatch):
    force_streaming()
    monkeypatch.setattr(train, "ACCURACY_SAMPLE_SIZE", 2)
    vector = sk.train(model, TOKENIZER, PAIRS)
    sampled_scores = sk.evaluate(model, TOKENIZER, [PAIRS[0], PAIRS[-1]], vector)
    assert vector.options == {"accuracy_sample": 4}
    assert vector.accuracies == {row.layer: row.accuracy for row in sampled_scores}


def test_a_batch_that_runs_out_of_memory_is_summed_once(model, force_streaming):
    def fail_once(*_):
        handle.remove()
        raise torch.OutOfMemoryError

    expected = sk.train(model, TOKENIZER, TEXTS)
    force_streaming()
    handle = model.model.layers[2].register_forward_pre_hook(fail_once)
    actual = sk.train(model, TOKENIZER, TEXTS, share_prefixes=False)
    assert actual.margins == pytest.approx(expected.margins, rel=1e-4)


def test_non_finite_activations_are_rejected_though_none_are_kept(force_streaming):
    model = make_tiny_model()
    vector = sk.train(model, TOKENIZER, TEXTS).for_any_model()
    model.model.layers[2].mlp.down_proj.weight.data[0, 0] = torch.inf
    force_streaming()
    for call in (sk.train, lambda *inputs: sk.evaluate(*inputs, vector)):
        with pytest.raises(sk.InputError, match="at layer 2 are non-finite"):
            call(model, TOKENIZER, TEXTS)
