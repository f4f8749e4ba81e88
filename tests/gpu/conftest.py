"""test_headline.py and test_full_size.py need a real GPU. The other files also run on fake CUDA tensors."""

import warnings

import pytest


@pytest.fixture(autouse=True)
def no_fallback():
    """Going on with torch would pass every test of the kernels."""
    warnings.filterwarnings("error", "the Triton kernels failed")
    warnings.filterwarnings("error", "the solver could not be captured")
