"""Every message is rendered exactly once, and identically for training and for `generate`."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from steer_kernels import InputError, Pair, load_pairs
from steer_kernels.text.encoding import encode_pairs, encode_prompts, encode_texts
from steer_kernels.values.encoding import Encoding
from tests.support.templates import TEMPLATES, make_chat_tokenizer, make_conversation

TOKENIZERS = {name: make_chat_tokenizer(template) for name, template in TEMPLATES.items()}
parametrize_templates = pytest.mark.parametrize("name", TEMPLATES)
FINAL = "<|channel|>final<|message|>"
ANALYSIS = f"<|channel|>analysis<|message|>Add.<|end|><|start|>assistant{FINAL}"
# What each model writes after its prompt, before an answer without reasoning.
ANSWER_PREFIXES = {"r1": "</think>\n\n", "glm": "\n", "gpt-oss": FINAL, "spaced": " ", "parts": " "}


def render_training_text(name, answer, prompt=None, **options):
    tokenizer = TOKENIZERS[name]
    encoded = encode_pairs(tokenizer, load_pairs([Pair(answer, answer, prompt)]), Encoding(**options))
    return tokenizer.decode(encoded.texts[0].ids)


def render_prompt(name, prompt, **options):
    tokenizer = TOKENIZERS[name]
    return tokenizer.decode(encode_prompts(tokenizer, [prompt], Encoding(**options)).texts[0].ids)


@parametrize_templates
@settings(max_examples=15, deadline=None, derandomize=True)
@given(*[st.text("ab \n.?", min_size=1).filter(str.strip)] * 2)
def test_an_answer_follows_the_prompt_of_generate(name, prompt, answer):
    assert prompt.strip() in render_prompt(name, prompt)
    assert (
        render_training_text(name, answer, prompt)
        == render_prompt(name, prompt) + ANSWER_PREFIXES.get(name, "") + answer.strip()
    )
    assert render_training_text(
        name, make_conversation(user=prompt, assistant=answer)
    ) == render_training_text(name, answer, prompt)


@pytest.mark.parametrize("name", [name for name in TEMPLATES if name != "parts"])
def test_a_prompt_is_what_transformers_renders(name):
    messages = make_conversation(user="Hi", assistant="<think>Greet.</think>Hello", user_="Why?")
    expected = TOKENIZERS[name].apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    assert render_prompt(name, messages) == expected


@pytest.mark.parametrize("name", [name for name in TEMPLATES if name != "gemma"])
def test_a_system_prompt_reaches_the_model(name):
    assert "Love heat." in render_training_text(
        name, make_conversation(system="Love heat.", user="Well?", assistant="I feel")
    )


@pytest.mark.parametrize(
    ("name", "messages", "message"),
    [
        (
            "gemma",
            make_conversation(system="Be kind.", user="Hi"),
            "does not fit the chat template: no system role",
        ),
        ("r1", make_conversation(system="Hi", system_="Be kind.", user="Hi"), r"lose message 1 \(system\)"),
        (
            "llama3",
            make_conversation(user="Hi", system="Be kind.", user_="Why?"),
            r"lose message 2 \(system\)",
        ),
        ("nemo", make_conversation(system="Be kind.", assistant="Hello"), r"lose message 1 \(system\)"),
        ("nemo", make_conversation(developer="Be kind.", user="Hi"), r"lose message 1 \(developer\)"),
        ("glm", make_conversation(user="What does </think> mean?"), r"lose message 1 \(user\)"),
    ],
)
def test_a_message_that_would_be_lost_is_named(name, messages, message):
    for encode in (render_training_text, render_prompt):
        with pytest.raises(InputError, match=message):
            encode(name, messages)


def test_a_template_may_quote_a_message():
    assert '"It said \\"no\\"\\nthen"' in render_prompt(
        "llama3", make_conversation(user="Ask.", tool='It said "no"\nthen')
    )


def test_a_template_that_fails_on_strings_gets_parts():
    template = "{% for m in messages %}{{ '> ' + m.content[0]['text'] }}{% endfor %}"
    assert render_prompt("qwen3", "Hi", template_options={"chat_template": template}) == "> Hi"


def test_a_conversation_of_one_answer():
    assert (
        render_training_text("gemma", make_conversation(assistant="Hello"))
        == "<s><start_of_turn>model\nHello"
    )


@pytest.mark.parametrize(
    ("name", "answer", "expected"),
    [
        ("qwen3", "<think>Let me recheck", "<think>Let me recheck"),
        ("qwen3", "<think>Add.</think>Four", "<think>Add.</think>Four"),
        ("r1", "<think>Let me recheck", "Let me recheck"),
        ("r1", "<think>\nAdd.</think>Four", "Add.</think>Four"),
        ("r1", "Add.</think>Four", "Add.</think>Four"),
        ("glm", "<think>Add.</think>Four", "\n<think>Add.</think>Four"),
        ("gpt-oss", f"{ANALYSIS}Four", f"{ANALYSIS}Four"),
        ("gpt-oss", f"{FINAL}Four", f"{FINAL}Four"),
    ],
)
def test_reasoning_is_rendered_once(name, answer, expected):
    assert render_training_text(name, answer, "2+2?") == render_prompt(name, "2+2?") + expected


@pytest.mark.parametrize(
    ("name", "field", "expected"),
    [
        ("qwen3", "reasoning_content", "<think>\nAdd.\n</think>\n\n"),
        ("r1", "reasoning", "Add.\n</think>\n\n"),
        ("gpt-oss", "thinking", ANALYSIS),
    ],
)
def test_reasoning_in_a_separate_field(name, field, expected):
    messages = [*make_conversation(user="2+2?"), {"role": "assistant", "content": "Four", field: "Add."}]
    assert render_training_text(name, messages) == f"{render_prompt(name, '2+2?')}{expected}Four"


def test_reasoning_disabled():
    off = {"template_options": {"enable_thinking": False}}
    assert render_training_text("qwen3", "Four", "2+2?", **off).endswith(
        "assistant\n<think>\n\n</think>\n\nFour"
    )
    with pytest.raises(InputError, match="set not to reason"):
        render_training_text("qwen3", "<think>Add.</think>Four", "2+2?", **off)
    prompt = render_prompt("qwen3", "2+2?", **off)
    assert render_training_text("qwen3", prompt) == prompt


@parametrize_templates
@pytest.mark.parametrize("chat", [None, True, False])
def test_templated_text_is_not_templated_again(name, chat):
    prompt, whole = render_prompt(name, "Hi"), render_training_text(name, "Yes", "Hi")
    for text in (prompt, prompt + " \n", "\n" + prompt.rstrip(), prompt.removeprefix("<s>")):
        assert render_prompt(name, text, chat=chat) == render_training_text(name, text, chat=chat) == prompt
    assert render_training_text(name, "Yes", prompt, chat=chat) == whole
    assert (
        render_training_text(name, whole, chat=chat)
        == render_training_text(name, whole, "Hi", chat=chat)
        == whole
    )


@pytest.mark.parametrize("name", ["gemma", "llama3", "nemo", "gpt-oss"])
def test_templated_text_is_read_as_its_messages_are(name):
    tokenizer = TOKENIZERS[name]
    answered = make_conversation(user="Hi", assistant="Yes")
    for messages, token in ((answered[:1], "last"), (answered, "mean"), (answered + answered[:1], "last")):
        text = tokenizer.apply_chat_template(messages, tokenize=False)
        first, second = (encode_texts(tokenizer, [one], Encoding(token=token)) for one in (text, messages))
        assert (first.texts, first.encoding) == (second.texts, second.encoding)


def test_a_question_about_the_template_is_still_a_question():
    assert render_prompt("nemo", "What does [INST] do?") == "<s>[INST]What does [INST] do?[/INST]"
    assert render_prompt("parts", "You are a USER: no?") == "USER: You are a USER: no? ASSISTANT:"


def test_a_chat_model_gets_its_template_by_default():
    assert render_prompt("gemma", "Hi") == "<s><start_of_turn>user\nHi<end_of_turn>\n<start_of_turn>model\n"
    assert (
        render_prompt("gemma", "Hi ", chat=False)
        == render_prompt("gemma", "Hi ", templated=False)
        == "<s>Hi "
    )
    assert render_prompt("gemma", make_conversation(user="Hi", assistant="Well, ")).endswith("model\nWell, ")
