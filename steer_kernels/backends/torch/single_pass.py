"""The primitives that make one pass over the input."""

from math import gcd

import torch
from torch import Tensor

from steer_kernels.backends.base import Gram, get_working_dtype, pad_row_count
from steer_kernels.backends.torch.blocks import iterate_column_blocks, iterate_row_blocks

_PANEL_WIDTH = 48  # of the Gram triangle; on AVX2, 48 was 3% faster than 64 and 20% faster than 128


def _allocate_zeros(positive: Tensor, negative: Tensor, *shape: int) -> Tensor:
    return positive.new_zeros((len(positive), *shape), dtype=get_working_dtype(positive, negative))


def compute_mean(positive: Tensor, negative: Tensor) -> tuple[Tensor, Tensor]:
    total = _allocate_zeros(positive, negative, positive.shape[2])
    squares = _allocate_zeros(positive, negative)
    for layers, _, rows in iterate_row_blocks(positive, negative, 1, None, squares):
        # Each thread sums the rows that it wrote, which are in its own cache.
        partitions = rows[0].unflatten(1, (gcd(rows.shape[2], torch.get_num_threads()), -1))
        total[layers].add_(partitions.sum(2).sum(1))
    return total / positive.shape[1], squares


def compute_gram(positive: Tensor, negative: Tensor, parts: int, shifted: bool, train_count: int) -> Gram:
    _, pair_count, width = positive.shape
    padded_count = pad_row_count(pair_count)
    origin, squares = _allocate_zeros(positive, negative, 2, width), _allocate_zeros(positive, negative)
    matrix = _allocate_zeros(positive, negative, parts * padded_count, parts * padded_count)
    offsets = _allocate_zeros(positive, negative, 1, parts * padded_count)
    active_count = padded_count + train_count if parts == 2 else pair_count
    panel_width = max(_PANEL_WIDTH, pad_row_count(active_count // 16))
    for layers, columns, rows, negatives in iterate_column_blocks(positive, negative, parts, None, squares):
        differences = rows[:, :pair_count]
        shift = origin[layers, :1, columns].copy_(differences.mean(1, keepdim=True))
        if parts == 2:
            negatives, midpoints = negatives[:, :train_count], rows[:, padded_count:active_count]
            if shifted:
                center = torch.add(negatives.mean(1, keepdim=True), shift, alpha=0.5)
                negatives = torch.sub(negatives, origin[layers, 1:, columns].copy_(center), out=midpoints)
            torch.add(negatives, differences[:, :train_count], alpha=0.5, out=midpoints)
        differences.sub_(shift)
        rows = rows[:, :active_count]
        offsets[layers, :, :active_count] += torch.bmm(shift, rows.mT)
        for start in range(0, active_count, panel_width):
            product = torch.bmm(rows[:, start:], rows[:, start : start + panel_width].mT)
            matrix[layers, start:active_count, start : start + product.shape[2]] += product
    for start in range(panel_width, active_count, panel_width):
        matrix[:, :start, start : start + panel_width] = matrix[:, start : start + panel_width, :start].mT
    return Gram(origin, squares, matrix, offsets[:, 0])


def combine_rows(positive: Tensor, negative: Tensor, origin: Tensor, coefficients: Tensor) -> Tensor:
    _, pair_count, width = positive.shape
    vectors = _allocate_zeros(positive, negative, coefficients.shape[1], width)
    parts = coefficients.shape[2] // pad_row_count(pair_count)
    for layers, columns, rows, _ in iterate_column_blocks(positive, negative, parts, origin):
        vectors[layers, :, columns] = coefficients[layers] @ rows
    return vectors


def project_rows(positive: Tensor, negative: Tensor, origin: Tensor, vectors: Tensor, parts: int) -> Tensor:
    products = _allocate_zeros(positive, negative, vectors.shape[1], parts * pad_row_count(positive.shape[1]))
    for layers, columns, rows, _ in iterate_column_blocks(positive, negative, parts, origin):
        products[layers] += torch.bmm(vectors[layers, :, columns], rows.mT)
    return products


def compute_norms(positive: Tensor, negative: Tensor, origin: Tensor, parts: int) -> Tensor:
    squares = _allocate_zeros(positive, negative, parts * pad_row_count(positive.shape[1]))
    for layers, _, rows, _ in iterate_column_blocks(positive, negative, parts, origin):
        squares[layers] += torch.linalg.vector_norm(rows, dim=-1).square_()
    return squares


def multiply_scatter(
    positive: Tensor, negative: Tensor, origin: Tensor, mask: Tensor, vectors: Tensor
) -> tuple[Tensor, Tensor]:
    products, sums = _allocate_zeros(positive, negative, *mask.shape), torch.zeros_like(vectors)
    for layers, pairs, (rows,) in iterate_row_blocks(positive, negative, 1, origin):
        block_products = torch.bmm(vectors[layers], rows.mT).mul_(mask[:, pairs])
        products[layers, :, pairs] = block_products
        sums[layers].baddbmm_(block_products, rows)
    return products, sums
