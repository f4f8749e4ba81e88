import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import processors

import steer_kernels as sk
from steer_kernels import InputError, Pair, load_pairs
from steer_kernels.text.encoding import encode_pairs, encode_prompts, encode_texts
from steer_kernels.text.preview import preview_texts
from steer_kernels.values.encoding import Encoding
from tests.support.models import PAIRS, make_tiny_model, make_tiny_tokenizer

PLAIN, CHAT = make_tiny_tokenizer(), make_tiny_tokenizer(chat=True)
RENDERED_PROMPT = "<s><turn>user\nHow?</turn>\n<turn>assistant\n"
USER = {"role": "user", "content": "How?"}
ANSWER = {"role": "assistant", "content": "Well"}


@given(st.text(st.characters(exclude_categories=["Cf", "Cs"]), min_size=1).filter(str.strip))
def test_a_plain_string_is_encoded_as_the_tokenizer_does(text):
    encoded = encode_texts(CHAT, [text], Encoding())
    assert encoded.texts[0].ids == CHAT(text.rstrip()).input_ids
    assert not encoded.encoding.templated


def test_the_template_gives_one_bos():
    encoded = encode_texts(CHAT, [[USER]], Encoding())
    assert encoded.texts[0].ids == CHAT.apply_chat_template([USER], add_generation_prompt=True)["input_ids"]
    assert encoded.texts[0].ids.count(CHAT.bos_token_id) == 1
    assert encoded.encoding.templated


@pytest.mark.parametrize(
    ("tokenizer", "pair", "options", "expected"),
    [
        (CHAT, Pair("Well", "x"), {}, "<s>Wel⟦l⟧"),
        (CHAT, Pair("Well", "xyz"), {"token": "-3"}, "<s>W⟦e⟧ll"),
        (CHAT, Pair("Well", "x"), {"token": "mean"}, "<s>⟦Well⟧"),
        (CHAT, Pair("Olé", "x"), {}, "<s>Ol⟦é⟧"),
        (CHAT, Pair("How?", "x"), {"chat": True}, RENDERED_PROMPT[:-1] + "⟦\n⟧"),
        (CHAT, Pair([USER, ANSWER], [USER]), {}, RENDERED_PROMPT + "Wel⟦l⟧"),
        (CHAT, Pair([ANSWER], "x", prompt="How?"), {}, RENDERED_PROMPT + "Wel⟦l⟧"),
        (CHAT, Pair("Well", "x", prompt=[USER]), {"token": "mean"}, RENDERED_PROMPT + "⟦Well⟧"),
        (CHAT, Pair("How?", "x", prompt="How?"), {"token": "mean"}, RENDERED_PROMPT + "⟦How?⟧"),
        (CHAT, Pair("(A)", "(B)", prompt="How?"), {}, RENDERED_PROMPT + "(⟦A⟧)"),
        (CHAT, Pair("Well", "x", prompt="How?"), {"chat": False}, "<s>How? Wel⟦l⟧"),
        (
            CHAT,
            Pair([USER], [USER]),
            {"template_options": {"note": "N"}},
            f"<s>N\n{RENDERED_PROMPT[3:-1]}⟦\n⟧",
        ),
        (CHAT, Pair("Well \r\n\xa0\u200b", "x"), {}, "<s>Wel⟦l⟧"),
        (CHAT, Pair("Well ", "x"), {"token": "mean"}, "<s>⟦Well⟧"),
        (CHAT, Pair("Well ", "x"), {"token": -1}, "<s>Well⟦ ⟧"),
        (CHAT, Pair(" Well\n", "x", prompt="How? "), {}, RENDERED_PROMPT + "Wel⟦l⟧"),
        (CHAT, Pair("Well</turn>\n", "x", prompt="How?"), {}, RENDERED_PROMPT + "Wel⟦l⟧"),
        (CHAT, Pair("How? ", "x"), {"chat": True}, RENDERED_PROMPT[:-1] + "⟦\n⟧"),
        (CHAT, Pair(RENDERED_PROMPT, RENDERED_PROMPT), {}, RENDERED_PROMPT[:-1] + "⟦\n⟧"),
        (CHAT, Pair("(A)", "(B)", prompt="How?"), {"token": -1}, RENDERED_PROMPT + "(A⟦)⟧"),
        (CHAT, Pair([USER, ANSWER | {"content": "(A) "}], [USER]), {}, RENDERED_PROMPT + "(⟦A⟧)"),
        (CHAT, Pair("B.", "A.", prompt="How?"), {}, RENDERED_PROMPT + "⟦B⟧."),
        (CHAT, Pair("**B**", "**A**", prompt="How?"), {}, RENDERED_PROMPT + "**⟦B⟧**"),
        (PLAIN, Pair("Which? (A)", "Which? (B)"), {}, "<s>Which? (⟦A⟧)"),
        (PLAIN, Pair("My friend(s)", "x"), {}, "<s>My friend(s⟦)⟧"),
        (PLAIN, Pair("<s>Well </s>", "x"), {}, "<s>Wel⟦l⟧"),
        (PLAIN, Pair(" Well", "x", prompt="How? "), {}, "<s>How? Wel⟦l⟧"),
        (PLAIN, Pair(" Well", "x", prompt="How?"), {}, "<s>How? Wel⟦l⟧"),
        (PLAIN, Pair("Well", "x", prompt="How?\n"), {}, "<s>How?\nWel⟦l⟧"),
        (PLAIN, Pair(" (A)", " (B)", prompt="(A) or (B)?"), {}, "<s>(A) or (B)? (⟦A⟧)"),
    ],
)
def test_read_token_selection(tokenizer, pair, options, expected):
    assert str(preview_texts(tokenizer, load_pairs([pair]), Encoding(**options))[0]) == expected


