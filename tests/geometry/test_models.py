"""The geometry of whole models: heads, final norms, reuse and concepts."""

import gc
import weakref

import pytest
import torch
from torch.testing import assert_close

import steer_kernels as sk
from steer_kernels.models import structure
from tests.support.geometry import WORDS, make_word_pairs, make_word_tokenizer, sample_normal
from tests.support.models import FAMILIES, WIDTH, make_tiny_model

TOKENIZER = make_word_tokenizer()
TOKENS = torch.tensor([[5, 9, 30]])
PROJECTED = {"word_embed_proj_dim": 16}
CONFIGS = [
    *((family, {}) for family in FAMILIES),
    ("opt", PROJECTED),
    ("opt", PROJECTED | {"do_layer_norm_before": False}),  # no final norm, as in OPT-350m
    ("gpt2", {"hidden_size": 33, "num_attention_heads": 3}),
    ("olmo", {}),  # a norm without weights
]


def build_geometry(model):
    return sk.CausalGeometry.from_model(model, TOKENIZER)


def compute_covariance(weight):
    return torch.cov(weight[: len(WORDS)].double().T, correction=0)


def randomize_final_norm(model):
    if (norm := structure.get_final_norm(model)) is not None:
        for seed, weight in enumerate(norm.parameters()):
            weight.data.copy_(sample_normal(len(weight), seed=seed))
    return model


@torch.no_grad()
def compute_logits(model, hidden):
    """Return the head's output when the last block outputs the rows of `hidden`."""
    outputs = []
    replacement_hook = structure.get_blocks(model)[-1].register_forward_hook(
        lambda module, args, output: structure.replace_hidden_states(output, hidden[None].float())
    )
    with (
        replacement_hook,
        model.get_output_embeddings().register_forward_hook(lambda *call: outputs.append(call[2][0])),
    ):
        model(torch.ones(1, len(hidden), dtype=torch.long), use_cache=False)
    return outputs[0][:, : len(WORDS)]


