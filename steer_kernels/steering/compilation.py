"""Hooks that also work inside code that `torch.compile` has compiled.

Compiled code ignores hooks that are added after its first call, but it is guarded against a replaced
`forward`. So each hooked module also gets a `forward` attribute, which causes one recompilation. The new
graph calls the hooks' bodies through opaque custom operators, and therefore serves every later `steer` block.
"""

import inspect
import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from steer_kernels.models import structure
from steer_kernels.models.hooks import Hooks
from steer_kernels.models.sites import find_site_layers, get_site_module
from steer_kernels.models.types import Model
from steer_kernels.steering.points import add_point_hook, make_point, split_point
from steer_kernels.steering.positions import PassInputs, parse_pass_inputs
from steer_kernels.values.sites import SITES
from steer_kernels.values.vector import FINAL, HookPoint


class PassListener(Protocol):
    """Receives the passes of every thread."""

    is_additive: bool  # the gradient of `visit_hidden` is the identity, and reaches nothing else

    def start_pass(self, read_inputs: Callable[[], PassInputs]) -> None: ...

    def visit_hidden(self, point: HookPoint, hidden: Tensor) -> Tensor: ...

    def finish_pass(self) -> None: ...


_LISTENERS: dict[int, PassListener] = {}
_USER_COUNTS: Counter[nn.Module] = Counter()
_LOCK = threading.Lock()
_TAGS = (torch.Tag.cudagraph_unsafe,)  # a CUDA graph would not run the Python code again


@torch.library.custom_op("steer_kernels::start_pass", mutates_args=(), tags=_TAGS)
def _start_pass(
    handle: int,
    tokens: Tensor,
    attention_mask: Tensor | None,
    position_ids: Tensor | None,
    cached_length: Tensor | None,
) -> Tensor:
    """Return a copy of `tokens` for the model to use, so that the operator is kept and runs first."""
    # The compiled code reuses the memory of the arguments.
    copies: Any = [
        x if x is None else x.clone() for x in (tokens, attention_mask, position_ids, cached_length)
    ]
    if listener := _LISTENERS.get(handle):  # another thread's block can end during this pass
        listener.start_pass(lambda: PassInputs(*copies))
    return tokens.clone()


@torch.library.custom_op("steer_kernels::visit_hidden", mutates_args=(), tags=_TAGS)
def _visit_hidden(handle: int, layer: int, site_index: int, hidden: Tensor) -> Tensor:
    listener, point = _LISTENERS.get(handle), FINAL if layer < 0 else make_point(layer, SITES[site_index])
    return torch.empty_like(hidden).copy_(listener.visit_hidden(point, hidden) if listener else hidden)


_start_pass.register_fake(lambda handle, tokens, *_: torch.empty_like(tokens))
_start_pass.register_autograd(lambda _, gradient: (None, gradient, None, None, None))
_visit_hidden.register_fake(lambda handle, layer, site_index, hidden: torch.empty_like(hidden))
_visit_hidden.register_autograd(lambda _, gradient: (None, None, None, gradient))


class _UnconditionalHooks(Hooks):
    """The check of the current thread cannot be traced, so it is left to the listener."""

    def is_active(self) -> bool:
        return True


def _call_original(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return original(*args, **kwargs)


@torch.compiler.disable(
    reason="steer computes this gradient eagerly; use torch.no_grad(), or compile without fullgraph=True"
)
def _call_eagerly(function: Callable[..., Any], *args: Any) -> Any:
    return function(*args)


def _invalidate_compiled_code(module: nn.Module, hooks: Hooks) -> None:
    """Give `module` a `forward` attribute of its own until the last `hooks` that asked for it exits."""

    def remove_attribute() -> None:
        with _LOCK:
            _USER_COUNTS[module] -= 1
            if not _USER_COUNTS[module]:
                del _USER_COUNTS[module]
                if inspect.ismethod(vars(module).get("forward")):
                    del vars(module)["forward"]

    with _LOCK:
        if "forward" in vars(module) and module not in _USER_COUNTS:  # such as accelerate's
            hooks.wrap_method(module, "forward", _call_original)
            return
        # Guards compare a bound method by its code, but a wrapper by identity, which recompiles each time.
        vars(module).setdefault("forward", module.forward)
        _USER_COUNTS[module] += 1
        hooks.callback(remove_attribute)


@contextmanager
def attach_listener(
    model: Model, listener: PassListener, extra_points: Collection[HookPoint]
) -> Iterator[None]:
    """Inside, `listener` visits the output of every block, and `extra_points`.

    The site of an extra point is visited in every block, so that one graph serves all layers.
    """
    # The lowest free handle is reused, because the compiled code is guarded on it.
    handle = next(key for key in count() if _LISTENERS.setdefault(key, listener) is listener)

    def start_pass(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            return _call_eagerly(listener.start_pass, lambda: parse_pass_inputs(args, kwargs))
        inputs = parse_pass_inputs(args, kwargs)
        tokens, length = inputs.tokens, inputs.cached_length
        if length is not None and not isinstance(length, Tensor):
            length = torch.full((), length, dtype=torch.long, device=tokens.device)
        copy = _start_pass(handle, tokens, inputs.attention_mask, inputs.position_ids, length)
        return (
            tuple(copy if value is tokens else value for value in args),
            {name: copy if value is tokens else value for name, value in kwargs.items()},
        )

    def visit_hidden(point: HookPoint, hidden: Tensor) -> Tensor:
        if torch.compiler.is_dynamo_compiling() and (not torch.is_grad_enabled() or listener.is_additive):
            layer, site = split_point(point)
            return _visit_hidden(handle, -1 if layer == FINAL else layer, SITES.index(site), hidden)
        return _call_eagerly(listener.visit_hidden, point, hidden)

    def finish_pass(_: Any) -> None:
        if not torch.compiler.is_dynamo_compiling():
            _call_eagerly(listener.finish_pass)

    with _UnconditionalHooks(model) as hooks:
        hooks.callback(_LISTENERS.pop, handle)
        decoder, blocks = structure.get_decoder(model), structure.get_blocks(model)
        hooks.add_pre_hook(decoder, start_pass)
        hooks.add_post_hook(decoder, finish_pass)
        modules: dict[HookPoint, nn.Module] = dict(enumerate(blocks))
        if FINAL in extra_points:
            modules[FINAL] = structure.get_output_head(model)
        for site in {split_point(point)[1] for point in extra_points} - {"residual"}:
            modules |= {(k, site): get_site_module(model, k, site) for k in find_site_layers(model, site)}
        for point, module in modules.items():
            add_point_hook(hooks, point, visit_hidden, first=True)
            _invalidate_compiled_code(module, hooks)
        yield