def test_the_mean_of_a_user_turn_starts_at_its_own_words():
    (preview,) = preview_texts(CHAT, ["a"], Encoding(chat=True, token="mean"))
    assert preview.before == "<s><turn>user\n"


def test_preview_lists_the_first_texts_and_validates_all():
    pairs = load_pairs([("a", "b")] * 4 + [("c" * 9, "d")])
    labels = [text.label for text in preview_texts(PLAIN, pairs, Encoding())]
    assert labels == [f"pair {number}, {side}" for number in (1, 2, 3) for side in ("positive", "negative")]
    with pytest.raises(InputError, match="positive text of pair 5 has 10 tokens"):
        preview_texts(PLAIN, pairs, Encoding(), context_length=9)


def test_an_encoding_is_stored_and_followed():
    recorded = encode_texts(CHAT, ["How?"], Encoding(True, -2, {"note": "N"})).encoding
    stored = {"chat": True, "chat_option": True, "token": -2, "template_options": {"note": "N"}}
    assert recorded.to_json() == stored | {"longest": len(f"How?{RENDERED_PROMPT.partition('?')[2]}")}
    assert Encoding.from_json(recorded.to_json()).longest == recorded.longest
    assert Encoding.from_json(stored) == Encoding.from_recorded(recorded) == recorded
    assert Encoding.from_recorded(recorded, token="mean") == Encoding(True, "mean", {"note": "N"}, True)
    assert Encoding.from_json({}) is None


def test_a_file_that_only_says_the_template_was_used_is_followed_by_every_call():
    encoding = Encoding.from_recorded(Encoding.from_json({"chat": True}))
    for encode in (encode_texts, encode_prompts):
        assert CHAT.decode(encode(CHAT, ["How?"], encoding).texts[0].ids) == RENDERED_PROMPT


@pytest.mark.parametrize(
    ("recorded", "chat", "prompt", "expected"),
    [
        (Encoding(templated=True), None, "How?", RENDERED_PROMPT),
        (Encoding(templated=True), False, "How?", "<s>How?"),
        (Encoding(templated=False), None, "How?", "<s>How?"),
        (Encoding(templated=False), True, "How?", RENDERED_PROMPT),
        (Encoding(chat=False, templated=False), None, [USER], RENDERED_PROMPT),
    ],
)
def test_prompts_follow_the_vector(recorded, chat, prompt, expected):
    (text,) = encode_prompts(CHAT, [prompt], Encoding.from_recorded(recorded, chat)).texts
    assert CHAT.decode(text.ids) == expected


@pytest.mark.parametrize(
    ("tokenizer", "pair", "options", "message"),
    [
        (PLAIN, Pair("a", " \n"), {}, "negative text of pair 1 is empty"),
        (CHAT, Pair("", "a", prompt="How?"), {}, "positive text of pair 1 is empty"),
        (CHAT, Pair([], "a"), {}, "is empty"),
        (CHAT, Pair([{"role": "user"}], "a"), {}, "cannot be read: the content of message 1"),
        (CHAT, Pair([USER], "a"), {}, "positive text of pair 1 is a chat and the negative .* is plain"),
        (PLAIN, Pair([USER], "a"), {}, "needs a chat template"),
        (CHAT, Pair([USER], "a"), {"chat": False}, "chat turned off"),
        (CHAT, Pair([USER], "a"), {"template_options": {"truncation": True}}, "cannot be set"),
        (CHAT, Pair([USER], "a"), {"template_options": {"note": object()}}, "JSON values"),
        (
            CHAT,
            Pair([USER], "a"),
            {"template_options": {"chat_template": "{{ raise_exception('no users') }}"}},
            "does not fit the chat template: no users",
        ),
    ],
)
def test_refusals(tokenizer, pair, options, message):
    with pytest.raises(InputError, match=message):
        encode_pairs(tokenizer, [pair], Encoding(**options))


