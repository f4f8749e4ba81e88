"""Verification, output files, and argument validation."""

import json
import math
import shutil
import stat
from contextlib import ExitStack
from dataclasses import replace

import gguf
import pytest
import torch

import steer_kernels as sk
from steer_kernels.baking import checkpoint, gguf_adapter, peft_adapter
from steer_kernels.baking.plans import plan_addition
from steer_kernels.values.vector import FINAL
from tests.support.baking import TOKENIZER, compute_logits, make_perturbed_model, make_small_vector
from tests.support.models import WIDTH

VECTOR = make_small_vector()
FORMATS = [("out", False), ("out.gguf", False), ("out", True)]


@pytest.fixture(scope="module")
def model():
    return make_perturbed_model()


@pytest.mark.parametrize("ablate", [False, True])
@pytest.mark.parametrize(("name", "merge"), FORMATS)
def test_model_is_not_modified(tmp_path, name, merge, ablate):
    model = make_perturbed_model("mixtral" if ablate else "llama").train()
    weights = {key: value.clone() for key, value in model.state_dict().items()}
    before = (repr(model), model.config.to_dict(), torch.get_rng_state().tolist())
    sk.bake(model, TOKENIZER, VECTOR, tmp_path / name, merge=merge, ablate=ablate)
    assert (repr(model), model.config.to_dict(), torch.get_rng_state().tolist()) == before
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert all(weight.requires_grad for weight in model.parameters())
    for module in model.modules():
        assert module.training
        assert not (module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_adapter_verification_shares_model_storage(tmp_path, model):
    sk.bake(model, TOKENIZER, VECTOR, tmp_path / "out")
    updates = plan_addition(model, [sk.Add(VECTOR)], 1.0, "peft").updates
    loaded = peft_adapter.PeftAdapter(model, updates).load_files(tmp_path / "out", updates).model
    pointers = {weight.data_ptr() for weight in model.parameters()}
    assert all(w.data_ptr() in pointers for name, w in loaded.named_parameters() if "lora" not in name)


def test_result_outside_tolerance_is_discarded(tmp_path):
    model = make_perturbed_model(intermediate_size=1)  # one input cannot predict a constant
    with pytest.raises(sk.InputError, match=r"nothing was written: .* KL of .* merge=True"):
        sk.bake(model, TOKENIZER, VECTOR, tmp_path / "out")
    assert not list(tmp_path.iterdir())
    assert sk.bake(model, TOKENIZER, VECTOR, tmp_path / "out", tolerance=math.inf).share_left > 0.1


def test_verification_reads_written_files(tmp_path, monkeypatch, model):
    save, add = peft_adapter.save_file, gguf.GGUFWriter.add_tensor

    def save_halved(tensors, *args, **kwargs):
        save({name: tensor / 2 for name, tensor in tensors.items()}, *args, **kwargs)

    monkeypatch.setattr(peft_adapter, "save_file", save_halved)
    monkeypatch.setattr(gguf.GGUFWriter, "add_tensor", lambda self, name, values: add(self, name, values / 2))
    monkeypatch.setattr(checkpoint, "_rewrite_shard", lambda *_: None)
    for name, merge in FORMATS:
        with pytest.raises(sk.InputError, match="nothing was written"):
            sk.bake(model, TOKENIZER, VECTOR, tmp_path / name, merge=merge)
    assert not list(tmp_path.iterdir())


def test_rounding_noise_is_tolerated_unless_it_absorbs_edit(tmp_path):
    model = make_perturbed_model("gpt2", torch.bfloat16)
    assert sk.bake(model, TOKENIZER, VECTOR, tmp_path / "kept", merge=True, tolerance=0).kl > 0
    with pytest.raises(sk.InputError, match="16-bit rounding absorbs"):
        sk.bake(model, TOKENIZER, VECTOR, tmp_path / "lost", merge=True, strength=1e-2)


def test_output_records_provenance(tmp_path):
    model = make_perturbed_model()
    model.config.name_or_path, model.hub_revision = "someone/base", "abc123"
    vector = replace(VECTOR, trait="calm\n# <b>loud</b>")
    baked = sk.bake(model, TOKENIZER, vector, tmp_path / "out", strength=2)
    sk.bake(model, TOKENIZER, vector, tmp_path / "out.gguf", strength=2)
    record = json.loads((tmp_path / "out" / "steering.json").read_text())
    embedded = json.loads(gguf.GGUFReader(tmp_path / "out.gguf").fields[gguf_adapter.RECORD_KEY].contents())
    for provenance in (record, embedded):
        assert (provenance["model"]["id"], provenance["model"]["revision"], provenance["edit"]) == (
            "someone/base",
            "abc123",
            "add",
        )
        assert provenance["vectors"] == [
            {"trait": vector.trait, "method": None, "layers": [0, 1], "strength": 2}
        ]
    assert (record["kl"], record["matrices"]) == (
        baked.kl,
        [f"model.layers.{k}.mlp.down_proj" for k in (0, 1)],
    )
    card = (tmp_path / "out" / "README.md").read_text().splitlines()
    assert [line[:4] for line in card if "loud" in line] == ["    "]
    modes = {stat.S_IMODE(file.stat().st_mode) for file in (tmp_path / "out").iterdir()}
    (tmp_path / "usual").touch()
    assert modes == {stat.S_IMODE((tmp_path / "usual").stat().st_mode)}


@pytest.mark.parametrize(("name", "merge"), FORMATS)
@pytest.mark.parametrize("inside", [False, True])
def test_existing_output_is_not_overwritten(tmp_path, model, name, merge, inside):
    existing_file = tmp_path / name / "notes.txt" if inside else tmp_path / name
    existing_file.parent.mkdir(exist_ok=True)
    existing_file.write_text("mine")
    with pytest.raises(sk.InputError, match=r"it exists and is not|it is a directory"):
        sk.bake(model, TOKENIZER, VECTOR, tmp_path / name, merge=merge)
    assert existing_file.read_text() == "mine"


def test_output_created_during_bake_is_not_overwritten(tmp_path):
    model, path = make_perturbed_model(), tmp_path / "out.gguf"
    model.lm_head.register_forward_hook(lambda *_: path.write_text("mine") and None)
    with pytest.raises(sk.InputError, match="it exists and is not"):
        sk.bake(model, TOKENIZER, VECTOR, path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]


def test_empty_directory_is_filled_atomically(tmp_path):
    def interrupt(*_):
        raise KeyboardInterrupt

    model = make_perturbed_model()
    (tmp_path / "out").mkdir()
    with model.lm_head.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        sk.bake(model, TOKENIZER, VECTOR, tmp_path / "out", merge=True)
    assert [path.name for path in tmp_path.rglob("*")] == ["out"]
    sk.bake(model, TOKENIZER, VECTOR, tmp_path / "out", merge=True)
    assert (tmp_path / "out" / "model.safetensors").exists()


@pytest.mark.parametrize(("name", "merge"), FORMATS)
def test_write_failure_raises_and_leaves_nothing(tmp_path, name, merge):
    resource = pytest.importorskip("resource")
    model, vector = make_perturbed_model(intermediate_size=256), make_small_vector()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(sk.InputError, match="cannot write"), ExitStack() as stack:
        stack.callback(resource.setrlimit, resource.RLIMIT_FSIZE, limits)
        resource.setrlimit(resource.RLIMIT_FSIZE, (2048, limits[1]))
        sk.bake(model, TOKENIZER, vector, tmp_path / name, merge=merge)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("family", "merge", "message"),
    [("mamba", False, "PEFT rejects"), ("phimoe", False, "experts of phimoe"), ("llama", True, "free")],
)
def test_predictable_failure_precedes_fit(tmp_path, monkeypatch, family, merge, message):
    monkeypatch.setattr("steer_kernels.baking.bake.fit_constants", lambda *_: pytest.fail("the fit ran"))
    usage = shutil.disk_usage(tmp_path)._replace(free=10_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(sk.InputError, match=message):
        sk.bake(make_perturbed_model(family), TOKENIZER, VECTOR, tmp_path / "out", merge=merge)


CONCEPT = sk.SteeringVector.from_offsets({FINAL: torch.ones(WIDTH)}, space="embedding")


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"path": "missing/out"}, "there is no directory"),
        ({"path": "."}, "the working directory"),
        ({"path": "out.safetensors"}, "give a directory name"),
        ({"path": "out.gguf", "merge": True}, "a merged checkpoint is a directory"),
        ({"strength": [1, 2]}, "strength must be a finite number"),
        ({"merge": "no"}, "merge must be True or False"),
        ({"tolerence": 1}, "unknown option"),
        ({"vector": sk.Add(VECTOR), "ablate": True}, "ablate"),
        ({"vector": type("Custom", (sk.Add,), {})(VECTOR)}, "got Custom"),
        ({"path": 3}, "path"),
        ({"strength": 0}, "nothing to bake"),
        ({"strength": 0, "ablate": True}, "nothing to bake"),
        ({"strength": math.nan}, "finite"),
        ({"tolerance": -1}, "tolerance must be"),
        ({"vector": sk.Add(VECTOR, strength=[1, 2])}, "one strength"),
        ({"vector": [sk.Ablate(VECTOR), sk.Add(VECTOR)]}, "or one Ablate"),
        ({"vector": CONCEPT}, "after the final norm"),
        ({"vector": make_small_vector([5])}, "out of range"),
        ({"texts": "absent.txt"}, "absent.txt"),
    ],
)
def test_invalid_arguments_are_rejected(tmp_path, monkeypatch, model, keywords, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(sk.InputError, match=message):
        sk.bake(model, TOKENIZER, **{"vector": VECTOR, "path": "out"} | keywords)
    assert not list(tmp_path.iterdir())


def test_adapted_offloaded_and_steered_models_are_rejected(tmp_path, model):
    from accelerate import cpu_offload
    from peft import LoraConfig, get_peft_model

    adapted = get_peft_model(make_perturbed_model(), LoraConfig(target_modules=["q_proj"]))
    for other, message in (
        (adapted, "merge_and_unload"),
        (cpu_offload(make_perturbed_model(), "cpu"), "offloaded"),
    ):
        with pytest.raises(sk.InputError, match=message):
            sk.bake(other, TOKENIZER, VECTOR, tmp_path / "out")
    with sk.steer(model, VECTOR), pytest.raises(sk.InputError, match="inside `steer`"):
        sk.bake(model, TOKENIZER, VECTOR, tmp_path / "out")
    with pytest.raises(sk.InputError, match="adapters for opt are not known to work"):
        sk.bake(make_perturbed_model("opt"), TOKENIZER, VECTOR, tmp_path / "out.gguf")


def test_compilation_autocast_and_default_device_have_no_effect(tmp_path, model):
    before = compute_logits(model)
    sk.bake(model, TOKENIZER, VECTOR, tmp_path / "plain")
    with torch.autocast("cpu"), torch.device("meta"):
        sk.bake(torch.compile(model, backend="eager"), TOKENIZER, VECTOR, tmp_path / "wrapped")
    plain, wrapped = (tmp_path / name / "adapter_model.safetensors" for name in ("plain", "wrapped"))
    assert plain.read_bytes() == wrapped.read_bytes()
    assert torch.equal(compute_logits(model), before)
