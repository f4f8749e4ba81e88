"""GGUF control vectors against the programs that read them. Each test runs where its program is installed."""

import numpy as np
import pytest
import torch

import steer_kernels as sk
from steer_kernels.values.model_info import ModelInfo
from tests.support.files import make_random_vector
from tests.support.llama_cpp import convert_to_gguf, needs_llama_cpp, run_llama_cpp
from tests.support.models import make_tiny_model


def test_repeng_round_trip(tmp_path, monkeypatch):
    monkeypatch.setattr(np, "float_", np.float64, raising=False)  # repeng 0.4 names it in an annotation
    repeng = pytest.importorskip("repeng")
    vector = make_random_vector(model=ModelInfo(model_type="mistral"))
    vector.save(tmp_path / "saved.gguf")
    imported = repeng.ControlVector.import_gguf(tmp_path / "saved.gguf")
    assert imported.model_type == "mistral"
    torch.testing.assert_close(
        {k: torch.tensor(v) for k, v in imported.directions.items()}, vector.offsets, rtol=0, atol=0
    )
    (imported * 2).export_gguf(tmp_path / "exported.gguf")
    torch.testing.assert_close(sk.load(tmp_path / "exported.gguf").offsets, (2 * vector).offsets)


@needs_llama_cpp
@pytest.mark.parametrize("layers", [(1,), (3,), (1, 3), (1, 2, 3)])
@torch.no_grad()
def test_llama_cpp_gives_the_same_steered_logits(tmp_path, layers):
    model = make_tiny_model("qwen2")
    convert_to_gguf(model, tmp_path / "model.gguf")
    vector = 0.3 * make_random_vector(layers, model.config.hidden_size)
    vector.save(tmp_path / "vector.gguf")
    ids, baseline = run_llama_cpp(tmp_path)
    _, steered = run_llama_cpp(tmp_path, "--control-vector", "vector.gguf")
    assert (steered - baseline).abs().max() > 0.1
    torch.testing.assert_close(model(ids).logits[0, -1], baseline, rtol=0, atol=1e-5)
    for steering in (vector, sk.load(tmp_path / "vector.gguf")):
        with sk.steer(model, steering):
            logits = model(ids).logits[0, -1]
        torch.testing.assert_close(logits, steered, rtol=0, atol=1e-5)
