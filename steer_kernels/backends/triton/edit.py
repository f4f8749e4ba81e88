"""All edits of one hook point, in one launch and one pass over the hidden states.

`steering.table` defines the arguments and holds the torch reference.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from steer_kernels.backends.triton.launch import ensure_contiguous


# Options are run-time flags and small arrays are unspecialised, so one binary serves each dtype and width.
@triton.jit(
    do_not_specialize=["term_count", "has_remainder", "has_scores"],
    do_not_specialize_on_alignment=["axis_indices", "coefficients", "programs", "positions"],
)
def edit_kernel(
    hidden: tl.tensor, edited: tl.tensor, remainder: tl.tensor, axes: tl.tensor, axis_indices: tl.tensor,
    coefficients: tl.tensor, programs: tl.tensor, positions: tl.tensor, score_axis: tl.tensor,
    scores: tl.tensor, axis_stride: tl.tensor, term_count: tl.tensor, has_remainder: tl.tensor,
    has_scores: tl.tensor, D: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, COLUMNS)
    in_row = column < D
    exact = tl.load(hidden + token * D + column, mask=in_row, other=0.0).to(tl.float32)
    first_term = tl.load(programs + token) * term_count
    allows_removal = tl.load(positions + token) > 0
    carries = (tl.load(axis_indices + first_term) != 0) & (has_remainder != 0)
    if carries:
        exact += tl.load(remainder + token * D + column, mask=in_row, other=0.0)
    for term in range(term_count):
        axis_index = tl.load(axis_indices + first_term + term).to(tl.int64)
        if axis_index != 0:
            axis = tl.load(axes + axis_index * axis_stride + column, mask=in_row, other=0.0)
            values = coefficients + (first_term + term) * 5
            length, fraction = tl.load(values), tl.load(values + 1)
            if (fraction != 0) & allows_removal:
                length -= fraction * tl.maximum(
                    tl.sum(exact * axis) - tl.load(values + 2), tl.load(values + 3)
                )
            if tl.load(values + 4) != 0:
                target = tl.sqrt_rn(tl.sum(exact * exact))
                exact += length * axis
                norm = tl.sqrt_rn(tl.sum(exact * exact))
                exact *= tl.div_rn(target, tl.where(norm > 0, norm, 1.0))
            else:
                exact += length * axis
    rounded = exact.to(edited.dtype.element_ty)
    tl.store(edited + token * D + column, rounded, mask=in_row)
    if carries:
        tl.store(remainder + token * D + column, exact - rounded.to(tl.float32), mask=in_row)
    if has_scores != 0:
        weights = tl.load(score_axis + column, mask=in_row, other=0.0)
        tl.store(scores + token, tl.sum(rounded.to(tl.float32) * weights))


def apply_edits(
    hidden: Tensor,
    table: tuple[Tensor, Tensor, Tensor],
    programs: Tensor,
    positions: Tensor,
    remainder: Tensor | None = None,
    score_axis: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """As `steering.table.apply_edits`. `remainder` and the table's tensors must be contiguous."""
    (token_count, width), (axes, axis_indices, coefficients) = hidden.shape, table
    edited = torch.empty((token_count, width), dtype=hidden.dtype, device=hidden.device)
    scores = None if score_axis is None else torch.empty(token_count, dtype=axes.dtype, device=hidden.device)
    columns = triton.next_power_of_2(width)
    with torch.cuda.device(hidden.device.index if hidden.is_cuda else -1):
        edit_kernel[(token_count,)](
            ensure_contiguous(hidden),
            edited,
            axes if remainder is None else remainder,  # an absent argument is never accessed
            axes,
            axis_indices,
            coefficients,
            programs.contiguous(),
            positions.contiguous(),
            axes if score_axis is None else ensure_contiguous(score_axis),
            axes if scores is None else scores,
            axis_stride=axes.stride(0),
            term_count=axis_indices.shape[1],
            has_remainder=int(remainder is not None),
            has_scores=int(scores is not None),
            D=width,
            COLUMNS=columns,
            num_warps=min(max(columns // 512, 1), 16),
            enable_fp_fusion=False,  # so that an addition rounds exactly as in torch
        )
    return edited, scores
