"""These tests run the real launchers: on a GPU, or in a process of their own under TRITON_INTERPRET=1.

A simulator of compiled kernels sets that too, with GPU_SIM=1 and the compute capability in GPU_SIM_SM.
"""

import os

import pytest
import torch

from steer_kernels.backends import first_use

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"

if INTERPRETED:
    from steer_kernels.backends.triton import launch
    from tests.support.compiler import DEVICE_PROPERTIES
    from tests.support.interpreter import install_bounds_checks

    install_bounds_checks()
    launch.DEFAULT_PROPERTIES = DEVICE_PROPERTIES[int(os.environ.get("GPU_SIM_SM", "90"))]
elif not torch.cuda.is_available():
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture(scope="session")
def device():
    return "cpu" if INTERPRETED else "cuda"


@pytest.fixture(autouse=True)
def skip_verification(monkeypatch):
    """Skip the verification on first use, which would take longer than most tests."""
    monkeypatch.setattr(first_use, "verify_variant", lambda kernels, variant: None)
    monkeypatch.setattr(first_use.TRITON, "passed", set())


@pytest.fixture(autouse=True)
def poisoned_outputs(monkeypatch):
    """Fill what the launchers allocate with NaN, so that an unwritten output shows."""
    allocate = torch.empty

    def allocate_poisoned(*shape, **keywords):
        tensor = allocate(*shape, **keywords)
        return tensor.fill_(torch.nan) if tensor.is_floating_point() else tensor

    monkeypatch.setattr(torch, "empty", allocate_poisoned)
