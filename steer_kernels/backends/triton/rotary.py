"""The rotary embedding of one token's queries and keys, in one launch in place of ten."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from steer_kernels.backends.triton.launch import ensure_contiguous


@triton.jit
def rotary_kernel(
    query: tl.tensor, key: tl.tensor, cos: tl.tensor, sin: tl.tensor, output: tl.tensor,
    key_output: tl.tensor, QUERY_HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, D: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    if head < QUERY_HEADS:
        source = query + (row * QUERY_HEADS + head) * D
        target = output + (row * QUERY_HEADS + head) * D
    else:
        source = key + (row * KEY_HEADS + head - QUERY_HEADS) * D
        target = key_output + (row * KEY_HEADS + head - QUERY_HEADS) * D
    dtype: tl.constexpr = output.dtype.element_ty
    column = tl.arange(0, COLUMNS)
    in_head = column < D
    own = tl.load(source + column, mask=in_head).to(tl.float32)
    partner = tl.load(source + (column + D // 2) % D, mask=in_head).to(tl.float32)
    cosines = tl.load(cos + row * D + column, mask=in_head).to(tl.float32)
    sines = tl.load(sin + row * D + column, mask=in_head).to(tl.float32)
    # Each product is rounded as torch rounds it, so the result has the same bits.
    first = (own * cosines).to(dtype).to(tl.float32)
    second = (tl.where(column < D // 2, -partner, partner) * sines).to(dtype).to(tl.float32)
    tl.store(target + column, (first + second).to(dtype), mask=in_head)


def rotate_step(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Rotate queries and keys [B, heads, 1, D] by `cos` and `sin` [B, 1, D]. Column i pairs with i + D/2."""
    row_count, head_count, _, size = query.shape
    output, key_output = (torch.empty(x.shape, dtype=x.dtype, device=x.device) for x in (query, key))
    with torch.cuda.device(query.device.index if query.is_cuda else -1):
        rotary_kernel[(row_count, head_count + key.shape[1])](
            *map(ensure_contiguous, (query, key, cos, sin)),
            output,
            key_output,
            QUERY_HEADS=head_count,
            KEY_HEADS=key.shape[1],
            D=size,
            COLUMNS=triton.next_power_of_2(size),
            num_warps=1,
            enable_fp_fusion=False,
        )
    return output, key_output
