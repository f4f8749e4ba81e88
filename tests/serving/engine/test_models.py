"""Each tested block class gives the log probabilities of `steer`, however vLLM schedules the requests."""

import pytest

from steer_kernels.serving.worker import TESTED_BLOCK_CLASSES
from tests.serving.engine.engines import BLOCK_SIZE, TOKENS, Checkpoint
from tests.support.serving import DOCUMENTS

QUICK_FAMILIES = ["llama", "qwen3_moe"]  # a block of transformers, and one of vLLM with a split stream
FAMILIES = [*QUICK_FAMILIES, "qwen3", "gemma3_text", "qwen2", "mistral", "mixtral"]


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(name, marks=() if name in QUICK_FAMILIES else pytest.mark.slow) for name in FAMILIES
    ],
)
def served(request, tmp_path_factory):
    checkpoint = Checkpoint.create(tmp_path_factory.mktemp(request.param), request.param)
    cache_group_count = 2 if request.param == "gemma3_text" else 1
    with checkpoint.start_engine(num_gpu_blocks_override=1 + 6 * cache_group_count) as engine:
        yield checkpoint, engine


def test_every_allowed_block_class_has_a_family():
    names = {name.split(".")[-2].removeprefix("modeling_") for name in TESTED_BLOCK_CLASSES}
    assert names == {family.removesuffix("_text") for family in FAMILIES}


def test_mixed_batch_with_chunked_prefill(served):
    checkpoint, engine = served
    # With 49 tokens, the first request's last prompt token is a chunk of its own.
    lengths = [49, 49, 20, 7, 1, 33]
    requests = [(document, TOKENS[:length]) for document, length in zip(DOCUMENTS, lengths, strict=True)]
    checkpoint.assert_requests_match(engine, requests)


def test_preempted_requests_resume_with_their_steering(served, monkeypatch):
    checkpoint, engine = served
    scheduler, preempted = engine.llm_engine.engine_core.engine_core.scheduler, []
    preempt_request = scheduler._preempt_request

    def record_preemption(request, *args, **kwargs):
        preempted.append((request.cache_salt, request.num_output_tokens))
        return preempt_request(request, *args, **kwargs)

    monkeypatch.setattr(scheduler, "_preempt_request", record_preemption)
    # Each request needs a second block during its answer, and the cache has six.
    requests = [(DOCUMENTS[index], TOKENS[index : index + BLOCK_SIZE - 2]) for index in (1, 4, 3, 2)]
    checkpoint.assert_requests_match(engine, requests, token_count=7)
    assert any(salt and output_count for salt, output_count in preempted)


def test_only_equal_steering_shares_a_prefix(served):
    checkpoint, engine = served
    steered, answer, prompt = DOCUMENTS[0], DOCUMENTS[2], DOCUMENTS[3]

    def count_cached_blocks(document, token_ids, token_count=1, **fields):
        (output,) = checkpoint.assert_requests_match(engine, [(document, token_ids)], token_count, **fields)
        return output.num_cached_tokens // BLOCK_SIZE, [*token_ids, *output.outputs[0].token_ids]

    assert engine.reset_prefix_cache()
    assert count_cached_blocks(steered, TOKENS[:34])[0] == 0
    assert count_cached_blocks(steered, TOKENS[:36])[0] == 1
    assert count_cached_blocks(None, TOKENS[:34])[0] == 0
    assert count_cached_blocks(steered, TOKENS[:34], cache_salt="tenant")[0] == 0
    for document in (answer, prompt):
        # The second block holds the end of the prompt, so the next turn can reuse only the first.
        count, conversation = count_cached_blocks(document, TOKENS[:62], token_count=4)
        assert count == 0
        assert count_cached_blocks(document, conversation)[0] == 1
        assert count_cached_blocks(document, [*conversation, 1, 2])[0] == 2
