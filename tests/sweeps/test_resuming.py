"""A sweep reuses nothing that is stale, and replaces no file that it did not write or that was modified."""

import json
import shutil
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model

import steer_kernels as sk
from steer_kernels.storage.atomic import atomic_write
from steer_kernels.sweeps import tasks
from steer_kernels.sweeps.concepts import open_sweep
from steer_kernels.sweeps.digests import CHECKSUM_PLACEHOLDER, embed_checksum, verify_checksum
from tests.support.concepts import read_directory, write_concepts
from tests.support.models import PAIRS, make_tiny_model, make_tiny_tokenizer

VECTOR_PATH = Path("out/c0.safetensors")


@pytest.fixture(scope="module")
def tokenizer():
    return make_tiny_tokenizer()


@pytest.fixture
def model():
    return make_tiny_model()


@pytest.fixture
def run_sweep(model, tokenizer, tmp_path, monkeypatch):
    """Sweep one concept, and return its status."""
    monkeypatch.chdir(tmp_path)
    write_concepts(tmp_path / "concepts", 1)

    def run_sweep(model=model, output="out", **options):
        (row,) = sk.sweep_concepts(model, tokenizer, "concepts", output, methods="caa", **options)
        return row.status

    return run_sweep


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_any_change_of_adapter_state_invalidates_a_vector(run_sweep, model, dtype):
    def build_lora_config():
        return LoraConfig(r=2, lora_alpha=0.01, target_modules=["down_proj"], init_lora_weights=False)

    adapted = get_peft_model(model.to(dtype), build_lora_config())
    adapted.add_adapter("other", build_lora_config())
    assert run_sweep(adapted) == "done"
    adapted.set_adapter("default")
    assert run_sweep(adapted) == "reused"
    adapted.set_adapter("other")
    assert run_sweep(adapted) == "done"
    model.model.layers[0].mlp.down_proj.set_scale("other", 2)
    assert run_sweep(adapted) == "done"
    with adapted.disable_adapter():
        assert [run_sweep(adapted), run_sweep(adapted)] == ["done", "reused"]


def test_hooks_buffers_and_patches_invalidate_a_vector(run_sweep, model, tokenizer):
    assert run_sweep() == "done"
    with sk.steer(model, sk.train(model, tokenizer, PAIRS, layers=0)):
        assert [run_sweep(), run_sweep()] == ["done", "reused"]
    assert run_sweep() == "done"
    model.model.layers[1].mlp.register_forward_hook(lambda module, inputs, output: 0.9 * output)
    assert run_sweep() == "done"
    model.model.layers[2].mlp.act_fn = torch.nn.ReLU()
    assert run_sweep() == "done"
    model.model.rotary_emb.inv_freq *= 2
    assert run_sweep() == "done"
    model.model.layers[0].input_layernorm.variance_epsilon = 1e-3
    assert run_sweep() == "done"


def test_irrelevant_changes_do_not_invalidate_a_vector(run_sweep, model):
    assert run_sweep() == "done"
    model.train().set_attn_implementation("eager")
    model.config.use_cache = False
    assert run_sweep(shuffle=False, seed=0, token="last", layers=[0, 1, 2, 3]) == "reused"


def mark_calibrated(vector):
    return replace(vector, options={**vector.options, "calibration": {"strength": 1.0}})


EDITS = [mark_calibrated, lambda vector: 2 * vector, lambda vector: -vector]


@pytest.mark.parametrize("edit", [*EDITS, lambda vector: replace(vector, trait="renamed")])
def test_a_vector_that_was_changed_in_place_is_kept(run_sweep, edit):
    run_sweep()
    edit(sk.load(VECTOR_PATH)).save(VECTOR_PATH)
    edited = VECTOR_PATH.read_bytes()
    assert [run_sweep(), run_sweep(folds=2)] == ["reused", "failed"]
    assert VECTOR_PATH.read_bytes() == edited


@pytest.mark.filterwarnings("ignore:nothing steers")  # the model is random
def test_a_vector_that_calibrate_saved_in_place_is_kept(run_sweep, model, tokenizer):
    run_sweep()
    sk.calibrate(
        model, tokenizer, PAIRS, sk.load(VECTOR_PATH), strengths=[0.1], kl_budget=9, max_new_tokens=0
    ).vector.save(VECTOR_PATH)
    edited = VECTOR_PATH.read_bytes()
    assert [run_sweep(), run_sweep(folds=2)] == ["reused", "failed"]
    assert VECTOR_PATH.read_bytes() == edited


