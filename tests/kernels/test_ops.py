"""The custom ops, and what a sweep launches."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import steer_kernels as sk
from steer_kernels.backends.triton import backend
from tests.support.activations import make_sides

OPS = [
    "compute_mean",
    "compute_gram",
    "combine_rows",
    "project_rows",
    "iterate_power",
    "run_descent",
    "multiply_scatter",
    "run_row_descent",
]


@pytest.mark.parametrize("name", OPS)
def test_opcheck(device, name):
    data = make_sides(2, 16, 20, device=device)
    origin, _, matrix, _ = backend.compute_gram(*data, 2, False, 16)
    signs, skip = torch.ones(1, 16, device=device), torch.zeros(2, 1, dtype=torch.bool, device=device)
    labels = torch.stack([signs, -signs], 1)
    start = torch.linspace(-0.3, 0.3, 16, device=device).repeat(2, 1, 1)
    arguments = {
        "compute_mean": (*data, True),
        "compute_gram": (*data, 2, False),
        "combine_rows": (*data, origin, start),
        "project_rows": (*data, origin, origin, 2),
        "iterate_power": (matrix[:, :16, :16], signs, start, skip, 2, True),
        "run_descent": (matrix, labels, None, 2, 0.1, 0.01, 1e-4),
        "multiply_scatter": (*data, origin, signs, origin[:, :1]),
        "run_row_descent": (*data, origin, labels, None, 2, 0.1, 0.01, 1e-4),
    }
    results = torch.library.opcheck(getattr(torch.ops.steer_kernels, name).default, arguments[name])
    assert set(results.values()) == {"SUCCESS"}


def test_a_sweeps_operations_do_not_grow_with_layers_or_steps(device):
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
            recorded.append(op)
            return op(*arguments, **keywords or {})

    sk.sweep(*make_sides(1, 8, 16, device=device), backend="triton", steps=1)  # caches the split masks
    counts = []
    for layers, steps in [(2, 2), (4, 5)]:
        data, recorded = make_sides(layers, 8, 16, device=device), []
        with Recorder():
            sk.sweep(*data, backend="triton", steps=steps)
        counts.append(len(recorded))
        assert recorded.count(torch.ops.steer_kernels.run_descent.default) == 1
    assert counts[0] == counts[1]
