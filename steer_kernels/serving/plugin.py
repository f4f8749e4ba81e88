"""The entry point that vLLM calls in each of its processes. It imports no torch until it is asked for."""

from contextlib import suppress
from functools import cache, wraps
from pkgutil import resolve_name
from typing import Any

from steer_kernels.errors import InputError
from steer_kernels.serving.options import (
    DIGEST_KEY,
    SALT_PREFIX,
    WORKER_EXTENSION,
    ServingOptions,
    get_steered_range,
    is_enabled,
    validate_vllm_version,
)


@cache
def register_plugin() -> None:
    """Make `additional_config={"steer_kernels": {...}}` enable steering."""
    from vllm.engine.arg_utils import EngineArgs

    create_config = EngineArgs.create_engine_config

    @wraps(create_config)
    def create_engine_config(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_enabled(self):
            return create_config(self, *args, **kwargs)
        validate_vllm_version()
        options = ServingOptions.from_config(self.additional_config)
        config = create_config(self, *args, **kwargs)
        _enable_steering(config, options)
        return config

    EngineArgs.create_engine_config = create_engine_config
    with suppress(InputError):  # another version is an error only where steering is asked for
        validate_vllm_version()
        _patch_block_hashes()


def _enable_steering(config: Any, options: ServingOptions) -> None:
    from vllm.logger import init_logger

    from steer_kernels.serving.frontend import patch_frontend
    from steer_kernels.serving.planning import EditPlanner

    _validate_features(config)
    parallel = config.parallel_config
    parallel.worker_extension_cls = parallel.worker_extension_cls or WORKER_EXTENSION
    if not issubclass(resolve_name(parallel.worker_extension_cls), resolve_name(WORKER_EXTENSION)):
        raise InputError(
            f"worker_extension_cls must be a subclass of {WORKER_EXTENSION}, "
            f"got {parallel.worker_extension_cls}"
        )
    config.additional_config = config.additional_config | options.to_config()
    planner = EditPlanner.from_config(config)
    # The compilation cache ignores hooks, but its key includes `additional_config`, and so the hooked layers.
    config.additional_config[DIGEST_KEY] = planner.digest
    patch_frontend()
    init_logger(f"vllm.{__name__}").info("Serving steering vectors: %s", ", ".join(planner.vectors))


def _validate_features(config: Any) -> None:
    """Reject features that split or reorder a batch's tokens, or bypass the hooks or the front end."""
    from vllm import envs

    parallel = config.parallel_config
    is_used = {
        "a pooling model": config.model_config.runner_type != "generate",
        "the Rust front end (VLLM_USE_RUST_FRONTEND)": envs.VLLM_USE_RUST_FRONTEND,
        "microbatching (enable_dbo, ubatch_size)": parallel.use_ubatching,
        "prefill_context_parallel_size": parallel.prefill_context_parallel_size > 1,
        "sequence-parallel experts": parallel.use_sequence_parallel_moe,
        "kv_sharing_fast_prefill": config.cache_config.kv_sharing_fast_prefill,
        "monokernel": config.kernel_config.monokernel,
        "a KV connector (kv_transfer_config)": getattr(config.kv_transfer_config, "kv_connector", None),
    }
    if features := [name for name, value in is_used.items() if value]:
        raise InputError(f"steering does not support {' or '.join(features)}; start vLLM without it")


def _patch_block_hashes() -> None:
    """Add each bound of a steered range to the hash of the cache block that contains it.

    With the prompt length in the salt instead, prompts of different lengths would share no prefix.
    """
    from vllm.v1.core import kv_cache_utils

    generate_keys = kv_cache_utils.generate_block_hash_extra_keys

    @wraps(generate_keys)
    def generate_extra_keys(request: Any, start: int, end: int, media_index: int) -> tuple[Any, int]:
        keys, media_index = generate_keys(request, start, end, media_index)
        if request.cache_salt and request.cache_salt.startswith(SALT_PREFIX):
            for bound in get_steered_range(request.cache_salt.split("@")[1], request.num_prompt_tokens):
                if start <= bound < end:
                    keys = (*(keys or ()), ("steering_bound", bound))
        return keys, media_index

    kv_cache_utils.generate_block_hash_extra_keys = generate_extra_keys
