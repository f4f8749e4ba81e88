import pytest

import steer_kernels as sk
from tests.support.models import make_tiny_model, make_tiny_tokenizer
from tests.support.templates import make_conversation

TOKENIZER = make_tiny_tokenizer(chat=True)
PROMPTS = ["Tell me a story.", "What is rain?"]


@pytest.fixture(scope="module")
def model():
    return make_tiny_model(initializer_range=0.5)  # large weights make answers depend on the prompt


def generate_greedy(model, tokenizer, prompts):
    return [row.text.strip() for row in sk.generate(model, tokenizer, prompts, max_new_tokens=6)]


def test_without_guidance_the_sides_are_the_answers_under_each_instruction(model):
    pairs = sk.elicit(model, TOKENIZER, "Be gloomy.", "Smile!", PROMPTS, guidance=0, max_new_tokens=6)
    assert pairs.trait == "Be gloomy."

    def generate_under(instruction):
        return generate_greedy(model, TOKENIZER, [f"{prompt} {instruction}" for prompt in PROMPTS])

    expected = map(sk.Pair, generate_under("Be gloomy."), generate_under("Smile!"), PROMPTS)
    assert list(pairs) == [pair for pair in expected if pair.positive != pair.negative]


def test_guidance_changes_only_the_positives(model):
    unguided, guided = (
        sk.elicit(model, TOKENIZER, "Be gloomy.", "Smile!", PROMPTS[1:], guidance=guidance, max_new_tokens=6)
        for guidance in (0, 4)
    )
    assert [pair.negative for pair in unguided] == [pair.negative for pair in guided]
    assert [pair.positive for pair in unguided] != [pair.positive for pair in guided]


def test_instruction_is_appended_without_a_chat_template(model):
    tokenizer = make_tiny_tokenizer()
    pairs = sk.elicit(model, tokenizer, "Be gloomy.", prompts=PROMPTS, guidance=0, max_new_tokens=6)
    assert [pair.positive for pair in pairs] == generate_greedy(
        model, tokenizer, [f"{p} Be gloomy." for p in PROMPTS]
    )
    assert [pair.negative for pair in pairs] == generate_greedy(model, tokenizer, PROMPTS)


def test_a_model_that_ignores_the_instruction_is_reported():
    model = make_tiny_model()
    for block in model.model.layers:
        block.self_attn.o_proj.weight.data.zero_()
    with pytest.raises(sk.InputError, match="answers alike under both instructions"):
        sk.elicit(model, TOKENIZER, "Be gloomy.", prompts=PROMPTS, max_new_tokens=3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"positive": " "}, "positive must be an instruction"),
        ({"negative": ["Smile!"]}, "negative must be a string"),
        ({"negative": "Be gloomy."}, "the same"),
        ({"guidance": -1}, "guidance must be"),
        ({"prompts": ["Hi", "x" * 300]}, "prompt 2 has"),
    ],
)
def test_invalid_input_is_rejected(model, options, message):
    with pytest.raises(sk.InputError, match=message):
        sk.elicit(model, TOKENIZER, **{"positive": "Be gloomy."} | options)


@pytest.mark.parametrize("guidance", [0, 2])
def test_recurrent_model_gives_each_prompt_the_answers_it_gets_alone(guidance):
    model = make_tiny_model("rwkv", attention_hidden_size=32)
    tokenizer, options = make_tiny_tokenizer(), {"guidance": guidance, "max_new_tokens": 6}
    pairs = sk.elicit(model, tokenizer, "Be sad.", prompts=["Hi", *PROMPTS], **options)
    prompts = [pair.prompt for pair in pairs]
    assert [pair.negative for pair in pairs] == generate_greedy(model, tokenizer, prompts)
    assert list(pairs) == [sk.elicit(model, tokenizer, "Be sad.", prompts=[p], **options)[0] for p in prompts]


def test_without_an_opposite_the_sides_differ_only_in_the_instruction(model):
    prompts = [
        make_conversation(system="Be brief.", user=user) for user in (f"{PROMPTS[0]} Be gloomy.", PROMPTS[0])
    ]
    (pair,) = sk.elicit(model, TOKENIZER, "Be gloomy.", prompts=prompts[1:], guidance=0, max_new_tokens=6)
    assert [pair.positive, pair.negative] == generate_greedy(model, TOKENIZER, prompts)
