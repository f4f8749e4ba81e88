"""Forward passes that stop at the deepest requested block, and that recover from running out of memory."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from steer_kernels.errors import InputError
from steer_kernels.models.hooks import Hooks
from steer_kernels.models.sharding import validate_retry
from steer_kernels.models.types import Model
from steer_kernels.report.progress import create_progress_bar

type TokenSequences = Sequence[list[int]]

_OUT_OF_MEMORY_MESSAGES = ("out of memory", "can't allocate memory")


class Batch(Protocol):
    """A subset of the planned token sequences, laid out for one forward pass."""

    @property
    def sequences(self) -> TokenSequences:
        """All planned sequences, including those of other batches."""

    @property
    def members(self) -> list[int]:
        """The indices in `sequences` of the sequences in this batch."""

    @property
    def shape(self) -> tuple[int, int]:
        """The number of rows, and of tokens per row."""

    def build_inputs(self, model: Model) -> dict[str, Any]:
        """Return the keyword arguments of the forward pass, on the model's input device."""

    def get_flat_indices(self, spans: Sequence[range]) -> list[int]:
        """Return the indices in `hidden.flatten(0, 1)` of each member's span of tokens, concatenated."""

    def split_in_half(self) -> Sequence["Batch"]:
        """Return two batches that hold the same members, of which there must be at least two."""


class _StopForward(Exception):
    """Ends a forward pass. Raise it only from a forward hook, after accelerate has offloaded the block."""


def copy_indices_to_device(indices: ArrayLike, device: torch.device) -> Tensor:
    """Return `indices` as an int64 tensor on `device`, without synchronising with the device."""
    return copy_array_to_device(np.asarray(indices, dtype=np.int64), device)


def copy_array_to_device(array: NDArray, device: torch.device) -> Tensor:
    """Return `array` as a tensor on `device`, without synchronising with the device."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def validate_token_count(hidden: Tensor, input_ids: Tensor) -> None:
    """Raise unless `hidden` [B, T, D] has one position for each input token."""
    if hidden.shape[1] != input_ids.shape[1]:
        raise InputError(
            f"the model computes {hidden.shape[1]} positions for {input_ids.shape[1]} tokens; "
            "a model that adds tokens of its own, as prompt tuning does, is not supported"
        )


def run_blocks(
    model: Model, inputs: Mapping[str, Any], layers: Sequence[int], visit: Callable[[int, Tensor], object]
) -> None:
    """Call `visit(layer, hidden)` for each of `layers`. Neither a deeper block nor the output head runs."""
    pending = set(layers)

    def visit_once(layer: int, hidden: Tensor) -> None:
        if layer in pending:  # a block that the model calls repeatedly is read at its first call
            validate_token_count(hidden, inputs["input_ids"])
            visit(layer, hidden)
            pending.remove(layer)
        if not pending:
            raise _StopForward

    with Hooks(model) as hooks:
        for layer in layers:
            hooks.add_hidden_hook(layer, visit_once)
        try:
            model(**inputs, output_hidden_states=False, output_attentions=False)
        except _StopForward:
            return
    raise InputError(f"the model never called the block of layer {min(pending)}; leave it out of `layers`")


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` is a failed allocation. Only CUDA has an exception class for that.

    Callers recover from such an error, so this raises where they must not: in the passes of a sharded model.
    """
    is_failed_allocation = isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError) and any(message in str(error) for message in _OUT_OF_MEMORY_MESSAGES)
    )
    if is_failed_allocation:
        validate_retry()
    return is_failed_allocation


def run_batches(
    batches: Sequence[Batch], process: Callable[[Batch], object], description: str | None
) -> None:
    """Call `process` on every batch. If one runs out of memory, it and all of a similar size are halved.

    `description` labels the progress bar; None disables it.
    """
    pending, token_limit = list(reversed(batches)), math.inf
    with create_progress_bar(sum(len(batch.members) for batch in batches), description, unit=" texts") as bar:
        while pending:
            batch = pending.pop()
            token_count, member_count = math.prod(batch.shape), len(batch.members)
            if token_count > token_limit and member_count > 1:
                pending.extend(reversed(batch.split_in_half()))
                continue
            try:
                process(batch)
                bar.update(member_count)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                if member_count == 1:
                    raise InputError(
                        f"the device runs out of memory on a single text of {token_count} tokens; shorten it"
                    ) from None
                token_limit = 0.75 * token_count
                pending.append(batch)
