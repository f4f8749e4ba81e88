"""`generate` with positions, sites, `preserve_norm`, `Transform` and watches, against plain torch hooks."""

import pytest
import torch
from torch.nn.functional import normalize

import steer_kernels as sk
from bench import capture_models
from bench.measure import CUDA, record_benchmark
from tests.support.plain_hooks import hook_site
from tests.support.steering import make_random_vector

LAYERS = range(12, 16)
# Prompts and new tokens.
SIZES = {"small": (1, 64), "large": (64, 64)} if CUDA else {"small": (1, 4), "large": (8, 8)}
PEER = "model.generate with plain hooks"
CASES = ["prompt positions", "a mask", "attention heads", "preserve_norm", "Transform", "4 watched vectors"]


@pytest.fixture(scope="module")
def model_and_tokenizer():
    model, tokenizer = capture_models.load_benchmark_model("smollm2")
    sk.generate(model, tokenizer, "Hello", max_new_tokens=1)  # runs the decode loop's trial
    return model, tokenizer


def build_case(name, model, token_count):
    """Return the keywords of `generate`, and the site and function of the equivalent hook."""
    site = "heads" if name == "attention heads" else "residual"
    vector = make_random_vector(LAYERS, width=model.config.hidden_size, scale=0.2, site=site)
    offsets = {layer: offset.to(model.device) for layer, offset in vector.offsets.items()}
    mask = torch.arange(token_count, device=model.device) % 2 == 1

    def add(hidden, layer):
        return hidden + offsets[layer]

    def add_with_same_norm(hidden, layer):
        return normalize(add(hidden, layer), dim=-1) * hidden.norm(dim=-1, keepdim=True)

    def add_at_mask(hidden, layer):
        return hidden + mask[:, None] * offsets[layer] if hidden.shape[1] > 1 else hidden

    def add_and_score(hidden, layer):
        hidden = add(hidden, layer)
        scores.append(hidden[:, -1] @ offsets[layer])
        return hidden

    scores = []
    keywords, function = {
        "prompt positions": ({"positions": "prompt"}, lambda h, k: add(h, k) if h.shape[1] > 1 else h),
        "a mask": ({"positions": mask}, add_at_mask),
        "attention heads": ({}, add),
        "preserve_norm": ({"vector": sk.Add(vector, preserve_norm=True)}, add_with_same_norm),
        "Transform": ({"vector": sk.Transform(add, LAYERS)}, add),
        "4 watched vectors": ({"watch": [vector.select(layer) for layer in LAYERS]}, add_and_score),
    }[name]
    return {"vector": vector} | keywords, site, lambda hidden, layer: function(hidden, layer).to(hidden.dtype)


@pytest.mark.parametrize("contender", ["steer_kernels", PEER])
@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("name", CASES)
def test_generate(benchmark, model_and_tokenizer, name, size, contender):
    (model, tokenizer), (prompt_count, new_tokens) = model_and_tokenizer, SIZES[size]
    prompts = [
        f"{chr(48 + index)} reasons to walk are, first," for index in range(prompt_count)
    ]  # of one length
    inputs = tokenizer(prompts, return_tensors="pt").to(model.device)
    keywords, site, function = build_case(name, model, inputs.input_ids.shape[1])

    def run_ours():
        return sk.generate(model, tokenizer, prompts, chat=False, max_new_tokens=new_tokens, **keywords)

    def run_peer():
        with hook_site(model, site, LAYERS, function):
            output = model.generate(**inputs, max_new_tokens=new_tokens, do_sample=False)
        return tokenizer.batch_decode(output[:, inputs.input_ids.shape[1] :], skip_special_tokens=True)

    if contender == PEER and size == "small" and not CUDA:  # in 16 bits the texts can diverge
        assert [row.text for row in run_ours()] == run_peer()
    work = run_peer if contender == PEER else run_ours
    group = f"generate {prompt_count} × {new_tokens} tokens with {name}, smollm2"
    record_benchmark(benchmark, work, group, contender, rounds=3 if CUDA else 1)
