"""What stops start-up, and what the plug-in leaves alone."""

import pytest
import torch
from vllm import EngineArgs
from vllm.exceptions import VLLMValidationError

from steer_kernels import InputError
from steer_kernels.models.structure import get_blocks
from steer_kernels.serving import options
from tests.serving.engine.engines import TOKENS, Checkpoint, make_sampling_params
from tests.support.serving import DOCUMENTS


@pytest.fixture
def checkpoint(tmp_path):
    return Checkpoint.create(tmp_path, "llama")


@pytest.mark.parametrize("family", ["llama", pytest.param("qwen3", marks=pytest.mark.slow)])
@pytest.mark.parametrize("changed", ["embeddings", "last block"])
def test_vector_of_another_model_stops_startup(tmp_path, family, changed):
    checkpoint = Checkpoint.create(tmp_path, family)
    model = checkpoint.model
    with torch.no_grad():
        for weight in (model if changed == "embeddings" else get_blocks(model)[-1]).parameters():
            weight *= 1.1
    model.save_pretrained(tmp_path / "model")
    with pytest.raises(InputError, match=f"'calm'.*another model.*its {changed}"), checkpoint.start_engine():
        pass


def test_untested_block_class_stops_startup(tmp_path):
    checkpoint = Checkpoint.create(tmp_path, "cohere")
    with pytest.raises(InputError, match=r"not tested.*CohereDecoderLayer"), checkpoint.start_engine():
        pass


@pytest.mark.parametrize(
    ("engine_options", "message"),
    [
        ({"runner": "pooling"}, "a pooling model"),
        ({"kv_sharing_fast_prefill": True}, "kv_sharing_fast_prefill"),
        ({"worker_extension_cls": "collections.Counter"}, "must be a subclass"),
        ({"additional_config": {"steer_kernels": "vectors"}}, "must be a mapping"),
        ({"additional_config": {"steer_kernels": {"vector": "v"}}}, 'did you mean "vectors"'),
    ],
)
def test_unsupported_options_stop_startup(checkpoint, engine_options, message):
    with pytest.raises(InputError, match=message):
        EngineArgs(**checkpoint.get_engine_options(**engine_options)).create_engine_config()


def test_another_vllm_version_is_an_error_only_with_steering(checkpoint, monkeypatch):
    plain = EngineArgs(**checkpoint.get_engine_options(additional_config={}))
    monkeypatch.setattr(options, "version", lambda _: "0.37.0")
    assert plain.create_engine_config().additional_config == {}
    with pytest.raises(InputError, match=r"requires vLLM 0\.36, but the installed version is 0\.37\.0"):
        EngineArgs(**checkpoint.get_engine_options()).create_engine_config()


def test_invalid_request_raises_and_the_engine_continues(checkpoint):
    with checkpoint.start_engine() as engine:
        valid, forged = make_sampling_params(DOCUMENTS[0]), make_sampling_params(None)
        forged.extra_args = {"steer_kernels": [b"", 0, 1]}
        for parameters, salt, message in [
            (make_sampling_params({"edits": [{"add": "absent"}]}), None, "unknown vector 'absent'"),
            (forged, None, "reserved"),
            (valid, "steer_kernels@all@0", "reserved"),
        ]:
            with pytest.raises(VLLMValidationError, match=message):
                engine.generate({"prompt_token_ids": [1], "cache_salt": salt}, parameters, use_tqdm=False)
        assert valid.extra_args == {"steering": DOCUMENTS[0]}
        checkpoint.assert_requests_match(engine, [(DOCUMENTS[0], TOKENS[:5])])


def test_engine_without_the_option_is_unchanged(checkpoint):
    with checkpoint.start_engine(additional_config={}) as engine:
        assert engine.llm_engine.vllm_config.parallel_config.worker_extension_cls == ""
        assert engine.apply_model(lambda model: any(m._forward_hooks for m in model.modules())) == [False]
        parameters = [make_sampling_params(document) for document in (None, DOCUMENTS[0], "not JSON")]
        outputs = [
            engine.generate({"prompt_token_ids": TOKENS[:33]}, p, use_tqdm=False)[0] for p in parameters
        ]
        assert [output.num_cached_tokens for output in outputs] == [0, 32, 32]
        assert len({tuple(output.outputs[0].token_ids) for output in outputs}) == 1
