import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import steer_kernels as sk
from steer_kernels.generation.options import DecodingOptions
from steer_kernels.generation.requests import Request
from steer_kernels.generation.sampling import Assignment, TokenSelector
from tests.support.models import CONTEXT, FAMILIES, PAIRS, make_tiny_model, make_tiny_tokenizer
from tests.support.steering import add_offsets, compute_logits, make_random_vector, snapshot_hooks

VECTOR = make_random_vector()
PROMPTS = ["The sea", "A", "It was a dark night", "The sky"]


@pytest.fixture(scope="module")
def model():
    return make_tiny_model()


@pytest.fixture(scope="module")
def tokenizer():
    return make_tiny_tokenizer()


def generate_texts(*args, **options):
    return [row.text for row in sk.generate(*args, **{"max_new_tokens": 6} | options)]


def decode_greedily(model, tokenizer, prompt, strength, steps):
    ids = torch.tensor([tokenizer(prompt).input_ids])
    start = ids.shape[1]
    with add_offsets(model, (strength * VECTOR).offsets):
        while ids.shape[1] < start + steps and ids[0, -1] != tokenizer.eos_token_id:
            ids = torch.cat([ids, compute_logits(model, ids)[:, -1:].argmax(-1)], dim=1)
    return tokenizer.decode(ids[0, start:], skip_special_tokens=True)


def test_toy_model_output_matches_an_independent_implementation(outside_data):
    from steer_kernels.models.loading import load_model, load_tokenizer

    toy = outside_data / "toy"
    expected = json.loads((toy / "expected.json").read_text())["generate"]
    recipe = expected["steered_with"]
    model, tokenizer = load_model(str(toy / "model"), device="cpu"), load_tokenizer(str(toy / "model"))
    vector = sk.train(model, tokenizer, toy / "pairs.json", method=recipe["method"], layers=recipe["layers"])
    options = {"absolute": recipe["absolute"], "max_new_tokens": expected["max_new_tokens"]}
    actual = generate_texts(model, tokenizer, expected["prompt"], vector, [0, recipe["strength"]], **options)
    assert actual == [expected["plain"], expected["steered"]]


@pytest.mark.parametrize("family", [*FAMILIES, "rwkv"])
def test_ragged_batch_matches_single_runs(family, tokenizer):
    model = make_tiny_model(family)
    rows = sk.generate(model, tokenizer, PROMPTS[:2], VECTOR, [0, 1], max_new_tokens=3)
    assert [(row.prompt, row.strength) for row in rows] == [(p, s) for p in PROMPTS[:2] for s in (0, 1)]
    assert [row.text for row in rows] == [
        decode_greedily(model, tokenizer, row.prompt, row.strength, 3) for row in rows
    ]


def test_a_long_prompt_does_not_rescale_the_positions_of_a_short_one(tokenizer):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [9.0] * 4, "rope_theta": 1e4}
    model = make_tiny_model("phi3", original_max_position_embeddings=16, rope_parameters=rope)
    assert generate_texts(model, tokenizer, PROMPTS) == generate_texts(
        model, tokenizer, PROMPTS, batch_size=1
    )


@settings(max_examples=8)
@given(batch_size=st.integers(1, 7), seed=st.integers(0, 2**32), positions=st.sampled_from(["all", "answer"]))
def test_sampled_text_does_not_depend_on_the_batch(model, tokenizer, batch_size, seed, positions):
    options = {"temperature": 1.0, "seed": seed, "positions": positions, "max_new_tokens": 3}
    snapshot_state = torch.get_rng_state()
    both = generate_texts(model, tokenizer, PROMPTS, VECTOR, [0, 1], **options)
    assert both[1::2] == generate_texts(
        model, tokenizer, PROMPTS, VECTOR, 1, batch_size=batch_size, **options
    )
    assert torch.equal(torch.get_rng_state(), snapshot_state)


@pytest.mark.parametrize(
    ("temperature", "top_p", "expected"),
    [
        (1.0, 1.0, [0, 0.5, 0.3, 0.2]),
        (0.5, 1.0, [0, 25, 9, 4]),
        (1.0, 0.7, [0, 5, 3, 0]),
        (1e-60, 1.0, [0, 1, 0, 0]),
    ],
)
def test_tokens_are_sampled_with_the_expected_probabilities(temperature, top_p, expected):
    rows, expected = 4000, torch.tensor(expected).float()
    uniforms = 1 - torch.rand(rows, 1, generator=torch.Generator().manual_seed(0))
    assignments = [Assignment(Request([0]), [row], uniforms[row]) for row in range(rows)]
    selector = TokenSelector(DecodingOptions(temperature=temperature, top_p=top_p), assignments, rows, 1)
    tokens = selector(torch.tensor([0, 0.5, 0.3, 0.2]).log().expand(rows, -1))
    frequencies = tokens.bincount(minlength=4) / rows
    assert (frequencies - expected / expected.sum()).abs().max() < 0.025
    assert not frequencies[expected == 0].any()


