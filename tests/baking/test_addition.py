"""An added vector, against `steer`."""

import json
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

import steer_kernels as sk
from steer_kernels.baking.matrices import MatrixInputs
from steer_kernels.baking.regression import fit_coefficients, predict_outputs
from steer_kernels.baking.text_split import build_text_split
from tests.support.baking import (
    TOKENIZER,
    compute_kl,
    compute_logits,
    make_perturbed_model,
    make_small_vector,
    reload_model,
)
from tests.support.models import FAMILIES

VECTOR = make_small_vector()
POST_NORMS = ("gemma2", "gemma3_text", "gemma3", "olmo2")


def measure_remaining_kl(model, directory, steering=VECTOR, strength=1.0):
    with sk.steer(model, steering, strength):
        expected = compute_logits(model)
    return compute_kl(expected, compute_logits(reload_model(model, directory))) / compute_kl(
        expected, compute_logits(model)
    )


@pytest.mark.parametrize("family", sorted({*FAMILIES, "qwen2_moe", "granite"} - {*POST_NORMS, "mamba"}))
def test_rank_one_adapter_adds_vector(tmp_path, family):
    model = make_perturbed_model(family)
    baked = sk.bake(model, TOKENIZER, VECTOR, tmp_path / "out")
    assert not baked.exact
    assert len(baked.matrices) == 2
    assert measure_remaining_kl(model, tmp_path / "out") < 0.1
    config = json.loads((tmp_path / "out" / "adapter_config.json").read_text())
    assert (config["r"], config["lora_bias"]) == (1, False)


@pytest.mark.parametrize("family", POST_NORMS)
def test_post_norm_accepts_small_offset_and_rejects_large_offset(tmp_path, family):
    # The norm removes the component along its input, which in 32 dimensions is too large a fraction.
    model, vector = make_perturbed_model(family, hidden_size=128), make_small_vector(width=128)
    sk.bake(model, TOKENIZER, vector, tmp_path / "out")
    assert measure_remaining_kl(model, tmp_path / "out", vector) < 0.1
    with pytest.raises(sk.InputError, match="a norm follows"):
        sk.bake(model, TOKENIZER, vector, tmp_path / "large", strength=100)


@pytest.mark.parametrize("family", ["gpt2", "opt", "gpt_oss", "bloom"])
def test_checkpoint_with_biases_is_exact(tmp_path, family):
    from transformers import AutoTokenizer

    model = make_perturbed_model(family)
    assert sk.bake(model, TOKENIZER, VECTOR, tmp_path / "out", merge=True).exact
    with sk.steer(model, VECTOR):
        expected = compute_logits(model)
    assert (expected - compute_logits(model)).abs().max() > 1e-3
    torch.testing.assert_close(
        compute_logits(reload_model(model, tmp_path / "out")), expected, rtol=0, atol=1e-5
    )
    assert AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == TOKENIZER.chat_template


@pytest.mark.parametrize("family", ["qwen3", "llama", "falcon", "cohere", "granite", "mamba"])
def test_checkpoint_without_biases_is_fitted_and_gains_no_tensor(tmp_path, family):
    model = make_perturbed_model(family)
    assert not sk.bake(model, TOKENIZER, VECTOR, tmp_path / "out", merge=True).exact
    assert measure_remaining_kl(model, tmp_path / "out") < 0.1
    assert reload_model(model, tmp_path / "out").state_dict().keys() == model.state_dict().keys()


def test_edits_and_strengths_combine_as_in_steer(tmp_path):
    model = make_perturbed_model("gpt2")
    edits = [sk.Add(VECTOR, strength=2), sk.Add(make_small_vector([1], seed=3), strength=0.3, absolute=True)]
    sk.bake(model, TOKENIZER, edits, tmp_path / "out", strength=-0.5, merge=True)
    assert measure_remaining_kl(model, tmp_path / "out", edits, -0.5) < 1e-6


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("ablate", [False, True])
def test_half_precision(tmp_path, dtype, ablate):
    model = make_perturbed_model("gemma2" if ablate else "llama", dtype)
    assert sk.bake(model, TOKENIZER, VECTOR, tmp_path / "out", ablate=ablate, merge=ablate).share_left < 0.1
    if ablate:
        assert {w.dtype for w in load_file(tmp_path / "out" / "model.safetensors").values()} == {dtype}


def test_extra_texts_are_split_into_disjoint_training_and_held_out_rows():
    model = make_perturbed_model()
    texts = [f"{number:03} " + "x" * 40 for number in range(12)]
    bundled, split = (build_text_split(model, TOKENIZER, None, extra) for extra in ([], texts + texts))
    assert [len(rows) - len(fewer) for rows, fewer in zip(split, bundled, strict=True)] == [10, 2]
    for ids, start in split.held_out:  # the context of the first scored token is in no training row
        assert not any(row[: start + 1] == ids[: start + 1] for row in split.training_rows)
    large = build_text_split(model, TOKENIZER, None, [f"{number} " + "x" * 99 for number in range(5000)])
    assert len(large.training_rows) + len(large.held_out) <= 30 + 96


def test_in_domain_texts_improve_fit(tmp_path):
    model, generator = make_perturbed_model(), torch.Generator().manual_seed(0)
    letters = torch.randint(0x4E00, 0x9FFF, (61, 20), generator=generator).tolist()
    served, *texts = ("".join(map(chr, row)) for row in letters)
    ids = torch.tensor([TOKENIZER(served)["input_ids"]])
    with sk.steer(model, VECTOR):
        expected = compute_logits(model, ids)
    kls = {}
    for name, extra_texts in ("bundled", None), ("own", texts):
        sk.bake(model, TOKENIZER, VECTOR, tmp_path / name, texts=extra_texts, tolerance=math.inf)
        kls[name] = compute_kl(expected, compute_logits(reload_model(model, tmp_path / name), ids))
    assert kls["own"] < 0.9 * kls["bundled"]


@settings(max_examples=10)
@given(seed=st.integers(0, 99), experts=st.integers(1, 3), scale=st.sampled_from([1e-4, 1.0, 1e4]))
def test_regression_recovers_linear_target_and_ignores_padding(seed, experts, scale):
    generator, count = torch.Generator().manual_seed(seed), 600
    expert_indices = torch.randint(experts, (count,), generator=generator)
    rows = scale * torch.randn(count, 6, generator=generator) * torch.tensor([30, 1, 1, 1, 0.3, 0])
    inputs = [
        MatrixInputs(t := torch.where(expert_indices == e)[0], rows[t], torch.ones(len(t)))
        for e in range(experts)
    ]
    expected = predict_outputs(inputs, torch.randn(experts, 1, 6, generator=generator) / scale, count)[:, 0]
    texts = torch.where(torch.arange(count) % 7 > 0, torch.arange(count) // 30, -1)
    coefficients = fit_coefficients(inputs, torch.where(texts >= 0, expected, 1e3), texts)
    assert (
        predict_outputs(inputs, coefficients[:, None], count)[:, 0] - expected
    ).norm() < 0.01 * expected.norm()
