from contextlib import contextmanager, nullcontext

import pytest
import torch
from torch.testing import assert_close

import steer_kernels as sk
from tests.support.capturing import assert_rows_match, capture_individually
from tests.support.models import FAMILIES, PAIRS, make_tiny_model, make_tiny_tokenizer
from tests.support.steering import add_offsets, compute_logits, make_random_ids, make_random_vector

# transformers 5.17 knows only the older keyword.
pytestmark = pytest.mark.filterwarnings("ignore:`(past_key_values|cache_params)` is deprecated")

VECTOR = make_random_vector(scale=0.2)
PROMPT = make_random_ids(1, 3).repeat(1, 3)  # repeats give prompt lookup something to find
LENGTH = PROMPT.shape[1]


@pytest.fixture(scope="module")
def model():
    return make_tiny_model()


@contextmanager
def steer_scoring_pass(model, **options):
    """Steer passes that compute all logits. With "answer" and no `prompt_length`, the exit raises."""
    is_ambiguous = options.get("positions") == "answer" and options.get("prompt_length") is None
    with (
        pytest.raises(sk.InputError, match="pass prompt_length") if is_ambiguous else nullcontext(),
        sk.steer(model, VECTOR, **options),
    ):
        yield


def assert_steps_match_one_pass(model, positions, **options):
    """Every step's logits, the first included, equal those of one steered pass over the finished text."""
    with sk.steer(model, VECTOR, positions=positions):
        output = model.generate(
            PROMPT, max_new_tokens=5, output_logits=True, return_dict_in_generate=True, **options
        )
    with add_offsets(model, VECTOR.offsets, start=0 if positions == "all" else LENGTH - 1):
        expected = compute_logits(model, output.sequences)[:, LENGTH - 1 : -1]
    steps = torch.stack(output.logits, dim=1)
    assert_close(steps, expected, atol=1e-4, rtol=0)
    assert (steps[:, 0] - compute_logits(model, PROMPT)[:, -1]).abs().max() > 1e-2


@pytest.mark.parametrize("positions", ["all", "answer"])
@pytest.mark.parametrize(
    "options",
    [
        {"use_cache": False},
        {"prefill_chunk_size": 1},
        {"prefill_chunk_size": 4},
        {"prompt_lookup_num_tokens": 3},
        {"cache_implementation": "static"},
    ],
    ids=str,
)
def test_steering_does_not_depend_on_how_tokens_are_fed(model, positions, options):
    assert_steps_match_one_pass(model, positions, **options)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_is_steered_from_the_last_prompt_token(family):
    assert_steps_match_one_pass(make_tiny_model(family), "answer")


def test_generation_can_resume_from_a_cached_prefix(model):
    from transformers import DynamicCache

    cache = DynamicCache(config=model.config)
    with torch.no_grad():
        model(PROMPT[:, :4], past_key_values=cache)
    assert_steps_match_one_pass(model, "answer", past_key_values=cache)


def test_each_call_of_generate_has_its_own_prompt(model):
    def run(ids):
        return model.generate(ids, max_new_tokens=6)

    with sk.steer(model, VECTOR, 5, positions="answer"):
        individual = run(PROMPT)
    with sk.steer(model, VECTOR, 5, positions="answer"):
        run(make_random_ids(1, 30))
        assert torch.equal(run(PROMPT), individual)


@pytest.mark.parametrize("has_prompt_length", [False, True])
def test_each_row_of_a_ragged_batch_has_its_own_last_token(model, has_prompt_length):
    ids, lengths = make_random_ids(3), [7, 2, 5]
    mask = (
        torch.ones_like(ids)
        if has_prompt_length
        else (torch.arange(7) < torch.tensor(lengths)[:, None]).long()
    )
    with steer_scoring_pass(model, positions="answer", prompt_length=lengths if has_prompt_length else None):
        batched = compute_logits(model, ids, attention_mask=mask)
    for row, length in enumerate(lengths):
        end = 7 if has_prompt_length else length
        with add_offsets(model, VECTOR.offsets, start=length - 1):
            assert_close(batched[row, :end], compute_logits(model, ids[row, None, :end])[0])


def test_a_custom_decoding_loop_is_steered(model):
    from transformers import DynamicCache

    cache = DynamicCache(config=model.config)
    with sk.steer(model, VECTOR, positions="answer"), torch.no_grad():
        parts = [model(part, past_key_values=cache).logits for part in PROMPT.split([6, 1, 2], dim=1)]
    with add_offsets(model, VECTOR.offsets, start=5):
        assert_close(torch.cat(parts, dim=1), compute_logits(model, PROMPT))


STEERINGS = [{"positions": "answer"}, {"ablate": True}, {"ablate": True, "positions": "answer"}]


