"""Runs a model's RMS norms as torch's fused operation, where a check shows that they compute the same.

transformers spells the norm out as eight operations, which are eight kernel launches on a GPU. On a CPU
torch runs about as many, so fp32 passes without gradients use a C++ loop.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm

from steer_kernels.backends.registry import load_native_loops

_MIN_NATIVE_WIDTH = 128
_TOLERANCE = 1e-6  # relative, in fp32
_CHECK_RESULTS: dict[object, bool] = {}


def find_fusable_norms(model: nn.Module) -> list[nn.Module]:
    """Return the norms that `forward_with_fused_norm` can replace. Each kind of norm is checked once.

    A norm whose forward is already replaced, as by accelerate or a Hub kernel, is left alone.
    """
    return [
        module for module in model.modules() if "RMSNorm" in type(module).__name__ and _is_fusable(module)
    ]


def forward_with_fused_norm(norm: Any, original: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """Compute the norm in one differentiable operation, without a host read."""
    weight, hidden = norm.weight, args[0] if len(args) == 1 and not kwargs else None
    if hidden is None or hidden.dtype != weight.dtype or torch.is_autocast_enabled(hidden.device.type):
        return original(*args, **kwargs)
    is_native = hidden.is_cpu and hidden.shape[-1] == weight.numel() >= _MIN_NATIVE_WIDTH
    if is_native and (loops := load_native_loops()) and all(map(loops.is_supported, (hidden, weight))):
        return loops.compute_rms_norm(hidden, weight, _get_epsilon(norm))
    return rms_norm(hidden, weight.shape, weight, _get_epsilon(norm))


def _get_epsilon(norm: nn.Module) -> float | None:
    attributes = vars(norm)
    return attributes.get("variance_epsilon", attributes.get("eps"))


def _is_fusable(norm: nn.Module) -> bool:
    weight = norm._parameters.get("weight")
    if weight is None or weight.ndim != 1 or hasattr(weight, "full_tensor"):  # the last is a DTensor
        return False
    if "forward" in vars(norm) or not _get_epsilon(norm):
        return False
    # Only CUDA has a fused kernel. Elsewhere it saves dispatches, which is not worth other 16-bit roundings.
    if not (weight.is_cuda or (weight.is_cpu and weight.dtype == torch.float32)):
        return False
    if len(norm._parameters) > 1 or norm._buffers or norm._modules:  # such as a bias, which may be zero today
        return False
    settings = tuple(item for item in vars(norm).items() if isinstance(item[1], int | float | str))
    key = type(norm), type(norm).forward, len(weight), settings
    if key not in _CHECK_RESULTS:
        _CHECK_RESULTS[key] = _check_norm(norm, len(weight))
    return _CHECK_RESULTS[key]


@torch.no_grad()
def _check_norm(norm: nn.Module, width: int) -> bool:
    """Compare the formulas in fp32 on the CPU, with random weights and with rows around epsilon's scale."""
    values = torch.randn(
        4, width, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu"
    )
    weight, epsilon = values[0], _get_epsilon(norm) or 0.0
    hidden = torch.stack([values[1] * epsilon**0.5, values[2] + 1, values[3] * 100])[None]
    probe = copy.copy(norm)  # the model's own weight stays in place for other threads
    probe._parameters = {"weight": nn.Parameter(weight)}
    try:
        with torch.autocast("cpu", enabled=False):
            expected = rms_norm(hidden, (width,), weight, epsilon)
            return bool(
                ((probe.forward(hidden) - expected).norm(dim=-1) / expected.norm(dim=-1)).max() < _TOLERANCE
            )
    except Exception:  # a norm that needs a gate, a GPU or another shape can raise anything
        return False