def test_a_vector_that_is_changed_while_the_sweep_runs_is_kept(run_sweep, monkeypatch):
    def optimize_and_modify(*arguments, **options):
        mark_calibrated(sk.load(VECTOR_PATH)).save(VECTOR_PATH)
        return sk.optimize(*arguments, **options)

    run_sweep()
    monkeypatch.setattr(tasks, "optimize", optimize_and_modify)
    assert run_sweep(folds=2) == "failed"
    assert "calibration" in sk.load(VECTOR_PATH).options


def test_a_copy_under_the_name_of_a_new_concept_is_kept(run_sweep, model, tokenizer):
    run_sweep()
    shutil.copy(VECTOR_PATH, "out/best.safetensors")
    Path("concepts/best.json").write_text(json.dumps(PAIRS))
    assert sk.sweep_concepts(model, tokenizer, "concepts", "out")[0].status == "failed"


@pytest.mark.parametrize("edit", [None, *EDITS])
def test_a_vector_without_a_checksum_is_never_replaced(run_sweep, edit):
    run_sweep()
    record = {"inputs": "0" * 64, "pairs": 8, "ties": 0, "p_value": None}
    old = replace(sk.load(VECTOR_PATH), options={"sweep": record})
    (edit(old) if edit else old).save(VECTOR_PATH)
    before = VECTOR_PATH.read_bytes()
    assert run_sweep() == "failed"
    assert VECTOR_PATH.read_bytes() == before


def test_only_the_sweeps_own_damaged_files_are_replaced(run_sweep, model, tokenizer):
    run_sweep()
    sk.train(model, tokenizer, PAIRS).save("trained.safetensors")
    own, trained = VECTOR_PATH.read_bytes(), Path("trained.safetensors").read_bytes()
    for data, status in [(own[:-9], "done"), (b"", "done"), (trained[:-9], "failed"), (b"notes", "failed")]:
        VECTOR_PATH.write_bytes(data)
        assert run_sweep() == status
        assert VECTOR_PATH.read_bytes() == (own if status == "done" else data)


def test_an_edited_csv_is_kept(run_sweep):
    run_sweep()
    table = Path("out/candidates.csv")
    table.write_text(table.read_text().replace('"p_value"', '"p_value","my notes"'))
    before = read_directory("out")
    with pytest.raises(sk.InputError, match=r"candidates\.csv: it holds something other than"):
        run_sweep(folds=2)
    assert read_directory("out") == before


def test_a_second_sweep_into_one_directory_is_rejected(run_sweep):
    with open_sweep("concepts", "out"):
        Path("link").symlink_to("out")
        with atomic_write("out/first.txt") as staged:
            staged.write_text("the first sweep is writing this")
            with pytest.raises(sk.InputError, match="another sweep is writing"):
                run_sweep(output="link")
        assert list(read_directory("out")) == ["first.txt"]
    assert run_sweep() == "done"


def test_sweeps_in_threads_leave_other_warnings_alone(run_sweep, monkeypatch):
    both_running = threading.Barrier(2)

    def optimize_and_warn(*arguments, **options):
        both_running.wait(20)
        warnings.warn(f"from {threading.get_ident()}", stacklevel=1)
        return sk.optimize(*arguments, **options)

    monkeypatch.setattr(tasks, "optimize", optimize_and_warn)
    with pytest.warns(UserWarning) as recorded:
        with ThreadPoolExecutor() as threads:
            assert list(threads.map(lambda name: run_sweep(output=name), "ab")) == ["done", "done"]
        warnings.warn("from afterwards", stacklevel=1)
    assert [str(entry.message)[:5] for entry in recorded] == ["from "] * 3


@given(st.binary(), st.binary(min_size=1), st.data())
def test_the_checksum_detects_any_changed_byte(before, after, data):
    content = embed_checksum(before + CHECKSUM_PLACEHOLDER.encode() + after, "calm")
    checksum = content[len(before) : -len(after)].decode()
    changed = bytearray(content)
    changed[data.draw(st.integers(0, len(content) - 1))] ^= 1
    assert verify_checksum(content, "calm", checksum)
    assert not verify_checksum(bytes(changed), "calm", checksum)
