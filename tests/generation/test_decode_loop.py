"""The decode loop gives the tokens of single `model.generate` runs, for less work."""

import copy
import threading
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import steer_kernels as sk
from steer_kernels.generation import dispatch, loop, prefill
from steer_kernels.generation.requests import Request
from steer_kernels.generation.support import get_model_profile
from steer_kernels.models.hooks import inference_context
from steer_kernels.models.structure import get_blocks
from steer_kernels.values.vector import FINAL
from tests.support.generation import (
    EDITS,
    MODEL_NAMES,
    OTHER_EDITS,
    TOKENIZER,
    VECTOR,
    generate_ids,
    generate_individually,
    make_model,
    make_requests,
    record_passes,
)
from tests.support.models import make_tiny_model
from tests.support.steering import WRAPPERS, compute_logits, make_identity_model, make_random_vector


@pytest.fixture(scope="module")
def model():
    return make_model()


@pytest.fixture(scope="module")
def stopping_model():
    """Its answers end after various numbers of tokens."""
    model = make_model()
    model.generation_config.eos_token_id = [257, *range(0, 256, 5)]
    return model


def get_profile(model):
    with inference_context(model):
        return get_model_profile(model)


@pytest.mark.parametrize("name", [*MODEL_NAMES, "rwkv"])
def test_every_family_matches_single_runs_with_ragged_prompts_and_every_edit(name):
    model, requests = make_model(name), make_requests()
    with record_passes() as passes:
        actual = generate_ids(model, requests, 4, batch_size=4)
    assert actual == generate_individually(model, requests, 4)
    # Falcon has the attention interface only in recent releases of transformers.
    assert name == "falcon" or bool(passes) == (name not in ("bloom", "rwkv"))


@settings(max_examples=12)
@given(
    prompts=st.lists(st.lists(st.integers(1, 3), min_size=1, max_size=7), min_size=1, max_size=6),
    batch_size=st.integers(1, 5),
    token_budget=st.integers(1, 20),
    positions=st.sampled_from(["all", "answer"]),
)
def test_tokens_do_not_depend_on_sharing_refills_or_tiles(
    stopping_model, prompts, batch_size, token_budget, positions
):
    requests = [Request(ids, [EDITS, EDITS, OTHER_EDITS][index % 3]) for index, ids in enumerate(prompts)]
    with (
        mock.patch.object(dispatch, "_CPU_TOKEN_BUDGET", token_budget),
        mock.patch.multiple(prefill, _QUERY_TILE=3, _PADDING_ALLOWANCE=0),
        mock.patch.object(loop, "_INITIAL_ANSWER_CAPACITY", 1),
    ):
        actual = generate_ids(stopping_model, requests, batch_size=batch_size, positions=positions)
    assert actual == generate_individually(stopping_model, requests, positions=positions)


@pytest.mark.parametrize("batch_size", [None, 2])
def test_a_shared_prefix_is_prefilled_once(model, batch_size):
    prefix = list(range(1, 31))
    requests = [Request([*prefix, 100 + index, 7], EDITS) for index in range(6)]
    with record_passes() as passes:
        generate_ids(model, requests, 1, batch_size=batch_size)
    assert sum(length for _, length in passes) == 30 + 6 * 2


def test_answer_positions_share_the_prompt_between_strengths(model):
    requests = [Request(range(1, 21), EDITS, strength) for strength in (0, 1, 2)]
    with record_passes() as passes:
        generate_ids(model, requests, 1, positions="answer")
    assert passes == [(1, 19 + 3)]


def test_finished_rows_are_dropped_and_their_slots_refilled(stopping_model):
    requests = [Request([256, index, index + 1]) for index in range(24)]
    with record_passes() as passes:
        answers = generate_ids(stopping_model, requests, 12, batch_size=4)
    step_rows = [rows for rows, length in passes if length == 1]
    assert len(set(map(len, answers))) > 4
    assert sum(step_rows) == sum(min(len(answer), 11) for answer in answers)
    assert max(step_rows) == 4
    assert len(step_rows) <= sum(step_rows) / 4 + 11  # the batch is full until the queue is empty


