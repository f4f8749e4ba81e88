import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import steer_kernels as sk
from steer_kernels.capturing.capture import capture_prompts
from steer_kernels.capturing.options import CaptureOptions
from steer_kernels.models.structure import get_blocks
from tests.support.capturing import (
    assert_rows_match,
    capture_individually,
    count_hooks,
    is_tree,
    record_passes,
)
from tests.support.models import (
    CONTEXT,
    LAYERS,
    PAIRS,
    WIDTH,
    compute_block_outputs,
    make_tiny_model,
    make_tiny_tokenizer,
)

TOKENIZER = make_tiny_tokenizer()
texts = st.builds(
    str.__add__, st.sampled_from(["", "a shared stem "]), st.text("abc", min_size=1, max_size=12)
)


@pytest.fixture(scope="module")
def model():
    return make_tiny_model("gpt2")  # learned positions: the most sensitive to wrong position ids


@given(
    st.lists(st.tuples(texts, texts), min_size=1, max_size=6),
    st.sampled_from([None, 1, 24, 70]),
    st.sampled_from(["left", "right"]),
    st.booleans(),
)
def test_a_ragged_batch_equals_single_runs(model, pairs, budget, side, share_prefixes):
    tokenizer = copy.copy(TOKENIZER)
    tokenizer.padding_side = side
    activations = sk.capture(model, tokenizer, pairs, token_budget=budget, share_prefixes=share_prefixes)
    assert_rows_match(activations, capture_individually(model, TOKENIZER, pairs))


def test_the_same_call_gives_the_identical_bits():
    model = make_tiny_model()
    first, second = (sk.capture(model, TOKENIZER, PAIRS) for _ in range(2))
    assert torch.equal(first.positive, second.positive)


def test_a_long_shared_prefix_runs_once(model):
    pairs = [(f"{'stem ' * 20}{letter}+", f"{'stem ' * 20}{letter}-") for letter in "abcdef"]
    sk.capture(model, TOKENIZER, pairs)
    with record_passes(model) as passes:
        sk.capture(model, TOKENIZER, pairs)
    assert [inputs["input_ids"].shape for inputs in passes] == [(1, 101 + 6 * 3)]


def test_pairs_that_share_nothing_cost_no_check():
    model = make_tiny_model()
    with record_passes(model) as passes:
        sk.capture(model, TOKENIZER, [("a" * 30, "b" * 31), ("c" * 32, "d" * 33)])
    assert [is_tree(inputs) for inputs in passes] == [False]


def test_causal_attention_gets_no_padding_mask(model):
    with record_passes(model) as passes:
        sk.capture(model, TOKENIZER, PAIRS, share_prefixes=False)
    assert [inputs["attention_mask"] for inputs in passes] == [None]


@pytest.mark.parametrize("share_prefixes", [True, False])
def test_batches_respect_the_budget(model, share_prefixes):
    sk.capture(model, TOKENIZER, PAIRS)
    with record_passes(model) as passes:
        sk.capture(model, TOKENIZER, PAIRS, token_budget=50, share_prefixes=share_prefixes)
    assert all(inputs["input_ids"].numel() <= 50 and is_tree(inputs) == share_prefixes for inputs in passes)


@pytest.mark.parametrize("share_prefixes", [True, False])
@pytest.mark.parametrize("token", [-3, "mean"])
def test_token_offsets_and_means(model, token, share_prefixes):
    pairs = [sk.Pair(" calm", " rough today", prompt="The sea is"), sk.Pair(*PAIRS[1])]
    activations = sk.capture(model, TOKENIZER, pairs, token=token, share_prefixes=share_prefixes)
    answered = compute_block_outputs(model, TOKENIZER("The sea is rough today").input_ids)
    unprompted = compute_block_outputs(model, TOKENIZER(PAIRS[1][1]).input_ids)
    if token == "mean":  # the answer's tokens; without a prompt, all but the first
        expected = answered[:, -len(" rough today") + 1 :].mean(1), unprompted[:, 1:].mean(1)
    else:
        expected = answered[:, -3], unprompted[:, -3]
    torch.testing.assert_close(activations.negative, torch.stack(expected, dim=1), atol=1e-4, rtol=1e-4)


