import pytest
from hypothesis import given
from hypothesis import strategies as st

from steer_kernels.text.decoding import AnswerDecoder, decode_each_token
from tests.support.models import make_tiny_tokenizer

PLAIN = make_tiny_tokenizer()
CHANNELS = ["<|channel|>", "<|message|>", "<|end|>", "<|start|>"]
FINAL = "<|channel|>final<|message|>Hello"
ANALYSIS = "<|channel|>analysis<|message|>Greet."


@pytest.mark.parametrize(
    ("special", "prompt", "text", "reasoning", "final"),
    [
        ([], "Hi", " Hello ", "", " Hello "),
        ([], "Hi", "It ends with </think>.", "", "It ends with </think>."),
        ([], "Hi", "<think>\nGreet.\n</think>\n\nHello", "Greet.", "Hello"),
        ([], "Hi", "<think>\nGre", "Gre", ""),
        (["<think>", "</think>"], "Hi<think>\n", "Greet.\n</think>\n\nHello", "Greet.", "Hello"),
        ([], "Hi<think>\n\n</think>\n\n", "Hello", "", "Hello"),
        (["[THINK]", "[/THINK]"], "Hi", "[THINK]Greet.[/THINK]Hello", "Greet.", "Hello"),
        (CHANNELS, "Hi", f"{ANALYSIS}<|end|><|start|>assistant{FINAL}", "Greet.", "Hello"),
        (CHANNELS, "Hi", ANALYSIS, "Greet.", ""),
        (CHANNELS, "Hi", FINAL, "", "Hello"),
    ],
)
def test_reasoning_is_split_from_the_answer(special, prompt, text, reasoning, final):
    tokenizer = make_tiny_tokenizer(bos=False)
    tokenizer.add_tokens(special, special_tokens=True)
    answer = AnswerDecoder(tokenizer).split_answer(
        tokenizer.encode(prompt), tokenizer.encode(f"{text}</turn></s>")
    )
    assert answer == (text, reasoning, final)


@given(st.text())
def test_the_tokens_join_to_the_text(text):
    ids = PLAIN.encode(text)
    tokens = decode_each_token(PLAIN, ids)
    assert len(tokens) == len(ids)
    assert "".join(tokens) == f"<s>{text}"
