"""Decides whether the decode loop serves a model exactly: by its structure, and by a short trial run."""

import inspect
import math
from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from steer_kernels.backends.precision import has_reduced_matmul_precision
from steer_kernels.batching.passes import copy_indices_to_device, is_out_of_memory
from steer_kernels.generation.cache import PassCache
from steer_kernels.generation.prefill import Row
from steer_kernels.generation.runner import Runner
from steer_kernels.generation.workspace import Workspace
from steer_kernels.models import structure
from steer_kernels.models.hooks import Hooks
from steer_kernels.models.types import Model
from steer_kernels.steering.kernels import validate_outputs

_ATTENTION_LAYERS = {"DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer"}
_RECURRENT_LAYERS = {
    "LinearAttentionLayer",
    "LinearAttentionAndFullAttentionLayer",
    "LinearAttentionAndSlidingWindowAttentionLayer",
}
_TRIAL_TEXTS = ((11, 12, 13, 14, 15, 16), (11, 12, 17, 18, 19, 20))


class ModelProfile(NamedTuple):
    """What the decode loop needs to know about a model that it serves."""

    max_length: float  # of a prompt with its answer
    is_recurrent: bool
    column_bytes: int
    state_bytes: int


_PROFILES: WeakKeyDictionary[nn.Module, tuple[torch.dtype, ModelProfile | None]] = WeakKeyDictionary()


def has_foreign_hooks(modules: Iterable[nn.Module]) -> bool:
    """Return whether there are forward hooks, other than those of transformers and of tensor parallelism."""
    registry = nn.modules.module
    groups = [registry._global_forward_hooks, registry._global_forward_pre_hooks]
    groups += [
        hooks for module in modules for hooks in (module._forward_hooks, module._forward_pre_hooks) if hooks
    ]
    origins = (getattr(hook, "__module__", None) or "" for hooks in groups for hook in hooks.values())
    return not all(origin.startswith(("transformers.", "torch.distributed.")) for origin in origins)


def get_model_profile(model: Model) -> ModelProfile | None:
    """Return the model's profile, or None if it must stay on `model.generate`."""
    if any(adapter.is_prompt_learning for adapter in getattr(model, "peft_config", {}).values()):
        return None  # PEFT inserts the virtual tokens
    blocks, dtype = structure.get_blocks(model), structure.get_compute_dtype(model)
    if blocks not in _PROFILES or _PROFILES[blocks][0] != dtype:
        try:
            profile = _run_trial(model)
        except (
            Exception
        ) as error:  # an unsupported model fails in any way; a real fault recurs in the fallback
            if is_out_of_memory(error) or has_foreign_hooks(model.modules()):
                return None  # not cached, because the model may not be the cause
            profile = None
        _PROFILES[blocks] = dtype, profile
    return _PROFILES[blocks][1]


def _call_forward(module: nn.Module, _: object, /, *args: Any, **kwargs: Any) -> Any:
    return module.forward(*args, **kwargs)


def _run_trial(model: Model) -> ModelProfile:
    """Raise unless ragged prefills, steps and a slot move give the hidden states of a plain forward pass."""
    layers = PassCache(config=model.config).layers
    layer_types = {type(layer).__name__ for layer in layers}
    is_recurrent = bool(layer_types & _RECURRENT_LAYERS)
    if layer_types - _ATTENTION_LAYERS - _RECURRENT_LAYERS:
        raise NotImplementedError(f"the cache has layers of types {sorted(layer_types)}")
    workspace, (long_text, short_text) = Workspace(model), _TRIAL_TEXTS
    workspace.reserve_slots(2, len(long_text))
    runner = Runner(model, workspace, None, packs_prompts=not is_recurrent, token_budget=64)
    rows = [Row(long_text[:5], slot=0), Row(short_text[:3], slot=1)]

    def run_step(ids: list[int], positions: list[int]) -> Tensor:
        workspace.step_inputs[:2, : len(ids)] = copy_indices_to_device([ids, positions], workspace.device)
        return runner.run_step(len(ids), len(long_text))[0]

    with Hooks(model) as hooks:
        for module in model.modules():  # the user's hooks do not see the trial
            if has_foreign_hooks([module]):
                hooks.wrap_method(module, "_call_impl", partial(_call_forward, module))
        # The head is skipped, so the "logits" are the hidden states that it would receive.
        hooks.wrap_method(structure.get_output_head(model), "_call_impl", runner.select_last_tokens)
        inputs = copy_indices_to_device(_TRIAL_TEXTS, workspace.device)
        expected = model(input_ids=inputs, use_cache=False, return_dict=True).logits
        with runner.attach():
            actual = [*runner.prefill_rows(rows), *run_step([long_text[5], short_text[3]], [5, 3])]
            runner.compact_rows(rows[1:], 1, 4)
            actual += [*run_step([short_text[4]], [4])]
    is_full_precision = (
        structure.get_compute_dtype(model).itemsize > 2
        and not torch.is_autocast_enabled(workspace.device.type)
        and not has_reduced_matmul_precision()
    )
    tolerance = 1e-3 if is_full_precision else 0.2
    validate_outputs(actual, expected[[0, 1, 0, 1, 1], [4, 2, 5, 3, 4]], tolerance)

    assert runner.last_attention
    calls, max_length = runner.last_attention.calls, structure.get_rope_switch_length(model) or math.inf
    # In 16 bits the tolerance is too wide to show every fault, so the structure is checked too.
    if len(calls) < sum(
        type(layer).__name__ not in ("LinearAttentionLayer", "DummyLayer") for layer in layers
    ):
        raise NotImplementedError("some layers do not use transformers' attention interface")
    parameter_names = inspect.signature(structure.get_decoder(model).forward).parameters
    if calls and not ("position_ids" in parameter_names and structure.has_causal_attention(model)):
        raise NotImplementedError("the attention is not causal, or the model takes no position_ids")
    for module, parameters in calls:
        # Some models apply a window or chunks through the mask alone, which matters only in longer texts.
        index = getattr(module, "layer_idx", -1)
        if index in range(len(layers)) and type(layers[index]).__name__ != "DummyLayer":
            windows = {
                parameters.window or math.inf,
                getattr(layers[index], "sliding_window", None) or math.inf,
            }
            max_length = min(max_length, *windows) if len(windows) > 1 else max_length
    return ModelProfile(max_length, is_recurrent, *workspace.cache.count_bytes())