def test_a_sufficient_answer_ends_while_the_others_continue(model):
    requests = [Request([256, 1], is_sufficient=lambda ids: len(ids) == 2), Request([256, 2])]
    first, second = generate_individually(model, requests, 6)
    assert len(first) > 2
    assert generate_ids(model, requests, 6) == [first[:2], second]


def test_the_batch_is_sized_from_free_memory(model):
    requests = [Request([256, index]) for index in range(40)]
    row_counts = []
    for free_bytes in (10**5, 10**9):
        with (
            record_passes() as passes,
            mock.patch.object(dispatch, "get_free_bytes", return_value=free_bytes),
        ):
            generate_ids(model, requests, 2)
        row_counts.append(max(rows for rows, _ in passes))
    assert 1 < row_counts[0] < 10
    assert row_counts[1] == 40


def test_the_cache_does_not_grow_with_an_unreached_limit():
    model = make_model()
    model.generation_config.eos_token_id = list(range(260))
    with mock.patch.object(
        loop.DecodeLoop, "__iter__", autospec=True, side_effect=loop.DecodeLoop.__iter__
    ) as spy:
        generate_ids(model, make_requests(), 10**4)
    assert spy.call_args.args[0]._workspace.cache.capacity < 300


def test_a_final_edit_and_several_ablated_directions_match_single_runs(model):
    final = make_random_vector([FINAL], space="embedding")
    edits = [sk.Ablate([VECTOR, make_random_vector(seed=7), final]), sk.Add(-final)]
    requests = [Request([256], edits), Request([256, 3, 4], edits, 0.5)]
    assert generate_ids(model, requests) == generate_individually(model, requests)


def test_a_bf16_row_gets_the_whole_shift_whatever_the_other_rows_edit():
    model, outputs = make_identity_model(40, torch.bfloat16), []
    total = make_random_vector([0], width=256, scale=0.01).offsets[0]
    spread = sk.Add(sk.SteeringVector.from_offsets(dict.fromkeys(range(0, 40, 2), total / 20)))
    other = sk.Add(make_random_vector(range(40), width=256))
    with model.model.norm.register_forward_pre_hook(
        lambda _, inputs: outputs.append(inputs[0][0, 0].float())
    ):
        for requests in (
            [Request([5])],
            [Request([5], [spread])],
            [Request([5], [spread]), Request([6], [other])],
        ):
            generate_ids(model, requests, 1)
    assert (outputs[1] - outputs[0] - total).norm() < 0.1 * total.norm()
    assert torch.equal(outputs[2], outputs[1])


@pytest.mark.parametrize("wrap", WRAPPERS)
def test_wrapped_models_run_on_the_loop(model, wrap, tmp_path):
    with record_passes() as passes:
        assert generate_ids(wrap(make_model(), tmp_path), make_requests()) == generate_ids(
            model, make_requests()
        )
    assert passes[: len(passes) // 2] == passes[len(passes) // 2 :]


def test_a_hook_on_a_block_sees_one_text_in_each_row(model):
    def shift_last_token(module, inputs, output):
        output[:, -1] += 3 * VECTOR.offsets[1]

    requests = [Request(request.ids) for request in make_requests()]
    with get_blocks(model)[1].register_forward_hook(shift_last_token):
        assert generate_ids(model, requests) == generate_individually(model, requests)


@pytest.mark.parametrize("options", [{}, {"ablate": True}, {"positions": "answer"}], ids=str)
def test_an_enclosing_steer_block_applies(model, options):
    requests = [Request(request.ids) for request in make_requests()]
    with sk.steer(model, VECTOR, **options):
        assert generate_ids(model, requests) == generate_individually(model, requests)


def test_another_thread_runs_and_copies_the_unmodified_model_meanwhile(model):
    ids, results = torch.tensor([[1, 2, 3]]), []

    def run_other_thread(_):
        def use_model():
            results.extend([compute_logits(model, ids), compute_logits(copy.deepcopy(model), ids)])

        thread = threading.Thread(target=use_model)
        thread.start()
        thread.join()

    sk.generate(model, TOKENIZER, "The sea", max_new_tokens=1)
    with mock.patch.object(loop.DecodeLoop, "_run_steps", autospec=True) as run_steps:
        run_steps.side_effect = lambda decode_loop: (
            run_other_thread(None),
            decode_loop._active.clear(),
            1 / 0,
        )
        with pytest.raises(ZeroDivisionError):
            sk.generate(model, TOKENIZER, "The sea", VECTOR)
    torch.testing.assert_close(results[0], compute_logits(model, ids))
    assert all(type(vars(m).get("config", model.config)) is type(model.config) for m in model.modules())


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("bloom", {"dtype": torch.bfloat16, "initializer_range": 1e-3}),  # too close for the numeric check
        ("falcon", {"alibi": True}),
        ("gpt_neo", {"attention_types": [[["global", "local"], 2]]}),
        ("llama", {"is_causal": False}),
    ],
)
def test_models_that_need_their_own_mask_stay_on_model_generate(name, config):
    assert get_profile(make_model(name, **config)) is None


