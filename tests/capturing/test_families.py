"""Capture equals single runs on every model family, with prefix trees only where they are exact."""

import pytest
import torch

import steer_kernels as sk
from tests.support.capturing import assert_rows_match, capture_individually, is_tree, record_passes
from tests.support.models import FAMILIES, PAIRS, VOCABULARY, make_tiny_model, make_tiny_tokenizer

TOKENIZER = make_tiny_tokenizer()
FOUR_PAIRS = PAIRS[:4]
DTYPES = [torch.float32, torch.bfloat16]


def check_capture_uses_trees(model, pairs=FOUR_PAIRS, oracle=None):
    """Assert that capture equals single runs, and return whether its last pass was a prefix tree."""
    with record_passes(model) as passes:
        activations = sk.capture(model, TOKENIZER, pairs)
    expected = capture_individually(oracle or model, TOKENIZER, pairs)
    assert activations.positive.dtype == expected.dtype
    assert_rows_match(activations, expected, 1e-4 if model.dtype == torch.float32 else 4e-2)
    return is_tree(passes[-1])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_equals_single_runs(family, dtype):
    assert check_capture_uses_trees(make_tiny_model(family, dtype)) == (
        family not in ("bloom", "lfm2", "mamba")
    )


def test_eager_attention_is_masked():
    model = make_tiny_model("gpt2")
    model.set_attn_implementation("eager")
    assert check_capture_uses_trees(model)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("falcon", {"alibi": True}),
        ("mpt", {}),
        ("lfm2", {"initializer_range": 0.02}),  # wrong by less than bf16 rounds
        ("mistral", {"sliding_window": 8}),
        ("gemma3_text", {"sliding_window": 8}),
        ("gemma3_text", {"use_bidirectional_attention": True}),
    ],
)
def test_no_trees_where_they_are_wrong(family, config, dtype):
    assert not check_capture_uses_trees(make_tiny_model(family, dtype, **config))


def test_a_deep_hybrid_block_invalidates_a_shallow_check():
    model = make_tiny_model("lfm2")
    with record_passes(model) as passes:
        sk.capture(model, TOKENIZER, FOUR_PAIRS, layers=0)
    assert is_tree(passes[-1])
    assert not check_capture_uses_trees(model)


def test_only_texts_past_the_window_leave_the_trees():
    model, long = make_tiny_model("mistral", sliding_window=32), ("x" * 40 + "a", "x" * 40 + "b")
    with record_passes(model) as passes:
        activations = sk.capture(model, TOKENIZER, [*FOUR_PAIRS, long])
    assert [is_tree(inputs) for inputs in passes[-2:]] == [True, False]
    assert passes[-1]["input_ids"].shape == (2, 42)
    assert_rows_match(activations, capture_individually(model, TOKENIZER, [*FOUR_PAIRS, long]))


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("mistral", {"sliding_window": 40}),  # in the mask, which a tree's redevice_map
        ("gpt_neo", {"window_size": 40, "attention_types": [[["global", "local"], 2]]}),  # in the block
    ],
)
def test_a_window_under_an_unknown_name_is_found(monkeypatch, family, config):
    monkeypatch.setattr("steer_kernels.batching.planning._WINDOW_ATTRIBUTES", ())
    model = make_tiny_model(family, **config)
    assert check_capture_uses_trees(model, FOUR_PAIRS[:1])
    assert not check_capture_uses_trees(
        model, [("the stem is long " * 3 + a, "the stem is long " * 3 + b) for a, b in FOUR_PAIRS]
    )


@pytest.mark.parametrize("dtype", DTYPES)
def test_attention_that_ignores_the_mask(dtype):
    from transformers import AttentionInterface
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    def attend_causally(module, query, key, value, attention_mask, **kwargs):
        return sdpa_attention_forward(module, query, key, value, None, **kwargs)

    AttentionInterface.register("always_causal", attend_causally)
    model = make_tiny_model(dtype=dtype, num_hidden_layers=1, initializer_range=0.02)
    assert check_capture_uses_trees(model)
    model.set_attn_implementation("always_causal")
    assert not check_capture_uses_trees(model)


def test_a_long_row_does_not_change_its_neighbours_under_longrope():
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [8.0] * 4}
    model = make_tiny_model("phi3", original_max_position_embeddings=24, rope_parameters=rope)
    pairs = [*FOUR_PAIRS, ("a" * 25, "b" * 23)]
    expected = capture_individually(model, TOKENIZER, pairs)
    for share_prefixes in (True, False):
        assert_rows_match(sk.capture(model, TOKENIZER, pairs, share_prefixes=share_prefixes), expected)


def test_offloaded_weights(tmp_path):
    from transformers import AutoModelForCausalLM

    reference = make_tiny_model()
    reference.save_pretrained(tmp_path / "model")
    device_map = {"model.embed_tokens": "disk", "model.layers": "disk", "model.norm": "cpu"}
    model = AutoModelForCausalLM.from_pretrained(
        tmp_path / "model",
        device_map=device_map | {"model.rotary_emb": "cpu", "lm_head": "cpu"},
        offload_folder=tmp_path / "offload",
    )
    assert check_capture_uses_trees(model, oracle=reference)
    vector = sk.train(model, TOKENIZER, FOUR_PAIRS, layers=1)
    assert all(weight.is_meta for weight in model.model.layers.parameters())
    assert vector.model.fingerprint == sk.capture(reference, TOKENIZER, FOUR_PAIRS).model.fingerprint


