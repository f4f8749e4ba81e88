"""Which backend each name resolves to."""

import pytest
import torch

from steer_kernels.backends import registry
from steer_kernels.errors import BackendError

pytest.importorskip("triton")

GPU = torch.device("cuda", 0)


@pytest.mark.parametrize(
    ("capability", "automatic", "by_name"),
    [
        ((7, 5), "torch", False),
        ((8, 0), "triton-or-torch", True),
        ((8, 9), "triton-or-torch", True),
        ((9, 0), "triton-or-torch", True),
        ((10, 0), "torch", True),
        ((12, 0), "torch", True),
    ],
)
def test_auto_selects_triton_on_compute_capability_8_and_9_only(monkeypatch, capability, automatic, by_name):
    monkeypatch.setattr(registry, "_get_capability", lambda device: capability)
    assert registry.select_backend("auto", GPU, (torch.bfloat16,)) == automatic
    assert registry.select_backend("auto", GPU, (torch.float64,)) == "torch"
    assert (registry.get_unavailable_reason("triton", GPU) is None) == by_name


@pytest.mark.parametrize("name", ["triton-teams", "triton-or-torch"])
def test_only_the_listed_names_are_accepted(name):
    with pytest.raises(BackendError, match="expected auto, reference, torch, native, or triton"):
        registry.select_backend(name, GPU, ())