def test_a_window_that_only_the_cache_knows_limits_the_length():
    assert get_profile(make_model("llama", sliding_window=12)).max_length == 12


def decode_with_guidance(model, request, step_count):
    """The definition of guided decoding, without a cache."""
    answer, own_tokens = [], list(set(request.ids) - set(request.contrast_ids))
    for _ in range(step_count):
        positive, contrast = (
            compute_logits(model, torch.tensor([[*ids, *answer]]))[0, -1].log_softmax(-1)
            for ids in request.prompts
        )
        shift = request.guidance * (positive - contrast)
        shift[own_tokens] = shift[own_tokens].clamp_max(0)
        is_unlikely = positive.exp() < 0.03 * positive.exp().max()
        answer.append((positive + shift).masked_fill(is_unlikely, -torch.inf).argmax().item())
    return answer


@pytest.mark.parametrize("name", ["llama", "lfm2", "bloom", "rwkv"])
@pytest.mark.parametrize("batch_size", [1, 3])
def test_guided_requests_follow_the_definition_beside_plain_ones(name, batch_size):
    model = make_model(name, tie_word_embeddings=False)
    guided = [Request([256, 9, 8, k], contrast_ids=[256, 7, k], guidance=2 + k) for k in range(2)]
    requests = [guided[0], Request(guided[0].ids), guided[1]]
    first, plain, second = generate_ids(model, requests, 4, batch_size=batch_size)
    assert [first, second] == [decode_with_guidance(model, request, 4) for request in guided]
    assert first != plain
    assert [plain] == generate_individually(model, requests[1:2], 4)


def test_negative_strengths_use_a_vectors_negative_offsets(model):
    offsets = make_random_vector(seed=9).offsets
    edits = [sk.Add(VECTOR.with_negative_offsets(offsets))]
    requests = [Request([256, 5], edits, strength) for strength in (2, -2)]
    expected = [Request([256, 5], [sk.Add(v)], 2) for v in (VECTOR, sk.SteeringVector.from_offsets(offsets))]
    assert generate_ids(model, requests) == generate_individually(model, expected)


def test_reduced_matmul_precision_keeps_the_decode_loop(monkeypatch):
    """tf32 rounds the trial's two passes differently, which the noise imitates."""

    def add_noise(inputs, weight, bias=None, original=torch.nn.functional.linear):
        outputs = original(inputs, weight, bias)
        return outputs * (1 + 0.01 * torch.randn(outputs.shape, generator=generator))

    generator = torch.Generator().manual_seed(0)
    monkeypatch.setattr(torch.nn.functional, "linear", add_noise)
    assert get_profile(make_tiny_model()) is None
    matmul, previous = torch.backends.cuda.matmul, torch.backends.cuda.matmul.fp32_precision
    matmul.fp32_precision = "tf32"
    try:
        assert get_profile(make_tiny_model()) is not None
    finally:
        matmul.fp32_precision = previous
