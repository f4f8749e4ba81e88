"""Repeated products of coefficients `a` with the Gram matrix K, for one group of layers at a time."""

from collections.abc import Callable, Iterator
from functools import partial
from math import gcd

import torch
from torch import Tensor
from torch.nn.functional import pad

from steer_kernels.backends.base import pad_row_count, split_evenly
from steer_kernels.backends.torch.blocks import iterate_column_blocks, iterate_row_blocks

type Products = Iterator[tuple[slice, Callable[[Tensor], Tensor]]]

CACHE_ELEMENTS = 2**22  # the number that stays in a CPU's cache between steps
_MAX_STORED_ELEMENTS = 3 * 2**24  # the rows of a larger layer are recomputed from the input at every step


def iterate_matrix_products(matrix: Tensor) -> Products:
    """Yield (layers, a -> K a) for an explicit `matrix`."""
    group_size = CACHE_ELEMENTS // matrix[0].numel() if matrix.is_cpu else len(matrix)
    for layers in split_evenly(len(matrix), group_size):
        yield layers, partial(torch.bmm, mat2=matrix[layers])


def iterate_row_products(positive: Tensor, negative: Tensor, origin: Tensor, is_centered: bool) -> Products:
    """Yield (layers, a -> K a) on both parts, without forming K. `origin` is zero unless `is_centered`."""
    layer_elements = 2 * pad_row_count(positive.shape[1]) * positive.shape[2]
    group_size = _MAX_STORED_ELEMENTS // layer_elements
    if positive.is_cpu:  # `bmm` is fastest with one layer per thread
        group_size = min(group_size, max(CACHE_ELEMENTS // layer_elements, torch.get_num_threads()))
    for layers in split_evenly(len(positive), group_size):
        sides = positive[layers], negative[layers]
        if layer_elements <= _MAX_STORED_ELEMENTS:
            blocks = _store_rows(*sides, origin[layers])
            yield layers, partial(_multiply_stored_rows, blocks)
            blocks.clear()
        elif not is_centered and positive.dtype == negative.dtype == origin.dtype:
            yield layers, partial(_multiply_sides, *map(_split_by_thread, sides))
        else:
            yield layers, partial(_multiply_in_two_passes, *sides, origin[layers] if is_centered else None)


def _store_rows(positive: Tensor, negative: Tensor, origin: Tensor) -> list[Tensor]:
    """Return the rows as column-major blocks of columns, so that both products read contiguous memory."""
    rows = origin.new_empty(len(positive), positive.shape[2], 2 * pad_row_count(positive.shape[1]))
    for layers, columns, block, _ in iterate_column_blocks(positive, negative, 2, origin):
        rows[layers, columns] = block.mT
    block_width = pad_row_count(CACHE_ELEMENTS // rows.shape[2] + 1) if rows.is_cpu else rows.shape[1]
    return [_split_by_thread(block.mT) for block in rows.split(block_width, 1)]


def _split_by_thread(rows: Tensor) -> Tensor:
    """Split a single CPU layer [1, M, columns] into a batch, since `bmm` would run it on one thread."""
    if len(rows) > 1 or not rows.is_cpu:
        return rows
    return rows[0].unflatten(1, (gcd(rows.shape[2], torch.get_num_threads()), -1)).transpose(0, 1)


def _project_rows(w: Tensor, rows: Tensor, layer_count: int) -> Tensor:
    """Return the products of `w` with `rows`, summed over the batch if `_split_by_thread` created it."""
    products = torch.bmm(w, rows.mT)
    return products if len(products) == layer_count else products.sum(0, keepdim=True)


def _multiply_stored_rows(blocks: list[Tensor], a: Tensor) -> Tensor:
    """Return K a as the sum over blocks B of B (Bᵀ a). The second product finds B in cache."""
    products = (_project_rows(torch.bmm(a.expand(len(rows), -1, -1), rows), rows, len(a)) for rows in blocks)
    return sum(products, next(products))


def _multiply_sides(positive: Tensor, negative: Tensor, a: Tensor) -> Tensor:
    """Return K a directly from the input, where computing the rows would cost more than the products."""
    pair_count = positive.shape[1]
    alpha, beta = a.expand(len(positive), -1, -1).unflatten(2, (2, -1))[..., :pair_count].unbind(2)
    w = torch.bmm(beta / 2 + alpha, positive).baddbmm_(beta / 2 - alpha, negative)
    z_positive, z_negative = (_project_rows(w, side, len(a)) for side in (positive, negative))
    z = torch.stack([z_positive - z_negative, (z_positive + z_negative) / 2], 2)
    return pad(z, (0, pad_row_count(pair_count) - pair_count)).flatten(2)


def _multiply_in_two_passes(positive: Tensor, negative: Tensor, origin: Tensor | None, a: Tensor) -> Tensor:
    """Return K a for one layer. The rows X are computed blockwise twice: for w = Xᵀ a, and for X w."""
    a = a.unflatten(2, (2, -1))[0].transpose(0, 1)
    w = a.new_zeros(2, a.shape[1], positive.shape[2])
    for _, pairs, rows in iterate_row_blocks(positive, negative, 2, origin):
        w.baddbmm_(a[..., pairs], rows[:, 0])
    w, z = w.sum(0).expand_as(w), torch.zeros_like(a)
    for _, pairs, rows in iterate_row_blocks(positive, negative, 2, origin):
        z[..., pairs] = torch.bmm(w, rows[:, 0].mT)
    return z.transpose(0, 1).flatten(1)[None]
