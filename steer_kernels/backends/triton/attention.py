"""One decoding step of grouped-query attention: it appends to the cache and reads only the filled columns.

A program handles one key-value head of one row, for up to SPAN columns. `generation.attention.StepAttention`
holds the torch reference. Shapes: B rows, H query heads, G query heads per key-value head, K key size, V
value size, C capacity of the cache.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from steer_kernels.backends.triton.launch import ensure_contiguous

_SPAN = 512  # fixed, so that a row's result depends on neither the batch nor the capacity


@triton.jit
def _apply_softcap(logits: tl.tensor, softcap: tl.tensor, HAS_SOFTCAP: tl.constexpr) -> tl.tensor:
    if HAS_SOFTCAP:
        logits = softcap * (2 * tl.sigmoid(2 * logits / softcap) - 1)
    return logits


@triton.jit(do_not_specialize=["window", "C"], do_not_specialize_on_alignment=["positions"])
def attention_kernel(
    query: tl.tensor, key: tl.tensor, value: tl.tensor, keys: tl.tensor, values: tl.tensor,
    positions: tl.tensor, sinks: tl.tensor, output: tl.tensor, log_sums: tl.tensor, scale: tl.tensor,
    softcap: tl.tensor, window: tl.tensor, C: tl.tensor, H: tl.constexpr, G: tl.constexpr, K: tl.constexpr,
    V: tl.constexpr, HEADS: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    COLUMNS: tl.constexpr, SPAN: tl.constexpr, HAS_SOFTCAP: tl.constexpr,
) -> None:  # fmt: skip
    group, split = tl.program_id(0).to(tl.int64), tl.program_id(1)
    position = tl.load(positions + group // (H // G)).to(tl.int32)
    in_group, head = tl.arange(0, HEADS) < G, group * G + tl.arange(0, HEADS)
    k, v = tl.arange(0, KEY_SIZE), tl.arange(0, VALUE_SIZE)
    keys += group * C * K
    values += group * C * V
    queries = tl.load(query + head[:, None] * K + k, mask=in_group[:, None] & (k < K), other=0.0)
    new_key = tl.load(key + group * K + k, mask=k < K, other=0.0)
    new_value = tl.load(value + group * V + v, mask=v < V, other=0.0)

    # The split that contains `position` stores the new token, and starts its running softmax with it.
    is_last = split == position // SPAN
    tl.store(keys + position * K + k, new_key, mask=is_last & (k < K))
    tl.store(values + position * V + v, new_value, mask=is_last & (v < V))
    own_logits = tl.sum(queries.to(tl.float32) * new_key.to(tl.float32), 1) * scale
    maxima = tl.where(is_last, _apply_softcap(own_logits, softcap, HAS_SOFTCAP), -1e30)
    sums = tl.where(is_last, 1.0, 0.0) + tl.zeros((HEADS,), tl.float32)
    result = sums[:, None] * new_value.to(tl.float32)
    if sinks is not None:
        sink_logits = tl.load(sinks + head % H, mask=in_group & is_last, other=-float("inf")).to(tl.float32)
        new_maxima = tl.maximum(maxima, sink_logits)
        decay = tl.exp(maxima - new_maxima)
        sums = sums * decay + tl.exp(sink_logits - new_maxima)
        result *= decay[:, None]
        maxima = new_maxima

    stop = tl.minimum((split + 1) * SPAN, position)
    for first in range(tl.maximum(split * SPAN, position + 1 - window), stop, COLUMNS):
        column = first + tl.arange(0, COLUMNS)
        filled = column < stop
        key_tile = tl.load(keys + column[:, None] * K + k, mask=filled[:, None] & (k < K), other=0.0)
        value_tile = tl.load(values + column[:, None] * V + v, mask=filled[:, None] & (v < V), other=0.0)
        logits = tl.dot(queries, tl.trans(key_tile), input_precision="ieee") * scale
        logits = tl.where(filled, _apply_softcap(logits, softcap, HAS_SOFTCAP), -float("inf"))
        new_maxima = tl.maximum(maxima, tl.max(logits, 1))
        weights, decay = tl.exp(logits - new_maxima[:, None]), tl.exp(maxima - new_maxima)
        sums = sums * decay + tl.sum(weights, 1)
        result = tl.dot(
            weights.to(value_tile.dtype), value_tile, result * decay[:, None], input_precision="ieee"
        )
        maxima = new_maxima

    sums = tl.maximum(sums, 1.0)  # an empty split has 0, and any other at least 1
    index = head * tl.num_programs(1) + split
    tl.store(output + index[:, None] * V + v, result / sums[:, None], mask=in_group[:, None] & (v < V))
    if log_sums is not None:
        tl.store(log_sums + index, maxima + tl.log(sums), mask=in_group)


def attend_step(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    keys: Tensor,
    values: Tensor,
    positions: Tensor,
    scale: float,
    window: int | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """Store `key` and `value` at column `positions[b]` of slot b, and return the output [B, 1, H, V].

    `query`, `key` and `value` are [B, heads, 1, size]. The caches are contiguous [slots, heads, C, size].
    """
    (row_count, head_count, _, key_size), (_, group_count, capacity, value_size) = query.shape, values.shape
    split_count, device = triton.cdiv(capacity, _SPAN), query.device
    shape = (row_count, head_count, split_count)
    is_split = split_count > 1
    output = torch.empty(
        (*shape, value_size), dtype=torch.float32 if is_split else query.dtype, device=device
    )
    log_sums = torch.empty(shape, dtype=torch.float32, device=device) if is_split else None
    sizes = (head_count // group_count, key_size, value_size)
    heads, key_tile, value_tile = (max(triton.next_power_of_2(size), 16) for size in sizes)
    with torch.cuda.device(device.index if query.is_cuda else -1):
        attention_kernel[(row_count * group_count, split_count)](
            *map(ensure_contiguous, (query, key, value)),
            keys,
            values,
            positions,
            sinks,
            output,
            log_sums,
            scale=scale,
            softcap=softcap or 1.0,
            window=min(window or capacity, capacity),
            C=capacity,
            H=head_count,
            G=sizes[0],
            K=key_size,
            V=value_size,
            HEADS=heads,
            KEY_SIZE=key_tile,
            VALUE_SIZE=value_tile,
            COLUMNS=16 if query.dtype == torch.float32 else 64 if max(sizes) <= 128 else 32,
            SPAN=_SPAN,
            HAS_SOFTCAP=bool(softcap),
            num_warps=4,
            num_stages=2,
            enable_fp_fusion=True,
        )
    if log_sums is not None:
        output = (output * log_sums.softmax(-1)[..., None]).sum(2).to(query.dtype)
    return output.view(row_count, 1, head_count, value_size)
