"""Conversations that span several columns or are serialised in cells are read completely, without repeats."""

import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from steer_kernels import InputError, Pair, load_pairs, load_prompts
from tests.support.files import CONTAINERS, write_rows


def make_messages(*specs):
    """Messages from texts such as "u:Hello", where the letter is the role's."""
    roles = {"s": "system", "u": "user", "a": "assistant"}
    return [{"role": roles[text[0]], "content": text[2:]} for text in specs]


def make_share_gpt(*specs):
    names = {"system": "system", "user": "human", "assistant": "gpt"}
    return [{"from": names[turn["role"]], "value": turn["content"]} for turn in make_messages(*specs)]


SIDES = {"chosen": "Yes", "rejected": "No"}
PROMPTS = [
    ({"instruction": "Add.", "input": "1, 2"}, "Add.\n1, 2"),
    ({"input": "1, 2", "instruction": "Add.", "system": ""}, "Add.\n1, 2"),
    ({"instruction": "Add.", "input": ""}, "Add."),
    ({"Input": "Why?"}, "Why?"),
    ({"query": "Why?"}, "Why?"),
    ({"question": "Who?", "context": "Ann ran."}, "Ann ran.\nWho?"),
    ({"instruction": "Be brief.", "question": "Why?"}, "Be brief.\nWhy?"),
    ({"prompt": "## Add.\n## 1, 2", "instruction": "Add.", "input": "1, 2"}, "## Add.\n## 1, 2"),
    ({"System Prompt": "Be kind.", "question": "Why?"}, make_messages("s:Be kind.", "u:Why?")),
]
NESTED_PROMPTS = [
    ({"question": "Who?", "context": ["Ann ran.", "Bo sat."]}, "Ann ran.\nBo sat.\nWho?"),
    ({"instruction": "More", "history": []}, "More"),
    (
        {"system": "Go.", "instruction": "More", "history": [["More", "One"]]},
        make_messages("s:Go.", "u:More", "a:One", "u:More"),
    ),
    ({"conversations": make_share_gpt("s:Go.", "u:Hi")}, make_messages("s:Go.", "u:Hi")),
    ({"conversations": make_share_gpt("u:Hi"), "system": "Go."}, make_messages("s:Go.", "u:Hi")),
    (
        {"messages": make_messages("s:Go.", "u:Hi"), "system": "Go.", "prompt": "Hi"},
        make_messages("s:Go.", "u:Hi"),
    ),
    (
        {"context": make_messages("u:Hi", "a:Hello"), "question": "Well?"},
        make_messages("u:Hi", "a:Hello", "u:Well?"),
    ),
]


@pytest.mark.parametrize("container", CONTAINERS)
def test_columns_make_one_prompt(tmp_path, container):
    for fields, expected in PROMPTS:
        path = write_rows(tmp_path / f"p.{container}", [fields | SIDES])
        assert list(load_pairs(path)) == [Pair("Yes", "No", expected)]
        assert load_prompts(path) == [expected]


@pytest.mark.parametrize(("fields", "expected"), PROMPTS + NESTED_PROMPTS)
def test_columns_make_one_prompt_in_memory(fields, expected):
    row = fields | SIDES
    for data in ([row], row, pd.DataFrame([row]), {name: [value] for name, value in row.items()}):
        assert list(load_pairs(data)) == [Pair("Yes", "No", expected)]
    assert load_prompts([fields]) == [expected]


def test_prompt_parts_in_frames_and_column_dicts():
    frame = pd.DataFrame([{"instruction": "Add.", "input": given} | SIDES for given in ("1", np.nan)])
    for data in (frame, frame.to_dict("records"), frame.set_index("instruction")):
        assert [pair.prompt for pair in load_pairs(data)] == ["Add.\n1", "Add."]
    columns = {"prompt": "Well?", "positive": ["a", "b"], "negative": ["c", "d"]}
    assert [pair.prompt for pair in load_pairs(columns)] == ["Well?", "Well?"]


def test_a_named_column_is_joined_with_others_only_if_it_is_a_prompt_part():
    row = {"instruction": "Add.", "input": "1, 2", "output": "3"}
    assert load_prompts([row], column="instruction") == ["Add.\n1, 2"]
    assert load_prompts([row], column="output") == ["3"]
    assert load_pairs([row | SIDES], prompt="instruction")[0].prompt == "Add.\n1, 2"