def test_neither_deeper_blocks_nor_the_head_run():
    model = make_tiny_model()
    expected = capture_individually(model, TOKENIZER, PAIRS)[[0, 2]]
    called = []
    for skipped in (get_blocks(model)[3], model.lm_head):
        skipped.register_forward_pre_hook(lambda module, args: called.append(module))
    activations = sk.capture(model, TOKENIZER, PAIRS, layers=[-2, 0])
    assert (called, activations.layers) == ([], (0, 2))
    assert_rows_match(activations, expected)


@pytest.mark.parametrize("length", [2, 200])
def test_the_result_is_one_buffer_independent_of_text_length(model, length):
    activations = sk.capture(model, TOKENIZER, [("a" * length, "b" * length)] * 3)
    storage = activations.positive.untyped_storage()
    assert storage.data_ptr() == activations.negative.untyped_storage().data_ptr()
    assert storage.nbytes() == 2 * LAYERS * 3 * WIDTH * 4
    assert not activations.positive.requires_grad


def test_model_and_tokenizer_are_unchanged():
    model, tokenizer = make_tiny_model("gpt2", resid_pdrop=0.5), make_tiny_tokenizer()
    expected = capture_individually(model, tokenizer, PAIRS)
    model.train().transformer.h[1].eval()

    def snapshot_state():
        modes = [module.training for module in model.modules()]
        settings = tokenizer.pad_token, tokenizer.padding_side, tokenizer.backend_tokenizer.to_str()
        return modes, settings, count_hooks(model), model.config.to_dict(), torch.get_rng_state().tolist()

    before = snapshot_state()
    assert_rows_match(sk.capture(model, tokenizer, PAIRS), expected)
    assert snapshot_state() == before


def test_hooks_are_removed_after_an_interrupt():
    model = make_tiny_model()

    def raise_interrupt(module, args):
        raise KeyboardInterrupt

    with get_blocks(model)[2].register_forward_pre_hook(raise_interrupt), pytest.raises(KeyboardInterrupt):
        sk.capture(model, TOKENIZER, PAIRS)
    assert count_hooks(model) == 0


def limit_memory(model, max_tokens):
    failures = []

    def raise_out_of_memory(module, args):
        if args[0].shape[:2].numel() > max_tokens:
            failures.append(args[0].shape)
            raise torch.OutOfMemoryError("out of memory")

    get_blocks(model)[2].register_forward_pre_hook(raise_out_of_memory)
    return failures


@pytest.mark.parametrize("share_prefixes", [True, False])
def test_out_of_memory_halves_the_batch(share_prefixes):
    model, pairs = make_tiny_model(), [(f"{n} {a}", f"{n} {b}") for n in range(5) for a, b in PAIRS]
    expected = capture_individually(model, TOKENIZER, pairs)
    failures = limit_memory(model, 100)
    assert_rows_match(sk.capture(model, TOKENIZER, pairs, share_prefixes=share_prefixes), expected)
    assert 0 < len(failures) <= 6  # it does not try a size that has failed


def test_out_of_memory_on_one_text_is_an_error():
    model = make_tiny_model()
    limit_memory(model, 5)
    with pytest.raises(sk.InputError, match="out of memory on a single text"):
        sk.capture(model, TOKENIZER, PAIRS)


def test_fp16_overflow_names_the_layer_and_suggests_bf16():
    model = make_tiny_model(dtype=torch.float16)
    with torch.no_grad():
        get_blocks(model)[2].mlp.up_proj.weight.mul_(1e3)
        get_blocks(model)[2].mlp.down_proj.weight.mul_(1e4)
    with pytest.raises(sk.InputError, match=r"layer 2 has non-finite.*bf16"):
        sk.capture(model, TOKENIZER, PAIRS, layers="1..4")


def test_capture_prompts_equals_one_side_of_the_pairs(model):
    activations = capture_prompts(model, TOKENIZER, [positive for positive, _ in PAIRS], layers="1..3")
    torch.testing.assert_close(
        activations.rows, sk.capture(model, TOKENIZER, PAIRS).positive[1:3], atol=1e-4, rtol=1e-4
    )


def test_a_text_may_fill_the_context(model):
    pairs = [("a" * (CONTEXT - 2) + "b", "a" * (CONTEXT - 2) + "c")]
    assert_rows_match(sk.capture(model, TOKENIZER, pairs), capture_individually(model, TOKENIZER, pairs))


