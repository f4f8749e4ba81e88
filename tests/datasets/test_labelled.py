"""Texts with a label each, and a list or file for each side."""

import json
import os
import sys

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from steer_kernels import InputError, Pair, PairSet, load_pairs
from steer_kernels.datasets.labelled import Labelled, load_labelled, load_pairs_or_labelled
from tests.support.files import CONTAINERS, write_rows

TEXTS = ["Paris is in France.", "Rome is in Peru.", "Oslo is in Norway."]
EXPECTED = Labelled([TEXTS[0], TEXTS[2]], [TEXTS[1]])
LOADERS = (load_labelled, load_pairs_or_labelled)


def make_rows(labels=(1, 0, 1), text="statement", label="label"):
    return [{text: words, label: value} for words, value in zip(TEXTS, labels, strict=True)]


def get_sides(texts):
    return texts.positive, texts.negative


@pytest.mark.parametrize("container", CONTAINERS)
def test_binary_labels_imply_the_positive_class(tmp_path, container):
    for yes, no in [
        (1, 0),
        (1.0, 0.0),
        (1, -1),
        (True, False),
        ("Yes", " no"),
        ("pos", "NEG"),
        ("1,00", "0E+00"),
    ]:
        path = write_rows(tmp_path / f"cities.{container}", make_rows([yes, no, yes]))
        for load in LOADERS:
            assert load(path) == Labelled(*get_sides(EXPECTED), trait="cities")


def test_data_in_memory():
    import datasets

    classes = datasets.ClassLabel(names=["positive", "negative"])
    for data in [
        make_rows(text="Text", label="Class"),
        iter(make_rows()),
        {"texts": TEXTS, "labels": [1, 0, 1]},
        {"sentence": TEXTS, "label": np.array([True, False, True])},
        list(zip(TEXTS, np.array([1, 0, 1]), strict=True)),
        pd.DataFrame(make_rows(text="prompt")),
        {"train": make_rows()[:2], "test": make_rows()[2:]},
        {"positive": [TEXTS[0], TEXTS[2]], "negative": [TEXTS[1]]},
        datasets.Dataset.from_list(make_rows([0, 1, 0])).cast_column("label", classes),
        EXPECTED,
    ]:
        assert load_pairs_or_labelled(data) == EXPECTED


@pytest.mark.parametrize(
    ("labels", "named"),
    [(["ham", "spam", "Ham"], "ham"), ([2, 1, 2], 2), (["a", "b", "a"], "A"), ([0, 1, 0], False)],
)
def test_the_positive_label_can_be_named(labels, named):
    assert load_labelled(make_rows(labels), positive=named) == EXPECTED
    assert load_pairs_or_labelled(make_rows(labels), positive_label=named) == EXPECTED


@pytest.mark.parametrize(
    "labels", [["ham", "spam", "ham"], [1, 2, 1], [1, 0, -1], [0, -1, 0], ["yes", "no", "?"]]
)
def test_ambiguous_labels_are_rejected(labels):
    with pytest.raises(InputError, match=f'the labels are "{labels[0]}", "{labels[1]}".*--positive-label'):
        load_pairs_or_labelled(make_rows(labels))


def test_one_label_against_all_others():
    assert get_sides(load_labelled(make_rows(["a", "b", "c"]), positive="b")) == get_sides(EXPECTED)[::-1]


def test_other_columns_and_groups():
    table = [
        row | {"city": row["claim"][:4], "text": "other"} for row in make_rows(text="claim", label="true?")
    ]
    actual = load_labelled(table, text="claim", label="true?", group="city", trait="truth")
    assert actual == Labelled(*get_sides(EXPECTED), "truth", ["Pari", "Oslo", "Rome"])
    assert (actual.texts, actual.labels, len(actual)) == (
        [*actual.positive, TEXTS[1]],
        (True, True, False),
        3,
    )


def test_an_answer_is_read_with_its_prompt():
    table = [
        {"prompt": "Well?", "completion": row["statement"], "label": row["label"]} for row in make_rows()
    ]
    conversation = [{"role": "user", "content": "Well?"}, {"role": "assistant", "content": TEXTS[1]}]
    assert load_labelled(table).negative == (conversation,)
    assert load_labelled(table, text="completion", prompt="prompt").negative == (conversation,)
    assert load_labelled(table, text="completion") == EXPECTED
    assert load_labelled([Pair("Yes", TEXTS[1], "Well?")]).negative == (conversation,)


def test_a_list_a_file_or_a_column_for_each_side(tmp_path):
    (tmp_path / "yes.txt").write_text(f"{TEXTS[0]}\r\n\r\n{TEXTS[2]}\r\n")
    (tmp_path / "no.json").write_text(json.dumps([{"instruction": TEXTS[1], "category": None}]))
    assert Labelled(tmp_path / "yes.txt", str(tmp_path / "no.json")) == EXPECTED
    frame = pd.DataFrame(make_rows())
    assert Labelled(frame[frame.label == 1], frame.statement[frame.label == 0]) == EXPECTED
    (tmp_path / "both.csv").write_text(f"positive,negative\n{TEXTS[0]},{TEXTS[1]}\n{TEXTS[2]},\n")
    assert get_sides(load_labelled(tmp_path / "both.csv")) == get_sides(EXPECTED)