def test_every_option_changes_the_text(model):
    tokenizer = make_tiny_tokenizer(chat=True)
    sampled = {"temperature": 1.0, "seed": 0}
    variants = [
        {},
        {"strength": 0},
        {"strength": -1},
        {"absolute": True},
        {"ablate": True},
        {"positions": "answer"},
        {"max_new_tokens": 3},
        {"chat": False},
        {"chat": True, "template_options": {"note": "Be brief."}},
        sampled,
        sampled | {"seed": 1},
        sampled | {"seed": None},
        sampled | {"top_p": 0.3},
        sampled | {"temperature": 0.3},
    ]
    actual = {tuple(generate_texts(model, tokenizer, PROMPTS, VECTOR, **options)) for options in variants}
    assert len(actual) == len(variants)


@pytest.mark.parametrize(
    "settings",
    [
        {"do_sample": True, "temperature": 5.0, "top_k": 9, "repetition_penalty": 3.0, "num_beams": 2},
        {"no_repeat_ngram_size": 1, "suppress_tokens": list(range(200)), "forced_eos_token_id": 257},
        {"stop_strings": ["a"], "max_time": 1e-9, "min_length": 99, "max_length": 3, "use_cache": False},
        {"penalty_alpha": 0.6, "top_k": 4, "guidance_scale": 3.0, "prompt_lookup_num_tokens": 2},
        {"return_dict_in_generate": True, "output_scores": True, "cache_implementation": "quantized"},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_checkpoint_generation_settings_are_ignored(tokenizer, settings):
    model = make_tiny_model()
    baseline = generate_texts(model, tokenizer, PROMPTS, VECTOR)
    model.generation_config.update(**settings)
    assert generate_texts(model, tokenizer, PROMPTS, VECTOR) == baseline


def test_prompts_accept_every_source_of_load_prompts(model, tokenizer, tmp_path):
    import pandas

    (tmp_path / "prompts.txt").write_text("\n".join(PROMPTS))
    frame = pandas.DataFrame({"prompt": PROMPTS, "id": range(4)})
    sources = [frame, frame.prompt, frame.to_dict("records"), {"prompts": PROMPTS}, iter(PROMPTS)]
    for source in [*sources, tmp_path / "prompts.txt"]:
        assert [row.prompt for row in sk.generate(model, tokenizer, source, max_new_tokens=1)] == PROMPTS


@pytest.mark.parametrize("batch_size", [1, 3, 32])
def test_each_prompt_can_have_its_own_vector_and_strength(model, tokenizer, batch_size):
    other = make_random_vector([0, 2], seed=1)
    vectors, strengths = [VECTOR, None, [sk.Ablate(other), sk.Add(VECTOR, 2)], other], [2, 1, 0.5, -1]
    individual = [
        generate_texts(model, tokenizer, *row, chat=False)[0]
        for row in zip(PROMPTS, vectors, strengths, strict=True)
    ]
    assert (
        generate_texts(
            model, tokenizer, PROMPTS, vectors, strengths, per_prompt=True, batch_size=batch_size, chat=False
        )
        == individual
    )


def test_an_answer_ends_at_any_stop_token_while_others_continue(tokenizer):
    model = make_tiny_model()
    baseline = generate_texts(model, tokenizer, PROMPTS[:2])
    first = compute_logits(model, torch.tensor([tokenizer(PROMPTS[0]).input_ids]))[0, -1].argmax().item()
    model.generation_config.eos_token_id = [257, first]
    assert generate_texts(model, tokenizer, PROMPTS[:2]) == ["", baseline[1]]


def get_fed_ids(model, *args, **options):
    seen = []
    with model.get_input_embeddings().register_forward_pre_hook(
        lambda _, ids: seen.append(ids[0][0].tolist())
    ):
        sk.generate(model, *args, max_new_tokens=1, **options)
    return seen[-1]


def test_prompts_are_encoded_as_the_pairs_were_with_one_bos(model):
    tokenizer = make_tiny_tokenizer(chat=True)
    pairs = [sk.Pair(positive, negative, prompt="Look.") for positive, negative in PAIRS]
    chat_vector = sk.train(model, tokenizer, pairs, layers=1, template_options={"note": "Hush."})
    baseline = sk.train(model, tokenizer, PAIRS, layers=1)
    turn = "<turn>user\nHi</turn>\n<turn>assistant\n"
    assert tokenizer.decode(get_fed_ids(model, tokenizer, "Hi", chat_vector)) == f"<s>Hush.\n{turn}"
    assert (
        tokenizer.decode(get_fed_ids(model, tokenizer, [{"role": "user", "content": "Hi"}], baseline))
        == f"<s>{turn}"
    )
    for vector in (None, VECTOR):  # neither says how texts were encoded
        assert tokenizer.decode(get_fed_ids(model, tokenizer, "Hi", vector)) == f"<s>{turn}"
    assert get_fed_ids(model, tokenizer, "Hi", baseline) == tokenizer("Hi").input_ids
    assert get_fed_ids(model, tokenizer, "Hi", chat_vector, chat=False) == tokenizer("Hi").input_ids


def test_reasoning_in_channels_is_split_from_the_answer():
    model, tokenizer = make_tiny_model(vocab_size=264), make_tiny_tokenizer()
    tokenizer.add_special_tokens(
        {"additional_special_tokens": ["<|channel|>", "<|message|>", "<|end|>", "<|start|>"]}
    )
    output_text = (
        "<|channel|>analysis<|message|>Greet.<|end|><|start|>assistant<|channel|>final<|message|>Hello"
    )
    script = iter(tokenizer(f"{output_text}</s>", add_special_tokens=False).input_ids)
    model.lm_head.register_forward_hook(
        lambda _, __, logits: logits.index_fill(-1, torch.tensor([next(script)]), 1e4)
    )
    (row,) = sk.generate(model, tokenizer, "Hi")
    assert (row.text, row.reasoning, row.final) == (output_text, "Greet.", "Hello")


def test_streamed_pieces_concatenate_to_the_answer(model, tokenizer):
    pieces = []
    answer = generate_texts(model, tokenizer, "The sea", VECTOR, max_new_tokens=20, stream=pieces.append)
    assert (
        answer == ["".join(pieces)] == generate_texts(model, tokenizer, "The sea", VECTOR, max_new_tokens=20)
    )


def test_model_and_tokenizer_are_unchanged(tokenizer):
    model = make_tiny_model("gpt2").train()

    def snapshot_state():
        return (
            snapshot_hooks(model),
            model.generation_config.to_dict(),
            tokenizer.backend_tokenizer.to_str(),
            repr(tokenizer),
        )

    before = snapshot_state()
    assert generate_texts(model, tokenizer, PROMPTS, VECTOR) == generate_texts(
        make_tiny_model("gpt2"), tokenizer, PROMPTS, VECTOR
    )
    assert snapshot_state() == before


def test_out_of_memory_halves_the_batch(model, tokenizer):
    def limit_batch_size(_, ids):
        if len(ids[0]) > 3:
            raise torch.OutOfMemoryError

    expected = generate_texts(model, tokenizer, PROMPTS, VECTOR, [0, 1])
    with model.get_input_embeddings().register_forward_pre_hook(limit_batch_size):
        assert generate_texts(model, tokenizer, PROMPTS, VECTOR, [0, 1]) == expected


def test_fp16_overflow_is_reported_without_a_vector_too(tokenizer):
    model = make_tiny_model(dtype=torch.float16)
    model.model.layers[1].mlp.down_proj.weight.data.fill_(6e4)
    with pytest.raises(sk.InputError, match=r"layer 1 overflowed.*bf16"):
        generate_texts(model, tokenizer, PROMPTS, temperature=1.0)


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ([], {}, "no prompts"),
        (["fine", " "], {}, "item 2: the prompt is empty"),
        (7, {}, "expected a list of prompts"),
        (["fine", 7], {}, "item 2: the prompt must be text"),
        ("x" * CONTEXT, {}, "more than the model's context"),
        ("x" * (CONTEXT - 3), {}, "room for 2 new ones, not 6"),
        (PROMPTS, {"stream": print}, "single answer"),
        ("x", {"strength": 2}, "without a vector"),
        ("x", {"vector": [VECTOR] * 2, "per_prompt": True}, "2 vectors were given for 1 prompts"),
        ("x", {"vector": sk.Add(VECTOR, [1, 2])}, "one strength here"),
        ("x", {"max_new_tokens": 0}, "max_new_tokens"),
        ("x", {"batch_size": 1.5}, "batch_size"),
        ("x", {"temperature": -1}, "temperature"),
        ("x", {"temperature": 1, "top_p": 0}, "top_p must be"),
        ("x", {"top_p": 0.9}, "no effect on greedy"),
        ("x", {"seed": -1}, "seed"),
    ],
)
def test_invalid_input_is_rejected(model, tokenizer, prompts, options, message):
    with pytest.raises(sk.InputError, match=message):
        generate_texts(model, tokenizer, prompts, **options)