@pytest.mark.parametrize("token", ["last", "mean", -1])
def test_an_appended_end_token_is_stripped(token):
    ending = make_tiny_tokenizer()
    ending.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>", special_tokens=[("<s>", 256), ("</s>", 257)]
    )
    assert ending.encode("Hi")[-1] == 257
    for encode in (encode_texts, encode_prompts):
        first, second = (encode(one, ["Well", "So"], Encoding(token=token)) for one in (ending, PLAIN))
        assert first.texts == second.texts


def test_any_end_or_padding_token_after_a_text_is_stripped():
    tokenizer = make_tiny_tokenizer(chat=True)
    tokenizer.add_tokens(["<|endoftext|>", "<pad>"], special_tokens=True)
    (preview,) = preview_texts(tokenizer, ["Well</turn>\n<|endoftext|><pad><pad>"], Encoding())
    assert str(preview) == "<s>Wel⟦l⟧"


def test_every_input_form_reads_the_choice_letter():
    record = {"prompt": "How?", "positive": "(A)", "negative": "(B)"}
    chats = {side: [USER, ANSWER | {"content": record[side]}] for side in ("positive", "negative")}
    sources = [record, Pair(**record), chats, (RENDERED_PROMPT + "(A)", RENDERED_PROMPT + "(B)</turn>\n")]
    for source in sources:
        preview = preview_texts(CHAT, load_pairs([source]), Encoding())
        assert list(map(str, preview)) == [RENDERED_PROMPT + "(⟦A⟧)", RENDERED_PROMPT + "(⟦B⟧)"]
    labelled = sk.Labelled([chats["positive"]], [chats["negative"]])
    assert [text.read for text in preview_texts(CHAT, labelled, Encoding())] == ["A", "B"]


def test_chat_and_plain_texts_are_not_mixed():
    with pytest.raises(InputError, match="pair 1 is a chat and the positive text of pair 2 is plain"):
        encode_pairs(CHAT, [Pair("a", "b", "How?"), Pair("c", "d")], Encoding())
    with pytest.raises(InputError, match="negative text 2 is a chat and positive text 1 is plain"):
        preview_texts(CHAT, sk.Labelled(["a"], ["b", [USER]]), Encoding())


@pytest.mark.parametrize(("side", "token"), [("a", "last"), ("a", "mean"), ("a ", "last"), ("ab", -2)])
def test_a_first_token_is_never_read(side, token):
    tokenizer, pairs = make_tiny_tokenizer(bos=False), [*PAIRS, ("Well", side)]
    with pytest.raises(InputError, match=r"negative text of pair 9 would be read .*The word is"):
        sk.train(make_tiny_model(), tokenizer, pairs, token=token)


def test_slow_tokenizer_without_offsets():
    from transformers import ByT5Tokenizer

    tokenizer = ByT5Tokenizer()  # it appends an end token, and reports no offsets
    (text,) = encode_texts(tokenizer, ["Well "], Encoding()).texts
    assert (tokenizer.decode(text.ids), text.read) == ("Well", range(3, 4))


def test_padding_and_truncation_left_on_the_tokenizer_change_nothing():
    tokenizer, texts = make_tiny_tokenizer(), ["a", "a longer text"]
    tokenizer.pad_token = "</s>"
    tokenizer(texts, padding=True, truncation=True, max_length=4)
    assert encode_texts(tokenizer, texts, Encoding()).texts == encode_texts(PLAIN, texts, Encoding()).texts


def test_strings_become_user_turns_after_training_on_user_turns():
    for texts, expected in (
        ([[USER]], RENDERED_PROMPT),
        ([RENDERED_PROMPT], RENDERED_PROMPT),
        ([[USER, ANSWER]], "<s>How?"),
    ):
        recorded = encode_texts(CHAT, texts, Encoding()).encoding
        assert (
            CHAT.decode(encode_texts(CHAT, ["How?"], Encoding.from_recorded(recorded)).texts[0].ids)
            == expected
        )


def test_context_validation_reserves_tokens():
    model = make_tiny_model()
    encoded = encode_texts(CHAT, ["Hi", "a" * (model.config.max_position_embeddings - 4)], Encoding())
    encoded.validate_context(model, reserved_tokens=3)
    with pytest.raises(sk.InputError, match=r"prompt 2 .* room for 3 new ones, not 4"):
        encoded.validate_context(model, reserved_tokens=4)
    assert [encoded.clamp_new_tokens(model, count) for count in (2, 64)] == [2, 3]
