"""Isolate our matrix products from the caller's autocast and matmul precision."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

_MATMUL_SETTINGS: tuple[Any, ...] = (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul)  # type: ignore[attr-defined]
_FULL_PRECISIONS = ("ieee", "none")
_lock = threading.Lock()
_active_count = 0
_saved_precisions: list[tuple[Any, str]] = []


def has_reduced_matmul_precision() -> bool:
    """Return whether torch may round the operands of an fp32 product, such as to tf32."""
    return any(setting.fp32_precision not in _FULL_PRECISIONS for setting in _MATMUL_SETTINGS)


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Disable gradients, autocast and tf32. tf32 is global, so the last thread to exit restores it."""
    global _active_count
    with _lock:
        _active_count += 1
        for setting in _MATMUL_SETTINGS:
            if setting.fp32_precision not in _FULL_PRECISIONS:
                _saved_precisions.append((setting, setting.fp32_precision))
                setting.fp32_precision = "ieee"
    try:
        is_autocast = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
        with torch.no_grad(), torch.autocast(device.type, enabled=False) if is_autocast else nullcontext():
            yield
    finally:
        with _lock:
            _active_count -= 1
            while _saved_precisions and not _active_count:
                setting, precision = _saved_precisions.pop()
                setting.fp32_precision = precision
