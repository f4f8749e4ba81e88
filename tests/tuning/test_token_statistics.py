"""The weights that tuning gives to tokens."""

from random import Random

import pytest

from steer_kernels.text.encoding import Encoded
from steer_kernels.tuning.token_statistics import TokenWeights, find_trait_tokens, weigh_fact_tokens
from tests.support.models import make_tiny_tokenizer

FACTS = {10: [20, 21], 11: [22], 12: []}


def draw_texts(random, count):
    return [random.choices(range(20), k=12) for _ in range(count)]


@pytest.mark.parametrize("seed", range(5))
def test_trait_tokens_are_those_that_only_the_positives_repeat(seed):
    random = Random(seed)
    positives = [[*ids, 50, 51] for ids in draw_texts(random, 20)]
    tokens = find_trait_tokens(positives, draw_texts(random, 40), {50: 6.0, 51: 2.0})
    assert tokens == {50: pytest.approx((0.9, 1 / 14)), 51: pytest.approx((0.1, 1 / 14))}


def test_sides_with_the_same_tokens_have_no_trait_tokens():
    texts = draw_texts(Random(0), 20)
    assert find_trait_tokens(texts, [ids[::-1] for ids in texts], {}) == {}


def test_tokens_that_the_negatives_lack_weigh_more():
    tokenizer = make_tiny_tokenizer()
    positive, negative = (
        Encoded(tokenizer.encode(text, add_special_tokens=False), range(0), 1) for text in ("Qab!", "Qab.")
    )
    first, second, mark = TokenWeights(tokenizer, [positive] * 3, [negative] * 3).weigh_answer(positive)
    assert first == second < mark / 5
    assert first + second + mark == pytest.approx(1)


def test_fact_tokens_are_rare_and_absent_from_the_prompt():
    answers = [Encoded([1, subject, subject, 2, *fact], range(0), 2) for subject, fact in FACTS.items()]
    assert weigh_fact_tokens(answers) == [[0, 0, 0.8, 0.2], [0, 0, 1], [0, 0]]
