"""Max pooling, and vectors of other sites, against plain torch hooks."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import steer_kernels as sk
from steer_kernels.detection import planning, reading
from tests.support.models import PAIRS, compute_block_outputs, make_tiny_model, make_tiny_tokenizer

TOKENIZER = make_tiny_tokenizer(chat=True)
TEXTS = [side for pair in PAIRS for side in pair]
MODULES = {"attention": "self_attn", "mlp": "mlp", "heads": "self_attn.o_proj"}


@pytest.fixture(scope="module")
def model():
    return make_tiny_model(head_dim=16)  # the heads are wider than the residual stream


@pytest.fixture(scope="module")
def vector(model):
    return sk.train(model, TOKENIZER, PAIRS, layers=1)


def compute_token_scores(states, vector):
    negative, positive = vector.token_levels[1]
    return ((states @ vector.directions[1] - negative) / (positive - negative)).tolist()


@given(
    st.lists(st.text("abé.", min_size=1, max_size=40), min_size=1, max_size=4),
    st.integers(1, 9),
    st.booleans(),
)
def test_the_score_is_the_highest_window_of_token_scores(model, vector, texts, window, tokens):
    monitor = replace(vector, thresholds={1: 0.7}, threshold_window=window)
    for text, row in zip(texts, sk.detect(model, TOKENIZER, texts, monitor, tokens=tokens), strict=True):
        scores = compute_token_scores(compute_block_outputs(model, TOKENIZER.encode(text))[1, 1:], vector)
        width = min(window, len(scores))
        expected = max(sum(scores[start : start + width]) / width for start in range(len(scores) - width + 1))
        assert row.score == pytest.approx(expected, abs=1e-3, rel=1e-3)
        assert (row.flagged, row.threshold) == (row.score > 0.7, 0.7)
        assert row.token_scores == pytest.approx(scores if tokens else [], abs=1e-3, rel=1e-3)


def test_each_vector_is_pooled_as_for_its_threshold(model, vector):
    tokenizer = make_tiny_tokenizer(bos=False)
    vectors = [vector, *(replace(vector, thresholds={1: 0.0}, threshold_window=window) for window in (2, 5))]
    expected = torch.hstack([sk.detect(model, tokenizer, TEXTS, one).scores for one in vectors])
    torch.testing.assert_close(sk.detect(model, tokenizer, TEXTS, vectors).scores, expected)
    assert len(expected.unique(dim=1).T) == 3


def test_max_pooling_needs_its_own_threshold(model, vector):
    with pytest.warns(UserWarning, match="call set_threshold"):
        rows = sk.detect(model, TOKENIZER, TEXTS, vector, pooling="max")
    assert {row.flagged for row in rows} == {None}
    assert sk.evaluate(model, TOKENIZER, PAIRS, vector, pooling="max")[0].threshold_accuracy is None
    monitor = sk.set_threshold(model, TOKENIZER, PAIRS, vector, pooling="max")
    assert sk.detect(model, TOKENIZER, TEXTS, monitor)[0].threshold == pytest.approx(
        rows.scores.mean().item(), abs=1e-4
    )


def test_options_that_have_no_effect_are_rejected(model, vector):
    for options in ({"pooling": "mean", "window": 3}, {"pooling": "max", "token": "mean"}):
        with pytest.raises(sk.InputError, match="does not apply"):
            sk.detect(model, TOKENIZER, TEXTS, vector, **options)
    with pytest.raises(sk.InputError, match="max pooling needs a model"):
        sk.evaluate(sk.capture(model, TOKENIZER, PAIRS), vector=vector, pooling="max")


@pytest.mark.parametrize("site", MODULES)
def test_a_vector_is_read_at_its_site(model, vector, site):
    sited, states = sk.train(model, TOKENIZER, PAIRS, layers=1, site=site, token="mean"), []
    row, residual_row = sk.detect(model, TOKENIZER, TEXTS[0], [sited, vector])
    module = model.get_submodule(f"model.layers.1.{MODULES[site]}")

    def record_states(module, arguments, output):
        states.append(arguments[0] if site == "heads" else output[0] if site == "attention" else output)

    with module.register_forward_hook(record_states), torch.no_grad():
        model(torch.tensor([TOKENIZER.encode(TEXTS[0])]))
    expected = compute_token_scores(states[0][0, 1:], replace(sited, token_levels=sited.levels))
    assert row.token_scores == pytest.approx(expected, abs=1e-3, rel=1e-3)
    assert residual_row.score == sk.detect(model, TOKENIZER, TEXTS[0], vector)[0].score
    assert sk.set_threshold(model, TOKENIZER, PAIRS, sited).levels[1] == pytest.approx(
        sited.levels[1], abs=1e-5
    )
    assert sk.evaluate(model, TOKENIZER, PAIRS, sited)[0].margin == pytest.approx(sited.margins[1], abs=1e-5)
    with pytest.raises(sk.InputError, match="site"):
        sk.evaluate(sk.capture(model, TOKENIZER, PAIRS), vector=sited)


def test_a_cached_context_is_read_at_the_site(model, monkeypatch):
    sited = sk.train(model, TOKENIZER, PAIRS, layers=1, site="mlp")
    turns = [{"role": "user", "content": "Report."}, {"role": "assistant", "content": " ".join(TEXTS[:5])}]
    expected = sk.detect(model, TOKENIZER, turns, sited, tokens=False).scores
    monkeypatch.setattr(planning, "_MAX_REPEATED_CONTEXT", 0)
    monkeypatch.delattr(reading.SequenceScorer, "score_sequences")  # the uncached path
    actual = sk.detect(model, TOKENIZER, turns, sited, tokens=False).scores
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)
