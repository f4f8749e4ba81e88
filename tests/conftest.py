import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=30)
settings.load_profile("seeded")

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def outside_data():
    directory = os.environ.get("STEER_KERNELS_TEST_DATA")
    if not directory:
        pytest.skip("STEER_KERNELS_TEST_DATA is not set")
    return Path(directory)
