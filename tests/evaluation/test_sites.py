"""`assess` and `calibrate` with vectors of other sites. In Llama, adding to the MLP adds to the block."""

from dataclasses import replace

import pytest

import steer_kernels as sk
from tests.support.files import make_random_vector
from tests.support.models import PAIRS, WIDTH, make_tiny_model, make_tiny_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:nothing steers")  # the model is random

TOKENIZER = make_tiny_tokenizer()
OPTIONS = {"strengths": [1], "prompts": ["Why?"], "max_new_tokens": 2, "neutral": ["Good night."]}


@pytest.mark.parametrize("layers", [[0], [2, 3]])
def test_a_cached_pass_keeps_the_edit_inside_its_first_block(layers):
    model, vector = make_tiny_model(), make_random_vector(layers, WIDTH)
    for measure_rows in (
        lambda v: sk.assess(model, TOKENIZER, PAIRS, v, **OPTIONS).effects,
        lambda v: sk.calibrate(model, TOKENIZER, PAIRS, vector=v, kl_budget=99, **OPTIONS).candidates,
    ):
        expected = [row.kl for row in measure_rows(vector)]
        assert min(expected) > 0.01
        assert [row.kl for row in measure_rows(replace(vector, site="mlp"))] == pytest.approx(expected, 1e-3)


def test_a_vector_is_refitted_at_its_own_site():
    model = make_tiny_model(head_dim=12)
    vector = sk.train(model, TOKENIZER, PAIRS, layers=1, site="heads")
    assert 0 < sk.assess(model, TOKENIZER, PAIRS, vector, **OPTIONS).effects[0].probability < 1
