"""`positions="prompt"` and masks, in `steer` and on each path of `generate`, against plain torch hooks."""

from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import steer_kernels as sk
from steer_kernels.generation import dispatch
from steer_kernels.generation.requests import Request
from tests.support.generation import TOKENIZER, generate_ids, record_passes, simulate_graphs
from tests.support.models import make_tiny_model
from tests.support.plain_hooks import decode_greedily, hook_site, restrict_to_tokens
from tests.support.steering import compute_logits, make_random_ids, make_random_vector

# transformers 5.17 knows only the older keyword.
pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")

VECTOR = make_random_vector([0, 1])
PROMPT = make_random_ids(1, 3).repeat(1, 2)  # repeats give prompt lookup something to find
MASK = [False, True, True, False, True, False]
PATHS = {
    "loop": nullcontext,
    "graphs": simulate_graphs,
    "fallback": lambda: mock.patch.object(dispatch, "get_model_profile", return_value=None),
}


@pytest.fixture(scope="module")
def model():
    model = make_tiny_model(num_hidden_layers=3)
    model.generation_config.eos_token_id = None
    return model


def add_at_tokens(model, mask, strength=1):
    add = restrict_to_tokens(lambda hidden, layer: hidden + strength * VECTOR.offsets[layer], mask)
    return hook_site(model, "residual", VECTOR.layers, add)


@pytest.mark.parametrize(
    ("positions", "mask"),
    [("prompt", [True] * 6), (MASK, MASK), (torch.tensor([[*MASK, False, True]]), [*MASK, False, True])],
    ids=["prompt", "mask", "mask-with-new-tokens"],
)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_cache": False},
        {"prefill_chunk_size": 4},
        {"prompt_lookup_num_tokens": 3},
        {"cache_implementation": "static"},
    ],
    ids=str,
)
def test_steer_selects_the_same_tokens_however_they_are_fed(model, positions, mask, options):
    with sk.steer(model, VECTOR, positions=positions):
        output = model.generate(
            PROMPT, max_new_tokens=4, output_logits=True, return_dict_in_generate=True, **options
        )
    with add_at_tokens(model, mask):
        expected = compute_logits(model, output.sequences)[:, 5:-1]
    assert_close(torch.stack(output.logits, 1), expected, atol=1e-4, rtol=0)


def test_the_prompt_of_a_custom_loop_is_its_first_pass_and_that_of_a_scored_text_is_given(model):
    with sk.steer(model, VECTOR, positions="prompt"), torch.no_grad():
        first = model(PROMPT[:, :4], use_cache=True)
        second = model(PROMPT[:, 4:], past_key_values=first.past_key_values)
    with sk.steer(model, VECTOR, positions="prompt", prompt_length=[4, 2]):
        scored = compute_logits(model, PROMPT.repeat(2, 1))
    assert_close(torch.cat([first.logits, second.logits], 1)[0], scored[0])
    for row, length in enumerate([4, 2]):
        with add_at_tokens(model, [True] * length):
            assert_close(scored[row], compute_logits(model, PROMPT)[0])
    with pytest.raises(sk.InputError, match="prompt_length"), sk.steer(model, VECTOR, positions="prompt"):
        compute_logits(model, PROMPT)


def test_a_mask_counts_left_padding_and_follows_its_row_through_beam_search(model):
    ids, masks = make_random_ids(2, 6), [MASK, [False, False, True, False, False, True]]
    attention_mask = (torch.arange(6) >= torch.tensor([[0], [2]])).long()
    options = {"max_new_tokens": 3, "num_beams": 2, "pad_token_id": 0}
    with sk.steer(model, VECTOR, positions=torch.tensor(masks).numpy()):
        actual = model.generate(ids, attention_mask=attention_mask, **options)[:, 6:]
    for row, start in enumerate([0, 2]):
        with add_at_tokens(model, masks[row][start:]):
            expected = model.generate(ids[row, None, start:], use_cache=False, **options)[0, -3:]
        assert torch.equal(actual[row], expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"positions": torch.ones(1, 6)}, "float32 values"),
        ({"positions": [0, 2]}, "boolean mask"),
        ({"positions": [[True], [True, False]]}, "boolean mask"),
        ({"positions": None}, "boolean mask"),
        ({"positions": MASK[:5]}, "mask of 5 tokens, but the input has 6"),
        ({"positions": [MASK] * 2}, "2 mask rows were given for a batch of 1"),
        ({"positions": MASK, "prompt_length": 2}, "prompt_length applies only"),
    ],
)
def test_steer_rejects_an_invalid_mask(model, options, message):
    with pytest.raises(sk.InputError, match=message), sk.steer(model, VECTOR, **options):
        compute_logits(model, PROMPT)


