"""Sites on every family, against plain torch hooks on modules that are named by hand."""

from contextlib import ExitStack
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

import steer_kernels as sk
from steer_kernels.capturing import corpus
from steer_kernels.models.hooks import Hooks
from steer_kernels.models.structure import get_blocks
from tests.support.capturing import record_passes
from tests.support.models import PAIRS, WIDTH, make_tiny_model, make_tiny_tokenizer

TOKENIZER = make_tiny_tokenizer()
SITES = ("attention", "mlp", "heads")
PROMPTS = ["The sea is calm.", "The sea", "Why? "]
LLAMA = ("self_attn", "mlp", "self_attn.o_proj")
NEOX = ("attention", "mlp", "attention.dense")
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1}
LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 4, "v_head_dim": 6}
# By family: the path of each of SITES in a block, and any settings.
FAMILIES = {
    "llama": (LLAMA, {"head_dim": 12}),  # the heads are wider than the residual stream
    "qwen3_moe": (LLAMA, {}),
    "gemma2": (LLAMA, {}),
    "gemma3": (LLAMA, {}),
    "phi3": (LLAMA, {}),
    "deepseek_v3": (LLAMA, LATENT | {"first_k_dense_replace": 4, "num_key_value_heads": 4}),
    "llama4_text": (
        ("self_attn", "feed_forward", "self_attn.o_proj"),
        EXPERTS | {"intermediate_size_mlp": 8},
    ),
    "gpt2": (("attn", "mlp", "attn.c_proj"), {}),
    "gpt_neo": (
        ("attn.attention", "mlp", "attn.attention.out_proj"),
        {"attention_types": [[["global", "local"], 2]]},
    ),
    "gpt_neox": (NEOX, {}),
    "opt": (("self_attn", "fc2", "self_attn.out_proj"), {}),
    "bloom": (("self_attention.dense", "mlp.dense_4h_to_h", "self_attention.dense"), {}),
    "mpt": (("attn", "ffn.down_proj", "attn.out_proj"), {}),
    "falcon": (("self_attention", "mlp", "self_attention.dense"), {}),
    "lfm2": (("self_attn", "feed_forward", "self_attn.out_proj"), {}),
}


def run_with_torch_hooks(model, ids, path, site, layers, offset=0):
    """Add `offset` at the site. Return the logits, and the states [L, B * T, W] before the addition."""
    states = []

    def edit_state(value):
        state = value if isinstance(value, torch.Tensor) else value[0]
        states.append(state.flatten(0, -2).clone())
        return state + offset if state is value else (state + offset, *value[1:])

    with ExitStack() as stack, torch.no_grad():
        for module in (get_blocks(model)[layer].get_submodule(path) for layer in layers):
            if site == "heads":
                stack.enter_context(module.register_forward_pre_hook(lambda _, args: edit_state(args)))
            else:
                stack.enter_context(module.register_forward_hook(lambda _, __, output: edit_state(output)))
        return model(torch.tensor(ids), use_cache=False).logits, torch.stack(states)


@pytest.mark.parametrize("family", FAMILIES)
def test_reading_and_editing_equal_torch_hooks(family):
    paths, config = FAMILIES[family]
    model, ids, layers = make_tiny_model(family, **config), [[5, 6, 7], [8, 9, 10]], [0, 2]
    for site, path in zip(SITES, paths, strict=True):
        tokens = sk.capture_tokens(model, TOKENIZER, PROMPTS, layers, site=site)
        for rows, prompt in zip(tokens.rows, PROMPTS, strict=True):
            _, expected = run_with_torch_hooks(model, [TOKENIZER(prompt).input_ids], path, site, layers)
            assert_close(rows, expected, atol=1e-4, rtol=1e-4)

        offset = torch.linspace(-1, 1, tokens.states.shape[2])
        with Hooks(model) as hooks, torch.no_grad():
            for layer in layers:
                hooks.add_hidden_hook(layer, lambda _, x, o=offset: x + o.expand(2, 3, -1), site=site)
            logits = model(torch.tensor(ids), use_cache=False).logits
        assert_close(logits, run_with_torch_hooks(model, ids, path, site, layers, offset)[0])
    activations = sk.capture(model, TOKENIZER, PAIRS[:1], layers, site="heads")
    assert activations.positive.shape[2] == 4 * activations.head_width


