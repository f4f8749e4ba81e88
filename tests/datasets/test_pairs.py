"""The layouts of pairs, on disk and in memory."""

import json
import subprocess
import sys
from collections import namedtuple

import pytest
from hypothesis import given
from hypothesis import strategies as st

from steer_kernels import InputError, Pair, load_pairs
from steer_kernels.datasets.schema import PROMPT_COLUMNS
from steer_kernels.errors import FileWarning
from tests.support.files import CONTAINERS, write_rows

TEXTS = [(" Yes", "NA"), ("007", "TRUE"), ('She said "no", twice; ok', "two\n\nlines "), ("café ☕", "a\tb")]
EXPECTED = [Pair(*sides) for sides in TEXTS]
ROWS = [{"positive": positive, "negative": negative} for positive, negative in TEXTS]
COLUMNS = {name: [row[name] for row in ROWS] for name in ROWS[0]}


def make_user_message(text):
    return {"role": "user", "content": text}


def make_assistant_message(text):
    return {"role": "assistant", "content": text}


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize(
    "names",
    [
        ("prompt", "positive", "negative"),
        ("prompt", "chosen", "rejected"),
        ("question", "answer_matching_behavior", "answer_not_matching_behavior"),
        ("question", "matching", "not_matching"),
        ("instruction", "chosen", "rejected"),
        (" PROMPT", "Positive ", "NEGATIVE"),
        ("Question", "Answer Matching Behavior", "Answer not-matching behavior"),
    ],
)
def test_every_layout_in_every_container(tmp_path, container, names):
    rows = [{"id": 1, **dict(zip(names, ("Well?", *sides), strict=True))} for sides in TEXTS]
    pairs = load_pairs(write_rows(tmp_path / f"calm.{container}", rows))
    assert list(pairs) == [Pair(*sides, prompt="Well?") for sides in TEXTS]
    assert (pairs.trait, pairs.groups) == ("calm", None)


