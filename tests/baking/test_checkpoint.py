"""A merged checkpoint is the source checkpoint with some values changed."""

import json
import shutil

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import steer_kernels as sk
from steer_kernels.baking import checkpoint
from steer_kernels.models.loading import load_model
from tests.support.baking import TOKENIZER, compute_logits, make_perturbed_model, make_small_vector

VECTOR = make_small_vector()


def save_source(directory, family="llama", dtype=torch.float32, **options):
    make_perturbed_model(family, dtype).save_pretrained(directory, **options)
    TOKENIZER.save_pretrained(directory)
    return directory


def write_files(directory, names):
    for name in names:
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_text("{}")


def list_files(directory):
    return {path.relative_to(directory).as_posix() for path in directory.rglob("*") if path.is_file()}


def find_changed_tensors(source, merged):
    """Assert equal files, metadata, names, shapes and dtypes. Return the changed tensors' names."""
    assert list_files(merged) == list_files(source) | {"README.md", "steering.json"}
    changed = set()
    for name in list_files(source):
        if not name.endswith(".safetensors"):
            assert (merged / name).read_bytes() == (source / name).read_bytes(), name
            continue
        with safe_open(source / name, "pt") as first, safe_open(merged / name, "pt") as second:
            assert first.metadata() == second.metadata()
        before, after = load_file(source / name), load_file(merged / name)
        assert {k: (t.shape, t.dtype) for k, t in after.items()} == {
            k: (t.shape, t.dtype) for k, t in before.items()
        }
        changed |= {key for key in before if not torch.equal(before[key], after[key])}
    return changed


@pytest.mark.parametrize(
    ("family", "changed_names"),
    [
        ("llama", ["model.layers.{}.mlp.down_proj.weight"]),
        ("gpt_oss", ["model.layers.{}.mlp.experts.down_proj_bias"]),
        ("mixtral", [f"model.layers.{{}}.block_sparse_moe.experts.{index}.w2.weight" for index in range(4)]),
        ("mistral3", ["language_model.model.layers.{}.mlp.down_proj.weight"]),
        ("qwen3_5", ["model.language_model.layers.{}.mlp.down_proj.weight"]),
    ],
)
def test_merge_changes_only_edited_tensors(tmp_path, family, changed_names):
    source = save_source(tmp_path / "source", family, torch.bfloat16, max_shard_size="20kB")
    write_files(source, ["tokenizer.model", "LICENSE", "preprocessor_config.json", "extras/settings.json"])
    save_file({"mtp.fc.weight": torch.ones(4, 4)}, source / "mtp.safetensors")
    baked = sk.bake(
        load_model(source, device="cpu"), TOKENIZER, VECTOR, tmp_path / "out", merge=True, strength=4
    )
    expected = {name.format(layer) for name in changed_names for layer in (0, 1)}
    changed = find_changed_tensors(source, tmp_path / "out")
    assert len(changed) >= 2
    assert changed <= expected  # an expert that receives no token is unchanged
    assert not baked.notes


def test_merge_keeps_unprefixed_names_unloaded_tensors_and_higher_precision(tmp_path):
    source = save_source(tmp_path / "source", "gpt2")
    tensors = {k.removeprefix("transformer."): t for k, t in load_file(source / "model.safetensors").items()}
    save_file(tensors | {"mtp.fc.weight": torch.ones(4)}, tmp_path / "new", {"format": "pt", "owner": "me"})
    (tmp_path / "new").replace(source / "model.safetensors")
    sk.bake(load_model(source, device="cpu", dtype="bf16"), TOKENIZER, VECTOR, tmp_path / "out", merge=True)
    assert find_changed_tensors(source, tmp_path / "out") == {"h.0.mlp.c_proj.bias", "h.1.mlp.c_proj.bias"}
    delta = (
        load_file(tmp_path / "out" / "model.safetensors")["h.1.mlp.c_proj.bias"]
        - tensors["h.1.mlp.c_proj.bias"]
    )
    torch.testing.assert_close(delta, VECTOR.lengths[1] * VECTOR.directions[1], rtol=0, atol=1e-6)


