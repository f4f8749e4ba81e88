"""Select and load a backend by name, or report why it is unavailable."""

import os
from functools import cache
from importlib.util import find_spec
from pkgutil import resolve_name
from typing import Any

import torch

from steer_kernels.backends import BACKEND_NAMES, validate_backend_name
from steer_kernels.backends.base import Backend
from steer_kernels.errors import BackendError

_TRITON_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_AUTO_CAPABILITIES = (8, 9)  # major versions; add one only once it has passed `make gpu-check`
_IMPORT_PATHS = {
    "torch": "torch.backend",
    "native": "native",
    "triton": "first_use:TRITON",
    "triton-or-torch": "first_use:TRITON_OR_TORCH",  # selected by "auto" on a GPU
}


@cache
def _is_installed(name: str) -> bool:
    return find_spec(name) is not None


def get_unavailable_reason(
    name: str, device: torch.device, dtypes: tuple[torch.dtype, ...] = ()
) -> str | None:
    """Return why backend `name` cannot run on tensors of this `device` and `dtypes`, or None if it can."""
    if name == "native":
        if not _is_installed("steer_kernels.backends._loops"):
            return "the C++ library was not built; install a C++ compiler, then reinstall the package"
        if device.type != "cpu":
            return f"it runs on the CPU, and the tensors are on {device}"
        if torch.float64 in dtypes:
            return "it computes in fp32, and the tensors are fp64"
    if name == "triton":
        if not _is_installed("triton"):
            return "Triton is not installed; it has wheels for Linux only"
        if device.type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
            return "it needs tensors on a CUDA device, or TRITON_INTERPRET=1"
        if device.type == "cuda" and (torch.version.hip or _get_capability(device) < (8, 0)):
            return "it needs an NVIDIA GPU of compute capability 8.0 or newer"
        if any(dtype not in _TRITON_DTYPES for dtype in dtypes):
            return "it takes fp32, bf16 and fp16 tensors only"
    return None


@cache
def _get_capability(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device)


def list_backend_availability() -> dict[str, str | None]:
    """Return, for each backend, why this machine cannot run it, or None if it can."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    return {
        name: get_unavailable_reason(name, device if name == "triton" else torch.device("cpu"))
        for name in BACKEND_NAMES
    }


def select_backend(name: str, device: torch.device, dtypes: tuple[torch.dtype, ...]) -> str:
    """Return a name for `load_backend`, with "auto" resolved. An explicit backend never falls back."""
    if name == "auto":
        if device.type != "cuda":
            return "torch" if get_unavailable_reason("native", device, dtypes) else "native"
        if get_unavailable_reason("triton", device, dtypes):
            return "torch"
        return "triton-or-torch" if _get_capability(device)[0] in _AUTO_CAPABILITIES else "torch"
    validate_backend_name(name)
    if reason := get_unavailable_reason(name, device, dtypes):
        raise BackendError(f"the {name} backend cannot run: {reason}")
    return name


@cache
def load_backend(name: str) -> Backend:
    return resolve_name(f"steer_kernels.backends.{_IMPORT_PATHS[name]}")


@cache
def load_native_loops() -> Any:
    """Return the module `backends.decoding`, or None without the C++ library or without AVX2."""
    if get_unavailable_reason("native", torch.device("cpu")) or not torch.cpu.get_capabilities().get("avx2"):
        return None
    return resolve_name("steer_kernels.backends.decoding")
