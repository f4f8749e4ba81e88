"""No call judges or elicits a model's reasoning as its answer."""

import pytest

import steer_kernels as sk
from steer_kernels.elicitation import answer_generation
from steer_kernels.generation.requests import Completion
from steer_kernels.tuning.trainer import OffsetTrainer
from tests.support.models import PAIRS, make_tiny_model
from tests.support.steering import make_random_vector
from tests.support.templates import TEMPLATES, make_chat_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:nothing steers")

ANSWERS = [sk.Pair(a, b, prompt="Look.") for a, b in PAIRS[:5]]
OPTIONS = {"strengths": [0.01], "max_new_tokens": 2}
CALLS = {
    "elicit": lambda *model, **more: sk.elicit(*model, "Be sad.", prompts=["Hi"], **more),
    "tune": lambda *model, **more: sk.tune(*model, ANSWERS, steps=1, **OPTIONS, **more),
    "assess": lambda *model: sk.assess(*model, ANSWERS, make_random_vector(), **OPTIONS),
    "calibrate": lambda *model: sk.calibrate(*model, ANSWERS, layers=1, token="last", **OPTIONS),
}


@pytest.fixture(scope="module")
def model():
    return make_tiny_model(max_position_embeddings=512)


def mock_generation(monkeypatch, generate_text):
    """Replace generation with `generate_text(row index)`, and return the list of the prompts it receives."""
    prompts = []

    def generate_tokens(model, tokenizer, requests, max_new_tokens):
        prompts.extend(tokenizer.decode(request.ids) for request in requests)
        texts = list(map(generate_text, range(len(requests))))
        return list(map(Completion, tokenizer(texts, add_special_tokens=False).input_ids))

    monkeypatch.setattr(answer_generation, "generate_tokens", generate_tokens)
    return prompts


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize(
    ("template", "ending"),
    [
        ("qwen3", "assistant\n<think>\n\n</think>\n\n"),
        ("r1", "<think>\n</think>\n\n"),
        ("gpt-oss", "assistant<|channel|>final<|message|>"),
    ],
)
def test_reasoning_is_closed_before_generation(model, monkeypatch, call, template, ending):
    prompts = mock_generation(monkeypatch, str)
    CALLS[call](model, make_chat_tokenizer(TEMPLATES[template]))
    assert {prompt[-len(ending) :] for prompt in prompts} == {ending}


def test_tuned_vector_records_that_reasoning_was_off(model):
    vector = CALLS["tune"](model, make_chat_tokenizer(TEMPLATES["qwen3"])).vector
    assert vector.encoding.template_options == {"enable_thinking": False}


@pytest.mark.parametrize("call", CALLS)
def test_unfinished_reasoning_raises_before_training(model, monkeypatch, call):
    mock_generation(monkeypatch, lambda _: "<think>\nLet me see")
    monkeypatch.setattr(OffsetTrainer, "step", lambda *_: pytest.fail("training started"))
    with pytest.raises(sk.InputError, match="still reasoning after max_new_tokens"):
        CALLS[call](model, make_chat_tokenizer(TEMPLATES["glm"]))


def test_requested_reasoning_is_kept_and_only_the_final_answer_is_used(model, monkeypatch):
    prompts = mock_generation(monkeypatch, lambda row: f"<think>\nHm\n</think>\n\nAnswer {row}")
    tokenizer = make_chat_tokenizer(TEMPLATES["qwen3"])
    pairs = CALLS["elicit"](model, tokenizer, template_options={"enable_thinking": True})
    assert list(pairs) == [sk.Pair("Answer 0", "Answer 1", "Hi")]
    assert all(prompt.endswith("assistant\n") for prompt in prompts)
