"""Whether a model is sharded by tensor parallelism, in which case all ranks must run the same passes."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch.distributed as dist

from steer_kernels.errors import BackendError
from steer_kernels.models.types import Model

_FORBIDS_RETRIES = ContextVar("forbids_retries", default=False)


def is_sharded(model: Model) -> bool:
    return getattr(model, "_device_mesh", None) is not None and dist.get_world_size() > 1


@contextmanager
def forbid_retries_if_sharded(model: Model) -> Iterator[None]:
    """Make `validate_retry` raise inside the block, if `model` is sharded."""
    token = _FORBIDS_RETRIES.set(is_sharded(model))
    try:
        yield
    finally:
        _FORBIDS_RETRIES.reset(token)


def validate_retry() -> None:
    """Raise if this rank must not recover from a failed allocation.

    The other ranks are still in the pass that failed here, so a retry would mismatch their collectives.
    """
    if _FORBIDS_RETRIES.get():
        raise BackendError(
            "out of memory under tensor parallelism; lower token_budget or batch_size, or use more ranks"
        )