def test_a_mask_must_cover_the_prompt_of_generate_but_not_the_input_of_a_draft(model):
    with sk.steer(model, VECTOR, positions=MASK):
        drafted = model.generate(PROMPT, max_new_tokens=5, assistant_early_exit=1)
        assert torch.equal(drafted, model.generate(PROMPT, max_new_tokens=5))
        with pytest.raises(sk.InputError, match="mask of 6 tokens, but the input has 11"):
            model.generate(drafted, max_new_tokens=1)


def test_a_prompt_tuned_model_is_rejected():
    from peft import PromptTuningConfig, get_peft_model

    model = get_peft_model(make_tiny_model(), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    with pytest.raises(sk.InputError, match="virtual tokens"):
        sk.generate(model, TOKENIZER, "Hi", VECTOR, positions="prompt")


def test_a_call_that_makes_its_own_batches_is_rejected_inside_a_mask(model):
    with sk.steer(model, VECTOR, positions=MASK), pytest.raises(sk.InputError, match="batches of its own"):
        sk.generate(model, TOKENIZER, ["Hello", "Hi"])


@pytest.mark.parametrize("path", PATHS)
def test_generate_steers_only_the_prompt(model, path):
    requests = [
        Request(ids, [sk.Add(VECTOR)], s) for ids, s in [([256, 1, 2], 2), ([256], -3), ([256, 1], 2)]
    ]
    with PATHS[path]():
        actual = generate_ids(model, requests, 7, positions="prompt")
    for request, tokens in zip(requests, actual, strict=True):
        with add_at_tokens(model, [True] * len(request.ids), request.strength):
            assert tokens == decode_greedily(model, request.ids, 7)


@pytest.mark.parametrize("path", ["loop", "fallback"])
@settings(max_examples=8, derandomize=True, deadline=None)
@given(
    st.lists(
        st.lists(st.tuples(st.integers(1, 2), st.booleans()), min_size=1, max_size=4), min_size=2, max_size=4
    )
)
def test_rows_with_common_tokens_keep_their_own_masks(model, path, rows):
    edits = [sk.Add(VECTOR)]
    requests = [Request([t for t, _ in row], edits, 2, mask=[flag for _, flag in row]) for row in rows]
    with PATHS[path]():
        actual = generate_ids(model, requests, 2, batch_size=3)
    for request, tokens in zip(requests, actual, strict=True):
        with add_at_tokens(model, request.mask, 2):
            assert tokens == decode_greedily(model, request.ids, 2)


def test_generate_takes_a_mask_for_each_prompt_and_shares_the_unsteered_prefix(model):
    prompts, masks = ["Hello", "Hi"], [[False] * 4 + [True, False], torch.tensor([False, True, True])]
    with record_passes() as passes:
        rows = sk.generate(model, TOKENIZER, prompts, VECTOR, [3, -3], positions=masks, max_new_tokens=3)
    assert passes[0] == (1, 4 + 2 * 2 + 2 * 2)
    for row, mask in zip(rows, [masks[0]] * 2 + [masks[1].tolist()] * 2, strict=True):
        with add_at_tokens(model, mask, row.strength):
            assert row.text == TOKENIZER.decode(decode_greedily(model, TOKENIZER(row.prompt).input_ids, 3))


@pytest.mark.parametrize(
    ("positions", "message"),
    [
        (MASK, "6 values for prompt 2, which has 3 tokens"),
        ([MASK] * 3, "3 rows for 2 prompts"),
        ([[0, 1], [1]], "boolean mask"),
        ([], "boolean mask"),
        ("last", "boolean mask"),
    ],
)
def test_generate_rejects_an_invalid_mask(model, positions, message):
    with pytest.raises(sk.InputError, match=message):
        sk.generate(model, TOKENIZER, ["Hello", "Hi"], VECTOR, positions=positions)
