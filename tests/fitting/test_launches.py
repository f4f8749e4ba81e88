"""On a GPU every torch operation outside the backend's primitives is a launch or a transfer."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

import steer_kernels as sk
from steer_kernels.backends import registry
from steer_kernels.fitting import sweep
from steer_kernels.fitting.recipes import METHODS
from steer_kernels.fitting.selection import select_candidate
from tests.support.activations import make_sides

NON_LAUNCHING_OPS = ("empty", "new_empty", "_unsafe_view", "lift_fresh", "detach")
TRANSFERS = 1  # the scores are copied to the host, which a CPU does not show


class UncountedBackend:
    """The torch backend in the Gram regime, standing in for the kernels."""

    def __init__(self, backend):
        self.backend = backend

    def prefers_gram(self, workload):
        return True

    def __getattr__(self, name):
        def call_primitive(*arguments):
            with _disable_current_modes():
                return getattr(self.backend, name)(*arguments)

        return call_primitive


class LaunchRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        if not op.is_view and op.overloadpacket.__name__ not in NON_LAUNCHING_OPS:
            self.names.append(op.overloadpacket.__name__)
        return op(*arguments, **keywords or {})


@pytest.mark.parametrize("options", [{}, {"folds": 4}])
@pytest.mark.parametrize("method", range(3))
def test_a_sweep_makes_at_most_58_launches_of_its_own(monkeypatch, options, method):
    def select_method(pooled, *rest):  # each method's refit takes other launches
        pooled[:, method, 0] = 2
        return select_candidate(pooled, *rest)

    stub = UncountedBackend(registry.load_backend("torch"))
    monkeypatch.setattr(registry, "load_backend", lambda name: stub)
    monkeypatch.setattr(sweep, "select_candidate", select_method)
    monkeypatch.setattr(registry, "select_backend", lambda *_: "triton")
    data = make_sides(3, 32, 64, dtype=torch.bfloat16)
    sk.sweep(*data, steps=5, **options)  # uploads the splits, once for all later calls
    with LaunchRecorder() as recorded:
        assert sk.sweep(*data, steps=5, **options).best.method == METHODS[method]
    assert len(recorded.names) + TRANSFERS <= 58, recorded.names


def test_the_torch_backend_scores_without_loading_another(monkeypatch):
    loaded_names, load = [], registry.load_backend
    monkeypatch.setattr(registry, "load_backend", lambda name: loaded_names.append(name) or load(name))
    data = make_sides(4, 10, 8)
    sk.score(*data, sk.sweep(*data, backend="torch").direction, backend="torch")
    sk.train(sk.Activations(*data, (0, 1, 2, 3)), backend="torch")
    assert set(loaded_names) == {"torch"}
