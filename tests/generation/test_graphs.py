"""The logic of capture, verification, reuse and fallback, with graphs that are simulated on the CPU."""

import gc
import sys
import warnings
import weakref
from dataclasses import replace
from functools import cache
from unittest import mock

import pytest
import torch

import steer_kernels as sk
from steer_kernels.generation import loop, rotary, workspace
from steer_kernels.generation.graphs import OperationLog
from steer_kernels.generation.requests import Request
from steer_kernels.models.structure import get_blocks
from tests.support.generation import (
    EDITS,
    MODEL_NAMES,
    TOKENIZER,
    VECTOR,
    RecordedGraph,
    generate_ids,
    make_model,
    make_requests,
    record_passes,
    simulate_graphs,
)
from tests.support.steering import make_random_vector

pytestmark = pytest.mark.filterwarnings("error:this model's decoding step")


@pytest.mark.parametrize("name", [name for name in MODEL_NAMES if name not in ("bloom", "falcon")])
def test_two_steps_log_the_same_operations_without_a_host_read_and_replay_gives_the_same_tokens(name):
    model, requests = make_model(name), make_requests()
    if name in ("qwen3_moe", "gpt_oss"):  # grouped products loop over the experts on a CPU
        model.set_experts_implementation("batched_mm")
    expected = generate_ids(model, requests, 9)
    with simulate_graphs() as created, record_passes() as passes:
        assert generate_ids(model, requests, 9) == expected
    (graph,) = created
    # Eagerly: a warm-up, two logged steps, a step and its recording, and the step that verifies the replay.
    assert (graph.replay_count, passes.count((8, 1))) == (4, 6)


def test_one_graph_serves_other_vectors_strengths_and_sampling_options():
    model, detector = make_model(), replace(make_random_vector([2], seed=5), levels={2: (-1.0, 3.0)})
    calls = [
        {"vector": VECTOR, "strength": [1, 2]},
        {"vector": make_random_vector(seed=3), "strength": [-1, 0], "positions": "answer"},
        {"vector": VECTOR, "strength": [3, 0.5], "temperature": 1.0, "top_p": 0.9, "seed": 0},
    ]

    def run_calls():
        prompts = ["The sea", "A storm came"]
        return [sk.generate(model, TOKENIZER, prompts, watch=detector, max_new_tokens=11, **c) for c in calls]

    expected = run_calls()
    with simulate_graphs() as created:
        actual = run_calls()
    assert len(created) == 1
    for actual_rows, expected_rows in zip(actual, expected, strict=True):
        for actual_row, expected_row in zip(actual_rows, expected_rows, strict=True):
            assert actual_row.text == expected_row.text
            assert actual_row.token_scores == pytest.approx(expected_row.token_scores, abs=1e-4)


@pytest.mark.parametrize("name", ["llama", "lfm2"])
def test_refills_shrinking_and_a_growing_cache_keep_the_tokens(name):
    model = make_model(name)
    model.generation_config.eos_token_id = [257, *range(0, 256, 15)]
    requests = [Request([256, *range(index, 2 * index % 7 + index)], EDITS, index % 3) for index in range(20)]
    requests.append(Request([256, 4, 5], contrast_ids=[256, 6], guidance=2))
    expected = generate_ids(model, requests, 30)
    with (
        simulate_graphs() as created,
        mock.patch.multiple(loop, _INITIAL_ANSWER_CAPACITY=4, _CAPACITY_STEP=4, _CHEAP_ROW_COUNT=2),
    ):
        assert generate_ids(model, requests, 30, batch_size=8) == expected
    assert len(created) > 1


def test_the_host_reads_once_in_eight_steps():
    model, requests = make_model(), make_requests()[:1]
    model.generation_config.eos_token_id = 257
    with simulate_graphs():
        generate_ids(model, requests, 9)
        with mock.patch.object(
            loop.DecodeLoop, "_run_steps", autospec=True, side_effect=loop.DecodeLoop._run_steps
        ) as spy:
            (answer,) = generate_ids(model, requests, 33)
    assert (len(answer), spy.call_count) == (33, 4)


def test_streaming_reads_every_step():
    model, pieces = make_model(), []
    with simulate_graphs() as created:
        (row,) = sk.generate(model, TOKENIZER, "The sea", VECTOR, max_new_tokens=12, stream=pieces.append)
    assert created[0].replay_count
    assert (
        "".join(pieces)
        == row.text
        == sk.generate(model, TOKENIZER, "The sea", VECTOR, max_new_tokens=12)[0].text
    )


def make_model_with_python_state():
    model = make_model()
    mlp, counts = get_blocks(model)[0].mlp, iter(range(10**6))
    mlp.forward = lambda hidden: type(mlp).forward(mlp, hidden) + 1e-30 * next(counts)
    return model


