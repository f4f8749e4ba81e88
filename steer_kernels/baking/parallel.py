"""Collective operations for a model that is sharded over several ranks. Without sharding they are no-ops."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch.distributed as dist
from torch import Size, Tensor

from steer_kernels.errors import InputError
from steer_kernels.models.sharding import is_sharded
from steer_kernels.models.types import Model


def gather_inputs(rows: Tensor, weight: Any) -> Tensor:
    """Return the full inputs [T, I] of a row-parallel `weight` [D, I], given this rank's columns."""
    from torch.distributed.tensor import DTensor

    shape = Size([len(rows), weight.shape[1]])
    rows = DTensor.from_local(rows, weight.device_mesh, weight.placements, shape=shape, stride=(shape[1], 1))
    return rows.full_tensor()


def run_on_first_rank[T](model: Model, function: Callable[[], T]) -> T:
    """Call `function` on rank 0 only. Every rank returns its result, or raises if it raised."""
    if not is_sharded(model):
        return function()
    message: list[Any] = [None, None]  # the result and the error text
    if dist.get_rank() > 0:
        dist.broadcast_object_list(message, src=0)
        if message[1] is not None:
            raise InputError(f"on rank 0: {message[1]}")
        return message[0]
    try:
        message[0] = function()
    except BaseException as error:
        message[1] = str(error)
        raise
    finally:
        dist.broadcast_object_list(message, src=0)
    return message[0]


@contextmanager
def enter_on_first_rank[T](model: Model, context: AbstractContextManager[T]) -> Iterator[T]:
    """Enter `context` on rank 0 only. Every rank receives its value, and waits for its exit."""
    with ExitStack() as stack:
        yield run_on_first_rank(model, lambda: stack.enter_context(context))
        run_on_first_rank(model, stack.close)
