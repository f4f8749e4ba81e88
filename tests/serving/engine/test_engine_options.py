"""Steering under vLLM's parallelism, compilation, precisions and speculative decoding."""

import pytest
import torch

from tests.serving.engine.engines import TOKENS, Checkpoint
from tests.support.serving import DOCUMENTS

pytestmark = pytest.mark.slow

REQUESTS = [(document, TOKENS[: 55 - 8 * index]) for index, document in enumerate(DOCUMENTS)]


@pytest.mark.parametrize(
    ("family", "option"),
    [
        ("llama", "tensor_parallel_size"),
        ("qwen3_moe", "tensor_parallel_size"),
        ("qwen3", "pipeline_parallel_size"),
    ],
)
def test_two_ranks(tmp_path, family, option):
    checkpoint = Checkpoint.create(tmp_path, family)
    # The forked ranks inherit the stance, without which vLLM's sharded embedding invokes the C++ compiler.
    with torch.compiler.set_stance("force_eager"), checkpoint.start_engine(**{option: 2}) as engine:
        checkpoint.assert_requests_match(engine, REQUESTS)


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_compiled_model_is_not_reused_for_other_layers(tmp_path, family):
    checkpoint = Checkpoint.create(tmp_path, family)
    for layer in (1, 3):  # the options are equal, and only the file's content differs
        vector = checkpoint.vectors["calm"].select(layer)
        vector.save(tmp_path / "one.safetensors")
        steering = {"vectors": tmp_path / "one.safetensors", "removal_layers": None}
        one_layer = Checkpoint(tmp_path, checkpoint.model, {"one": vector})
        edits = [{"ablate": "one"}, {"add": "one", "strength": -2}]
        documents = [
            {"edits": [{"add": "one", "strength": 2}]},
            None,
            {"edits": edits, "positions": "answer"},
        ]
        with one_layer.start_engine(steering, enforce_eager=False) as engine:
            assert engine.llm_engine.vllm_config.compilation_config.mode.name == "VLLM_COMPILE"
            one_layer.assert_requests_match(engine, [(document, TOKENS[:20]) for document in documents])


def test_compiled_bfloat16_model_and_its_restart_from_the_cache(tmp_path):
    """The reference is in fp32, so the tolerance is that of bf16, which the unsteered request needs too."""
    checkpoint = Checkpoint.create(tmp_path, "qwen3")
    for _ in range(2):
        with checkpoint.start_engine(dtype="bfloat16", enforce_eager=False) as engine:
            checkpoint.assert_requests_match(engine, REQUESTS, tolerance=0.05)


def test_speculative_decoding(tmp_path):
    """The model is its own unsteered draft, so some drafts are accepted and others are not."""
    checkpoint = Checkpoint.create(tmp_path, "qwen3")
    config = {"method": "draft_model", "model": str(tmp_path / "model"), "num_speculative_tokens": 2}
    with checkpoint.start_engine(speculative_config=config) as engine:
        checkpoint.assert_requests_match(engine, REQUESTS, token_count=5)


def test_multimodal_model(tmp_path):
    """The vision tower has as many blocks as the decoder."""
    checkpoint = Checkpoint.create(tmp_path, "gemma3")
    with checkpoint.start_engine(language_model_only=True) as engine:
        checkpoint.assert_requests_match(engine, REQUESTS[:3])


def test_vector_of_another_model_is_served_with_any_model(tmp_path):
    checkpoint, other = Checkpoint.create(tmp_path, "qwen3"), Checkpoint.create(tmp_path / "b", "qwen3", 1)
    checkpoint.vectors = {name: vector.for_any_model() for name, vector in other.vectors.items()}
    with checkpoint.start_engine({"vectors": other.directory / "vectors", "any_model": True}) as engine:
        checkpoint.assert_requests_match(engine, REQUESTS[:1])