@pytest.mark.parametrize("family", ["llama", "gpt_neox", "opt", "bloom", "mpt", "falcon"])
def test_attention_and_mlp_sum_to_the_update_of_the_residual_stream(family):
    model = make_tiny_model(family)
    residual, attention, mlp = (
        sk.capture_prompts(model, TOKENIZER, PROMPTS, site=site).rows for site in ("residual", *SITES[:2])
    )
    assert_close(residual.diff(dim=0), (attention + mlp)[1:], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("site", SITES)
def test_training_records_the_site_and_uses_its_states(tmp_path, site):
    model, path = make_tiny_model(head_dim=12), LLAMA[SITES.index(site)]
    positive, negative = (
        torch.stack([run_with_torch_hooks(model, [ids], path, site, [2])[1][0, -1] for ids in side])
        for side in (TOKENIZER(list(texts)).input_ids for texts in zip(*PAIRS, strict=True))
    )
    sk.capture(model, TOKENIZER, PAIRS, site=site).save(tmp_path / "a.safetensors")
    for vector in (
        sk.train(model, TOKENIZER, PAIRS, layers=2, site=site),
        sk.train(tmp_path / "a.safetensors", layers=2),
        sk.optimize(model, TOKENIZER, PAIRS, layers=2, site=site, methods=["caa"]).vector,
    ):
        assert vector.site == site
        assert_close(vector.offsets[2], (positive - negative).mean(0), atol=1e-4, rtol=1e-4)
    with pytest.raises(sk.InputError, match=f"captured at site='{site}', not at site='residual'"):
        sk.train(tmp_path / "a.safetensors", site="residual")


def test_running_sums_use_the_site(monkeypatch):
    model = make_tiny_model(head_dim=12)
    expected = sk.train(model, TOKENIZER, PAIRS, site="heads")
    monkeypatch.setattr("steer_kernels.probing.source._is_too_large", lambda _: True)
    streamed = sk.train(model, TOKENIZER, PAIRS, site="heads")
    assert (streamed.site, streamed.options) == ("heads", {"accuracy_sample": 16})
    assert_close(streamed.offsets, expected.offsets, atol=1e-5, rtol=1e-4)
    assert_close(streamed.token_levels, expected.token_levels, atol=1e-4, rtol=1e-4)


def test_a_hybrid_has_attention_in_some_layers():
    model = make_tiny_model("lfm2")
    assert sk.capture(model, TOKENIZER, PAIRS[:1], site="heads").layers == (0, 2)
    assert sk.capture(model, TOKENIZER, PAIRS[:1], "1..4", site="attention").layers == (2,)
    for layers in (1, [0, 1], "1..2"):
        with pytest.raises(sk.InputError, match="layer 1 has no site 'heads'; choose `layers` among 0,2"):
            sk.capture(model, TOKENIZER, PAIRS[:1], layers, site="heads")


def test_blocks_of_a_single_mixer_have_one_site_each():
    model = make_tiny_model("nemotron_h", layers_block_type=["attention", "mlp"] * 2)
    for site, layers in {"attention": (0, 2), "mlp": (1, 3)}.items():
        activations = sk.capture_tokens(model, TOKENIZER, PROMPTS[:1], site=site)
        _, expected = run_with_torch_hooks(model, activations.token_ids, "mixer", site, layers)
        assert activations.layers == layers
        assert_close(activations.states, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("site", SITES)
def test_a_model_without_the_site_is_rejected(site):
    with pytest.raises(sk.InputError, match=f"cannot find site='{site}' in the blocks of mamba"):
        sk.train(make_tiny_model("mamba"), TOKENIZER, PAIRS, site=site)


def test_heads_of_several_widths_are_rejected():
    model = make_tiny_model()
    model.model.layers[3] = make_tiny_model(head_dim=16).model.layers[3]
    with pytest.raises(sk.InputError, match=r"widths 32 in 0\.\.3 and 64 in 3; choose `layers`"):
        sk.capture(model, TOKENIZER, PAIRS, site="heads")


def test_heads_are_read_before_a_peft_adapter():
    from peft import LoraConfig, get_peft_model

    expected = sk.capture(make_tiny_model(), TOKENIZER, PAIRS, site="heads").positive
    model = get_peft_model(make_tiny_model(), LoraConfig(target_modules=["o_proj"], init_lora_weights=False))
    actual = sk.capture(model, TOKENIZER, PAIRS, site="heads").positive
    assert_close(actual[0], expected[0])
    assert not torch.allclose(actual[1], expected[1], atol=1e-3)


def test_consumers_of_the_residual_stream_reject_other_sites(tmp_path):
    model = make_tiny_model()
    vector = sk.SteeringVector.from_offsets({1: torch.ones(WIDTH)}, site="mlp")
    residual, geometry = replace(vector, site="residual"), sk.CausalGeometry.from_model(model, TOKENIZER)
    assert (-vector / 2 + vector).select(1).site == "mlp"
    for call in (
        lambda: vector + residual,
        lambda: vector.save(tmp_path / "v.gguf"),
        lambda: vector.save(tmp_path / "v.json"),
        lambda: sk.bake(model, TOKENIZER, vector, tmp_path / "adapter"),
        lambda: sk.bake(model, TOKENIZER, sk.Ablate(vector), tmp_path / "adapter"),
        lambda: sk.compare(geometry, {"a": residual, "b": vector}),
        lambda: geometry.project_out(residual, vector),
    ):
        with pytest.raises(sk.InputError, match=r"site.*mlp"):
            call()
    assert not list(tmp_path.iterdir())
    with pytest.raises(sk.InputError, match="site must be one of"):
        replace(vector, site="attn")


def test_tokens_of_a_chat_and_of_a_one_token_prompt():
    model, tokenizer = make_tiny_model(), make_tiny_tokenizer(chat=True, bos=False)
    activations = sk.capture_tokens(model, tokenizer, ["a", [{"role": "user", "content": "é"}], "a"])
    assert "".join(activations.tokens[1]) == "<s><turn>user\né</turn>\n<turn>assistant\n"
    for rows, ids in zip(activations.select("1..3").rows, activations.token_ids, strict=True):
        assert_close(
            rows, run_with_torch_hooks(model, [ids], "", "residual", [1, 2])[1], atol=1e-4, rtol=1e-4
        )


def test_tokens_that_do_not_fit_are_rejected_before_any_pass(monkeypatch):
    model, size = make_tiny_model(), 4 * (17 + 8 + 6) * WIDTH * 4
    monkeypatch.setattr(corpus, "get_free_bytes", lambda _: size)
    assert sk.capture_tokens(model, TOKENIZER, PROMPTS).states.nbytes == size
    monkeypatch.setattr(corpus, "get_free_bytes", lambda _: size - 1)
    with record_passes(model) as passes, pytest.raises(sk.InputError, match=f"31 tokens need {size:,} bytes"):
        sk.capture_tokens(model, TOKENIZER, PROMPTS)
    assert not passes