def test_pairs_stay_pairs():
    for data in (
        [("a", "b")],
        [{"chosen": "a", "rejected": "b", "text": "c", "label": 1}],
        PairSet((Pair("a", "b"),)),
    ):
        assert list(load_pairs_or_labelled(data)) == [Pair("a", "b")]


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/fd")
def test_a_pipe_is_read_once():
    read_fd, write_fd = os.pipe()
    os.write(write_fd, b"text,label\na,1\nb,0\n")
    os.close(write_fd)
    assert get_sides(load_pairs_or_labelled(f"/dev/fd/{read_fd}")) == (("a",), ("b",))
    os.close(read_fd)


def test_labels_given_as_a_side_are_rejected(tmp_path):
    path = write_rows(tmp_path / "p.csv", make_rows(label="truth"))
    words = ["ham", "spam"] * 3
    for call in [
        lambda: load_pairs(make_rows(), positive="statement", negative="label"),
        lambda: load_pairs_or_labelled(path, positive="truth", negative="statement"),
        lambda: load_pairs(list(zip(TEXTS * 2, words, strict=True))),
        lambda: load_pairs_or_labelled(list(zip(TEXTS, ["pos", "neg", "pos"], strict=True))),
        lambda: Labelled(TEXTS * 2, words),
        lambda: Labelled(TEXTS, pd.Series([1, 0, 1])),
    ]:
        with pytest.raises(InputError, match=r"holds labels, not texts|must be text, not 1"):
            call()
    assert len(load_pairs([("Yes", "No"), ("No", "Yes")] * 3)) == 6
    assert len(load_pairs([(text, "Sorry") for text in TEXTS * 2])) == 6


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (make_rows([1, 1, True]), {}, 'every text has the label "1"'),
        (make_rows([1, None, 0]), {}, "item 2: the label is empty"),
        (make_rows([1, float("nan"), 0]), {}, "item 2: the label is empty"),
        (make_rows([1, "#DIV/0!", 0]), {"positive_label": 1}, "item 2: the label is missing"),
        (make_rows([1, "NaN", 0]), {"positive_label": 1}, "item 2: the label is missing"),
        (make_rows([1, [0], 0]), {}, "item 2: the label must be text"),
        (
            make_rows(),
            {"positive_label": "true?"},
            'no text has the label "true\\?"; the labels are "1", "0"',
        ),
        (make_rows(label="verdict"), {}, 'or text/label, but found "statement", "verdict".*--label-column'),
        (make_rows(), {"text": "claim"}, "expected the columns claim/label"),
        (make_rows(), {"text": "statement", "positive": "a", "negative": "b"}, "not both"),
        ([*make_rows(), {"text": " ", "label": 1}], {}, "item 4: text is empty"),
        ([*make_rows(), {"text": "a", "label": 1, "group": "g"}], {}, "some texts have a group"),
        ([{"positive": "a", "negative": "b"}, *make_rows()], {}, "item 2: expected a pair like the first"),
        ([("a", "b")], {"positive": "x", "negative": "y"}, 'item 1: it has no column "x"'),
        ([TEXTS * 2, TEXTS], {}, "a list for each side goes in sk.Labelled"),
    ],
)
def test_invalid_data_names_the_location_and_the_cause(data, options, message):
    with pytest.raises(InputError, match=message):
        load_pairs_or_labelled(data, **options)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((["a"], []), "the negative side: .*holds no"),
        (("Hi", ["b"]), "cannot read Hi"),
        ((["a"], ["b"], None, [1]), "1 groups for 2"),
    ],
)
def test_invalid_sides(arguments, message):
    with pytest.raises(InputError, match=message):
        Labelled(*arguments)


@given(st.lists(st.booleans(), min_size=2).filter(lambda labels: len(set(labels)) == 2))
def test_each_text_keeps_its_label_its_group_and_its_order(labels):
    actual = load_labelled(
        [{"text": f"Text {i}", "label": label, "group": i} for i, label in enumerate(labels)]
    )
    numbers = [int(group) for group in actual.groups]
    assert numbers == sorted(range(len(labels)), key=lambda i: not labels[i])
    assert (actual.texts, actual.labels) == (
        [f"Text {i}" for i in numbers],
        tuple(labels[i] for i in numbers),
    )


def test_the_published_cities(outside_data):
    actual = load_labelled(outside_data / "cities.csv", group="city")
    frame = pd.read_csv(outside_data / "cities.csv")
    assert list(actual.positive) == frame.statement[frame.label == 1].tolist()
    assert list(actual.negative) == frame.statement[frame.label == 0].tolist()
