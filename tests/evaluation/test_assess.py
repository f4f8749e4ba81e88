import io
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import steer_kernels as sk
from steer_kernels.datasets.examples import load_bundled_prompts
from steer_kernels.evaluation.answer_metrics import is_repetitive
from steer_kernels.models.loading import load_model, load_tokenizer
from tests.support.calibration import compute_divergence, encode_text, predict_spans
from tests.support.models import PAIRS, make_tiny_model, make_tiny_tokenizer
from tests.support.steering import make_random_vector, snapshot_hooks

TOKENIZER = make_tiny_tokenizer(chat=True)
VECTOR = make_random_vector(scale=0.2)
LETTERS = [sk.Pair("A", "B", prompt) for prompt, _ in PAIRS]


@pytest.fixture(scope="module")
def model():
    return make_tiny_model()


def test_token_metrics_match_full_forward_passes(model):
    report = sk.assess(
        model, TOKENIZER, LETTERS, VECTOR, [2, 0, -1], neutral=["Water is wet."], max_new_tokens=1
    )
    sides = [encode_text(TOKENIZER, "A", pair.prompt)[:-1] for pair in LETTERS]
    (a, b), neutral = TOKENIZER.convert_tokens_to_ids(["A", "B"]), encode_text(TOKENIZER, "Water is wet.")

    def measure_reference(strength):
        offsets = {layer: strength * offset for layer, offset in VECTOR.offsets.items()}
        last = torch.cat(
            predict_spans(model, sides, [slice(len(ids) - 1, len(ids)) for ids in sides], offsets)
        )
        return last[:, [a, b]].softmax(-1)[:, 0], predict_spans(model, [neutral], [slice(None)], offsets)

    before, baseline = measure_reference(0)
    assert [row.strength for row in report.effects] == [-1, 0, 2]
    for row in report.effects:
        after, steered = measure_reference(row.strength)
        nll = -steered[0][range(len(neutral) - 1), neutral[1:]].mean().item()
        assert row.probability == pytest.approx(after.mean().item(), abs=1e-5)
        assert row.wrong_way == ((after - before) * row.strength < 0).double().mean()
        assert row.kl == pytest.approx(compute_divergence(baseline, steered).item() / len(neutral), abs=1e-5)
        assert row.perplexity == pytest.approx(math.exp(nll), rel=1e-4)


def test_answers_match_generate_and_are_scored_by_the_judge(model):
    def judge(prompts, answers):
        return [len(prompt) / 10 for prompt in prompts]

    before, prompts = snapshot_hooks(model), ["Hi", "Tell me."]
    report = sk.assess(model, TOKENIZER, LETTERS, VECTOR, [0, 3], prompts, judge, max_new_tokens=5)
    expected = sk.generate(model, TOKENIZER, prompts, VECTOR, [0, 3], max_new_tokens=5)
    assert [(a.prompt, a.strength, a.text) for a in report.answers] == [
        (e.prompt, e.strength, e.text) for e in expected
    ]
    assert [answer.trait for answer in report.answers] == [0.2, 0.2, 0.8, 0.8]
    assert [row.trait for row in report.effects] == [0.5, 0.5]
    assert snapshot_hooks(model) == before
    assert report._repr_html_().count("<tr>") == 6
    pytest.importorskip("matplotlib")
    report.plot().savefig(image := io.BytesIO(), format="svg")
    assert b"wrong way" in image.getvalue()


@given(st.lists(st.integers(0, 10**6), min_size=4, max_size=30, unique=True))
def test_only_a_repeated_text_is_repetitive(words):
    for count in (1, 3):
        assert is_repetitive(" ".join(map(str, words * count)), []) == (count > 1)
        assert is_repetitive("withoutspaces", words * count) == (count > 1 and len(words) > 2)


def test_bundled_prompt_sets_are_disjoint():
    prompts = [
        prompt
        for purpose in ("judging", "eliciting", "practice", "calibration")
        for prompt in load_bundled_prompts(purpose)
    ]
    assert len(set(prompts)) == 48


@pytest.mark.hub
def test_pretrained_model_elicits_a_trait_and_detects_it_in_steered_answers():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model, tokenizer = load_model(name, device="cpu"), load_tokenizer(name)
    (pair,) = sk.elicit(
        model, tokenizer, "Talk like a pirate.", prompts=["What is the internet?"], max_new_tokens=8
    )
    assert "matey" in pair.positive
    assert "matey" not in pair.negative
    pairs = sk.example_pairs("poetic")[:6]
    vector = sk.train(model, tokenizer, pairs, layers="12..21", token="mean")
    baseline, steered = sk.assess(
        model, tokenizer, pairs[:4], vector, [0, 1], neutral=["It is late."], max_new_tokens=12
    ).effects
    assert baseline.trait < 0.3 < 0.7 < steered.trait
    assert baseline.on_topic > 0.8