def make_model_with_dynamic_rope():
    return make_model(rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4})


class FailingGraph(RecordedGraph):
    def capture(self, step):
        step()
        raise RuntimeError("operation not permitted when stream is capturing")


class StaleGraph(RecordedGraph):
    def replay(self):
        return tuple(output.roll(1, -1) for output in super().replay())


@pytest.mark.parametrize(
    ("create_model", "graph_type", "reason", "graph_count"),
    [
        (make_model_with_dynamic_rope, RecordedGraph, "accesses the host", 0),
        (make_model_with_python_state, RecordedGraph, "differ between two consecutive steps", 0),
        (lambda: make_model("lfm2"), FailingGraph, "not permitted", 1),
        (lambda: make_model("lfm2"), StaleGraph, "differs from its reference", 1),
    ],
)
def test_a_step_that_cannot_be_replayed_runs_eagerly_after_one_warning(
    create_model, graph_type, reason, graph_count
):
    model, requests = create_model(), make_requests()
    expected = generate_ids(model, requests, 10)
    with simulate_graphs(graph_type) as created, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert generate_ids(model, requests, 10) == generate_ids(model, requests, 10) == expected
    (warning,) = [warning for warning in caught if warning.category is RuntimeWarning]
    assert reason in str(warning.message)
    assert len(created) == graph_count


def test_a_changed_model_gets_a_new_graph_and_a_hooked_one_gets_none():
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(task_type="CAUSAL_LM", target_modules=["v_proj"], init_lora_weights=False)
    model, requests = get_peft_model(make_model(), config), make_requests()[:2]

    def run_variants():
        answers = [generate_ids(model, requests, 8)]
        with model.disable_adapter():
            answers.append(generate_ids(model, requests, 8))
        weight = get_blocks(model)[0].mlp.up_proj.weight
        original, weight.data = weight.data, -weight.data
        answers.append(generate_ids(model, requests, 8))
        weight.data = original
        with get_blocks(model)[0].register_forward_hook(lambda module, inputs, output: -output):
            return [*answers, generate_ids(model, requests, 8)]

    expected = run_variants()
    with simulate_graphs() as created:
        assert run_variants() == expected
    assert len(created) == 3
    assert len(set(map(str, expected))) == 4


def test_buffers_are_released_when_memory_is_scarce_or_the_model_is_deleted():
    model = make_model()
    with simulate_graphs():
        with mock.patch.object(workspace, "get_free_bytes", return_value=1000):
            generate_ids(model, make_requests(), 8)
        retained = weakref.ref(workspace._RETAINED[get_blocks(model)][1])
        assert retained().count_bytes() == 0
        generate_ids(model, make_requests(), 8)
    assert retained().count_bytes() > 0
    del model
    gc.collect()
    assert retained() is None


def test_fp16_overflow_inside_a_graph_names_the_layer():
    model = make_model(dtype=torch.float16)
    with simulate_graphs():
        generate_ids(model, [Request([256, 1], [sk.Add(VECTOR)])], 8)
        with pytest.raises(sk.InputError, match="layer 1 overflowed"):
            generate_ids(model, [Request([256, 1], [sk.Add(VECTOR)], 1e6)], 8)
        assert generate_ids(model, [Request([256, 1])], 8)


@pytest.mark.parametrize(
    "operation",
    [
        torch.Tensor.item,
        bool,
        torch.nonzero,
        torch.unique,
        lambda x: x[x > 0],
        lambda x: x + torch.tensor([1.0]),
    ],
)
def test_the_log_finds_host_access(operation):
    values = torch.ones(1)
    with OperationLog() as log:
        operation(values)
    assert log.host_operations


@pytest.mark.parametrize(("name", "is_fused"), [("llama", True), ("cohere", False), ("gpt_neox", False)])
def test_the_rotary_kernel_replaces_only_an_equal_function_and_only_during_a_step(name, is_fused):
    """Cohere interleaves the pairs, and GPT-NeoX rotates a part of each head."""
    from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

    model, requests = make_model(name), make_requests()
    namespace = vars(sys.modules[type(model).__module__])
    original, kernel = namespace["apply_rotary_pos_emb"], mock.Mock(wraps=apply_rotary_pos_emb)
    expected = generate_ids(model, requests, 8)
    with (
        simulate_graphs(),
        mock.patch.object(rotary, "load_checked_kernel", return_value=kernel),
        mock.patch.object(rotary, "_load_kernel", cache(rotary._load_kernel.__wrapped__)),
    ):
        assert generate_ids(model, requests, 8) == expected
    assert kernel.called == is_fused
    assert namespace["apply_rotary_pos_emb"] is original
