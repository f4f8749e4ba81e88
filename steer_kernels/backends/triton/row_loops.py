"""The solver loops for many pairs, without a Gram matrix: each step reads the rows once, in their dtype.

A split's pairs are partitioned among programs. Each program loads a few full rows at a time, multiplies them
by the current vector, and accumulates them, weighted by the results, into a partial sum of the next vector.
The partial sums are reduced between launches.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from steer_kernels.backends.triton.combine import combine_rows
from steer_kernels.backends.triton.launch import (
    CachedLauncher,
    allocate_output,
    build_launch_options,
    ensure_contiguous,
    get_device_properties,
    pack_sides,
    round_up_to_power_of_two,
)
from steer_kernels.backends.triton.rows import load_sides
from steer_kernels.backends.triton.steps import apply_logistic_step, compute_residuals

MAX_WIDTH = 2**14
_TILE_BYTES = 2**14  # per side; two tiles of both sides are prefetched


class LaunchConfig(NamedTuple):
    program_count: int  # per layer and split
    warp_count: int
    constants: tuple[int, int, int]  # WIDTH, PAIRS, STAGES


def _select_config(positive: Tensor, negative: Tensor, split_count: int) -> LaunchConfig:
    layer_count, pair_count, width = positive.shape
    width = max(round_up_to_power_of_two(width), 1024)
    # A narrow row fits one warp, whose sums need no barrier. On an H100, 12 × 2,048 × 768 took 10.6 ms that
    # way, and 17.7 ms with eight warps.
    is_narrow = width == 1024
    target_programs = (8 if is_narrow else 4) * get_device_properties(positive.device).multiprocessor_count
    max_programs = pair_count // (16 if is_narrow else 32)
    program_count = max(min(target_programs // (layer_count * split_count), max_programs), 1)
    if is_narrow:
        return LaunchConfig(program_count, 1, (width, 1, 3))
    row_bytes = width * max(positive.itemsize, negative.itemsize)
    tile_pairs = max(_TILE_BYTES // row_bytes, 1)
    stages = 1 + 2 * _TILE_BYTES // (tile_pairs * row_bytes)
    return LaunchConfig(program_count, 8 if width <= 8192 else 16, (width, tile_pairs, stages))


@triton.jit
def _load_vector(vectors: tl.tensor, index: tl.tensor, column: tl.tensor, D: tl.tensor) -> tl.tensor:
    return tl.load(vectors + index * D + column, mask=column < D, other=0.0)[None, :]


@triton.jit
def _store_partial_sum(partial_sums: tl.tensor, total: tl.tensor, column: tl.tensor, D: tl.tensor) -> None:
    tl.store(partial_sums + tl.program_id(0).to(tl.int64) * D + column, tl.sum(total, 0), mask=column < D)


@triton.jit(do_not_specialize=["program_count", "N", "S"])
def scatter_kernel(
    source: tl.tuple, origin: tl.tensor, masks: tl.tensor, vectors: tl.tensor, products: tl.tensor,
    partial_sums: tl.tensor, program_count: tl.tensor, N: tl.tensor, P: tl.tensor, D: tl.tensor, S: tl.tensor,
    WIDTH: tl.constexpr, PAIRS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    problem, column = (tl.program_id(0) // program_count).to(tl.int64), tl.arange(0, WIDTH)
    layer, masks = problem // S, masks + problem % S * P
    mean, v = _load_vector(origin, 2 * layer, column, D), _load_vector(vectors, problem, column, D)
    total = tl.zeros((PAIRS, WIDTH), tl.float32)
    for start in tl.range(
        tl.program_id(0) % program_count * PAIRS, P, program_count * PAIRS, num_stages=STAGES
    ):
        pair = start + tl.arange(0, PAIRS)
        p, n = load_sides(source, layer, pair, column, (pair < N)[:, None] & (column < D)[None, :])
        d = p - n - mean
        pair_products = tl.sum(d * v, 1) * tl.load(masks + pair, mask=pair < N, other=0.0)
        tl.store(products + problem * P + pair, pair_products)
        total += pair_products[:, None] * d
    _store_partial_sum(partial_sums, total, column, D)


def multiply_scatter(
    positive: Tensor, negative: Tensor, origin: Tensor, mask: Tensor, vectors: Tensor
) -> tuple[Tensor, Tensor]:
    (layer_count, pair_count, width), (split_count, padded_count) = positive.shape, mask.shape
    config = _select_config(positive, negative, split_count)
    products = allocate_output(mask, layer_count, split_count, padded_count)
    partial_sums = allocate_output(mask, layer_count, split_count, config.program_count, width)
    scatter_kernel[(layer_count * split_count * config.program_count,)](
        pack_sides(positive, negative), ensure_contiguous(origin), ensure_contiguous(mask),
        ensure_contiguous(vectors), products, partial_sums, config.program_count, pair_count, padded_count,
        width, split_count, *config.constants, **build_launch_options(config.warp_count),
    )  # fmt: skip
    return products, partial_sums.sum(2)


@triton.jit(do_not_specialize=["step", "program_count", "N", "S"])
def descend_rows_kernel(
    step: tl.tensor, source: tl.tuple, labels: tl.tensor, counts: tl.tensor, gains: tl.tensor,
    means: tl.tensor, states: tl.tensor, vectors: tl.tensor, partial_sums: tl.tensor,
    program_count: tl.tensor, N: tl.tensor, P: tl.tensor, D: tl.tensor, S: tl.tensor, rate: tl.tensor,
    decay: tl.tensor, l2: tl.tensor, WIDTH: tl.constexpr, PAIRS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """Run one step. `states` [L, S, 2, M] double-buffers the coefficients, and `vectors` holds the weights.

    With `gains`, each split subtracts its training rows' mean, `means` [L, S, D], from the midpoints.
    """
    problem, column = (tl.program_id(0) // program_count).to(tl.int64), tl.arange(0, WIDTH)
    layer, labels, count = problem // S, labels + problem % S * 2 * P, tl.load(counts + problem % S)
    old_state = states + (problem * 2 + step % 2) * 2 * P
    new_state = states + (problem * 2 + 1 - step % 2) * 2 * P
    w = _load_vector(vectors, problem, column, D)
    if gains is not None:
        w *= tl.load(gains + problem)
        mean = _load_vector(means, problem, column, D)
    total = tl.zeros((PAIRS, WIDTH), tl.float32)
    for start in tl.range(
        tl.program_id(0) % program_count * PAIRS, N, program_count * PAIRS, num_stages=STAGES
    ):
        pair = start + tl.arange(0, PAIRS)
        p, n = load_sides(source, layer, pair, column, (pair < N)[:, None] & (column < D)[None, :])
        d = p - n
        if gains is not None:
            n -= mean
        m = n + 0.5 * d
        z_d, z_m = tl.sum(tl.join(d * w, m * w), 1).split()
        residual_p, residual_n = compute_residuals(
            z_d, z_m, tl.load(labels + pair), tl.load(labels + P + pair)
        )
        alpha, beta = tl.load(old_state + pair), tl.load(old_state + P + pair)
        alpha, beta = apply_logistic_step(alpha, beta, residual_p, residual_n, count, step, rate, decay, l2)
        tl.store(new_state + pair, alpha)
        tl.store(new_state + P + pair, beta)
        total += beta[:, None] * m
        total += alpha[:, None] * d
    _store_partial_sum(partial_sums, total, column, D)


def run_row_descent(
    positive: Tensor, negative: Tensor, origin: Tensor, labels: Tensor, gain: Tensor | None,
    steps: int, rate: float, decay: float, l2: float,
) -> Tensor:  # fmt: skip
    (layer_count, pair_count, width), (split_count, _, padded_count) = positive.shape, labels.shape
    counts, means = torch.linalg.vector_norm(labels, 1, (1, 2)), None
    if gain is not None:
        label_p, label_n = labels.abs().unbind(1)
        mean_coefficients = torch.cat([(label_p - label_n) / 2, label_p + label_n], 1) / counts[:, None]
        means = (
            combine_rows(positive, negative, origin, mean_coefficients.expand(layer_count, -1, -1))
            + origin[:, 1:]
        )
        gain = ensure_contiguous(gain)
    config = _select_config(positive, negative, split_count)
    states, vectors = (
        labels.new_zeros(layer_count, split_count, 2, 2 * padded_count),
        labels.new_zeros(layer_count, split_count, width),
    )
    partial_sums = allocate_output(labels, layer_count, split_count, config.program_count, width)
    arguments = (
        pack_sides(positive, negative), ensure_contiguous(labels), counts, gain, means, states, vectors,
        partial_sums, config.program_count, pair_count, padded_count, width, split_count, rate, decay, l2,
        *config.constants,
    )  # fmt: skip
    launch_step = CachedLauncher(
        descend_rows_kernel, layer_count * split_count * config.program_count, arguments, config.warp_count
    )
    for step in range(steps):
        launch_step(step)
        torch.sum(partial_sums, 2, out=vectors)
    a = states[:, :, steps % 2].contiguous()
    return a if gain is None else a - mean_coefficients * a[..., padded_count:].sum(-1, keepdim=True)
