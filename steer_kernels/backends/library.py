"""The ctypes binding of the C++ library. `Rows` mirrors `SteerRows` in csrc/api.h, and so on."""

import ctypes
from ctypes import Structure, c_double, c_int32, c_int64, c_void_p
from importlib.util import find_spec

import torch
from torch import Tensor

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
MIN_WIDTH = 32  # the kernels load two AVX-512 vectors at a time
LANES = 16  # the maximum SIMD width, in floats

_library = ctypes.CDLL(getattr(find_spec("steer_kernels.backends._loops"), "origin", None))


def _declare_fields(*groups: tuple[type, str]) -> list[tuple[str, type]]:
    return [(name, c_type) for c_type, names in groups for name in names.split()]


class _TensorStructure(Structure):
    """Stores each tensor field as the address of a contiguous tensor, and keeps that tensor alive."""

    def __init__(self, *values: object) -> None:
        self._values = [value.contiguous() if isinstance(value, Tensor) else value for value in values]
        super().__init__(*(item.data_ptr() if isinstance(item, Tensor) else item for item in self._values))


class _Side(Structure):
    _fields_ = _declare_fields((c_void_p, "values"), (c_int64, "layer_stride pair_stride"))


class Rows(_TensorStructure):
    _fields_ = _declare_fields(
        (_Side, "positive negative"),
        (c_void_p, "origin"),
        (c_int32, "layer_count pair_count width dtype thread_count lanes"),
    )

    def __init__(self, positive: Tensor, negative: Tensor, origin: Tensor | None = None) -> None:
        sides = [
            (side.data_ptr(), side.stride(0) * side.itemsize, side.stride(1) * side.itemsize)
            for side in (positive, negative)
        ]
        dtype = DTYPES.index(positive.dtype)
        super().__init__(*sides, origin, *positive.shape, dtype, torch.get_num_threads(), LANES)


class Matrices(Structure):
    _fields_ = _declare_fields(
        (c_void_p, "values"),
        (c_int64, "layer_stride row_stride"),
        (c_int32, "layer_count row_count thread_count lanes"),
    )

    def __init__(self, matrix: Tensor) -> None:
        thread_count = torch.get_num_threads()
        super().__init__(matrix.data_ptr(), *matrix.stride()[:2], *matrix.shape[:2], thread_count, LANES)


class PowerConfig(_TensorStructure):
    _fields_ = _declare_fields(
        (c_void_p, "signs skip_first_step"), (c_int32, "split_count step_count center")
    )


class LanczosConfig(_TensorStructure):
    _fields_ = _declare_fields(
        (c_void_p, "signs start"), (c_int32, "split_count center completed_steps step_count")
    )


class DescentConfig(_TensorStructure):
    _fields_ = _declare_fields(
        (c_void_p, "labels logit_scale"),
        (c_int32, "split_count step_count"),
        (c_double, "learning_rate decay l2"),
    )


class Linear(Structure):
    """Takes addresses, because a decoding step builds hundreds and the conversion of tensors is slow."""

    _fields_ = _declare_fields(
        (c_void_p, "inputs weight"), (c_int32, "row_count input_size output_size thread_count lanes")
    )


class Norm(Structure):
    _fields_ = _declare_fields(
        (c_void_p, "inputs weight"), (c_int32, "row_count size thread_count lanes"), (c_double, "epsilon")
    )


class Attention(_TensorStructure):
    _fields_ = _declare_fields(
        (c_void_p, "queries keys values positions"),
        (c_int32, "row_count key_head_count group_size capacity key_size value_size"),
        (c_int32, "window thread_count lanes"),
        (c_double, "scale"),
    )


def _convert_argument(value: Structure | Tensor | int) -> object:
    if isinstance(value, Structure):
        return ctypes.byref(value)
    return c_void_p(value.data_ptr()) if isinstance(value, Tensor) else int(value)


def call_function(name: str, *arguments: Structure | Tensor | int) -> None:
    """Call `steer_<name>`. Structures and tensors are passed by address, so tensors must be contiguous."""
    if getattr(_library, f"steer_{name}")(*map(_convert_argument, arguments)):
        raise MemoryError(f"the native backend ran out of memory in steer_{name}; use fewer pairs or layers")