@pytest.mark.parametrize(
    ("pairs", "options", "message"),
    [
        ([PAIRS[0], ("a", "b" * CONTEXT)], {}, "negative text of pair 2 has 257 tokens, more than .* 256"),
        ([("a", "")], {}, "empty"),
        (PAIRS, {"layers": 4}, "layer 4 is out of range"),
        (PAIRS, {"token": -40}, "too few to read token -40"),
        (PAIRS, {"token": 3}, "token must be"),
        (PAIRS, {"token_budget": 0}, "token_budget must be"),
        (PAIRS, {"token_budget": 2.5}, "token_budget must be"),
        (PAIRS, {"share_prefixes": "no"}, "share_prefixes must be True or False"),
        (PAIRS, {"tokenn": -1}, 'unknown option "tokenn"'),
        (PAIRS, {"chat": True}, "chat template"),
        (PAIRS, {"template_options": {"note": "Hi"}}, "template_options=.*no effect"),
    ],
)
def test_bad_input_is_rejected_before_any_pass(model, pairs, options, message):
    with record_passes(model) as passes, pytest.raises(sk.InputError, match=message):
        sk.capture(model, TOKENIZER, pairs, **options)
    assert passes == []


def test_wrong_objects_are_rejected(model):
    with pytest.raises(sk.InputError, match="tokenizer belongs to another model"):
        sk.capture(make_tiny_model(vocab_size=100, bos_token_id=1, eos_token_id=2), TOKENIZER, PAIRS)
    with pytest.raises(sk.InputError, match="loaded Hugging Face causal language model, not str"):
        sk.capture("gpt2", TOKENIZER, PAIRS)
    with pytest.raises(sk.InputError, match="tokenizer, not NoneType"):
        sk.capture(model, None, PAIRS)


@pytest.mark.parametrize("function", [sk.capture, sk.capture_prompts])
def test_every_option_has_an_effect(model, function):
    tokenizer = make_tiny_tokenizer(chat=True)
    pairs = [(f"{'stem ' * 8}{positive}", f"{'stem ' * 8}{negative}") for positive, negative in PAIRS]
    texts = pairs if function is sk.capture else [positive for positive, _ in pairs]
    values = {
        "chat": False,
        "template_options": {"note": "Hi"},
        "token": -2,
        "token_budget": 50,
        "share_prefixes": False,
    }
    assert values.keys() == CaptureOptions.specs.keys()

    def describe_call(**options):
        function(model, tokenizer, texts, **options)  # caches the check of prefix trees
        with record_passes(model) as passes:
            result = function(model, tokenizer, texts, **options)
        rows = result.positive if function is sk.capture else result.rows
        return [inputs["input_ids"].shape for inputs in passes], round(rows.abs().sum().item(), 1)

    baseline = describe_call(chat=True)
    for name, value in values.items():
        assert describe_call(**{"chat": True, name: value}) != baseline, name


@pytest.mark.parametrize(
    "options", [{}, {"share_prefixes": False}, {"token_budget": 30, "token": -2}], ids=str
)
def test_token_means_average_each_texts_answer_tokens(model, options):
    pairs = [sk.Pair("calm", "rough today", prompt="The sea is"), sk.Pair(*PAIRS[1]), sk.Pair(*PAIRS[2])]

    def average_answer(text, length):
        return compute_block_outputs(model, TOKENIZER(text).input_ids)[:, -length:].mean(1)

    expected = [
        sum(average_answer(text, len(text)) for text in others)
        + average_answer(f"The sea is {answer}", len(answer))
        for answer, *others in [("rough today", PAIRS[1][1], PAIRS[2][1]), ("calm", PAIRS[1][0], PAIRS[2][0])]
    ]
    means = sk.capture(model, TOKENIZER, pairs, **options).token_means
    torch.testing.assert_close(means, torch.stack(expected, 1) / 3, atol=1e-4, rtol=1e-4)
    assert sk.capture(model, TOKENIZER, pairs, token="mean").token_means is None


def test_token_means_count_a_retried_batch_once():
    model = make_tiny_model()
    expected = sk.capture(model, TOKENIZER, PAIRS).token_means
    failures = limit_memory(model, 60)
    torch.testing.assert_close(
        sk.capture(model, TOKENIZER, PAIRS).token_means, expected, atol=1e-4, rtol=1e-4
    )
    assert failures
