"""The names and layouts that serving engines require of a PEFT adapter."""

import json

import pytest
import torch
from safetensors.torch import load_file

import steer_kernels as sk
from steer_kernels.models.loading import load_model
from tests.support.baking import (
    TOKENIZER,
    compute_logits,
    make_perturbed_model,
    make_small_vector,
    reload_model,
)

VECTORS = [make_small_vector(), make_small_vector(seed=1)]


def load_factor_shapes(directory):
    tensors = load_file(directory / "adapter_model.safetensors")
    return {name.removeprefix("base_model.model."): tuple(tensor.shape) for name, tensor in tensors.items()}


@pytest.mark.parametrize(
    ("family", "parent", "projections"),
    [
        ("qwen3_moe", "mlp", ["gate_proj", "up_proj", "down_proj"]),
        ("olmoe", "mlp", ["gate_proj", "up_proj", "down_proj"]),
        ("mixtral", "block_sparse_moe", ["w1", "w3", "w2"]),
    ],
)
def test_every_expert_has_factors_for_all_projections(tmp_path, family, parent, projections):
    sk.bake(make_perturbed_model(family), TOKENIZER, VECTORS, tmp_path / "out")
    assert load_factor_shapes(tmp_path / "out").keys() == {
        f"model.layers.{layer}.{parent}.experts.{expert}.{projection}.lora_{part}.weight"
        for layer in (0, 1)
        for expert in range(4)
        for projection in projections
        for part in "AB"
    }


def test_fused_experts_have_factors_for_both_parameters(tmp_path):
    sk.bake(make_perturbed_model("gpt_oss"), TOKENIZER, VECTORS, tmp_path / "out")
    shapes = load_factor_shapes(tmp_path / "out")
    names = ["lora_A", "lora_B", "base_layer.lora_A", "base_layer.lora_B"]
    actual = [shapes[f"model.layers.1.mlp.experts.{name}.weight"] for name in names]
    assert actual == [(4, 64), (32, 4), (4, 32), (128, 4)]


@pytest.mark.parametrize("family", ["llama", "gpt2", "gpt_oss"])
def test_removal_has_no_bias_or_embedding_factors(tmp_path, family):
    baked = sk.bake(make_perturbed_model(family), TOKENIZER, VECTORS, tmp_path / "out", ablate=True)
    assert all(
        name.endswith(("lora_A.weight", "lora_B.weight")) for name in load_factor_shapes(tmp_path / "out")
    )
    assert not json.loads((tmp_path / "out" / "adapter_config.json").read_text())["lora_bias"]
    assert "embeddings are unchanged" in baked.notes[0]


@pytest.mark.filterwarnings("ignore:Found unexpected adapter keys")  # those of the other class
@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
def test_adapter_of_text_model_fits_declared_multimodal_class(tmp_path, family):
    declared = make_perturbed_model(family)
    declared.save_pretrained(tmp_path / "source")
    model = load_model(tmp_path / "source", device="cpu")
    sk.bake(model, TOKENIZER, VECTORS, tmp_path / "out", ablate=True)
    assert "model.language_model.layers.1.self_attn.o_proj.lora_A.weight" in load_factor_shapes(
        tmp_path / "out"
    )
    expected = compute_logits(reload_model(model, tmp_path / "out"))
    assert (expected - compute_logits(model)).abs().max() > 3e-3
    for adapted in reload_model(declared, tmp_path / "out"), load_model(tmp_path / "out", device="cpu"):
        torch.testing.assert_close(compute_logits(adapted), expected, rtol=0, atol=1e-5)
