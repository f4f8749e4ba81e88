"""The native backend, implemented in csrc/. Input that it cannot read in place uses the torch backend."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from steer_kernels.backends import library
from steer_kernels.backends.base import (
    Gram,
    Krylov,
    Workload,
    has_contiguous_rows,
    pad_row_count,
    split_evenly,
)
from steer_kernels.backends.library import DescentConfig, Matrices, Rows, call_function
from steer_kernels.backends.torch import backend as torch_backend

_MAX_SPLIT_COUNT = 16  # above this, a matrix product is faster than one dot product per split
_MAX_LANCZOS_ELEMENTS = 3 * 2**20  # per layer; two such layers of fp32 differences fit in cache
_CACHE_BYTES = 24 * 2**20  # the assumed usable size of the last-level cache


def _is_supported(positive: Tensor, negative: Tensor, split_count: int = 1) -> bool:
    is_readable = has_contiguous_rows(positive, negative) and positive.dtype in library.DTYPES
    return is_readable and positive.shape[2] >= library.MIN_WIDTH and split_count <= _MAX_SPLIT_COUNT


def _allocate_zeros(like: Tensor, *shape: int) -> Tensor:
    return like.new_zeros((len(like), *shape), dtype=torch.float32)


def _group_layers(layer_count: int, layer_bytes: int) -> list[slice]:
    """Group layers into C calls: several per call if one layer per thread fits in cache, else one.

    Python handles KeyboardInterrupt only between calls, so a group has at most 8 layers per thread.
    """
    thread_count = torch.get_num_threads()
    return split_evenly(layer_count, 8 * thread_count if layer_bytes * thread_count <= _CACHE_BYTES else 1)


def compute_mean(positive: Tensor, negative: Tensor) -> tuple[Tensor, Tensor]:
    if not _is_supported(positive, negative):
        return torch_backend.compute_mean(positive, negative)
    difference, squares = _allocate_zeros(positive, positive.shape[2]), _allocate_zeros(positive)
    call_function("mean", Rows(positive, negative), difference, squares)
    return difference, squares


def compute_gram(positive: Tensor, negative: Tensor, parts: int, shifted: bool, train_count: int) -> Gram:
    if not _is_supported(positive, negative):
        return torch_backend.compute_gram(positive, negative, parts, shifted, train_count)
    layer_count, pair_count, width = positive.shape
    padded_count, origin = pad_row_count(pair_count), _allocate_zeros(positive, 2, width)
    if shifted and parts == 2:
        weights = _allocate_zeros(positive, 1, 2 * padded_count)
        weights[..., padded_count : padded_count + train_count] = 1 / train_count
        origin[:, 1:] = combine_rows(positive, negative, origin, weights)
    matrix = origin.new_empty(layer_count, parts * padded_count, parts * padded_count)
    squares, offsets = _allocate_zeros(positive), _allocate_zeros(positive, parts * padded_count)
    call_function("gram", Rows(positive, negative, origin), parts, train_count, squares, matrix, offsets)
    return Gram(origin, squares, matrix, offsets)


def combine_rows(positive: Tensor, negative: Tensor, origin: Tensor, coefficients: Tensor) -> Tensor:
    _, split_count, row_count = coefficients.shape
    if not _is_supported(positive, negative, split_count):
        return torch_backend.combine_rows(positive, negative, origin, coefficients)
    rows, parts = Rows(positive, negative, origin), row_count // pad_row_count(positive.shape[1])
    vectors = _allocate_zeros(positive, split_count, positive.shape[2])
    call_function("combine", rows, parts, split_count, coefficients.contiguous(), vectors)
    return vectors


def project_rows(positive: Tensor, negative: Tensor, origin: Tensor, vectors: Tensor, parts: int) -> Tensor:
    split_count = vectors.shape[1]
    if not _is_supported(positive, negative, split_count):
        return torch_backend.project_rows(positive, negative, origin, vectors, parts)
    products = _allocate_zeros(positive, split_count, parts * pad_row_count(positive.shape[1]))
    rows = Rows(positive, negative, origin)
    call_function("project", rows, parts, split_count, vectors.contiguous(), products)
    return products


def compute_norms(positive: Tensor, negative: Tensor, origin: Tensor, parts: int) -> Tensor:
    if not _is_supported(positive, negative):
        return torch_backend.compute_norms(positive, negative, origin, parts)
    squares = _allocate_zeros(positive, parts * pad_row_count(positive.shape[1]))
    call_function("norms", Rows(positive, negative, origin), parts, squares)
    return squares


def multiply_scatter(
    positive: Tensor, negative: Tensor, origin: Tensor, mask: Tensor, vectors: Tensor
) -> tuple[Tensor, Tensor]:
    if not _is_supported(positive, negative, len(mask)):
        return torch_backend.multiply_scatter(positive, negative, origin, mask, vectors)
    products, sums = _allocate_zeros(positive, *mask.shape), _allocate_zeros(positive, *vectors.shape[1:])
    rows = Rows(positive, negative, origin)
    call_function("scatter", rows, len(mask), mask.contiguous(), vectors.contiguous(), products, sums)
    return products, sums


def can_cache_rows(positive: Tensor, negative: Tensor, split_count: int) -> bool:
    return _is_supported(positive, negative, split_count) and positive[0].numel() <= _MAX_LANCZOS_ELEMENTS


def run_lanczos_steps(
    positive: Tensor,
    negative: Tensor,
    origin: Tensor,
    signs: Tensor,
    start: Tensor,
    center: bool,
    basis: Tensor,
    steps: int,
) -> Krylov:
    completed_steps = max(basis.shape[2] - 1, 0)
    basis = pad(basis, (0, 0, 0, completed_steps + steps + 1 - basis.shape[2])).contiguous()
    images, entries = (_allocate_zeros(positive, len(signs), steps, size) for size in (signs.shape[1], 2))
    for layers in _group_layers(len(positive), 4 * positive[0].numel()):
        rows = Rows(positive[layers], negative[layers], origin[layers])
        config = library.LanczosConfig(signs, start[layers], len(signs), center, completed_steps, steps)
        call_function("lanczos", rows, config, basis[layers], images[layers], entries[layers])
    return Krylov(basis, images, entries)


def iterate_power(
    matrix: Tensor, signs: Tensor, start: Tensor, skip: Tensor, steps: int, center: bool
) -> Tensor:
    coefficients = start.clone(memory_format=torch.contiguous_format)
    config = library.PowerConfig(signs, skip, len(signs), steps, center)
    call_function("power", Matrices(matrix), config, coefficients)
    return coefficients


def run_descent(
    matrix: Tensor, labels: Tensor, gain: Tensor | None, steps: int, rate: float, decay: float, l2: float
) -> Tensor:
    coefficients = _allocate_zeros(matrix, len(labels), matrix.shape[1])
    config = DescentConfig(labels, gain, len(labels), steps, rate, decay, l2)
    call_function("descend", Matrices(matrix), config, coefficients)
    return coefficients


def run_row_descent(
    positive: Tensor,
    negative: Tensor,
    origin: Tensor,
    labels: Tensor,
    gain: Tensor | None,
    steps: int,
    rate: float,
    decay: float,
    l2: float,
) -> Tensor:
    if not _is_supported(positive, negative):
        return torch_backend.run_row_descent(positive, negative, origin, labels, gain, steps, rate, decay, l2)
    coefficients = _allocate_zeros(positive, len(labels), 2 * labels.shape[2])
    for layers in _group_layers(len(positive), 2 * positive[0].nbytes):
        rows = Rows(positive[layers], negative[layers], origin[layers])
        logit_scale = None if gain is None else gain[layers]
        config = DescentConfig(labels, logit_scale, len(labels), steps, rate, decay, l2)
        call_function("descend_rows", rows, config, coefficients[layers])
    return coefficients


def prefers_gram(workload: Workload) -> bool:
    """Return whether the Gram matrix is cheaper. Costs are nanoseconds per layer on two AVX2 cores."""
    if not workload.has_contiguous_rows or workload.width < library.MIN_WIDTH:
        return torch_backend.prefers_gram(workload)
    matrix_size, layer_size = (
        (workload.parts * workload.pair_count) ** 2,
        workload.pair_count * workload.width,
    )
    matrix_step_cost = max(0.02 if 2 * matrix_size <= _CACHE_BYTES else 0.06, 0.013 * workload.split_count)
    gram_cost = (
        matrix_size * (0.0062 * workload.width + 2 + workload.steps * matrix_step_cost) + 0.5 * layer_size
    )

    element_bytes = 2 * workload.dtype.itemsize  # of both sides
    is_cached = layer_size <= (
        _CACHE_BYTES // element_bytes if workload.parts == 2 else _MAX_LANCZOS_ELEMENTS
    )
    row_step_cost = max(element_bytes * (0.017 if is_cached else 0.03), 0.09 * workload.split_count)
    lanczos_overhead = 500_000 / workload.layer_count if workload.parts == 1 else 0  # Python time per layer
    return gram_cost < workload.read_count * layer_size * row_step_cost + lanczos_overhead
