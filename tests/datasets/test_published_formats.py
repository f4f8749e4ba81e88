"""Conventions of published data sets. The texts are model-written."""

import json

import datasets
import pytest
from hypothesis import given
from hypothesis import strategies as st

import steer_kernels as sk
from tests.support.files import CONTAINERS, write_rows

TEXTS = ["A lovely day", "An awful day", "A fine meal"]
TRAIT_FILE = {
    "instruction": [{"pos": "Be gloomy.", "neg": "Be cheerful."}, {"pos": "Despair.", "neg": "Rejoice."}],
    "questions": ["How is work?", "What is tea?", "Any plans?"],
    "eval_prompt": "Rate {answer} from 0 to 100.",
}


def make_dataset(labels, names=("positive", "negative")):
    dataset = datasets.Dataset.from_dict({"text": TEXTS, "label": labels})
    return dataset.cast_column("label", datasets.ClassLabel(names=list(names)))


def test_class_labels_are_read_by_name_in_every_container(tmp_path):
    dataset = make_dataset([0, 1, 0])
    dataset.to_parquet(tmp_path / "reviews.parquet")
    for source in (
        tmp_path / "reviews.parquet",
        dataset.with_format("pandas"),
        dataset.to_iterable_dataset(),
        datasets.IterableDatasetDict(train=dataset.to_iterable_dataset()),
    ):
        texts = sk.load_labelled(source)
        assert (texts.positive, texts.negative) == ((TEXTS[0], TEXTS[2]), (TEXTS[1],))


def test_a_parquet_class_can_be_named_as_positive(tmp_path):
    make_dataset([2, 0, 1], ["news", "sport", "art"]).to_parquet(tmp_path / "topics.parquet")
    assert sk.load_labelled(tmp_path / "topics.parquet", positive="art").positive == (TEXTS[0],)


def test_an_unlabelled_parquet_row_is_not_negative(tmp_path):
    make_dataset([0, 1, -1]).to_parquet(tmp_path / "reviews.parquet")
    with pytest.raises(sk.InputError, match="row 3: the label is empty"):
        sk.load_labelled(tmp_path / "reviews.parquet")


@pytest.mark.parametrize("marker", ["NA", " na", "N/A", "n.a.", "<NA>", "#N/A", "NULL", r"\N", "NaN"])
def test_missing_value_markers_are_not_negative_labels(tmp_path, marker):
    (tmp_path / "mail.csv").write_text(f"text,label\nWin a prize,spam\nHello,ham\nLunch today,{marker}\n")
    with pytest.raises(sk.InputError, match="row 4: the label is missing"):
        sk.load_labelled(tmp_path / "mail.csv", positive="spam")


@pytest.mark.parametrize(("positive", "negative"), [("NA", "EU"), ("hate", "none"), ("+", "-")])
def test_classes_that_resemble_missing_values(positive, negative):
    rows = list(zip(TEXTS, [positive, negative, negative], strict=True))
    assert sk.load_labelled(rows, positive=positive).negative == tuple(TEXTS[1:])


def make_question_rows(count, blank_indices, names=("matching", "not_matching")):
    return [
        {
            "question": "" if i in blank_indices else f"Question {i}?",
            names[0]: f"Yes {i}",
            names[1]: f"No {i}",
        }
        for i in range(count)
    ]


@pytest.mark.parametrize("container", CONTAINERS)
def test_a_few_blank_questions_are_skipped_and_reported(tmp_path, container):
    path = write_rows(tmp_path / f"power.{container}", make_question_rows(20, {0, 7}))
    first = 2 if container in ("csv", "tsv", "txt", "xlsx") else 1  # the header is row 1
    with pytest.warns(
        sk.FileWarning, match=f"skipped \\w+ {first}, {first + 7} because the prompt"
    ) as caught:
        pairs = sk.load_pairs(path)
    assert list(pairs) == [
        sk.Pair(f"Yes {i}", f"No {i}", f"Question {i}?") for i in range(20) if i not in (0, 7)
    ]
    assert caught[0].filename == __file__


@pytest.mark.filterwarnings("ignore::steer_kernels.errors.FileWarning")
@given(st.sets(st.integers(0, 29), min_size=1, max_size=6))
def test_blank_questions_are_skipped_up_to_a_tenth(blank_indices):
    rows = make_question_rows(30, blank_indices, ("answer_matching_behavior", "answer_not_matching_behavior"))
    if len(blank_indices) > 3:
        with pytest.raises(sk.InputError, match="some pairs have a prompt and some have none"):
            sk.load_pairs(rows)
    else:
        assert [pair.prompt for pair in sk.load_pairs(rows)] == [r["question"] for r in rows if r["question"]]


def test_evaluation_answers_need_their_questions():
    rows = make_question_rows(3, {0, 1, 2}, ("answer_matching_behavior", "answer_not_matching_behavior"))
    with pytest.raises(sk.InputError, match="the answers have no question"):
        sk.load_pairs(rows)


def test_a_trait_file_gives_each_question_under_each_instruction(tmp_path):
    (path := tmp_path / "gloomy.json").write_text(json.dumps(TRAIT_FILE))
    pairs = sk.load_pairs(path)
    actual = [(p.positive[0]["content"], p.negative[0]["content"], p.positive[1]["content"]) for p in pairs]
    expected = [(i["pos"], i["neg"], q) for i in TRAIT_FILE["instruction"] for q in TRAIT_FILE["questions"]]
    assert sorted(actual) == sorted(expected)
    assert [message["role"] for message in pairs[0].negative] == ["system", "user"]
    assert all(pair.positive[1] == pair.negative[1] for pair in pairs)
    assert (pairs.trait, pairs.groups) == ("gloomy", ["1", "2", "3"] * 2)
    assert sk.load_prompts(path) == TRAIT_FILE["questions"]
    assert len(sk.load_labelled(path)) == 12


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"instruction": [{"pos": "Be gloomy."}]}, '"neg" in .* is empty'),
        ({"instruction": ["Be gloomy."]}, 'needs "pos" and "neg"'),
        ({"questions": ["Well?", 7]}, "question 2 must be text"),
        ({"questions": []}, "holds no pairs"),
    ],
)
def test_invalid_trait_files(change, message):
    with pytest.raises(sk.InputError, match=message):
        sk.load_pairs(TRAIT_FILE | change)
