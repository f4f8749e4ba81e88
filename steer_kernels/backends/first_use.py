"""Verify each compiled Triton kernel against torch, once per process and device, before it gets user data."""

from functools import partial
from importlib import import_module
from inspect import signature
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from steer_kernels.backends.base import Backend, Workload
from steer_kernels.backends.torch import backend as torch_backend
from steer_kernels.backends.variants import Variant
from steer_kernels.errors import BackendError, warn_user

TOLERANCE = 2e-5  # relative, per output; a product without its low halves has ten times this error
PRIMITIVES = [name for name in vars(Backend) if not name.startswith("_") and name != "prefers_gram"]
_TRITON_MODULE = "steer_kernels.backends.triton.backend"


def get_parameter_names(primitive: str) -> list[str]:
    return list(signature(getattr(Backend, primitive)).parameters)[1:]


def _call_primitive(backend: Any, primitive: str, arguments: list[Any]) -> tuple[Tensor, ...]:
    outputs = getattr(backend, primitive)(*arguments)
    if primitive == "iterate_power":  # the norm of its result is unspecified
        outputs = normalize(outputs, dim=-1)
    return outputs if isinstance(outputs, tuple) else (outputs,)


def verify_variant(kernels: Any, variant: Variant) -> None:
    """Raise BackendError unless `kernels` match the fp64 torch backend on a probe call of `variant`."""
    probe_arguments = variant.build_probe_arguments()
    arguments = [probe_arguments[name] for name in get_parameter_names(variant.primitive)]
    fp64_arguments = [x.double() if isinstance(x, Tensor) and x.is_floating_point() else x for x in arguments]
    outputs = _call_primitive(kernels, variant.primitive, arguments)
    for actual, expected in zip(
        outputs, _call_primitive(torch_backend, variant.primitive, fp64_arguments), strict=True
    ):
        error = float((actual - expected).norm() / expected.norm())
        if not error < TOLERANCE:
            raise BackendError(f"`{variant.primitive}` differs from torch by {error:.1e}")


class CheckedKernels:
    """The Triton backend, which verifies each variant of a primitive before its first use.

    All backends give the same result for each primitive, so the fallback can start in the middle of a fit.
    """

    def __init__(self, falls_back: bool) -> None:
        self.falls_back = falls_back
        self.passed: set[Variant] = set()
        self.failed: set[torch.device] = set()
        for primitive in PRIMITIVES:
            setattr(self, primitive, partial(self._dispatch, primitive, get_parameter_names(primitive)))

    def prefers_gram(self, workload: Workload) -> bool:
        return self._resolve_backend(workload.device).prefers_gram(workload)

    def _dispatch(self, primitive: str, names: list[str], *arguments: Any) -> Any:
        variant = Variant.from_call(primitive, dict(zip(names, arguments, strict=True)))
        return getattr(self._resolve_backend(variant.device, variant), primitive)(*arguments)

    def _resolve_backend(self, device: torch.device, variant: Variant | None = None) -> Any:
        if device in self.failed:
            return torch_backend
        try:
            kernels = import_module(_TRITON_MODULE)
            if variant is not None and variant not in self.passed:
                verify_variant(kernels, variant)
                self.passed.add(variant)
        except torch.OutOfMemoryError:
            raise  # this is not a failure of the kernels
        except Exception as error:  # Triton's import, compiler and launcher raise errors of many kinds
            problem = f"the Triton kernels failed their check on {device} ({type(error).__name__}: {error})"
            request = "please report this with the output of `steer-kernels doctor`"
            if not self.falls_back:
                raise BackendError(f'{problem}; use backend="torch", and {request}') from error
            self.failed.add(device)
            warn_user(f"{problem}; falling back to torch; {request}", RuntimeWarning)
            return torch_backend
        return kernels


TRITON = CheckedKernels(falls_back=False)
TRITON_OR_TORCH = CheckedKernels(falls_back=True)
