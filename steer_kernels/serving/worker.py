"""The plug-in's part in each vLLM worker: it checks the loaded model and connects a `BatchEditor` to it."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from torch import Tensor, nn
from vllm.distributed import get_pp_group, get_tensor_model_parallel_rank
from vllm.model_executor.models.utils import PPMissingLayer

from steer_kernels.errors import InputError
from steer_kernels.serving.editor import BatchEditor, PlannedSteering
from steer_kernels.serving.options import DIGEST_KEY, PLUGIN_NAME, is_enabled
from steer_kernels.serving.planning import EditPlanner
from steer_kernels.values.model_info import FINGERPRINT_SIZE, ModelInfo

# `make test-vllm` compares each of these with `steer`. Other classes can return unreduced partial sums, or a
# residual that the next block ignores, and would then be steered wrongly without an error.
TESTED_BLOCK_CLASSES = {
    "transformers.models.llama.modeling_llama.LlamaDecoderLayer",
    "transformers.models.qwen2.modeling_qwen2.Qwen2DecoderLayer",
    "vllm.model_executor.models.gemma3.Gemma3DecoderLayer",
    "vllm.model_executor.models.mistral.MistralDecoderLayer",
    "vllm.model_executor.models.mixtral.MixtralDecoderLayer",
    "vllm.model_executor.models.qwen3.Qwen3DecoderLayer",
    "vllm.model_executor.models.qwen3_moe.Qwen3MoeDecoderLayer",
}


class SteeringExtension:
    """vLLM adds this class to the bases of its worker."""

    def init_worker_extension(self: Any) -> None:
        """Called after the model runner is created, and before it loads the model."""
        runner, config = self.model_runner, self.vllm_config
        if not is_enabled(config) or DIGEST_KEY not in config.additional_config:
            raise InputError(
                f'the steering worker needs the plug-in "{PLUGIN_NAME}" and its entry in additional_config; '
                "install this package, and list the plug-in in VLLM_PLUGINS if that is set"
            )
        planner = EditPlanner.from_config(config)
        editor = BatchEditor(planner, runner.max_num_reqs, runner.input_buffers.positions, runner.dtype)

        def add_hooks(*_: Any) -> None:
            decoder = _find_decoder(runner.get_model(), config.model_config.get_total_num_hidden_layers())
            if get_tensor_model_parallel_rank() == 0:  # whose shards hold the fingerprint's rows
                _validate_vectors(planner, decoder, config.model_config)
            for layer in planner.layers:
                if not isinstance(block := decoder.layers[layer], PPMissingLayer):
                    editor.add_hook(block, layer)

        def assign_slots(_: None, scheduler_output: Any) -> None:
            slots, requests = runner.req_states.req_id_to_index, scheduler_output.scheduled_new_reqs
            editor.assign_slots({slots[new.req_id]: _read_steering(new.sampling_params) for new in requests})

        _call_after(runner, "load_model", add_hooks)
        _call_after(runner, "add_requests", assign_slots)  # a request is added again after preemption
        _call_after(runner, "prepare_inputs", lambda batch, *_: editor.prepare_batch(batch))


def _call_after(instance: Any, method_name: str, callback: Callable[..., None]) -> None:
    """Call `callback(result, *args)` whenever the method returns."""
    method = getattr(instance, method_name)

    @wraps(method)
    def call_method(*args: Any, **kwargs: Any) -> Any:
        result = method(*args, **kwargs)
        callback(result, *args)
        return result

    setattr(instance, method_name, call_method)


def _read_steering(sampling_params: Any) -> PlannedSteering | None:
    arguments = getattr(sampling_params, "extra_args", None) or {}
    if arguments.get("steering") is not None:  # the front end replaces this key
        raise RuntimeError(
            "a request's steering bypassed the plug-in's front end; create the engine in the process that "
            "calls EngineArgs.create_engine_config"
        )
    return PlannedSteering(*arguments[PLUGIN_NAME]) if PLUGIN_NAME in arguments else None


def _find_decoder(model: nn.Module, layer_count: int) -> Any:
    """Return the module whose `layers` are the decoder blocks. Raise if their class is not tested."""
    found: set[str] = set()
    for module in model.modules():
        if (
            isinstance(blocks := getattr(module, "layers", None), nn.ModuleList)
            and len(blocks) == layer_count
        ):
            names = {f"{cls.__module__}.{cls.__name__}" for cls in set(map(type, blocks)) - {PPMissingLayer}}
            if names <= TESTED_BLOCK_CLASSES:
                return module
            found |= names
    expected = sorted(name.rpartition(".")[2] for name in TESTED_BLOCK_CLASSES)
    raise InputError(
        f"steering is not tested with the blocks of {type(model).__name__} {sorted(found)}; expected one of "
        f"{', '.join(expected)} in vLLM's default implementation; serve an adapter from `bake` instead"
    )


def _validate_vectors(planner: EditPlanner, decoder: Any, model_config: Any) -> None:
    """Compare each vector's fingerprint with the weights that `identify_model` samples."""
    embeddings, is_first_stage = _sample_weights(decoder.embed_tokens), get_pp_group().is_first_rank
    attention = getattr(decoder.layers[-1], "self_attn", None)
    queries = _sample_weights(getattr(attention, "qkv_proj", None) or getattr(attention, "q_proj", None))
    for name, vector in planner.vectors.items():
        # Only the first pipeline stage can compare the embeddings.
        prefix = embeddings if is_first_stage else (vector.model.fingerprint or ())[:FINGERPRINT_SIZE]
        fingerprint = (*prefix, *queries) if prefix else None
        info = ModelInfo(model_config.model, None, model_config.hf_config.model_type, fingerprint=fingerprint)
        planner.validate_vector(name, info)


def _sample_weights(module: nn.Module | None) -> list[float]:
    """Return the start of the weight's diagonal, or nothing if it is quantised or on another stage."""
    weight = getattr(module, "weight", None)
    if not isinstance(weight, Tensor) or weight.ndim != 2 or not weight.is_floating_point():
        return []
    return weight.diagonal()[:FINGERPRINT_SIZE].nan_to_num().tolist() if weight.itemsize > 1 else []
