"""Device properties, launch options and argument preparation for every launcher."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor


class DeviceProperties(NamedTuple):
    multiprocessor_count: int
    is_hopper: bool


# An H100. It applies to tensors that are not on a GPU: in the interpreter, and when only compiling.
DEFAULT_PROPERTIES = DeviceProperties(132, is_hopper=True)


@cache
def _query_device_properties(device: torch.device) -> DeviceProperties:
    properties = torch.cuda.get_device_properties(device)
    return DeviceProperties(properties.multi_processor_count, properties.major == 9)


def get_device_properties(device: torch.device) -> DeviceProperties:
    return _query_device_properties(device) if device.type == "cuda" else DEFAULT_PROPERTIES


def build_launch_options(warp_count: int, limit_registers: bool = True) -> dict[str, Any]:
    """Return the options of every launch.

    Without `maxnreg`, ptxas may spill to fit one more program on a multiprocessor. Floating-point fusion is
    stated because its default differs between Triton's releases.
    """
    limit = {"maxnreg": min(2048 // warp_count, 255)} if limit_registers else {}
    return {"num_warps": warp_count, "enable_fp_fusion": True, **limit}


def pack_sides(positive: Tensor, negative: Tensor) -> tuple[Any, ...]:
    """Return both sides and their strides as one kernel argument, for `rows.load_sides`."""
    return (positive, *positive.stride(), negative, *negative.stride())


def ensure_contiguous(tensor: Tensor) -> Tensor:
    """Return `tensor` contiguous and 16-byte aligned. Triton would recompile for an unaligned pointer."""
    is_aligned = tensor.is_contiguous() and tensor.data_ptr() % 16 == 0
    return tensor if is_aligned else tensor.clone(memory_format=torch.contiguous_format)


def allocate_output(like: Tensor, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=like.device)


class CachedLauncher:
    """A kernel that is launched at every step. Only its first argument, the unspecialized step, changes.

    Triton looks up the compiled kernel from all arguments at each launch. This class caches the first lookup.
    """

    def __init__(self, kernel: Any, program_count: int, arguments: tuple[Any, ...], warp_count: int) -> None:
        self.kernel, self.grid, self.arguments = kernel, (program_count, 1, 1), arguments
        self.options = build_launch_options(warp_count) | {"num_stages": 1}
        self.launch: Callable[..., None] | None = None

    def __call__(self, step: int) -> None:
        if self.launch is not None:
            self.launch(step, *self.arguments)
        elif compiled := self.kernel[self.grid](step, *self.arguments, **self.options):  # None if interpreted
            self.launch = compiled[self.grid]


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up_to_power_of_two(minimum: int) -> int:
    return 1 << (minimum - 1).bit_length()
