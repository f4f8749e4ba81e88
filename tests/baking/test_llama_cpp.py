"""Adapters and merged checkpoints in llama.cpp's loader, and behind its OpenAI-compatible server."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import steer_kernels as sk
from tests.support.baking import (
    TOKENIZER,
    compute_kl,
    compute_logits,
    make_perturbed_model,
    make_small_vector,
    reload_model,
)
from tests.support.llama_cpp import convert_to_gguf, needs_llama_cpp, run_llama_cpp, run_llama_server

pytestmark = needs_llama_cpp

TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"


@pytest.mark.parametrize("family", ["qwen2", "qwen3_moe", "mistral3", "ministral3"])
@pytest.mark.parametrize("ablate", [False, True])
def test_gguf_adapter_matches_transformers(tmp_path, family, ablate):
    model, vectors = make_perturbed_model(family), [make_small_vector(), make_small_vector([1], seed=1)]
    convert_to_gguf(model, tmp_path / "model.gguf")
    sk.bake(model, TOKENIZER, vectors, tmp_path / "adapter.gguf", ablate=ablate)
    sk.bake(model, TOKENIZER, vectors, tmp_path / "merged", ablate=ablate, merge=True)
    ids, actual = run_llama_cpp(tmp_path, "--lora", "adapter.gguf")
    assert (actual - compute_logits(model, ids)[-1]).abs().max() > 0.05
    torch.testing.assert_close(
        actual, compute_logits(reload_model(model, tmp_path / "merged"), ids)[-1], rtol=0, atol=1e-5
    )


@pytest.mark.parametrize("family", ["qwen2", "llama", "smollm3"])
def test_merged_checkpoint_loads_and_steers(tmp_path, family):
    model, vector = make_perturbed_model(family), make_small_vector()
    sk.bake(model, TOKENIZER, vector, tmp_path / "merged", merge=True)
    convert_to_gguf(reload_model(model, tmp_path / "merged"), tmp_path / "model.gguf")
    ids, actual = run_llama_cpp(tmp_path)
    with sk.steer(model, vector):
        expected = compute_logits(model, ids)[-1]
    assert compute_kl(expected, actual) < 0.1 * compute_kl(expected, compute_logits(model, ids)[-1])


def test_server_applies_each_requests_scales(tmp_path):
    model, vectors = make_perturbed_model("qwen2"), [make_small_vector(), make_small_vector(seed=1)]
    convert_to_gguf(model, tmp_path / "model.gguf")
    for name, vector in zip("ab", vectors, strict=True):
        sk.bake(model, TOKENIZER, vector, tmp_path / f"{name}.gguf")
    (tmp_path / "chat.jinja").write_text(TEMPLATE)
    # Sequentially, then concurrently, on one prompt: no cache or batch may leak a scale between requests.
    request_scales = [(1, 0), (0, 0), (2, 0), (-1, 0), (0, 1), (1, 1), (0, 0)]

    def request_logprobs(scales):
        body = {
            "messages": [{"role": "user", "content": "the calm sea"}],
            "lora": [{"id": number, "scale": scale} for number, scale in enumerate(scales)],
            "logit_bias": {str(4 + ord("a")): 100},  # a random model may pick a partial UTF-8 character
            "max_tokens": 1,
            "logprobs": True,
            "top_logprobs": model.config.vocab_size,
        }
        (token,) = post("/v1/chat/completions", body)["choices"][0]["logprobs"]["content"]
        return torch.tensor([row["logprob"] for row in sorted(token["top_logprobs"], key=lambda r: r["id"])])

    with run_llama_server(tmp_path, "--lora", "a.gguf,b.gguf", "--chat-template-file", "chat.jinja") as post:
        ids = torch.tensor([post("/tokenize", {"content": "the calm sea", "add_special": True})["tokens"]])
        with ThreadPoolExecutor(len(request_scales)) as pool:
            answers = [*map(request_logprobs, request_scales), *pool.map(request_logprobs, request_scales)]
    baseline = compute_logits(model, ids)[-1].log_softmax(-1)
    for scales, answer in zip(request_scales * 2, answers, strict=True):
        with sk.steer(model, [sk.Add(vector, scale) for vector, scale in zip(vectors, scales, strict=True)]):
            hooked = compute_logits(model, ids)[-1]
        if any(scales):
            assert compute_kl(hooked, answer) < 0.1 * compute_kl(hooked, baseline), scales
        else:
            torch.testing.assert_close(answer, baseline, rtol=0, atol=1e-5)