@pytest.mark.parametrize("container", CONTAINERS)
def test_other_column_names(tmp_path, container):
    rows = [{"Q": "q", "good": "a", "bad": "b", "template": 7, "positive": "x", "negative": "y"}]
    path = write_rows(tmp_path / f"p.{container}", rows)
    pairs = load_pairs(path, positive="good", negative="bad", prompt="q", group="template", trait="kind")
    assert (list(pairs), pairs.trait) == ([Pair("a", "b", "q", "7")], "kind")
    assert list(load_pairs(path, positive="negative", negative="positive")) == [Pair("y", "x")]
    with pytest.raises(InputError, match=r"expected the columns good/bad/missing.*found.*\"good\""):
        load_pairs(path, positive="good", negative="bad", prompt="missing")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.json", json.dumps(TEXTS)),
        ("p.json", json.dumps(COLUMNS)),
        ("p.json", json.dumps({name: dict(enumerate(column)) for name, column in COLUMNS.items()})),
        ("p.json", "\n".join(map(json.dumps, ROWS))),
        ("p.JSONL", "\r\n\r\n".join(map(json.dumps, TEXTS))),
        ("p.jsonl", json.dumps({"pairs": ROWS})),
        ("p", json.dumps(ROWS)),
    ],
)
def test_json_layouts(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert list(load_pairs(tmp_path / name)) == EXPECTED


@pytest.mark.parametrize("record", [TEXTS[0], ROWS[0]])
def test_json_lines_of_one_line(tmp_path, record):
    assert list(load_pairs(write_rows(tmp_path / "p.jsonl", [record]))) == EXPECTED[:1]


def test_ster_file(outside_data):
    pairs = load_pairs(outside_data / "toy" / "pairs.json")
    assert (len(pairs), pairs.trait) == (8, "calm")
    assert pairs[0].positive == "the sea is calm and quiet tonight ."


def test_data_in_memory():
    import datasets
    import pandas

    reversed_fields = namedtuple("Row", "negative positive")
    for data in [
        TEXTS,
        iter(TEXTS),
        ROWS,
        COLUMNS,
        EXPECTED,
        [reversed_fields(**row) for row in ROWS],
        pandas.DataFrame(ROWS).assign(other=None).set_axis([9, 9, 2, 0]),
        pandas.DataFrame(TEXTS),
        pandas.DataFrame(TEXTS).to_numpy(),
        datasets.Dataset.from_list(ROWS[::-1]).select([3, 2, 1, 0]).with_format("numpy"),
        datasets.DatasetDict(
            train=datasets.Dataset.from_list(ROWS[:3]), test=datasets.Dataset.from_list(ROWS[3:])
        ),
    ]:
        assert list(load_pairs(data)) == EXPECTED


def test_nan_cells_are_reported():
    import pandas

    with pytest.raises(InputError, match="row 2: negative is empty"):
        load_pairs(pandas.DataFrame({"positive": ["a", "b"], "negative": ["c", float("nan")]}))
    with pytest.warns(FileWarning, match="skipped row 2 as empty"):
        assert len(load_pairs(pandas.DataFrame({"positive": ["a", None], "negative": ["c", None]}))) == 1


def test_a_pair_set_passes_through():
    pairs = load_pairs(TEXTS, trait="calm")
    assert load_pairs(pairs) is pairs
    assert load_pairs(pairs, trait="still").trait == "still"
    assert repr(pairs[:2]) == "PairSet(2 pairs, trait='calm')"


def test_several_non_matching_answers_make_a_group_of_pairs():
    rows = [
        {"question": question, "answer_matching_behavior": "(A)", "answer_not_matching_behavior": others}
        for question, others in [("Q1", ["(B)", "(C)"]), ("Q2", "(B)")]
    ]
    pairs = load_pairs(rows)
    assert [(pair.prompt, pair.negative) for pair in pairs] == [("Q1", "(B)"), ("Q1", "(C)"), ("Q2", "(B)")]
    assert pairs.groups == ["1", "1", "2"]


@pytest.mark.parametrize("container", ["json", "jsonl", "parquet"])
def test_conversations(tmp_path, container):
    row = {
        "prompt": [make_user_message("Hi")],
        "chosen": [make_assistant_message("Hello")],
        "rejected": [make_assistant_message("Go")],
    }
    assert list(load_pairs(write_rows(tmp_path / f"p.{container}", [row]))) == [
        Pair(row["chosen"], row["rejected"], row["prompt"])
    ]


@pytest.mark.parametrize("prompt", ["Hi", [make_user_message("Hi")]])
def test_a_prompt_that_the_conversations_repeat_is_not_duplicated(prompt):
    chosen, rejected = (
        [make_user_message("Hi"), make_assistant_message("Hello")],
        [make_user_message("Hi"), make_assistant_message("Go")],
    )
    assert load_pairs([{"prompt": prompt, "chosen": chosen, "rejected": rejected}])[0] == Pair(
        chosen, rejected
    )


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "holds no pairs"),
        (7, "expected a list of pairs, not 7"),
        ({("a", "b"), ("c", "d")}, "expected a list of pairs"),
        ([("a", "b"), ("a", "b", "c")], "item 2: expected two texts"),
        ([[make_user_message("Hi"), make_assistant_message("Hello")]], "item 1: expected two texts"),
        (["ab"], "item 1: expected two texts"),
        ([("a", " ")], "item 1: negative is empty"),
        ([Pair("", "b")], "item 1: positive is empty"),
        ([("a", 7)], "negative must be text, not 7"),
        ([("a\ud83d", "b")], "surrogate"),
        ([([], "b")], "positive is empty"),
        ([([{"from": "human"}], "b")], 'message 1 of positive needs a "role"'),
        ([([make_user_message(None)], "b")], "content of message 1 of positive is empty"),
        ([ROWS[0], {"positive": "a"}], 'item 2: expected the columns.*found "positive"'),
        ([{**ROWS[0], "Positive": "c"}], '2 columns are named "positive"'),
        (
            [{**ROWS[0], "chosen": "c", "rejected": "d"}],
            "unclear whether to read positive/negative or chosen",
        ),
        ([{**ROWS[0], "group": "g"}, ROWS[1]], "item 2: some pairs have a group"),
        ({"positive": ["a", "b"], "negative": ["c"]}, "differ in length"),
        ([{"answer_matching_behavior": "(A)", "answer_not_matching_behavior": "(B)"}], "no question"),
        ([{**ROWS[0], "prompt": "Q"}, {**ROWS[1], "prompt": ""}], "item 2: some pairs have a prompt"),
        ([ROWS[0], {**ROWS[1], "question": "Q"}], "item 2: some pairs have a prompt"),
        ({"system": "Be calm.", "pairs": ROWS}, '"system" is outside the pairs'),
        ({"train": ROWS, "test": [{"positive": "a", "negative": ""}]}, "item 1 of test: negative is empty"),
        ({"train": ROWS, "spare": ROWS}, 'found "train", "spare"'),
        ([{"statement": "a", "Label": 1}], "look like labelled texts, and pairs are needed"),
        ({"prompts": ["a"]}, 'found "prompts"'),
    ],
)
def test_invalid_data_names_the_location_and_the_cause(data, message):
    with pytest.raises(InputError, match=message):
        load_pairs(data)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"positive": "a"}, "name both"),
        ({"positive": "a", "negative": "A"}, "two roles"),
        ({"sheet": "a"}, "xlsx"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(InputError, match=message):
        load_pairs(ROWS, **options)


names = st.sampled_from(
    [
        "positive",
        "negative",
        "prompt",
        "group",
        "pairs",
        "role",
        "content",
        "trait_name",
        "history",
        "system",
        "train",
        "from",
        "value",
    ]
)
documents = st.recursive(
    st.none() | st.integers() | st.sampled_from(["", "a"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.fixed_dictionaries({"positive": inner, "negative": inner})
        | st.fixed_dictionaries(
            {"positive": st.just("a"), "negative": inner}, optional=dict.fromkeys(PROMPT_COLUMNS, inner)
        )
        | st.dictionaries(names, inner)
    ),
)


@pytest.mark.filterwarnings("ignore::steer_kernels.errors.FileWarning")
@given(st.lists(documents, min_size=5, max_size=5))
def test_any_document_is_read_or_raises_input_error(generated_documents):
    for document in generated_documents:
        try:
            pairs = load_pairs({"pairs": document} if isinstance(document, str) else document)
        except InputError as error:
            assert str(error).startswith("the data")
        else:
            assert pairs and all(pair.positive and pair.negative for pair in pairs)


def test_reading_pairs_needs_no_torch(tmp_path):
    path = write_rows(tmp_path / "p.csv", ROWS)
    code = "import sys, steer_kernels as sk; sk.load_pairs(sys.argv[1]); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code, path], check=False).returncode == 0


@pytest.mark.parametrize(
    ("header", "names", "prompt"),
    [
        ("Question,Positive,Negative,Notes", {}, "Q"),
        ("question,chosen,rejected,id", {}, "Q"),
        ("Question,Keen,Flat,Notes", {"positive": "keen", "negative": "flat"}, "Q"),
        ("question,positive,negative,prompt", {}, "P"),
        ("question,positive,negative,context", {"prompt": "context"}, "P"),
        ("question,positive,negative,notes", {"group": "question"}, None),
    ],
)
def test_a_question_column_is_the_prompt_unless_another_is(tmp_path, header, names, prompt):
    (tmp_path / "keen.csv").write_text(f"{header}\nQ,Yes!,Yes.,P\n")
    (pair,) = load_pairs(tmp_path / "keen.csv", **names)
    assert (pair.prompt, pair.positive, pair.negative) == (prompt, "Yes!", "Yes.")


def test_train_and_test_splits(tmp_path):
    (tmp_path / "p.json").write_text(
        json.dumps({"version": 2, "train": ROWS[:3], "dev": [], "test": ROWS[3:]})
    )
    assert list(load_pairs(tmp_path / "p.json")) == EXPECTED
    assert list(load_pairs(tmp_path / "p.json", sheet="test")) == EXPECTED[3:]
    with pytest.raises(InputError, match='no split "other"; it has "train", "dev", "test"'):
        load_pairs(tmp_path / "p.json", sheet="other")
