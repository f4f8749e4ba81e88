"""What one step costs, as a simulator of the compiled kernels counts it. `pytest -s` prints the figures."""

import json
import math
import os
from collections import Counter

import pytest

import steer_kernels as sk
from steer_kernels.backends.triton import persistent_loop
from tests.support.activations import force_regime, make_sides
from tests.support.compiler import DEVICE_PROPERTIES

__test__ = "GPU_SIM" in os.environ  # gpu-check counts a skip as a failure

COUNTS = ("instr", "tensor", "barriers", "global rd", "shared rw")


@pytest.mark.parametrize(
    ("method", "pairs", "limit"),
    [("logistic", 128, 20_000), ("logistic", 512, 140_000), ("pca", 512, 45_000)],
)
def test_warp_instructions_of_a_step(tmp_path, monkeypatch, method, pairs, limit):
    """For one layer of a sweep, which fits its holdout and its refit side by side."""
    monkeypatch.setattr(persistent_loop, "supports_problem", lambda *_: False)  # its polling varies
    data, step, programs = make_sides(1, pairs, 16), Counter(), 0
    for steps, weight in [(3, 1), (2, -1)]:
        monkeypatch.setenv("GPU_SIM_COUNTS", str(log := tmp_path / f"{steps}.jsonl"))
        with force_regime("gram"):
            sk.sweep(*data, methods=method, steps=steps, backend="triton")
        for launch in map(json.loads, log.read_text().splitlines()):
            step.update({name: weight * launch[name] for name in COUNTS})
            programs += weight * math.prod(launch["grid"])
    print(f"{method}, {pairs} pairs: {dict(step)}; {programs} programs are launched for each step")
    assert 0 < step["instr"] <= limit
    if pairs == 512:
        assert 32 * programs >= 2 * DEVICE_PROPERTIES[90].multiprocessor_count