@pytest.mark.parametrize(("family", "config"), CONFIGS)
def test_a_residual_cosine_is_the_correlation_of_the_logits_that_it_causes(family, config):
    model = randomize_final_norm(make_tiny_model(family, **config))
    geometry = build_geometry(model)
    assert_close(geometry.covariance, compute_covariance(model.get_output_embeddings().weight))
    rows = sample_normal(4, structure.get_hidden_size(model)) + 0.5
    effects = compute_logits(model, rows) - compute_logits(model, 0 * rows)
    assert_close(geometry.similarity(rows, space="residual"), effects.double().corrcoef(), rtol=0, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_gain_is_folded_in_exactly_and_never_inverted(dtype):
    model = randomize_final_norm(make_tiny_model("gpt2", dtype))
    gain = model.transformer.ln_f.weight.data
    gain[:2] = torch.tensor([0, 1e-4])
    geometry, (u, v) = build_geometry(model), sample_normal(2, WIDTH)
    folded = [(x - x.mean()) * gain.double() for x in (u, v)]
    assert_close(
        geometry.inner(u, v, space="residual"), geometry.inner(*folded, space="embedding"), rtol=1e-5, atol=0
    )
    coefficient = geometry.inner(u, v, space="residual") / geometry.inner(v, v, space="residual")
    assert_close(geometry.project_out(u, v, space="residual"), u - coefficient * v)
    with pytest.raises(sk.InputError, match="the final norm removes it"):
        geometry.cosine(u, torch.ones(WIDTH), space="residual")


@pytest.mark.parametrize("tied", [True, False])
def test_an_offloaded_model_gives_the_same_geometry_and_stays_offloaded(tied, tmp_path):
    from accelerate import disk_offload

    model = randomize_final_norm(make_tiny_model(tie_word_embeddings=tied))
    rows = sample_normal(3, WIDTH)
    baseline = build_geometry(model)
    expected = (
        baseline.similarity(rows, space="residual"),
        baseline.concept(make_word_pairs(10)).vector.offsets,
    )
    offloaded = disk_offload(randomize_final_norm(make_tiny_model(tie_word_embeddings=tied)), tmp_path, "cpu")
    geometry = build_geometry(offloaded)
    assert_close(
        (geometry.similarity(rows, space="residual"), geometry.concept(make_word_pairs(10)).vector.offsets),
        expected,
    )
    assert build_geometry(offloaded).covariance is geometry.covariance
    assert all(weight.is_meta for weight in offloaded.parameters())


def test_an_adapter_on_the_head_is_included():
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(target_modules=["lm_head"], init_lora_weights=False, lora_dropout=0.5)
    adapted = get_peft_model(make_tiny_model(tie_word_embeddings=False), config).train()
    sigma = build_geometry(adapted).covariance
    assert adapted.training
    assert_close(sigma, compute_covariance(adapted.merge_and_unload().lm_head.weight), rtol=0, atol=1e-7)


def test_the_result_is_reused_until_the_weights_change():
    model = make_tiny_model()
    first = build_geometry(model)
    assert build_geometry(model).inverse_sqrt is first.inverse_sqrt
    assert build_geometry(torch.compile(model)).inverse_sqrt is first.inverse_sqrt

    model.lm_head.weight.data[10, 3] += 1  # invisible to torch's version counter
    assert_close(build_geometry(model).covariance, compute_covariance(model.lm_head.weight))
    with pytest.raises(sk.InputError, match="has changed since"):
        first.concept(make_word_pairs(10))

    model.model.norm.weight.data[0] = 3
    unit = torch.eye(WIDTH)[0]
    assert_close(
        build_geometry(model).whiten(unit, space="residual"), 3 * build_geometry(model).sqrt[0].float()
    )
    assert_close(build_geometry(model.bfloat16()).covariance, compute_covariance(model.lm_head.weight))


def test_neither_the_geometry_nor_its_cache_keeps_a_model_alive():
    model = make_tiny_model()
    geometry, head = build_geometry(model), weakref.ref(model.lm_head)
    del model
    gc.collect()
    assert head() is None
    assert geometry.concept(make_word_pairs(10)).kept == 4


def test_a_model_does_not_keep_its_covariance_alive():
    model = make_tiny_model(seed=71)
    covariance = weakref.ref(build_geometry(model).covariance)
    gc.collect()
    assert covariance() is None


@pytest.mark.parametrize(
    ("build_model", "message"),
    [
        (lambda: make_tiny_model().to("meta"), "meta device"),
        (lambda: make_tiny_model().model, "no output head"),
        (lambda: "gpt2", "not str"),
    ],
)
def test_a_model_without_usable_weights_is_rejected(build_model, message):
    with pytest.raises(sk.InputError, match=message):
        build_geometry(build_model())


@pytest.mark.parametrize("tokenizer", [None, "gpt2", [0] * 10])
def test_a_value_that_is_no_tokenizer_does_not_truncate_the_rows(tokenizer):
    with pytest.raises(sk.InputError, match="tokenizer must be"):
        sk.CausalGeometry.from_model(make_tiny_model(), tokenizer)


def test_a_concept_keeps_pairs_of_distinct_single_tokens():
    model = make_tiny_model()
    dropped = [("w4", "w4"), ("w4", "w5 w6"), ("w4", "missing"), ("w4", "")]
    pairs = [("w10", "w11"), *dropped, (" w10 ", "w13"), ("w11", "w20")]
    rows = model.lm_head.weight.detach()
    for geometry in (build_geometry(model), sk.CausalGeometry.from_unembedding(rows, TOKENIZER)):
        concept = geometry.concept(iter(pairs))
        assert (concept.kept, concept.dropped) == (3, 4)
        assert_close(concept.direction, (rows[[11, 13, 20]] - rows[[10, 10, 11]]).mean(0))


def test_words_are_encoded_as_in_mid_sentence_by_a_tokenizer_that_adds_its_own_space():
    from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    tokens = ["▁", "▁the", "▁king", "▁queen", "king", "queen"]
    backend = Tokenizer(models.WordLevel({token: index for index, token in enumerate(tokens)}, "▁"))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.pre_tokenizer = pre_tokenizers.Split(Regex("▁[a-z]*"), "isolated")
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend)
    assert tokenizer(" king").input_ids == [0, 2]
    rows = sample_normal(6, 3)
    concept = sk.CausalGeometry.from_unembedding(rows, tokenizer).concept([("king", "queen")])
    assert_close(concept.direction, rows[3] - rows[2])


@pytest.mark.parametrize(
    ("pairs", "message"),
    [
        ([], "no usable pair among its 0"),
        ([("w3", "w3"), ("no", "such")], "'tense' has no usable pair among its 2"),
        ([("w3", "w4"), ("w4", "w3")], "its pairs cancel out"),
        (["w3", "w4"], "word pair 1 must be two strings"),
        ("words.txt", "load_word_pairs"),
    ],
)
def test_invalid_word_pairs_are_rejected(pairs, message):
    with pytest.raises(sk.InputError, match=message):
        build_geometry(make_tiny_model()).concept(pairs, "tense")


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", {}),
        ("gpt2", {}),
        ("cohere", {"logit_scale": 0.0625}),
        ("granite", {"logits_scaling": 8.0}),
        ("gemma2", {"final_logit_softcapping": 30.0}),
        ("opt", PROJECTED | {"do_layer_norm_before": False}),
    ],
)
@torch.no_grad()
def test_a_saved_concept_moves_its_own_logit_difference_by_the_strength(family, config, tmp_path):
    model = make_tiny_model(family, **config)
    build_geometry(model).concept(make_word_pairs(10), "next").vector.save(tmp_path / "next.safetensors")
    vector = sk.load(tmp_path / "next.safetensors")
    assert (vector.space, vector.trait, vector.method) == ("embedding", "next", "concept")
    baseline = model(TOKENS).logits
    with sk.steer(model, vector, strength=0.5):
        logit_change = model(TOKENS).logits - baseline
    difference = (logit_change[..., 11:18:2] - logit_change[..., 10:18:2]).mean(-1)
    assert_close(difference, torch.full((1, 3), 0.5), rtol=0, atol=2e-3)
