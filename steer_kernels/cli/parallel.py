"""`--tensor-parallel`: every rank runs the whole command, and rank 0 alone prints and writes."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from functools import wraps
from typing import Any

from typer import Exit

from steer_kernels.cli import output
from steer_kernels.cli.options import ModelOptions
from steer_kernels.errors import InputError

_COLLECTIVE_TIMEOUT = timedelta(hours=2)  # as in transformers: ranks can finish loading far apart


def support_tensor_parallel(command: Callable[..., None]) -> Callable[..., None]:
    """Wrap `command`, so that it runs in a process group if its `ModelOptions` ask for one."""

    @wraps(command)
    def run_command(**values: Any) -> None:
        with ExitStack() as stack:
            if any(isinstance(value, ModelOptions) and value.tensor_parallel for value in values.values()):
                stack.enter_context(_join_ranks())
            command(**values)

    return run_command


@contextmanager
def _join_ranks() -> Iterator[None]:
    """Run the block in the default process group. Only the rank that fails first reports its error.

    A rank that fails exits, and the launcher then stops the ranks that wait for it in a collective.
    """
    if "LOCAL_RANK" not in os.environ:
        raise InputError(
            "--tensor-parallel needs a launcher: torchrun --nproc-per-node 2 -m steer_kernels COMMAND ..."
        )
    from steer_kernels.sweeps.ranks import connect_ranks

    ranks = connect_ranks()
    if ranks.world_size == 1:
        yield
        return
    with ExitStack() as stack:
        if ranks.rank > 0:
            stack.enter_context(output.suppress_output())
        try:
            stack.enter_context(_open_process_group(ranks.store, ranks.rank, ranks.world_size))
            yield
        except Exit:
            raise
        except Exception as error:
            if not ranks.publish_error(error):
                raise Exit(1) from error
            raise


@contextmanager
def _open_process_group(store: Any, rank: int, world_size: int) -> Iterator[None]:
    """Bind the local rank's device and create the default process group."""
    import torch
    import torch.distributed as dist

    from steer_kernels.models.loading import select_device

    device = select_device()
    if device.type != "cpu":
        torch.accelerator.set_device_index(select_device(f"{device.type}:{os.environ['LOCAL_RANK']}"))
    backend = dist.get_default_backend_for_device(device)
    dist.init_process_group(
        backend, timeout=_COLLECTIVE_TIMEOUT, store=store, rank=rank, world_size=world_size
    )
    try:
        yield
    except BaseException:
        if backend == "gloo":  # NCCL would wait for the other ranks, and so keep this one from exiting
            dist.destroy_process_group()
        raise
    dist.destroy_process_group()