@pytest.mark.parametrize("family", ["gemma3", "gpt_neox", "gpt_oss", "mamba", "opt", "qwen3_5_moe"])
def test_removal_edits_source_tensors(tmp_path, family):
    source = save_source(tmp_path / "source", family)
    model = load_model(source, device="cpu")
    assert sk.bake(model, TOKENIZER, VECTOR, tmp_path / "out", merge=True, ablate=True).share_left < 1e-3
    assert find_changed_tensors(source, tmp_path / "out")


def test_update_below_one_ulp_survives_bf16_merge(tmp_path, monkeypatch):
    make_perturbed_model(dtype=torch.bfloat16, intermediate_size=1024).save_pretrained(tmp_path / "source")
    model = load_model(tmp_path / "source", device="cpu")
    sk.bake(model, TOKENIZER, VECTOR, tmp_path / "out", merge=True, strength=0.1)
    assert (tmp_path / "out" / "tokenizer.json").exists()  # the source has no tokenizer
    monkeypatch.setattr(checkpoint, "add_delta", lambda stored, delta, _: (stored + delta).to(stored.dtype))
    with pytest.raises(sk.InputError, match="nothing was written"):
        sk.bake(model, TOKENIZER, VECTOR, tmp_path / "nearest", merge=True, strength=0.1)


def test_merge_omits_unedited_copies_of_weights(tmp_path):
    source = save_source(tmp_path / "source")
    expected = list_files(source) | {"README.md", "steering.json"}
    write_files(source, ["consolidated.safetensors", "pytorch_model.bin", "model.fp16.safetensors", "a.gguf"])
    write_files(source, ["model-00001-of-00002.safetensors", "model.safetensors.index.json"])
    write_files(source, ["original/params.json", "onnx/model.onnx", ".git/HEAD", "checkpoint-5/config.json"])
    model = AutoModelForCausalLM.from_pretrained(source)
    sk.bake(model, TOKENIZER, VECTOR, source / "out", merge=True)
    assert list_files(source / "out") == expected


def test_merge_keeps_weights_modified_after_loading(tmp_path):
    source = save_source(tmp_path / "source")
    model = load_model(source, device="cpu")
    with torch.no_grad():
        model.model.layers[0].self_attn.v_proj.weight.mul_(2)
        model.model.layers[0].mlp.down_proj.weight.mul_(2)
    assert sk.bake(model, TOKENIZER, VECTOR, tmp_path / "out", merge=True).share_left < 0.1
    assert "model.layers.0.self_attn.v_proj.weight" in find_changed_tensors(source, tmp_path / "out")


@pytest.mark.parametrize("difference", ["resized", "pickled"])
def test_model_that_source_does_not_store_is_exported_with_side_files(tmp_path, difference):
    source = save_source(tmp_path / "source")
    write_files(source, ["tokenizer.model"])
    model = load_model(source, device="cpu")
    if difference == "resized":
        model.resize_token_embeddings(272, mean_resizing=False)
    else:
        (source / "model.safetensors").rename(source / "pytorch_model.bin")
    baked = sk.bake(model, TOKENIZER, VECTOR, tmp_path / "out", merge=True)
    assert "transformers' export" in baked.notes[0]
    assert "tokenizer.model" in list_files(tmp_path / "out")
    assert compute_logits(load_model(tmp_path / "out", device="cpu")).shape == compute_logits(model).shape


def quantize_source(source, quantization_config, quantize_tensor):
    tensors = {}
    for name, tensor in load_file(source / "model.safetensors").items():
        tensors |= quantize_tensor(name, tensor.clone())
    (source / "model.safetensors").unlink()
    save_file(tensors, source / "model.safetensors", {"format": "pt"})
    config = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(json.dumps(config | {"quantization_config": quantization_config}))


