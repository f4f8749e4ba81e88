"""Tiled attention gives the results and gradients of one call with the whole mask."""

from contextlib import nullcontext

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, LlamaConfig

from steer_kernels.batching.prefix_tree import TreeBatch, build_tree
from steer_kernels.batching.sparse_attention import SparseAttention

SEQUENCES = [[1] * 9 + [branch] * (11 + 7 * branch % 40) for branch in range(2, 20)]


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "vocab_size": 20}
    config = LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2, initializer_range=0.5)
    return AutoModelForCausalLM.from_config(config, dtype=torch.float64)


def build_inputs(model, *rows):
    return TreeBatch(SEQUENCES, [build_tree(SEQUENCES, row) for row in rows]).build_inputs(model)


def count_attention_calls(profile):
    return sum(event.name == "aten::scaled_dot_product_attention" for event in profile.events())


@pytest.mark.parametrize("rows", [[range(18)], [range(17), range(2, 18)]], ids=["one tree", "two trees"])
def test_model_gives_the_same_logits_and_gradient_in_tiles(model, rows):
    inputs, results, call_counts = build_inputs(model, *rows), [], []
    for context in (nullcontext(), SparseAttention()):
        with torch.profiler.profile() as profile, context:
            logits = model(**inputs).logits
        results.append([logits, *torch.autograd.grad(logits.sin().sum(), model.model.embed_tokens.weight)])
        call_counts.append(count_attention_calls(profile))
    assert call_counts == [2, 2 * len(inputs["input_ids"][0].split(64))]
    assert_close(*results, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("kind", ["dense", "boolean", "padding", "query without keys", "none"])
def test_other_masks_give_the_same_bits(model, kind):
    tree = build_inputs(model, range(18))["attention_mask"]
    mask = {
        "dense": torch.zeros_like(tree),
        "boolean": tree == 0,
        "padding": tree[:, :, -1:],
        "query without keys": tree.index_fill(2, torch.tensor(70), tree.min().item()),
        "none": None,
    }[kind]
    tensors = torch.randn(3, 1, 2, tree.shape[-1], 8, dtype=torch.float64)
    with SparseAttention():
        actual = scaled_dot_product_attention(*tensors, attn_mask=mask)
    assert torch.equal(actual, scaled_dot_product_attention(*tensors, attn_mask=mask))
