"""`select_heads` against a loop over the heads."""

import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import steer_kernels as sk
from tests.support.capturing import record_passes
from tests.support.models import PAIRS, make_tiny_model, make_tiny_tokenizer

TOKENIZER = make_tiny_tokenizer()
LAYERS, HEADS, HEAD_WIDTH, COUNT = (1, 4, 5), 4, 16, 60
PLANTED = {(5, 0): 3.0, (1, 2): 1.0}  # (layer, head): the shift of each coordinate


def make_head_activations(seed=0):
    sides = torch.randn(2, 3, COUNT, HEADS, HEAD_WIDTH, generator=torch.Generator().manual_seed(seed))
    for (layer, head), shift in PLANTED.items():
        sides[0, LAYERS.index(layer), :, head] += shift
    sides[:, 2, :, 0] *= 1e-3  # the best head has the smallest margin
    return sk.Activations(*sides.flatten(3), LAYERS, site="heads", head_width=HEAD_WIDTH)


def convert_to_labelled(pairs):
    rows, labels = torch.cat([pairs.positive, pairs.negative], 1), [True] * COUNT + [False] * COUNT
    return sk.LabelledActivations(rows, labels, LAYERS, site="heads", head_width=HEAD_WIDTH)


def slice_head(activations, row):
    columns, one_layer = (
        slice(row.head * HEAD_WIDTH, (row.head + 1) * HEAD_WIDTH),
        activations.select(row.layer),
    )
    return replace(
        one_layer, **{k: v[..., columns] for k, v in vars(one_layer).items() if torch.is_tensor(v)}
    )


@pytest.mark.parametrize("convert", [lambda pairs: pairs, convert_to_labelled], ids=["pairs", "labelled"])
@pytest.mark.parametrize(("method", "options"), [("caa", {}), ("logistic", {"folds": 3, "steps": 20})])
def test_each_row_equals_optimize_on_that_head(convert, method, options):
    activations = convert(make_head_activations())
    result = sk.select_heads(activations, head_count=2, method=method, **options)
    assert [(row.layer, row.head) for row in result.selected] == list(PLANTED)
    assert [(row.layer, row.head) for row in result.candidates] == [(k, h) for k in LAYERS for h in range(4)]
    for row in result.candidates:
        best = sk.optimize(slice_head(activations, row), methods=[method], **options).best
        for name in ("accuracy", "margin", "effect", *["auroc"] * (best.auroc is not None)):
            assert getattr(row, name) == pytest.approx(getattr(best, name), rel=1e-3, abs=1e-5)


@given(st.integers(0, 99), st.integers(1, 12), st.sampled_from(["accuracy", "effect"]), st.booleans())
def test_the_vector_is_the_mean_difference_of_the_best_heads(seed, head_count, rank, is_labelled):
    pairs = make_head_activations(seed)
    activations = convert_to_labelled(pairs) if is_labelled else pairs
    result = sk.select_heads(activations, head_count=head_count, rank=rank)
    ranked = sorted(result.candidates, key=lambda row: (-getattr(row, rank), -row.effect))
    assert list(result.selected) == ranked[:head_count]
    expected, means = {}, (pairs.positive - pairs.negative).mean(1).unflatten(1, (HEADS, -1))
    for row in result.selected:
        offset = expected.setdefault(row.layer, torch.zeros(HEADS, HEAD_WIDTH))
        offset[row.head] = means[LAYERS.index(row.layer), row.head]
    assert set(result.vector.layers) == set(expected)
    for layer, offset in expected.items():
        actual = result.vector.select(layer).offsets[layer]
        assert_close(actual, offset.flatten(), atol=1e-5, rtol=1e-4)
        assert not actual[offset.flatten() == 0].any()


@pytest.mark.parametrize("buffer_bytes", [1, 3 * 2 * len(LAYERS) * COUNT * HEAD_WIDTH * 4])
def test_the_size_of_the_buffer_changes_no_score(monkeypatch, buffer_bytes):
    pairs = make_head_activations()
    pairs.positive[:, -1], pairs.negative[:, -1] = (
        pairs.positive[:, 0],
        pairs.negative[:, 0],
    )  # a repeated pair
    inputs = (pairs, convert_to_labelled(pairs))
    expected = [sk.select_heads(activations).candidates.records() for activations in inputs]
    monkeypatch.setattr("steer_kernels.probing.heads._CPU_BUFFER_BYTES", buffer_bytes)
    for activations, records in zip(inputs, expected, strict=True):
        assert sk.select_heads(activations).candidates.records() == [
            pytest.approx(r, abs=1e-5) for r in records
        ]


def test_held_out_pairs_decide_the_ranking():
    activations = make_head_activations()
    activations.positive[1, :48, :HEAD_WIDTH] += 50  # separates the training pairs only
    activations.positive[1, 48:, :HEAD_WIDTH] -= 50
    result = sk.select_heads(activations, permutations=19)
    assert (result.candidates[HEADS].accuracy, result.candidates[HEADS].rank) == (0, 12)
    assert (len(result.selected), result.held_out, result.p_value) == (3, 12, 0.05)


def test_a_constant_head_is_never_selected():
    activations = make_head_activations()
    activations.positive[0, :, :HEAD_WIDTH] = activations.negative[0, :, :HEAD_WIDTH] = 0
    result = sk.select_heads(activations, head_count=11)
    assert math.isnan(result.candidates[0].accuracy) and not result.candidates[0].selected
    with pytest.raises(sk.DegenerateError, match="only 11 heads hold a direction"):
        sk.select_heads(activations, head_count=12)


def test_the_heatmap_shows_every_accuracy_and_marks_the_selection():
    result = sk.select_heads(make_head_activations(), head_count=2)
    axes = result.plot().axes[0]
    assert axes.images[0].get_array().ravel().tolist() == [row.accuracy for row in result.candidates]
    assert axes.collections[0].get_offsets().tolist() == [[2, 0], [0, 2]]
    assert [label.get_text() for label in axes.get_yticklabels()] == ["1", "4", "5"]


def test_a_model_and_its_saved_activations_give_one_result(tmp_path):
    model = make_tiny_model("lfm2", head_dim=12)
    result = sk.select_heads(model, TOKENIZER, PAIRS, head_count=3)
    assert [(row.layer, row.head) for row in result.candidates] == [(k, h) for k in (0, 2) for h in range(4)]
    sk.capture(model, TOKENIZER, PAIRS, site="heads").save(tmp_path / "a.safetensors")
    assert sk.select_heads(tmp_path / "a.safetensors", head_count=3).candidates == result.candidates
    result.vector.save(tmp_path / "v.safetensors")
    loaded = sk.load(tmp_path / "v.safetensors")
    assert (loaded.site, loaded.width, loaded.options) == ("heads", 48, result.vector.options)


def test_invalid_input_is_rejected_before_any_pass():
    model, activations = make_tiny_model(), make_head_activations()
    with record_passes(model) as passes, pytest.raises(sk.InputError, match="=17 exceeds the 16 heads"):
        sk.select_heads(model, TOKENIZER, PAIRS, head_count=17)
    assert not passes
    for changes, message in [
        ({"site": "mlp"}, "captured at site='mlp'"),
        ({"head_width": None}, "no head_width"),
        ({"head_width": 5}, "does not divide"),
    ]:
        with pytest.raises(sk.InputError, match=message):
            sk.select_heads(replace(activations, **changes))
