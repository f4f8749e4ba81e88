"""Threads that share a model each get their own result, and leave nothing changed."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from threading import Barrier

import pytest
import torch
from torch.testing import assert_close

import steer_kernels as sk
from tests.support.models import PAIRS, make_tiny_model, make_tiny_tokenizer
from tests.support.steering import compute_logits, make_random_ids, make_random_vector, snapshot_hooks

IDS, VECTOR, TOKENIZER = make_random_ids(), make_random_vector(), make_tiny_tokenizer()


def run_in_new_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def get_process_state():
    return torch._dynamo.eval_frame._stance, torch.backends.cuda.cudnn_sdp_enabled()


def test_concurrent_calls_equal_sequential_calls():
    model = make_tiny_model("gpt2").train()
    calls = [
        lambda: sk.train(model, TOKENIZER, PAIRS).directions[2].tolist(),
        lambda: sk.train(model, TOKENIZER, [pair[::-1] for pair in PAIRS]).directions[2].tolist(),
        lambda: sk.generate(model, TOKENIZER, "The sea", VECTOR, 3, positions="answer", max_new_tokens=3),
        lambda: sk.generate(model, TOKENIZER, "The sea", max_new_tokens=3),
    ]
    expected, before = [call() for call in calls], (snapshot_hooks(model), get_process_state())
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda call: call(), calls * 4)) == expected * 4
    assert (snapshot_hooks(model), get_process_state()) == before


@pytest.mark.parametrize("options", [{}, {"positions": "answer"}, {"ablate": True}], ids=str)
def test_each_thread_has_its_own_steering_whichever_leaves_first(options):
    model = make_tiny_model(dtype=torch.bfloat16)

    def run(strength, synchronise=lambda: None):
        with sk.steer(model, VECTOR, strength, **options):
            synchronise()
            result = model.generate(IDS, max_new_tokens=3), compute_logits(model, IDS)
            synchronise()
        return result

    expected, before, barrier = (
        [run(s) for s in (1, -2, 0)],
        (snapshot_hooks(model), get_process_state()),
        Barrier(3),
    )
    with ThreadPoolExecutor(3) as pool:
        assert_close(list(pool.map(lambda s: run(s, lambda: barrier.wait(300)), (1, -2, 0))), expected)
    assert (snapshot_hooks(model), get_process_state()) == before


def test_a_thread_that_starts_inside_the_block_is_steered_but_our_calls_there_are_not():
    model = make_tiny_model()
    baseline = sk.capture(model, TOKENIZER, PAIRS).positive
    with sk.steer(model, VECTOR, positions="answer", prompt_length=3):
        assert torch.equal(run_in_new_thread(lambda: compute_logits(model, IDS)), compute_logits(model, IDS))
        assert torch.equal(run_in_new_thread(lambda: sk.capture(model, TOKENIZER, PAIRS)).positive, baseline)


def test_an_older_thread_is_not_steered_and_a_block_that_steered_nothing_warns():
    model = make_tiny_model()
    with ThreadPoolExecutor(1) as pool:
        baseline = pool.submit(compute_logits, model, IDS).result()
        with pytest.warns(UserWarning, match="nothing was steered"), sk.steer(model, VECTOR):
            assert torch.equal(pool.submit(compute_logits, model, IDS).result(), baseline)


def test_a_thread_that_could_belong_to_either_of_two_blocks_is_rejected():
    model = make_tiny_model()
    with ThreadPoolExecutor(1) as pool, ExitStack() as other, sk.steer(model, VECTOR):
        pool.submit(other.enter_context, sk.steer(model, -VECTOR)).result()
        with pytest.raises(sk.InputError, match="two threads are steering"):
            run_in_new_thread(lambda: compute_logits(model, IDS))
