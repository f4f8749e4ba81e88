"""A long context is tokenised and run once for all segments of its answer, with unchanged scores."""

import pytest
import torch

import steer_kernels as sk
from steer_kernels.detection import continuations, planning
from steer_kernels.text.encoding import Encoded, encode_texts
from steer_kernels.values.encoding import Encoding
from steer_kernels.values.vector import Levels
from tests.support.models import WIDTH, make_tiny_model, make_tiny_tokenizer
from tests.support.templates import TEMPLATES, make_chat_tokenizer, make_conversation

TOKENIZER = make_tiny_tokenizer(chat=True)
VECTORS = [
    sk.SteeringVector.from_offsets(
        {layer: torch.randn(WIDTH, generator=torch.Generator().manual_seed(layer))},
        levels={layer: Levels(-0.5, 1.5)},
        encoding=Encoding(longest=20),
    )
    for layer in (1, 3)
]
ANSWER = 'The tea is hot. 7 cups are "full". Pick one of them (A).\nNobody wants any more.'


def assert_cache_changes_no_score(model, tokenizer, texts, monkeypatch):
    expected = sk.detect(model, tokenizer, texts, VECTORS, tokens=False).scores
    monkeypatch.setattr(planning, "_MAX_REPEATED_CONTEXT", 0)
    monkeypatch.setattr(continuations, "_MAX_CACHED_TOKENS", 300)
    actual = sk.detect(model, tokenizer, texts, VECTORS, tokens=False).scores
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", TEMPLATES)
def test_scores_are_unchanged_under_every_template(name, monkeypatch):
    tokenizer, answered = (
        make_chat_tokenizer(TEMPLATES[name]),
        make_conversation(user="Tea?", assistant=ANSWER),
    )
    texts = [answered, make_conversation(user="Hi", assistant="Hello", user_=ANSWER)]
    if name != "parts":
        texts.append(tokenizer.apply_chat_template(answered, tokenize=False))
    assert_cache_changes_no_score(make_tiny_model(), tokenizer, texts, monkeypatch)


@pytest.mark.parametrize("family", ["gpt2", "gemma2", "mamba"])
def test_scores_are_unchanged_in_other_architectures(family, monkeypatch):
    texts = [make_conversation(user="Tell me about the tea.", assistant=ANSWER)]
    assert_cache_changes_no_score(make_tiny_model(family), TOKENIZER, texts, monkeypatch)


def test_an_inexact_cache_is_detected():
    model, suffixes = make_tiny_model(), [Encoded([5, 6], range(1, 2), 0)]
    assert continuations.read_continuations(model, [1, 2, 3], suffixes, [1]) is not None
    with model.register_forward_pre_hook(
        lambda _, a, k: (a, {"input_ids": k["input_ids"]}), with_kwargs=True
    ):
        assert continuations.read_continuations(model, [1, 2, 3], suffixes, [1]) is None


def test_work_is_linear_in_the_conversation_length(monkeypatch):
    model, size = make_tiny_model(max_position_embeddings=4096), 60
    question, answer = (
        "Tell me about the tea please. " * size,
        " ".join(f"Cup {i} is hot." for i in range(size)),
    )
    encoded_counts, run_counts = [], []

    def count_encoded_tokens(*arguments, **keywords):
        encoded = encode_texts(*arguments, **keywords)
        encoded_counts.extend(len(text.ids) for text in encoded.texts)
        return encoded

    monkeypatch.setattr(planning, "encode_texts", count_encoded_tokens)
    with model.get_input_embeddings().register_forward_pre_hook(
        lambda _, ids: run_counts.append(ids[0].numel())
    ):
        sk.detect(model, TOKENIZER, make_conversation(user=question, assistant=answer), VECTORS[0])
    assert sum(run_counts) < 3.2 * len(question + answer)  # whole, the context, and the context's check
    assert sum(encoded_counts) < 3.2 * len(question + answer)
