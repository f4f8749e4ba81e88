"""Which pairs are used as written, and which are instructions that the model answers."""

import pytest
import torch

import steer_kernels as sk
from steer_kernels.elicitation.answer_pairs import detect_objective
from tests.support.models import PAIRS, make_tiny_model, make_tiny_tokenizer
from tests.support.steering import make_random_vector
from tests.support.templates import make_conversation

PERSONAS = [("happy", "sad"), ("joyful", "gloomy")]
SIGNED = [(f"{a}\nBest, Anna", f"{b}\nBest, Anna") for a, b in PAIRS]


def format_pairs(template, sides=PERSONAS, endings=("The day", "I")):
    return [tuple(template.format(side, ending) for side in pair) for pair in sides for ending in endings]


@pytest.mark.parametrize(
    ("pairs", "expected"),
    [
        ([("The city of Lodz is in Poland.", "The city of Lodz is in South Africa.")], "answer"),
        ([("I am happy about the news today.", "I am sad about the news today.")], "answer"),
        ([("Pi is more than 3.14", "Pi is less than 3.14")], "answer"),
        (SIGNED, "answer"),
        (SIGNED * 3, "answer"),
        (format_pairs("I am {}. {}", endings=["Sent from my phone"]), "answer"),
        (format_pairs("I am {}\r\n\r\n-- \r\n{}", endings=["Anna"]), "answer"),
        (format_pairs("{}。{}", [("很好", "很差"), ("喜欢", "讨厌")], ["谢谢"]), "answer"),
        ([(f"I love {x}.\nAnna", f"I hate {x}.\nAnna") for x in ("tea", "rain")], "answer"),
        (format_pairs("Be {}! {}"), "instruction"),
        (format_pairs("[INST] Act as if you are {}. [/INST] {}"), "instruction"),
        (format_pairs("A {} person writes:\n{}"), "instruction"),
        ([("Be happy! The day", "Be sad. The day")], None),
        (format_pairs("Be {}.\n{}", endings=["Answer:"]), None),
        (format_pairs("[INST] Be {}. [/INST] {}", endings=["I"]), None),
        ([(f"{a}\nBest, {i}", f"{b}\nBest, {i}") for i, (a, b) in enumerate(PAIRS)], None),
        ([[make_conversation(system=x, user="Hi") for x in ("Be happy.", "Be sad.")]], "instruction"),
        ([[make_conversation(system=x) for x in ("Be happy.", "Be sad.")]], "instruction"),
        ([[make_conversation(user="Hi", assistant=x) for x in ("Yes. Bye", "No. Bye")]], "answer"),
    ],
)
def test_objective_detection(pairs, expected):
    assert detect_objective([sk.Pair(*pair) for pair in pairs]) == expected


@pytest.mark.parametrize(("pairs", "objective"), [(SIGNED, "auto"), (SIGNED[:1], "answer")])
def test_signed_texts_are_scored_as_written(pairs, objective):
    model, tokenizer = make_tiny_model(), make_tiny_tokenizer()
    with torch.no_grad():
        texts = [torch.tensor([tokenizer(side).input_ids]) for pair in pairs for side in pair]
        totals = torch.stack([-model(ids, labels=ids).loss * (ids.shape[1] - 1) for ids in texts])
    report = sk.assess(
        model, tokenizer, pairs, make_random_vector(), [0], objective=objective, max_new_tokens=1
    )
    expected = (totals[::2] - totals[1::2]).sigmoid().mean().item()
    assert report.effects[0].probability == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("function", [sk.tune, sk.calibrate, sk.assess])
def test_ambiguous_pairs_raise_an_error_that_names_the_option(function):
    vector = {} if function is sk.tune else {"vector": make_random_vector()}
    pairs = [(f"{a}\nBest, {i}", f"{b}\nBest, {i}") for i, (a, b) in enumerate(PAIRS)]
    with pytest.raises(sk.InputError, match='objective="answer"'):
        function(make_tiny_model(), make_tiny_tokenizer(), pairs, **vector)
