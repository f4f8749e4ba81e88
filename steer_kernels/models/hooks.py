"""Hooks and method wrappers that are removed on exit and do not affect other threads."""

import copy
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial, update_wrapper
from typing import Any, Self
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from steer_kernels.errors import InputError
from steer_kernels.models import fused_norm, onednn, sites, structure
from steer_kernels.models.sharding import forbid_retries_if_sharded, is_sharded
from steer_kernels.models.types import Model
from steer_kernels.values.sites import Site
from steer_kernels.values.vector import FINAL, HookPoint

type HiddenStateHook = Callable[[HookPoint, Tensor], Tensor | None]
"""Receives a hook point and its hidden states [B, T, D], and may return a replacement."""

_LOCK = threading.RLock()
_OPEN_HOOKS: list["Hooks"] = []
_MODEL_LOCKS: WeakKeyDictionary[nn.Module, Any] = WeakKeyDictionary()


class Hooks(ExitStack):
    """The hooks that one job attaches to a model for the duration of a `with` block.

    They are active in the thread that created them. `inherited` hooks are also active in threads that start
    later and attach none of their own, which is how transformers streams text.
    """

    def __init__(self, model: Model, inherited: bool = False) -> None:
        super().__init__()
        self._model, self._blocks, self._thread = model, structure.get_blocks(model), threading.get_ident()
        self._older_threads = set(threading.enumerate()) if inherited else None
        self.was_bypassed = False  # whether another thread has run the model without these hooks
        self.needs_whole_rows = False  # each row must be one sequence, with a mask that marks its end
        self.needs_row_order = False  # each row has its own setting

    def __enter__(self) -> Self:
        _OPEN_HOOKS.append(self)
        self.callback(_OPEN_HOOKS.remove, self)
        return self

    def add_hidden_hook(
        self, hook_point: HookPoint, hook: HiddenStateHook, first: bool = False, site: Site = "residual"
    ) -> None:
        """Call `hook` on a site of a block or on the head's input. With `first`, before existing hooks."""
        call_hook = partial(hook, hook_point)
        current_pass = threading.local()

        def record_batch_size(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            current_pass.batch_size = len(args[0] if args else kwargs["hidden_states"])

        def edit_input(edit: Callable[[Tensor], Tensor | None], args: tuple[Any, ...], kwargs: Any) -> Any:
            hidden = edit(args[0])
            return None if hidden is None else ((hidden, *args[1:]), kwargs)

        def edit_output(output: Any) -> Any:
            original = structure.get_hidden_states(output)
            if original.ndim == 2:  # the MLPs of OPT and Llama 4 return [B * T, D]
                hidden = call_hook(original.unflatten(0, (current_pass.batch_size, -1)))
                hidden = None if hidden is None else hidden.flatten(0, 1)
            else:
                hidden = call_hook(original)
            return None if hidden is None else structure.replace_hidden_states(output, hidden)

        if hook_point == FINAL:  # the head's input, also where a projection follows the final norm
            self.add_pre_hook(structure.get_output_head(self._model), partial(edit_input, call_hook), first)
        elif site == "residual":
            self.add_post_hook(self._blocks[hook_point], edit_output, first)
        elif site == "heads":
            projection = sites.get_site_module(self._model, hook_point, site)
            if is_sharded(self._model):
                call_hook = partial(sites.edit_sharded_heads, projection, call_hook)
            self.add_pre_hook(projection, partial(edit_input, call_hook), first)
        else:
            self.add_post_hook(sites.get_site_module(self._model, hook_point, site), edit_output, first)
            if site == "mlp":
                self.add_pre_hook(self._blocks[hook_point], record_batch_size)

    def add_pre_hook(self, module: nn.Module, hook: Callable[[Any, Any], Any], first: bool = False) -> None:
        """Call `hook(args, kwargs)` before `module` runs. It may return replacements for both."""

        def call_hook(_: nn.Module, *inputs: Any) -> Any:
            # torch omits `kwargs` if another thread removes the hook during the call.
            return hook(*inputs) if len(inputs) == 2 and self.is_active() else None

        self.enter_context(module.register_forward_pre_hook(call_hook, prepend=first, with_kwargs=True))

    def add_post_hook(self, module: nn.Module, hook: Callable[[Any], Any], first: bool = False) -> None:
        """Call `hook(output)` after `module` has run. It may return a replacement."""

        def call_hook(_: nn.Module, inputs: Any, output: Any) -> Any:
            return hook(output) if self.is_active() else None

        self.enter_context(module.register_forward_hook(call_hook, prepend=first))

    def wrap_method(self, module: nn.Module, name: str, wrapper: Callable[..., Any]) -> None:
        """Call `wrapper(original, ...)` instead of a method, which may be accelerate's or PEFT's wrapper."""
        with _LOCK:
            self.callback(_MethodWrapper(module, name, wrapper, self.is_active).remove)

    def is_active(self) -> bool:
        """Return whether the hooks apply to the current thread."""
        if threading.get_ident() == self._thread:
            return True
        if not self._is_inherited() or get_active_hooks(self._model):
            self.was_bypassed = True
            return False
        others = (hooks for hooks in tuple(_OPEN_HOOKS) if hooks._thread != self._thread)
        if any(hooks._blocks is self._blocks and hooks._is_inherited() for hooks in others):
            raise InputError(
                "two threads are steering this model, so it is ambiguous which edits apply to a third; "
                "enter `steer` in the thread that runs the model"
            )
        return True

    def _is_inherited(self) -> bool:
        return self._older_threads is not None and threading.current_thread() not in self._older_threads


class _MethodWrapper:
    """Wraps a method of one module. Wrappers form a linked list, since threads remove them in any order."""

    def __init__(
        self, module: nn.Module, name: str, wrapper: Callable[..., Any], is_active: Callable[[], bool]
    ):
        update_wrapper(self, getattr(module, name), updated=())
        self._attributes, self._name, self._wrapper, self._is_active = vars(module), name, wrapper, is_active
        self._original, self._previous, self._is_removed = (
            getattr(module, name),
            vars(module).get(name),
            False,
        )
        self._attributes[name] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._is_removed or not self._is_active():
            return self._original(*args, **kwargs)
        return self._wrapper(self._original, *args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """A copy of the module gets the unwrapped method."""
        return copy.deepcopy(self._original, memo)

    def remove(self) -> None:
        with _LOCK:
            self._is_removed = True
            while isinstance(top := self._attributes.get(self._name), _MethodWrapper) and top._is_removed:
                if top._previous is None:
                    del self._attributes[self._name]
                else:
                    self._attributes[self._name] = top._previous


class _SharedContext:
    """A process-wide, reference-counted context: the first thread enters it, and the last one exits it."""

    def __init__(self, create_context: Callable[[], AbstractContextManager[Any]]) -> None:
        self._create_context, self._reference_count, self._stack = create_context, 0, ExitStack()

    def __enter__(self) -> None:
        with _LOCK:
            if not self._reference_count:
                self._stack.enter_context(self._create_context())
            self._reference_count += 1

    def __exit__(self, *_: object) -> None:
        with _LOCK:
            self._reference_count -= 1
            if not self._reference_count:
                self._stack.close()


@contextmanager
def _disable_cudnn_attention() -> Iterator[None]:
    """cuDNN builds a plan for each new shape, and nearly every batch of ours has a new shape."""
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    yield
    torch.backends.cuda.enable_cudnn_sdp(was_enabled)


_FORCE_EAGER = _SharedContext(lambda: torch.compiler.set_stance("force_eager"))
"""Runs compiled models eagerly, because compiled code ignores hooks that are added after its first call."""
_NO_CUDNN_ATTENTION = _SharedContext(_disable_cudnn_attention)


def get_active_hooks(model: Model) -> list[Hooks]:
    """Return the hooks that the current thread has attached to `model`."""
    own = [hooks for hooks in tuple(_OPEN_HOOKS) if hooks._thread == threading.get_ident()]
    return [hooks for hooks in own if hooks._blocks is structure.get_blocks(model)]


@contextmanager
def inference_context(model: Model) -> Iterator[None]:
    """Set up our own forward passes: no dropout, gradients or compilation, and one thread per model.

    Linear layers and RMS norms run on faster, equivalent operations where there are any.
    """
    if any(hooks.needs_row_order for hooks in get_active_hooks(model)):
        raise InputError(
            "this call makes batches of its own, so it cannot run inside `steer` with a value for each row; "
            "give `steer` one strength, or give `generate` one for each prompt"
        )
    adapters = getattr(model, "peft_config", {}).values()
    if any(getattr(adapter, "alora_invocation_tokens", None) for adapter in adapters):
        raise InputError(f"cannot run the model: {structure.ALORA_REASON}")
    with _LOCK:
        model_lock = _MODEL_LOCKS.setdefault(structure.get_blocks(model), threading.RLock())
    with (
        model_lock,
        forbid_retries_if_sharded(model),
        Hooks(model) as hooks,
        structure.evaluation_mode(model),
        _FORCE_EAGER,
        _NO_CUDNN_ATTENTION,
    ):
        for layer in onednn.find_patchable_linears(model):
            hooks.wrap_method(layer, "forward", partial(onednn.forward_with_onednn, layer))
        for norm in fused_norm.find_fusable_norms(model):
            hooks.wrap_method(norm, "forward", partial(fused_norm.forward_with_fused_norm, norm))
        yield