@pytest.mark.parametrize("options", STEERINGS, ids=str)
def test_capture_inside_steer_matches_single_runs(model, options):
    pairs = [(f"A long shared stem. {a}", f"A long shared stem. {b}") for a, b in PAIRS]
    with steer_scoring_pass(model, **options):
        assert_rows_match(
            sk.capture(model, make_tiny_tokenizer(), pairs),
            capture_individually(model, make_tiny_tokenizer(), pairs),
        )


def test_internal_batching_rejects_a_strength_per_row(model):
    with sk.steer(model, VECTOR, [1, 2]), pytest.raises(sk.InputError, match="batches of its own"):
        sk.capture(model, make_tiny_tokenizer(), PAIRS[:1])


@pytest.mark.parametrize("options", [*STEERINGS, {"positions": "answer", "prompt_length": 3}], ids=str)
def test_texts_packed_into_one_row_are_steered_as_single_rows(model, options):
    parts = make_random_ids(1, 12).split([4, 5, 3], dim=1)
    position_ids = torch.cat([torch.arange(part.shape[1]) for part in parts])[None]
    with steer_scoring_pass(model, **options):
        packed = compute_logits(model, torch.cat(parts, 1), position_ids=position_ids)
        assert_close(packed, torch.cat([compute_logits(model, part) for part in parts], 1))


@pytest.mark.parametrize("options", [{"positions": "answer"}, {"strength": [1, 2]}], ids=str)
def test_continuous_batching_is_rejected_with_row_dependent_options(model, options):
    with sk.steer(model, VECTOR, **options), pytest.raises(sk.InputError, match="continuous batching"):
        model.generate_batch([[1, 2], [3]], generation_config=model.generation_config)


@pytest.mark.parametrize("family", FAMILIES)
def test_ablation_skips_only_the_first_token_with_and_without_a_cache(family):
    model, tokenizer = make_tiny_model(family), make_tiny_tokenizer()
    with sk.steer(model, VECTOR, ablate=True):
        output = model.generate(PROMPT, max_new_tokens=3, output_logits=True, return_dict_in_generate=True)
        assert_close(
            torch.stack(output.logits, 1),
            compute_logits(model, output.sequences)[:, LENGTH - 1 : -1],
            atol=1e-4,
            rtol=0,
        )
    ragged = [model, tokenizer, ["A", "The sea is"], VECTOR]
    assert sk.generate(*ragged, ablate=True, max_new_tokens=3) == sk.generate(
        *ragged, ablate=True, max_new_tokens=3, batch_size=1
    )


@pytest.mark.parametrize(("family", "name"), [("llama", "past_key_values"), ("mamba", "cache_params")])
def test_ablation_tracks_a_custom_decoding_loop(family, name):
    model = make_tiny_model(family)
    with sk.steer(model, VECTOR, ablate=True), torch.no_grad():
        cache = model(PROMPT[:, :-1], use_cache=True)[name]
        assert_close(model(PROMPT[:, -1:], **{name: cache}).logits, compute_logits(model, PROMPT)[:, -1:])


@pytest.mark.parametrize("options", STEERINGS, ids=str)
@pytest.mark.parametrize("prompt_length", [None, 8])
def test_left_padding_with_a_static_cache_matches_the_dynamic_cache(model, options, prompt_length):
    ids = make_random_ids(2, 10)
    mask = (torch.arange(10) >= torch.tensor([[6], [0]])).long()
    prompt_length = prompt_length if "positions" in options else None
    settings = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    with sk.steer(model, VECTOR, prompt_length=prompt_length, **options):
        expected = model.generate(ids, attention_mask=mask, **settings).logits
        actual = model.generate(ids, attention_mask=mask, cache_implementation="static", **settings).logits
    assert_close(actual, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("options", STEERINGS, ids=str)
def test_a_mask_as_long_as_a_static_cache_is_read_at_the_current_columns(model, options):
    from transformers import StaticCache

    ids, cache = make_random_ids(2, 6), StaticCache(config=model.config, max_cache_len=9)
    mask = ((torch.arange(9) >= torch.tensor([[3], [0]])) & (torch.arange(9) < 6)).long()
    with sk.steer(model, VECTOR, **options), torch.no_grad():
        expected = model(ids, attention_mask=mask[:, :6], logits_to_keep=1).logits
        assert_close(
            model(ids, attention_mask=mask, past_key_values=cache, logits_to_keep=1).logits, expected
        )


def test_scoring_without_prompt_length_raises_unless_only_the_last_logits_are_computed(model):
    with pytest.raises(sk.InputError, match="prompt_length"), sk.steer(model, VECTOR, positions="answer"):
        model(PROMPT, labels=PROMPT)
    with sk.steer(model, VECTOR, positions="answer"):
        actual = compute_logits(model, PROMPT, logits_to_keep=1)
    with add_offsets(model, VECTOR.offsets, start=LENGTH - 1):
        assert_close(actual, compute_logits(model, PROMPT)[:, -1:])
