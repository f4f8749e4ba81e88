"""The Triton backend: its launchers as custom ops, and the cost model that selects the Gram matrix."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from steer_kernels.backends.base import Gram, Workload, pad_row_count
from steer_kernels.backends.torch import backend as torch_backend
from steer_kernels.backends.triton import (
    combine,
    gram,
    mean,
    persistent_loop,
    project,
    resident_loops,
    row_loops,
    tiled_loops,
)
from steer_kernels.backends.triton.launch import allocate_output, ensure_contiguous

type Launcher = Callable[..., Any]

_library = torch.library.Library("steer_kernels", "DEF")


def _register_op(fake_function: Launcher) -> Callable[[Launcher], Launcher]:
    """Register a launcher as `torch.ops.steer_kernels.<name>`. `fake_function` allocates its outputs."""

    def register_launcher(launcher: Launcher) -> Launcher:
        @wraps(launcher)
        def launch_on_device(first: Tensor, *rest: Any) -> Any:
            with torch.cuda.device(first.get_device()):
                return launcher(first, *rest)

        name = launcher.__name__
        _library.define(name + torch.library.infer_schema(launcher, mutates_args=()))
        _library.impl(name, launch_on_device, "CUDA")
        _library.impl(name, launcher, "CPU")  # under the interpreter
        torch.library.register_fake(f"steer_kernels::{name}", fake_function, lib=_library)
        return getattr(torch.ops.steer_kernels, name).default

    return register_launcher


def _allocate_mean(p: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return allocate_output(p, p.shape[0], 2, p.shape[2]), allocate_output(p, p.shape[0])


def _allocate_gram(p: Tensor, n: Tensor, parts: int, shifted: bool) -> tuple[Tensor, ...]:
    row_count = parts * pad_row_count(p.shape[1])
    return (
        *_allocate_mean(p),
        allocate_output(p, p.shape[0], row_count, row_count),
        allocate_output(p, p.shape[0], row_count),
    )


def _allocate_projection(
    p: Tensor, n: Tensor, origin: Tensor, vectors: Any, parts: int
) -> tuple[Tensor, ...]:
    split_count = 1 if vectors is None else vectors.shape[1]
    return tuple(
        allocate_output(p, p.shape[0], split_count, parts * pad_row_count(p.shape[1])) for _ in range(2)
    )


def _allocate_scatter(
    p: Tensor, n: Tensor, origin: Tensor, mask: Tensor, vectors: Tensor
) -> tuple[Tensor, ...]:
    return allocate_output(p, p.shape[0], *mask.shape), allocate_output(p, *vectors.shape)


def _allocate_vectors(p: Tensor, n: Tensor, origin: Tensor, coefficients: Tensor) -> Tensor:
    return allocate_output(p, *coefficients.shape[:2], p.shape[2])


def _allocate_coefficients(matrix: Tensor, labels: Tensor, *_: Any) -> Tensor:
    return allocate_output(matrix, matrix.shape[0], labels.shape[0], matrix.shape[1])


def _allocate_row_coefficients(p: Tensor, n: Tensor, origin: Tensor, labels: Tensor, *_: Any) -> Tensor:
    return allocate_output(p, p.shape[0], labels.shape[0], 2 * labels.shape[2])


_mean_op = _register_op(_allocate_mean)(mean.compute_mean)
_gram_op = _register_op(_allocate_gram)(gram.compute_gram)
_project_op = _register_op(_allocate_projection)(project.project_rows)
_scatter_op = _register_op(_allocate_scatter)(row_loops.multiply_scatter)
_row_descent_op = _register_op(_allocate_row_coefficients)(row_loops.run_row_descent)
combine_rows = _register_op(_allocate_vectors)(combine.combine_rows)


def compute_mean(positive: Tensor, negative: Tensor) -> tuple[Tensor, Tensor]:
    origin, squares = _mean_op(positive, negative, False)
    return origin[:, 0], squares


def compute_gram(positive: Tensor, negative: Tensor, parts: int, shifted: bool, train_count: int) -> Gram:
    return Gram(*_gram_op(positive, negative, parts, shifted))


def project_rows(positive: Tensor, negative: Tensor, origin: Tensor, vectors: Tensor, parts: int) -> Tensor:
    return _project_op(positive, negative, origin, vectors, parts)[0]


def compute_norms(positive: Tensor, negative: Tensor, origin: Tensor, parts: int) -> Tensor:
    return _project_op(positive, negative, origin, None, parts)[1][:, 0]


@_register_op(_allocate_coefficients)
def iterate_power(
    matrix: Tensor, signs: Tensor, start: Tensor, skip: Tensor, steps: int, center: bool
) -> Tensor:
    loops = resident_loops if resident_loops.supports_matrix(matrix, parts=1) else tiled_loops
    return loops.iterate_power(matrix, *map(ensure_contiguous, (signs, start, skip)), steps, center)


@_register_op(_allocate_coefficients)
def run_descent(
    matrix: Tensor, labels: Tensor, gain: Tensor | None, steps: int, rate: float, decay: float, l2: float
) -> Tensor:
    labels, gain = ensure_contiguous(labels), None if gain is None else ensure_contiguous(gain)
    if resident_loops.supports_matrix(matrix, parts=2):
        return resident_loops.run_descent(matrix, labels, gain, steps, rate, decay, l2)
    if persistent_loop.supports_problem(labels, gain):
        return persistent_loop.run_descent(matrix, labels, steps, rate, decay, l2)
    return tiled_loops.run_descent(matrix, labels, gain, steps, rate, decay, l2)


def multiply_scatter(positive: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    is_supported = positive.shape[2] <= row_loops.MAX_WIDTH
    return (_scatter_op if is_supported else torch_backend.multiply_scatter)(positive, *arguments)


def run_row_descent(positive: Tensor, *arguments: Any) -> Tensor:
    is_supported = positive.shape[2] <= row_loops.MAX_WIDTH
    return (_row_descent_op if is_supported else torch_backend.run_row_descent)(positive, *arguments)


def prefers_gram(workload: Workload) -> bool:
    """Return whether the Gram matrix is cheaper. Costs are bytes read per layer, estimated and not measured.

    A step reads 2 bytes per matrix entry. One program sums a split's partial products, which doubles that for
    a single layer. Computing an entry costs 0.03 bytes per column. After each Lanczos pass, the
    synchronization with the host costs as much as reading 1 GB.
    """
    row_count = workload.parts * pad_row_count(workload.pair_count)
    if row_count <= 1024 or workload.width > 8192:  # wider rows do not fit in registers
        return True
    gram_cost = row_count**2 * (
        0.03 * workload.width + workload.steps * (2 + 2 / workload.layer_count + workload.split_count / 16)
    )
    pass_bytes = workload.split_count * 2 * workload.pair_count * workload.width * workload.dtype.itemsize
    return gram_cost < workload.read_count * (
        pass_bytes + (1e9 / workload.layer_count if workload.parts == 1 else 0)
    )
