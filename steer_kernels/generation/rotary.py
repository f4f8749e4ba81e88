"""Runs a decoding step's rotary embedding as one kernel, where that gives the same bits as the model's own.

transformers spells it out as ten operations per block, which is half of a step's small kernels. It is a
function in the model's Python module, so that name is rebound while a graph's step runs eagerly.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from steer_kernels.steering.kernels import load_checked_kernel, validate_outputs

_FUNCTION_NAME = "apply_rotary_pos_emb"
_LOCK = threading.RLock()  # two models can share a Python module


@contextmanager
def fuse_rotary_embedding(block: nn.Module) -> Iterator[None]:
    """Inside, this thread's single-token calls from the module that defines `block` use the kernel."""
    namespace, thread = vars(sys.modules.get(type(block).__module__, sys)), threading.get_ident()
    with _LOCK:
        if (original := namespace.get(_FUNCTION_NAME)) is None:
            yield
            return

        def rotate_states(*args: Any, **kwargs: Any) -> Any:
            kernel = None if kwargs or threading.get_ident() != thread else _select_kernel(original, args)
            return (kernel or original)(*args, **kwargs)

        namespace[_FUNCTION_NAME] = rotate_states
        try:
            yield
        finally:
            namespace[_FUNCTION_NAME] = original


def _select_kernel(original: Callable[..., Any], args: tuple[Any, ...]) -> Callable[..., Any] | None:
    if len(args) != 4 or not all(isinstance(x, Tensor) and x.dtype == args[0].dtype for x in args):
        return None
    query, key, cos, sin = args
    shape = (len(query), 1, query.shape[-1])
    if query.ndim != 4 or not all(
        x == shape for x in (query[:, 0].shape, key[:, 0].shape, cos.shape, sin.shape)
    ):
        return None
    return _load_kernel(original, query.device, query.dtype, (query.shape[1], key.shape[1], shape[2]))


@cache
def _load_kernel(
    original: Callable[..., Any], device: torch.device, dtype: torch.dtype, shape: tuple[int, int, int]
) -> Callable[..., Any] | None:
    try:
        check_rotation(original, torch.device("cpu"), dtype, shape)
    except Exception:  # another formula, such as interleaved pairs, or a function that needs a GPU
        return None
    check = partial(check_rotation, device=device, dtype=dtype, shape=shape)
    return load_checked_kernel("rotary:rotate_step", device, dtype, check)


def check_rotation(
    function: Callable[..., Any], device: torch.device, dtype: torch.dtype, shape: tuple[int, int, int]
) -> None:
    """Raise unless `function` rotates halves, bit for bit. `shape` is query heads, key heads and size."""
    (head_count, key_head_count, size), generator = shape, torch.Generator().manual_seed(0)
    query, key, cos, sin = inputs = [
        torch.randn(3, *middle, 1, size, generator=generator, device="cpu", dtype=torch.float32).to(dtype)
        for middle in ([head_count], [key_head_count], [], [])
    ]
    expected = [
        x * cos[:, None] + torch.cat([-x[..., size // 2 :], x[..., : size // 2]], -1) * sin[:, None]
        for x in (query, key)
    ]
    validate_outputs([x.cpu() for x in function(*(x.to(device) for x in inputs))], expected, 0)
