"""Selects the Triton edit kernel where it can run, once it has agreed with torch in this process."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from pkgutil import resolve_name
from typing import Any

import torch
from torch import Tensor

from steer_kernels.backends.registry import select_backend
from steer_kernels.errors import warn_user
from steer_kernels.steering.table import EditTable, apply_edits


def load_checked_kernel(
    name: str, device: torch.device, dtype: torch.dtype, check: Callable[[Any], None]
) -> Callable[..., Any] | None:
    """Return the launcher `name` of the Triton backend if `check` accepts it, else None.

    A failed check warns. Callers cache the result.
    """
    if "triton" not in select_backend("auto", device, (dtype,)):
        return None
    try:
        kernel = resolve_name(f"steer_kernels.backends.triton.{name}")
        check(kernel)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton's import, compiler and launcher raise errors of many types
        warn_user(
            f"the Triton kernels failed their check on {device} ({name}: {type(error).__name__}: {error}); "
            "using torch instead; please report this with the output of `steer-kernels doctor`",
            RuntimeWarning,
        )
        return None
    return kernel


def validate_outputs(actual: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float) -> None:
    """Raise ArithmeticError unless each tensor's error, relative to its norm, is within `tolerance`."""
    for index, (actual_values, expected_values) in enumerate(zip(actual, expected, strict=True)):
        reference = expected_values.double()
        error, norm = (actual_values - reference).norm().item(), reference.norm().item()
        if not error <= tolerance * norm:
            raise ArithmeticError(f"output {index} differs from its reference by {error:.1e} in {norm:.1e}")


@cache
def load_edit_kernel(device: torch.device, dtype: torch.dtype, width: int) -> Callable[..., Any] | None:
    """Return the kernel that replaces `apply_edits` for such hidden states, or None."""
    return load_checked_kernel(
        "edit:apply_edits", device, dtype, lambda kernel: check_edit_kernel(kernel, device, dtype, width)
    )


def check_edit_kernel(
    kernel: Callable[..., Any], device: torch.device, dtype: torch.dtype, width: int
) -> None:
    """Raise unless `kernel` agrees with torch on every type of term, and on unedited tokens."""
    values = torch.randn(
        16, width, generator=torch.Generator().manual_seed(0), device="cpu", dtype=torch.float32
    )
    hidden, remainder, axes, (score_axis,) = values.to(device).split([6, 6, 3, 1])
    add, add_with_same_norm, empty = [3, 0, 0, 0, 0], [3, 0, 0, 0, 1], [0, 0, 0, 0, 0]
    ablate, cap = [0, 0.5, 0, -math.inf, 0], [0, 1, 0.25, 0, 0]
    table = EditTable(
        axes / axes.norm(dim=1, keepdim=True),
        torch.tensor([[0, 0], [1, 2], [2, 2]], dtype=torch.int32, device=device),
        torch.tensor(
            [[empty, empty], [ablate, add], [add_with_same_norm, cap]], dtype=torch.float32, device=device
        ),
    )
    programs, positions = torch.tensor([[0, 1, 1, 2, 2, 2], [1, 0, 1, 0, 1, 2]], device=device)
    outputs: list[Tensor] = []
    projections: list[Any] = []
    for function in (kernel, apply_edits):
        carried = remainder / 8
        edited, scores = function(hidden.to(dtype), table, programs, positions, carried, score_axis)
        outputs.append(edited + carried)  # which does not depend on the direction of a rounding
        projections.append((scores, (edited * score_axis).sum(-1)))
    validate_outputs([outputs[0], projections[0][0]], [outputs[1], projections[0][1]], 2e-5)