@pytest.mark.parametrize("earlier", [(), ("u:Hi", "a:Hello")])
def test_turns_in_both_sides_are_not_repeated(earlier):
    chosen, rejected = make_messages(*earlier, "u:Well?", "a:Yes"), make_messages(*earlier, "u:Well?", "a:No")
    row = {"prompt": chosen[0]["content"], "chosen": chosen, "rejected": rejected, "messages": chosen}
    assert load_pairs([row])[0] == Pair(chosen, rejected)
    assert load_pairs([row | {"system": "Go."}])[0] == Pair(chosen, rejected, make_messages("s:Go."))
    assert load_pairs([{"messages": chosen} | SIDES])[0] == Pair("Yes", "No", chosen[:-1])
    assert load_prompts([row]) == [row["prompt"]]
    assert load_prompts([{"messages": chosen, "text": str(chosen)[2:]}]) == [str(chosen)[2:]]


def test_a_turn_that_only_one_side_holds_stays_in_the_prompt():
    pair = Pair(make_messages("a:Well."), make_messages("u:How?"), "How?")
    assert load_pairs([pair])[0] == pair
    assert (
        load_pairs(
            [Pair(make_messages("s:Be kind.", "u:How?"), make_messages("s:Be rude.", "u:How?"), "How?")]
        )[0].prompt
        is None
    )


def test_share_gpt_preferences():
    chosen, rejected = make_share_gpt("a:Yes", "a:No")
    row = {"conversations": make_share_gpt("u:Hi"), "chosen": chosen, "rejected": rejected}
    for data in ([row], row):
        assert load_pairs(data)[0] == Pair(
            make_messages("a:Yes"), make_messages("a:No"), make_messages("u:Hi")
        )


def test_content_in_parts(tmp_path):
    parts = [{"type": "text", "text": "One, "}, {"type": "text", "text": "two"}]
    row = {"prompt": [{"role": "User", "content": parts}]} | SIDES
    assert load_pairs(write_rows(tmp_path / "p.parquet", [row]))[0].prompt == make_messages("u:One, two")
    assert load_pairs([Pair("Yes", "No", row["prompt"])])[0].prompt == make_messages("u:One, two")
    with pytest.raises(InputError, match='message 1 of the prompt has a part that is not text: "image_url"'):
        load_prompts([[{"role": "user", "content": [*parts, {"type": "image_url", "text": None}]}]])


def test_the_other_fields_of_a_message_are_kept():
    called = {"role": "assistant", "content": None, "tool_calls": [{"name": "f"}], "name": None}
    thought = {"role": "assistant", "content": "Four", "reasoning_content": "Add."}
    assert load_prompts([[called, thought]]) == [
        [{"role": "assistant", "content": "", "tool_calls": [{"name": "f"}]}, thought]
    ]


serializers = [str, json.dumps, lambda value: json.dumps(value, indent=2), lambda value: str(np.array(value))]
words = st.text(st.sampled_from("a'\"\\\n {}[],:é😀"), min_size=1).filter(str.strip)


@given(
    st.lists(words, min_size=1, max_size=4),
    st.sampled_from(serializers),
    st.sampled_from([make_messages, make_share_gpt]),
)
def test_a_conversation_serialized_in_a_cell(tmp_path_factory, contents, serialize, style):
    specs = [f"{'ua'[index % 2]}:{content}" for index, content in enumerate(contents)]
    row = {"chosen": serialize(style(*specs)), "rejected": serialize(style("a:No"))}
    path = write_rows(tmp_path_factory.getbasetemp() / "serialized.csv", [row])
    assert load_pairs(path)[0] == Pair(make_messages(*specs), make_messages("a:No"))


@pytest.mark.parametrize("serialize", serializers)
def test_other_lists_serialized_in_a_cell(serialize):
    row = {"question": "Q", "answer_matching_behavior": "(A)"}
    pairs = load_pairs([row | {"answer_not_matching_behavior": serialize(["(B)", "(C)"])}])
    assert [pair.negative for pair in pairs] == ["(B)", "(C)"]
    row = {"instruction": "More", "history": serialize([["Hi", "Hello"], ["Go", "One"]])}
    assert load_prompts([row]) == [make_messages("u:Hi", "a:Hello", "u:Go", "a:One", "u:More")]


def test_a_truncated_conversation_is_rejected_and_other_brackets_are_text():
    with pytest.raises(InputError, match="item 1: positive holds a truncated or malformed list"):
        load_pairs([(str(make_messages("u:Hi", "a:Hello"))[:-9], "b")])
    for text in ('{"role": "admin", "content": "x"}', "[{1}]", "['a', 'b']", "Send {'role': 'user'}"):
        assert load_prompts([text]) == [text]
