"""The main job on a tiny model. `make test-oldest` runs it on the oldest supported versions."""

import importlib
import json
import pkgutil

import pytest
import torch

import steer_kernels as sk
from steer_kernels.cli.main import main
from tests.support.models import PAIRS, make_tiny_model, make_tiny_tokenizer, save_tiny_model


def test_every_module_imports():
    names = [module.name for module in pkgutil.walk_packages(sk.__path__, "steer_kernels.")]
    # `_loops` is a C library for ctypes, and the kernels have their own tests.
    names = [name for name in names if not any(part in name for part in ("__main__", "_loops", ".triton"))]
    names = [name for name in names if not name.endswith(("serving.frontend", "serving.worker"))]  # need vLLM
    names = [name for name in names if not name.endswith(("playground.page", "playground.server"))]  # Gradio
    assert "steer_kernels.cli.main" in names
    assert [importlib.import_module(name).__name__ for name in names] == names


def test_pairs_give_a_selected_vector_that_steers_like_a_plain_hook(tmp_path):
    model, tokenizer = make_tiny_model(), make_tiny_tokenizer()
    sk.optimize(model, tokenizer, PAIRS).vector.save(tmp_path / "calm.safetensors")
    vector = sk.load(tmp_path / "calm.safetensors")
    (answer,) = sk.generate(model, tokenizer, "The sea is", vector, strength=3, max_new_tokens=8)

    (layer,) = vector.layers
    offset = 3 * vector.lengths[layer] * vector.directions[layer]
    ids = torch.tensor([tokenizer("The sea is").input_ids])
    unsteered = model.generate(ids, max_new_tokens=8, do_sample=False)
    with model.model.layers[layer].register_forward_hook(lambda module, args, output: output + offset):
        steered = model.generate(ids, max_new_tokens=8, do_sample=False)
    assert steered.tolist() != unsteered.tolist()
    assert answer.text == tokenizer.decode(steered[0, ids.shape[1] :], skip_special_tokens=True)


@pytest.mark.filterwarnings("ignore::UserWarning")  # no strength steers a random model
def test_tune_trains_a_vector():
    model, tokenizer = make_tiny_model(max_position_embeddings=512), make_tiny_tokenizer(chat=True)
    tuned = sk.tune(model, tokenizer, PAIRS, steps=2, strengths=[1], max_new_tokens=4)
    assert all(direction.norm() == pytest.approx(1) for direction in tuned.vector.directions.values())


def test_the_command_trains_and_generates(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    save_tiny_model(tmp_path / "tiny")
    (tmp_path / "calm.json").write_text(json.dumps(PAIRS))
    main(["train", "--model=tiny", "--pairs=calm.json", "--output=calm.gguf", "--layers=1,2"])
    assert sk.load("calm.gguf").layers == (1, 2)
    capsys.readouterr()
    main(
        ["generate", "--model=tiny", "--vector=calm.gguf", "--prompt=The sea", "--max-new-tokens=4", "--json"]
    )
    assert "The sea" in json.dumps(json.loads(capsys.readouterr().out))
