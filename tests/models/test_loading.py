"""Model loading, and the check that a vector belongs to a model."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import steer_kernels as sk
from steer_kernels import InputError, SteeringVector
from steer_kernels.models.identity import identify_model, validate_vector
from steer_kernels.models.loading import load_config, load_model, load_tokenizer
from steer_kernels.values.model_info import ModelInfo
from tests.support.capturing import assert_rows_match, capture_individually
from tests.support.models import (
    CHAT_TEMPLATE,
    PAIRS,
    WIDTH,
    make_tiny_model,
    make_tiny_tokenizer,
    save_tiny_model,
)


@pytest.fixture(scope="module")
def saved_model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def directory(saved_model, tmp_path):
    return shutil.copytree(saved_model, tmp_path / "another-name")


def build_vector(info, layer=1, width=WIDTH):
    return SteeringVector.from_offsets({layer: torch.ones(width)}, model=info)


@pytest.mark.parametrize("dtype", ["float32", "bf16", "float16"])
def test_the_same_model_under_another_path_and_dtype_fits(saved_model, directory, dtype):
    first, second = (
        identify_model(load_model(name, dtype=kind))
        for name, kind in ((saved_model, "fp32"), (directory, dtype))
    )
    assert first.id != second.id
    assert first.matches(second)
    assert second.matches(first)


def test_other_weights_do_not_fit():
    vector = build_vector(identify_model(make_tiny_model()))
    tuned = make_tiny_model()
    with torch.no_grad():
        tuned.model.layers[-1].self_attn.q_proj.weight.add_(1e-3)
    for other, difference in [
        (make_tiny_model(seed=1), "its embeddings have other weights"),
        (make_tiny_model("gpt2"), "its embeddings have other weights"),
        (make_tiny_model(num_hidden_layers=5), "it has 4 layers, not 5"),
        (tuned, "its last block has other weights"),
    ]:
        with pytest.raises(InputError, match=f"another model: {difference}.*for_any_model.*--any-model"):
            validate_vector(other, vector)
        validate_vector(other, vector.for_any_model())


def attach_lora(model):
    from peft import LoraConfig, get_peft_model

    return get_peft_model(
        model, LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    )


def test_a_merged_adapter_is_steered_on_request():
    model, tokenizer = attach_lora(make_tiny_model()).eval(), make_tiny_tokenizer()
    vector = sk.train(model, tokenizer, PAIRS, layers=1)
    before = sk.generate(model, tokenizer, "Hi", vector, max_new_tokens=8)
    merged = model.merge_and_unload()
    with pytest.raises(InputError, match="merging an adapter"):
        sk.generate(merged, tokenizer, "Hi", vector)
    assert sk.generate(merged, tokenizer, "Hi", vector.for_any_model(), max_new_tokens=8) == before


@pytest.mark.parametrize(
    ("hint", "family"),
    [("command-r", "cohere"), ("gptneox", "gpt_neox"), ("phi2", "phi"), ("llama", "mistral")],
)
def test_a_foreign_name_is_only_a_hint(hint, family):
    assert ModelInfo(model_type=hint).matches(ModelInfo(model_type=family))


def test_width_and_layer_must_fit():
    with pytest.raises(InputError, match="width 8, but the model has width 32"):
        validate_vector(make_tiny_model(), build_vector(ModelInfo(), width=8))
    with pytest.raises(InputError, match="layer 4 is out of range"):
        validate_vector(make_tiny_model(), build_vector(ModelInfo(), layer=4))


def test_without_a_fingerprint_names_decide():
    model = make_tiny_model("gpt2")
    model.config.name_or_path = "openai-community/gpt2"
    for info in (
        ModelInfo(),
        ModelInfo(id="gpt2"),
        ModelInfo(id="/models/mine"),
        ModelInfo(model_type="gpt2"),
    ):
        validate_vector(model, build_vector(info))
    for info in (ModelInfo(id="facebook/opt-125m"), ModelInfo(model_type="opt")):
        with pytest.raises(InputError, match="comes from another model"):
            validate_vector(model, build_vector(info))
        validate_vector(model, build_vector(info).for_any_model())


def test_a_cpu_defaults_to_fp32(tmp_path):
    save_tiny_model(tmp_path, dtype=torch.bfloat16)
    assert load_model(tmp_path, device="cpu").dtype == torch.float32
    assert load_model(tmp_path, device="cpu", dtype="auto").dtype == torch.bfloat16


def test_pickled_weights_are_not_opened(directory):
    torch.save(load_file(directory / "model.safetensors"), directory / "pytorch_model.bin")
    (directory / "model.safetensors").unlink()
    with pytest.raises(InputError, match=r"pickled.*save_pretrained"):
        load_model(directory)


def test_a_safetensors_index_cannot_point_at_a_pickle(directory):
    weights = load_file(directory / "model.safetensors")
    torch.save(weights, directory / "shard.bin")
    (directory / "model.safetensors").unlink()
    index = {"metadata": {}, "weight_map": dict.fromkeys(weights, "shard.bin")}
    (directory / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(InputError, match="pickled"):
        load_model(directory)


def test_a_models_own_code_does_not_run_unasked(directory, tmp_path):
    (directory / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = {"model_type": "unheard_of", "auto_map": {"AutoConfig": "own.Config"}}
    (directory / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match="--trust-remote-code"):
        load_model(directory)
    assert not (tmp_path / "ran").exists()


def test_missing_weights_are_not_initialised_randomly(directory):
    weights = load_file(directory / "model.safetensors")
    del weights["model.layers.1.mlp.up_proj.weight"]
    save_file(weights, directory / "less.safetensors")
    (directory / "less.safetensors").replace(directory / "model.safetensors")
    with pytest.raises(InputError, match="lacks 1 of its weights"):
        load_model(directory)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
def test_a_truncated_file(directory, name):
    (directory / name).write_bytes((directory / name).read_bytes()[:100])
    with pytest.raises(InputError, match=r"^cannot load the model [^\n]*$"):
        load_model(directory)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "gpu"}, "unknown device"),
        ({"device": "cuda:99"}, "not available"),
        ({"dtype": "int3"}, "dtype"),
    ],
)
def test_bad_options(saved_model, options, message):
    with pytest.raises(InputError, match=message):
        load_model(saved_model, **options)


def test_a_missing_directory_or_tokenizer(tmp_path):
    with pytest.raises(InputError, match="no such directory"):
        load_model(tmp_path / "absent")
    make_tiny_model("gpt2").save_pretrained(tmp_path)
    with pytest.raises(InputError, match="cannot load the tokenizer"):
        load_tokenizer(tmp_path)


def compute_logits(model):
    return model(input_ids=torch.tensor([[1, 2, 3]])).logits


@pytest.fixture
def adapter(saved_model, tmp_path):
    """A directory that holds only an adapter, and the adapted model."""
    model = attach_lora(load_model(saved_model)).eval()
    model.save_pretrained(tmp_path / "adapter")
    return tmp_path / "adapter", model


def test_an_adapter_loads_on_its_base_model(saved_model, adapter):
    directory, expected = adapter
    torch.testing.assert_close(compute_logits(load_model(directory)), compute_logits(expected))
    assert not torch.allclose(compute_logits(load_model(saved_model)), compute_logits(expected))
    assert load_config(directory).hidden_size == WIDTH
    assert load_tokenizer(directory).chat_template is None
    make_tiny_tokenizer(chat=True).save_pretrained(directory)
    assert load_tokenizer(directory).chat_template == CHAT_TEMPLATE


@pytest.mark.parametrize(
    ("base", "message"),
    [
        ("/absent", "adapter_config.json names .* no such directory"),
        (None, "name a whole model"),
        (".", "whole model"),
    ],
)
def test_an_adapter_without_its_base_model(adapter, base, message, monkeypatch):
    path = adapter[0] / "adapter_config.json"
    monkeypatch.chdir(path.parent)
    path.write_text(json.dumps(json.loads(path.read_text()) | {"base_model_name_or_path": base}))
    with pytest.raises(InputError, match=message):
        load_model(path.parent)


def test_an_adapters_weights_are_held_to_the_same_rules(adapter):
    path = adapter[0] / "adapter_model.safetensors"
    weights = {name: tensor.clone() for name, tensor in load_file(path).items()}
    path.unlink()
    torch.save(weights, path.with_suffix(".bin"))
    with pytest.raises(InputError, match="pickled"):
        load_model(path.parent)
    weights.popitem()
    save_file(weights, path)
    with pytest.raises(InputError, match="lacks 1 of its weights"):
        load_model(path.parent)


@pytest.mark.parametrize(
    ("config_class", "settings"),
    [
        ("LoraConfig", {"use_dora": True, "init_lora_weights": False, "task_type": "CAUSAL_LM"}),
        ("LoraConfig", {"use_rslora": True, "init_lora_weights": False, "modules_to_save": ["lm_head"]}),
        ("LoraConfig", {"init_lora_weights": False, "trainable_token_indices": [1, 2]}),
        ("IA3Config", {"init_ia3_weights": False, "feedforward_modules": []}),
        ("LoHaConfig", {"init_weights": False}),
    ],
)
def test_other_adapter_types_load_as_in_peft(saved_model, tmp_path, config_class, settings):
    import peft

    config = getattr(peft, config_class)(target_modules=["q_proj", "v_proj"], **settings)
    expected = peft.get_peft_model(load_model(saved_model), config).eval()
    with torch.no_grad():
        for parameter in filter(lambda parameter: parameter.requires_grad, expected.parameters()):
            parameter.mul_(1.5)
    expected.save_pretrained(tmp_path)
    model, tokenizer = load_model(tmp_path), load_tokenizer(tmp_path)
    torch.testing.assert_close(compute_logits(model), compute_logits(expected))
    assert_rows_match(sk.capture(model, tokenizer, PAIRS), capture_individually(expected, tokenizer, PAIRS))


def test_an_adapter_with_added_tokens_resizes_its_base_model(saved_model, tmp_path):
    base, tokenizer = load_model(saved_model), make_tiny_tokenizer()
    tokenizer.add_tokens(["<calm>", "<wild>"])
    base.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    expected = attach_lora(base).eval()
    expected.save_pretrained(tmp_path, save_embedding_layers=True)
    tokenizer.save_pretrained(tmp_path)
    torch.testing.assert_close(compute_logits(load_model(tmp_path)), compute_logits(expected))


def test_an_adapter_loads_beside_a_config_file_or_base_weights(saved_model, adapter):
    directory, expected = adapter
    for file_name in ("config.json", "model.safetensors"):
        shutil.copy(saved_model / file_name, directory)
        torch.testing.assert_close(compute_logits(load_model(directory)), compute_logits(expected))


def test_an_adapter_for_layers_that_the_base_model_lacks_is_rejected(adapter):
    path = adapter[0] / "adapter_model.safetensors"
    weights = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(weights | {"base_model.model.model.layers.9.mlp.up_proj.lora_A.weight": torch.ones(4, 4)}, path)
    with pytest.raises(InputError, match=r"no layer for 1 of its weights, such as .*layers\.9"):
        load_model(path.parent)


def test_an_activated_lora_adapter_is_rejected(saved_model, tmp_path):
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(target_modules=["q_proj"], alora_invocation_tokens=[1, 2], task_type="CAUSAL_LM")
    model = get_peft_model(load_model(saved_model), config)
    model.save_pretrained(tmp_path)
    with pytest.raises(InputError, match=r"alora_invocation_tokens.*use its base model"):
        load_model(tmp_path)
    with pytest.raises(InputError, match="alora_invocation_tokens"):
        sk.capture(model, make_tiny_tokenizer(), PAIRS)


def test_a_multimodal_checkpoint_loads_with_its_processors_template(tmp_path):
    from transformers import AutoConfig, AutoModelForImageTextToText

    vision = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = AutoConfig.for_model(
        "mistral3",
        text_config=make_tiny_model("mistral").config,
        vision_config=vision | {"model_type": "pixtral"},
    )
    model = AutoModelForImageTextToText.from_config(config).eval()
    model.save_pretrained(tmp_path)
    make_tiny_tokenizer().save_pretrained(tmp_path)
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": CHAT_TEMPLATE}))
    torch.testing.assert_close(compute_logits(load_model(tmp_path)), compute_logits(model))
    assert load_tokenizer(tmp_path).chat_template == CHAT_TEMPLATE


def test_a_gguf_model_is_named_with_its_remedy(directory, tmp_path):
    (tmp_path / "quantised").mkdir()
    for parent in (tmp_path / "quantised", directory):
        (parent / "model.gguf").write_bytes(b"GGUF")
    with pytest.raises(InputError, match="give the directory"):
        load_model(directory / "model.safetensors")
    (directory / "model.safetensors").unlink()
    for name in (directory / "model.gguf", tmp_path / "quantised", directory):
        with pytest.raises(InputError, match=r"only in llama\.cpp.*converted from"):
            load_model(name)
