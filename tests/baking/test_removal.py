"""A removed direction, against a hook that finds the same matrices by their names."""

import re
from contextlib import ExitStack, contextmanager

import pytest
import torch

import steer_kernels as sk
from steer_kernels.baking.text_split import build_text_split
from steer_kernels.models.structure import get_blocks
from tests.support.baking import (
    IDS,
    TOKENIZER,
    compute_kl,
    compute_logits,
    make_perturbed_model,
    make_small_vector,
    reload_model,
)
from tests.support.models import FAMILIES, VOCABULARY, compute_block_outputs

PROJECTION_PATTERN = re.compile(r"\.(o_proj|down_proj|c_proj|dense|dense_4h_to_h|out_proj|fc2|w2|experts)$")
POST_NORMS = {"o_proj": "post_attention_layernorm", "down_proj": "post_feedforward_layernorm"}
BIASED_FAMILIES = ("gpt2", "gpt_neox", "gpt_neo", "gpt_oss", "opt", "bloom")
VECTOR = make_small_vector([1])
DIRECTION = VECTOR.directions[1]


@contextmanager
def attach_reference_hooks(model, directions, fraction=1.0, embeddings=False):
    """`directions` has [K, D] for each block. `embeddings` applies the first to untied embeddings too."""

    def attach_projection(module, rows):
        basis = torch.linalg.qr(rows.T).Q
        hooks.enter_context(module.register_forward_hook(lambda _, __, y: y - fraction * y @ basis @ basis.T))

    with ExitStack() as hooks:
        if embeddings and model.get_input_embeddings().weight is not model.get_output_embeddings().weight:
            attach_projection(model.get_input_embeddings(), directions[0])
        for block, rows in zip(get_blocks(model), directions, strict=True):
            for name, module in block.named_modules(prefix="block"):
                if match := PROJECTION_PATTERN.search(name):
                    gain = 1
                    if hasattr(block, "post_feedforward_layernorm"):
                        gain = getattr(block, POST_NORMS[match[1]]).weight + (
                            "gemma" in model.config.model_type
                        )
                    attach_projection(module, rows * gain)
        yield


def assert_matches_hooks(model, directory, directions=(DIRECTION[None],) * 2, fraction=1.0):
    with attach_reference_hooks(model, directions, fraction, embeddings=(directory / "config.json").exists()):
        expected = compute_logits(model)
    assert (expected - compute_logits(model)).abs().max() > 3e-3
    torch.testing.assert_close(compute_logits(reload_model(model, directory)), expected, rtol=0, atol=1e-5)


# The capture tests' families, and others with experts, post-norms or scaled outputs.
@pytest.mark.parametrize(
    "family", [*FAMILIES, "mpt", "gpt_neo", "olmo2", "mixtral", "qwen2_moe", "gpt_oss", "granite"]
)
def test_removal_matches_reference_hooks(tmp_path, family):
    model = make_perturbed_model(family)
    merge = family in ("mamba", *BIASED_FAMILIES)  # PEFT rejects Mamba, and an adapter stores no bias
    baked = sk.bake(model, TOKENIZER, VECTOR, tmp_path / "out", ablate=True, merge=merge)
    assert baked.exact
    assert baked.share_left < 1e-3
    assert_matches_hooks(model, tmp_path / "out")


@pytest.mark.parametrize("family", ["mixtral", "gemma3", "qwen3_moe"])
def test_checkpoint_matches_reference_hooks(tmp_path, family):
    model = make_perturbed_model(family)
    sk.bake(model, TOKENIZER, VECTOR, tmp_path / "out", ablate=True, merge=True)
    assert_matches_hooks(model, tmp_path / "out")


@pytest.mark.parametrize("family", ["llama", "olmo2", "qwen2_moe"])
def test_checkpoint_removes_direction_from_residual_stream(tmp_path, family):
    model = make_perturbed_model(family)
    baked = sk.bake(model, TOKENIZER, VECTOR, tmp_path / "out", ablate=True, merge=True)
    assert (compute_block_outputs(model, IDS[0].tolist()) @ DIRECTION).abs().max() > 0.3
    assert (
        compute_block_outputs(reload_model(model, tmp_path / "out"), IDS[0].tolist()) @ DIRECTION
    ).abs().max() < 1e-5
    assert not baked.notes


def test_report_gives_distance_from_steer(tmp_path):
    model = make_perturbed_model()
    baked = sk.bake(model, TOKENIZER, VECTOR, tmp_path / "out", ablate=True, strength=0.8)
    adapted, totals = reload_model(model, tmp_path / "out"), torch.zeros(2)
    for ids, start in build_text_split(model, TOKENIZER, None, []).held_out:
        inputs = torch.tensor([ids[:-1]])
        with sk.steer(model, VECTOR, 0.8, ablate=True):
            steered = compute_logits(model, inputs)[start:]
        kls = [compute_kl(steered, compute_logits(other, inputs)[start:]) for other in (adapted, model)]
        totals += len(steered) * torch.tensor(kls)
    assert baked.steer_kl == pytest.approx(totals[0].item() / baked.tokens, rel=1e-3)
    assert baked.steer_share_left == pytest.approx((totals[0] / totals[1]).item(), rel=1e-3)
    assert baked.share_left < 1e-3 < baked.steer_share_left
    assert f"{baked.steer_share_left:.1%}" in str(baked)