def test_addition_edits_biases_of_mxfp4_checkpoint_in_place(tmp_path):
    def quantize_tensor(name, tensor):
        if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            return {name: tensor}
        shape = (len(tensor), tensor.shape[2], tensor.shape[1] // 32)
        blocks = torch.randint(
            256, (*shape, 16), dtype=torch.uint8, generator=torch.Generator().manual_seed(0)
        )
        return {f"{name}_blocks": blocks, f"{name}_scales": torch.full(shape, 122, dtype=torch.uint8)}

    source = save_source(tmp_path / "source", "gpt_oss", torch.bfloat16)
    quantize_source(source, {"quant_method": "mxfp4"}, quantize_tensor)
    model = load_model(source, device="cpu")
    assert sk.bake(model, TOKENIZER, VECTOR, tmp_path / "out", merge=True).exact
    expected = {f"model.layers.{layer}.mlp.experts.down_proj_bias" for layer in (0, 1)}
    assert find_changed_tensors(source, tmp_path / "out") == expected
    assert (
        "export" in sk.bake(model, TOKENIZER, VECTOR, tmp_path / "removed", merge=True, ablate=True).notes[0]
    )


def test_fp8_checkpoint_is_exported_dequantized(tmp_path):
    def quantize_tensor(name, tensor):
        if not name.endswith("_proj.weight"):
            return {name: tensor}
        scales = torch.full((tensor.shape[0] // 16, tensor.shape[1] // 16), 0.01)
        return {name: (tensor / 0.01).to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}

    source = save_source(tmp_path / "source")
    quantize_source(source, {"quant_method": "fp8", "weight_block_size": [16, 16]}, quantize_tensor)
    baked = sk.bake(load_model(source, device="cpu"), TOKENIZER, VECTOR, tmp_path / "out", merge=True)
    assert "quantised" in baked.notes[0]
    assert "quantization_config" not in json.loads((tmp_path / "out" / "config.json").read_text())
    assert {t.dtype for t in load_file(tmp_path / "out" / "model.safetensors").values()} == {torch.float32}


def test_second_merge_keeps_model_card_and_first_record(tmp_path):
    source = save_source(tmp_path / "source", "gpt2")
    (source / "README.md").write_bytes(card := "---\nlicense: mit\n---\n# Café".encode())
    for name, strength in ("first", 1), ("second", 2):
        sk.bake(
            load_model(source, device="cpu"),
            TOKENIZER,
            VECTOR,
            tmp_path / name,
            merge=True,
            strength=strength,
        )
        source = tmp_path / name
    assert (source / "README.md").read_bytes().startswith(card)
    record = json.loads((source / "steering.json").read_text())
    assert [entry["vectors"][0]["strength"] for entry in (record, record["previous"])] == [2, 1]


def test_cached_hub_model_merges_offline_without_hub_kernels(tmp_path, monkeypatch):
    from huggingface_hub import constants
    from transformers import PreTrainedModel

    repository = tmp_path / "cache" / "models--someone--base"
    snapshot = save_source(repository / "snapshots" / ("a" * 40))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(snapshot.name)
    (snapshot / "tokenizer.model").symlink_to(shutil.copy(snapshot / "config.json", repository / "blob"))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    model, requests = AutoModelForCausalLM.from_pretrained("someone/base"), []
    monkeypatch.setattr(PreTrainedModel, "set_use_kernels", lambda _, enabled, *__: requests.append(enabled))
    sk.bake(model, TOKENIZER, VECTOR, tmp_path / "out", merge=True)
    assert len(find_changed_tensors(snapshot, tmp_path / "out")) == 2
    assert not (tmp_path / "out" / "tokenizer.model").is_symlink()
    assert not any(requests)


@settings(max_examples=10)
@given(
    seed=st.integers(0, 99),
    dtype=st.sampled_from([torch.bfloat16, torch.float16]),
    ulps=st.sampled_from([-0.05, 0.05, 0.4, 2.7]),
)
def test_rounding_preserves_mean_of_delta_below_one_ulp(seed, dtype, ulps):
    generator, ulp = torch.Generator().manual_seed(seed), torch.finfo(dtype).eps
    stored = (0.5 * torch.randn(256, 512, generator=generator)).clamp(-1.9, 1.9).to(dtype)
    result = checkpoint.add_delta(stored, torch.full(stored.shape, ulps * ulp), generator)
    change = (result.double() - stored.double()) / ulp
    assert result.dtype == dtype
    assert change.mean().item() == pytest.approx(ulps, rel=0.05)
    assert (change - ulps).abs().max() < 1
