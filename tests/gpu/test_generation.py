"""The decode loop with real CUDA graphs and the Triton kernels. It needs a real GPU."""

import os
import warnings
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

import steer_kernels as sk
from steer_kernels.generation import workspace
from steer_kernels.generation.requests import Request
from steer_kernels.models.structure import get_blocks
from steer_kernels.values.sites import SITES
from tests.support.generation import (
    EDITS,
    MODEL_NAMES,
    TOKENIZER,
    VECTOR,
    generate_ids,
    generate_individually,
    make_model,
    make_requests,
)
from tests.support.steering import compute_logits, make_random_ids, make_random_vector

__test__ = "GPU_SIM" not in os.environ  # fake CUDA tensors have no graphs
pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:this model's decoding step")]


def get_graphs(model):
    _, retained = workspace._RETAINED.get(get_blocks(model), (None, None))
    return list(retained.replayer.graphs.values()) if retained else []


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_fp32_tokens_match_single_runs(name):
    model, requests = make_model(name).cuda(), make_requests()
    if name in ("qwen3_moe", "gpt_oss"):  # in fp32, grouped products read the experts' sizes on the host
        model.set_experts_implementation("batched_mm")
    assert generate_ids(model, requests, 12) == generate_individually(model, requests, 12)
    assert name in ("bloom", "falcon") or len(get_graphs(model)) == 1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", ["llama", "qwen3_moe"])
def test_16_bit_tokens_are_nearly_the_likeliest_in_a_plain_pass(name, dtype):
    """Rounding makes greedy texts drift apart, so each token is checked against the logits before it."""
    model, requests = make_model(name, dtype=dtype).cuda(), make_requests()
    if name == "qwen3_moe" and dtype == torch.float16:
        model.set_experts_implementation("batched_mm")
    gaps = []
    for request, answer in zip(requests, generate_ids(model, requests, 24), strict=True):
        ids = torch.tensor([[*request.ids, *answer]], device="cuda")
        with sk.steer(model, request.edits, request.strength) if request.edits else nullcontext():
            logits = compute_logits(model, ids)[0, len(request.ids) - 1 : -1].float()
        gaps += (logits.amax(1) - logits.gather(1, ids[0, len(request.ids) :, None])[:, 0]).tolist()
    assert get_graphs(model)
    assert torch.tensor(gaps).quantile(0.95) < 0.05


def test_one_graph_serves_vectors_of_any_layers_with_sampling_and_a_watch():
    models = make_model(), make_model().cuda()
    detector = replace(make_random_vector([2], seed=5), levels={2: (-1.0, 3.0)})
    for options in [
        {"vector": VECTOR, "strength": [1, 2]},
        {"vector": make_random_vector([0, 3], seed=3), "strength": [-1, 0], "positions": "answer"},
        {"vector": sk.Add(VECTOR, preserve_norm=True), "strength": [-1, 2], "positions": "prompt"},
        {"vector": VECTOR, "strength": [0.5, 1], "ablate": True, "temperature": 1.0, "top_p": 0.9, "seed": 0},
    ]:
        expected, actual = (
            sk.generate(
                model, TOKENIZER, ["The sea", "A storm"], watch=detector, max_new_tokens=12, **options
            )
            for model in models
        )
        assert [row.text for row in actual] == [row.text for row in expected]
        assert_close(
            [row.token_scores for row in actual], [row.token_scores for row in expected], atol=1e-4, rtol=0
        )
        assert len(get_graphs(models[1])) == 1


def test_edits_and_watches_at_every_site_are_replayed_from_one_graph():
    models = make_model(head_dim=12), make_model(head_dim=12).cuda()
    for seed in (0, 1):
        vectors = [make_random_vector([1, 2], seed, 48 if s == "heads" else 32, site=s) for s in SITES]
        edits = [sk.Ablate(vectors), sk.Add(vectors, preserve_norm=bool(seed))]
        (expected,), (actual,) = (
            sk.generate(model, TOKENIZER, "The sea", edits, watch=vectors, max_new_tokens=12)
            for model in models
        )
        assert actual.text == expected.text
        assert_close(actual.token_scores, expected.token_scores, atol=1e-4, rtol=0)
        assert len(get_graphs(models[1])) == 1


def test_refills_guidance_and_long_prompts_match_the_cpu():
    requests = [Request([256, *range(index % 9, index % 23)], EDITS, index % 3) for index in range(150)]
    requests += [Request([256, 4, 5], contrast_ids=[256, 6], guidance=2), Request([7, 8, 9] * 175, EDITS)]
    answers = []
    for model in (make_model(), make_model().cuda()):
        model.generation_config.eos_token_id = [257, *range(0, 256, 15)]
        answers.append(generate_ids(model, requests, 20, batch_size=128))
    assert answers[1] == answers[0]


@pytest.mark.parametrize("options", [{}, {"temperature": 1.0, "top_p": 0.9, "seed": 0}], ids=str)
def test_the_host_waits_once_in_eight_steps(options):
    model, wait_counts = make_model().cuda(), []
    requests = make_requests()
    generate_ids(model, requests, 9, **options)
    for step_count in (8, 40):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                generate_ids(model, requests, step_count + 1, **options)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        wait_counts.append(sum("synchronizing CUDA operation" in str(warning.message) for warning in caught))
    assert wait_counts[1] - wait_counts[0] == 4


def test_dynamic_rope_runs_eagerly_after_one_warning():
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    model, requests = make_model(rope_parameters=rope).cuda(), make_requests()
    with pytest.warns(RuntimeWarning, match="accesses the host"):
        actual = generate_ids(model, requests, 10)
    assert actual == generate_ids(model, requests, 10) == generate_individually(model, requests, 10)


def test_a_static_cache_that_transformers_compiles_is_steered_without_recompiling():
    model, ids = make_model(num_hidden_layers=3).cuda(), make_random_ids().cuda()
    options = {"attention_mask": torch.ones_like(ids), "max_new_tokens": 6, "pad_token_id": 0}
    for index, edits in enumerate([EDITS, sk.Add(make_random_vector([0], seed=4), [2, -2])]):
        with sk.steer(model, edits, positions="answer"):
            expected = model.generate(ids, **options)
            with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
                assert torch.equal(model.generate(ids, cache_implementation="static", **options), expected)
