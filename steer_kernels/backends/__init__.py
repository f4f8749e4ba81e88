"""The primitives of the solver, implemented once per backend."""

from steer_kernels.errors import BackendError

BACKEND_NAMES = ("reference", "torch", "native", "triton")


def validate_backend_name(name: str) -> None:
    if name != "auto" and name not in BACKEND_NAMES:
        expected = f"auto, {', '.join(BACKEND_NAMES[:-1])}, or {BACKEND_NAMES[-1]}"
        raise BackendError(f'unknown backend "{name}"; expected {expected}')