def test_one_layer_vector_can_be_removed_at_all_layers(tmp_path):
    model = make_perturbed_model()
    sk.bake(model, TOKENIZER, sk.Ablate(VECTOR, layers="all"), tmp_path / "out")
    assert_matches_hooks(model, tmp_path / "out")


def test_tied_embeddings_are_unchanged_and_reported(tmp_path):
    model = make_perturbed_model(tie_word_embeddings=True)
    baked = sk.bake(model, TOKENIZER, VECTOR, tmp_path / "out", ablate=True, merge=True)
    assert "the output head shares them" in str(baked)
    assert "the output head shares them" in (tmp_path / "out" / "README.md").read_text()
    assert torch.equal(reload_model(model, tmp_path / "out").lm_head.weight, model.lm_head.weight)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_partial_removal_uses_span_of_nearest_directions(tmp_path, family):
    model, two_layer_vector = make_perturbed_model(family), make_small_vector([0, 1], seed=2)
    sk.bake(
        model,
        TOKENIZER,
        sk.Ablate([VECTOR, two_layer_vector, VECTOR], strength=0.5),
        tmp_path / "out",
        strength=1.5,
    )
    directions = [torch.stack([DIRECTION, two_layer_vector.directions[layer]]) for layer in (0, 1)]
    assert_matches_hooks(model, tmp_path / "out", directions, fraction=0.75)


@pytest.mark.parametrize("family", BIASED_FAMILIES)
def test_adapter_fits_bias_changes(tmp_path, family):
    model = make_perturbed_model(family)
    assert not sk.bake(model, TOKENIZER, VECTOR, tmp_path / "out", ablate=True).exact
    with attach_reference_hooks(model, [DIRECTION[None]] * 2):
        expected = compute_logits(model)
    assert compute_kl(expected, compute_logits(reload_model(model, tmp_path / "out"))) < 0.03 * compute_kl(
        expected, compute_logits(model)
    )


@pytest.mark.parametrize(
    ("family", "config", "reason"),
    [
        ("opt", {"do_layer_norm_before": False}, "normalises the sum"),
        ("bart", {"decoder_layers": 2, "decoder_attention_heads": 4}, "does not run on every token"),
        ("llama4_text", {"num_local_experts": 2, "intermediate_size_mlp": 64}, "nor fused experts"),
        (
            "gemma3n_text",
            {"num_kv_shared_layers": 0, "vocab_size_per_layer_input": VOCABULARY, "laurel_rank": 4},
            "several streams",
        ),
        ("mamba", {}, "PEFT rejects an adapter .* use merge=True"),
    ],
)
def test_unsupported_architecture_is_rejected(tmp_path, family, config, reason):
    with pytest.raises(sk.InputError, match=reason):
        sk.bake(make_perturbed_model(family, **config), TOKENIZER, VECTOR, tmp_path / "out", ablate=True)
    assert not list(tmp_path.iterdir())


def test_per_channel_gate_is_rejected(tmp_path):
    model = make_perturbed_model()
    model.model.layers[1].mlp.register_forward_hook(lambda _, inputs, y: y * inputs[0].sigmoid())
    with pytest.raises(sk.InputError, match=r"layers.1.mlp.down_proj is .* gated"):
        sk.bake(model, TOKENIZER, VECTOR, tmp_path / "out", ablate=True)


def test_perplexity_increase_warns(tmp_path):
    model = make_perturbed_model()
    with torch.no_grad():  # the model predicts frequent letters from this direction alone
        model.model.norm.weight.fill_(1)
        model.get_input_embeddings().weight += 10 * DIRECTION
        model.lm_head.weight.zero_()[TOKENIZER.encode(" etao", add_special_tokens=False)] = 0.8 * DIRECTION
    with pytest.warns(UserWarning, match="perplexity rises"):
        baked = sk.bake(model, TOKENIZER, VECTOR, tmp_path / "out", ablate=True, merge=True)
    assert baked.perplexity == pytest.approx(VOCABULARY, rel=1e-3)


def test_shared_matrix_is_rejected(tmp_path):
    model = make_perturbed_model()
    model.model.layers[1].mlp.down_proj.weight = model.model.layers[0].mlp.down_proj.weight
    with pytest.raises(sk.InputError, match="several blocks share"):
        sk.bake(model, TOKENIZER, VECTOR, tmp_path / "out", ablate=True)