def test_peft_adapters_are_applied():
    from peft import LoraConfig, get_peft_model

    base = sk.capture(make_tiny_model(), TOKENIZER, FOUR_PAIRS)
    adapter = LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model = get_peft_model(make_tiny_model(), adapter).eval()
    assert check_capture_uses_trees(model)
    adapted = sk.capture(model, TOKENIZER, FOUR_PAIRS)
    assert not torch.allclose(adapted.positive, base.positive, atol=1e-2)
    assert adapted.model.matches(base.model)


@pytest.mark.filterwarnings("ignore:Position ids")
def test_virtual_tokens_are_rejected_not_misread():
    from peft import PromptTuningConfig, get_peft_model

    model = get_peft_model(make_tiny_model(), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))
    with pytest.raises(sk.InputError, match="adds tokens of its own"):
        sk.capture(model, TOKENIZER, FOUR_PAIRS)


def test_a_compiled_model_that_has_already_run():
    model = make_tiny_model(num_hidden_layers=2)
    expected = capture_individually(model, TOKENIZER, FOUR_PAIRS)
    compiled = torch.compile(model, backend="eager")
    with record_passes(model) as passes:
        sk.capture(model, TOKENIZER, FOUR_PAIRS)
    with torch.no_grad():
        compiled(**passes[-1])
    assert_rows_match(sk.capture(compiled, TOKENIZER, FOUR_PAIRS), expected)


def test_a_model_without_a_head():
    model = make_tiny_model()
    assert_rows_match(
        sk.capture(model.model, TOKENIZER, FOUR_PAIRS), capture_individually(model, TOKENIZER, FOUR_PAIRS)
    )


@pytest.mark.parametrize(("family", "kind"), [("bert", "an encoder;"), ("t5", "an encoder-decoder;")])
def test_other_architectures_are_rejected(family, kind):
    from transformers import AutoConfig, AutoModel

    sizes = {"vocab_size": VOCABULARY, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    with pytest.raises(sk.InputError, match=f"{family} is {kind}"):
        sk.capture(AutoModel.from_config(AutoConfig.for_model(family, **sizes)), TOKENIZER, FOUR_PAIRS)


def test_the_decoder_half_of_an_encoder_decoder_runs():
    check_capture_uses_trees(
        make_tiny_model("bart", decoder_layers=2, decoder_attention_heads=4, decoder_ffn_dim=16)
    )


def test_several_residual_streams_are_rejected():
    model = make_tiny_model()
    model.config.hc_mult = 4
    with pytest.raises(sk.InputError, match="several residual streams"):
        sk.capture(model, TOKENIZER, FOUR_PAIRS)


def test_stacked_streams_give_the_active_one():
    sizes = {"hidden_size_per_layer_input": 4, "vocab_size_per_layer_input": VOCABULARY, "laurel_rank": 4}
    model = make_tiny_model("gemma3n_text", num_kv_shared_layers=0, **sizes)
    with torch.no_grad():
        streams = model(
            **TOKENIZER(FOUR_PAIRS[0][0], return_tensors="pt"), output_hidden_states=True
        ).hidden_states
    activations = sk.capture(model, TOKENIZER, FOUR_PAIRS)
    torch.testing.assert_close(activations.positive[0, 0], streams[1][0, 0, -1], atol=1e-4, rtol=1e-4)


def make_cross_attention_model():
    """A Mllama text model, whose block 2 runs only when there is an image."""
    from transformers import MllamaForCausalLM, MllamaTextConfig

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    tokens = {"vocab_size": VOCABULARY, "bos_token_id": 256, "eos_token_id": 257, "pad_token_id": 0}
    config = MllamaTextConfig(
        num_hidden_layers=5, cross_attention_layers=[2], initializer_range=0.1, **sizes, **tokens
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return MllamaForCausalLM(config).eval()


def test_blocks_that_text_never_reaches_are_left_out_by_default():
    model = make_cross_attention_model()
    assert check_capture_uses_trees(model)
    for layers, expected in [
        ("all", (0, 1, 3, 4)),
        ("1..4", (1, 3)),
        (range(2, 5), (3, 4)),
        ("0,2..4", (0, 3)),
    ]:
        assert sk.capture_prompts(model, TOKENIZER, ["The sea"], layers).layers == expected
    vector = sk.train(model, TOKENIZER, PAIRS)
    assert vector.layers == (0, 1, 3, 4)
    baseline, steered = sk.generate(model, TOKENIZER, "The sea", vector, [0, 20], max_new_tokens=4)
    assert baseline.text != steered.text


@pytest.mark.parametrize("layers", [2, -3, [1, 2], "2..3", "0..4,2"])
def test_a_block_that_text_never_reaches_cannot_be_named(layers):
    with pytest.raises(sk.InputError, match="does not call the block of layer 2 for text"):
        sk.capture(make_cross_attention_model(), TOKENIZER, FOUR_PAIRS, layers)
