"""`scan_layers` against a forward pass with plain torch hooks for each setting and text."""

import math
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

import steer_kernels as sk
from steer_kernels.values.vector import FINAL
from tests.support.models import LAYERS, PAIRS, make_tiny_model, make_tiny_tokenizer
from tests.support.plain_hooks import hook_site
from tests.support.steering import compute_logits, make_random_vector

TOKENIZER, VECTOR = make_tiny_tokenizer(), make_random_vector(range(LAYERS))
CHOICES = [sk.Pair(f"{a[4:]} (A)", f"{a[4:]} (B)") for a, _ in PAIRS[:3]]


@pytest.fixture(scope="module")
def model():
    return make_tiny_model()


def compute_probabilities(model, pairs):
    def compute_likelihood(text):
        ids = torch.tensor([TOKENIZER(text).input_ids])
        return compute_logits(model, ids)[0, :-1].double().log_softmax(-1).gather(1, ids[0, 1:, None]).sum()

    return torch.stack(
        [compute_likelihood(p.positive) - compute_likelihood(p.negative) for p in pairs]
    ).sigmoid()


@pytest.mark.parametrize(("site", "layers"), [("residual", [0, 2, 3]), ("mlp", [0, 3]), ("heads", [1])])
def test_rows_match_plain_hooks(model, site, layers):
    negative_offsets = make_random_vector(range(LAYERS), seed=1).offsets
    vector = replace(VECTOR, site=site).with_negative_offsets(negative_offsets)
    rows = sk.scan_layers(model, TOKENIZER, CHOICES, vector, [2, -1, 0, 2], layers=layers)
    assert [(row.layer, row.strength) for row in rows] == [(k, s) for k in layers for s in (-1, 0, 2)]
    baseline = compute_probabilities(model, CHOICES)
    for row in rows:
        offset = abs(row.strength) * (negative_offsets if row.strength < 0 else vector.offsets)[row.layer]
        with hook_site(model, site, [row.layer], lambda hidden, _, offset=offset: hidden + offset):
            values = compute_probabilities(model, CHOICES)
        expected = [x.item() for v in (values, values - baseline) for x in (v.mean(), v.std() / math.sqrt(3))]
        actual = [row.probability, row.standard_error, row.change, row.change_standard_error]
        assert_close(actual, expected, atol=1e-5, rtol=0)
        assert (abs(row.change) > 1e-4) == (row.strength != 0)


def test_the_first_block_runs_as_often_for_any_number_of_strengths(model):
    def count_calls(strengths):
        calls = []
        with hook_site(model, "mlp", [0], lambda hidden, _: calls.append(hidden.shape)):
            sk.scan_layers(model, TOKENIZER, CHOICES, VECTOR, strengths)
        return calls

    count_calls([1])  # the first call checks whether prefix trees are exact
    assert count_calls([1]) == count_calls([-2, -1, 1, 2])


def test_the_pairs_of_a_group_count_as_one_sample(model):
    grouped = [replace(pair, group=str(index)) for index, pair in enumerate(CHOICES)] * 2
    (single,), (repeated,), (lone,) = (
        sk.scan_layers(model, TOKENIZER, pairs, VECTOR, 1, layers=1)
        for pairs in (CHOICES, grouped, CHOICES[:1])
    )
    assert (single.pair_count, repeated.pair_count) == (3, 6)
    assert repeated.standard_error == pytest.approx(single.standard_error, abs=1e-6)
    assert math.isnan(lone.standard_error)


@pytest.mark.parametrize("site", ["residual", "heads"])
def test_training_pairs_are_never_scored(model, site):
    on_first, on_all = (sk.train(model, TOKENIZER, pairs, site=site) for pairs in (PAIRS[:6], PAIRS))
    held_out = sk.scan_layers(model, TOKENIZER, PAIRS[6:], on_first)
    assert sk.scan_layers(model, TOKENIZER, PAIRS, on_first) == held_out
    refitted = sk.scan_layers(model, TOKENIZER, PAIRS, on_all)
    expected = sk.scan_layers(model, TOKENIZER, PAIRS[6:], replace(on_first, lengths=on_all.lengths))
    assert_close(refitted.records(), expected.records(), atol=1e-5, rtol=0)
    with pytest.raises(sk.InputError, match="trained on all 8 pairs"):
        sk.scan_layers(model, TOKENIZER, PAIRS, on_all + on_first)


def test_the_plot_has_a_curve_and_a_band_for_each_strength(model):
    rows = sk.scan_layers(model, TOKENIZER, CHOICES, VECTOR)
    (axes,) = rows.plot().axes
    assert axes.lines[0].get_xydata().tolist() == [[row.layer, row.change] for row in rows[1::2]]
    assert ([line.get_label() for line in axes.lines[:2]], len(axes.collections)) == (["1", "-1"], 2)


def test_an_fp16_overflow_names_the_layer():
    with pytest.raises(sk.InputError, match="layer 2 overflowed"):
        sk.scan_layers(make_tiny_model(dtype=torch.float16), TOKENIZER, CHOICES, VECTOR, 1e6, layers=2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"strengths": []}, "strengths must be"),
        ({"layers": 9}, "out of range"),
        ({"vector": [VECTOR]}, "must be a SteeringVector"),
        ({"vector": make_random_vector([FINAL], space="embedding")}, "no layers to scan"),
        ({"pairs": [sk.Pair(*([{"role": "user", "content": text}] for text in PAIRS[0]))]}, "elicit"),
    ],
)
def test_invalid_input_is_rejected(model, options, message):
    with pytest.raises(sk.InputError, match=message):
        sk.scan_layers(model, TOKENIZER, **{"pairs": CHOICES, "vector": VECTOR} | options)
