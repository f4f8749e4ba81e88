"""Identify the compiled kernels that a call uses, and build a small probe call that uses the same ones.

Triton specializes a kernel on its dtypes and tile sizes, and on whether each pointer, stride and width is 1
or a multiple of 16. The user's rows are unsuitable as a probe: they may be zero, or so large that rounding
errors make logistic descent diverge from the reference.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from steer_kernels.backends.base import pad_row_count

_SIDES = ("positive", "negative")
_SPLIT_COUNT, _STEP_COUNT = 2, 3
_MAX_PERSISTENT_SPLITS, _MAX_PERSISTENT_PAIRS = 8, 1024
_INT64_STRIDE = 2**31  # a stride of at least this value is passed as int64


def fits_persistent_loop(labels: Tensor) -> bool:
    """Return whether `labels` [S, 2, P] have few enough splits and pairs for triton/persistent_loop.py."""
    return len(labels) <= _MAX_PERSISTENT_SPLITS and labels.shape[2] <= _MAX_PERSISTENT_PAIRS


class Layout(NamedTuple):
    """The properties of one side on which Triton specializes."""

    dtype: torch.dtype
    offset: int  # elements past a 16-byte boundary
    axes: tuple[int, ...]  # from the shortest stride to the longest
    strides: tuple[int, ...]  # 1, or stride % 16 plus 16 or plus _INT64_STRIDE

    @classmethod
    def from_tensor(cls, side: Tensor) -> "Layout":
        strides = [
            n if n == 1 else (16 if n < _INT64_STRIDE else _INT64_STRIDE) + n % 16 for n in side.stride()
        ]
        axes = sorted(range(3), key=side.stride)
        return cls(side.dtype, side.data_ptr() % 16 // side.itemsize, tuple(axes), tuple(strides))

    def build_tensor(self, values: Tensor) -> Tensor:
        strides, extent = list(self.strides), 1
        for axis in self.axes:
            if 1 < strides[axis] < _INT64_STRIDE:
                strides[axis] += pad_row_count(extent)
            extent += strides[axis] * (values.shape[axis] - 1)
        storage = values.new_zeros(self.offset + extent, dtype=self.dtype)
        return storage.as_strided(values.shape, strides, self.offset).copy_(values)


class Variant(NamedTuple):
    primitive: str
    device: torch.device
    layouts: tuple[Layout, ...]  # empty for a primitive on a Gram matrix
    pair_count: int  # of the probe call
    width: int
    parts: int
    centered: bool  # whether `shifted` or `gain` is set
    split_count: int = _SPLIT_COUNT  # of the probe call

    @classmethod
    def from_call(cls, primitive: str, arguments: dict[str, Any]) -> "Variant":
        """`arguments` maps the parameter names in `Backend` to the call's values."""
        layouts = tuple(Layout.from_tensor(arguments[side]) for side in _SIDES if side in arguments)
        if "matrix" in arguments:
            tensor, width, parts = arguments["matrix"], 64, 2 if "labels" in arguments else 1
            padded_count = tensor.shape[1] // parts
        else:
            tensor = arguments["positive"]
            padded_count, width, parts = (
                pad_row_count(tensor.shape[1]),
                tensor.shape[2],
                arguments.get("parts", 1),
            )
            if "coefficients" in arguments:
                parts = arguments["coefficients"].shape[2] // padded_count
        # Tile sizes change at 64 and 128 pairs only.
        pair_count = 61 if padded_count <= 64 else 125 if padded_count <= 128 else 141
        centered = arguments.get("shifted", False) or arguments.get("gain") is not None
        is_tiled = primitive == "run_descent" and not fits_persistent_loop(arguments["labels"])
        split_count = _MAX_PERSISTENT_SPLITS + 1 if is_tiled else _SPLIT_COUNT
        return cls(primitive, tensor.device, layouts, pair_count, width, parts, centered, split_count)

    def build_probe_arguments(self) -> dict[str, Any]:
        """Return arguments for any primitive, by name. The rows have small norms, to limit rounding error."""
        generator = torch.Generator("cpu").manual_seed(0)
        layer_count = 1 if any(layout.strides[0] >= _INT64_STRIDE for layout in self.layouts) else 2
        padded_count = pad_row_count(self.pair_count)

        def sample_normal(*shape: int) -> Tensor:
            values = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
            return values.to(self.device)

        def sample_per_pair(*shape: int) -> Tensor:
            return pad(sample_normal(*shape, self.pair_count), (0, padded_count - self.pair_count))

        labels = sample_per_pair(self.split_count, 2).round().sign()
        signs = labels[:, 0]
        arguments = {
            "parts": self.parts,
            "shifted": self.centered,
            "train_count": self.pair_count,
            "labels": labels,
            "signs": signs,
            "mask": signs.abs(),
            "start": normalize(sample_per_pair(layer_count, self.split_count) * signs, dim=-1),
            "skip": sample_normal(layer_count, self.split_count) > 0,
            "center": True,
            "gain": sample_normal(layer_count, self.split_count).sigmoid() if self.centered else None,
            "steps": _STEP_COUNT,
            "rate": 4.0,
            "decay": 0.3,
            "l2": 0.02,
        }
        if not self.layouts:
            rows = sample_per_pair(layer_count, self.width, self.parts).flatten(2) / self.width**0.5
            return arguments | {"matrix": rows.mT @ rows}
        for name, layout in zip(_SIDES, self.layouts, strict=True):
            # Without variance along their mean, the products of wide rows with it would cancel.
            mean_component = (1 + sample_normal(layer_count, self.pair_count, 1) / 2) * sample_normal(
                layer_count, 1, self.width
            )
            rows = sample_normal(layer_count, self.pair_count, self.width) + mean_component
            arguments[name] = layout.build_tensor(rows / self.width**0.5)
        origin = sample_normal(layer_count, 2, self.width) / self.width**0.5
        if self.primitive == "run_row_descent":  # its differences are never centered
            origin[:, : 1 if self.centered else 2] = 0
        return arguments | {
            "origin": origin,
            "vectors": sample_normal(layer_count, self.split_count, self.width),
            "coefficients": sample_per_pair(layer_count, self.split_count, self.parts).flatten(2),
        }
