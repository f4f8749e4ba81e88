"""The stages of bench/gpu_check.py, on mock suites that need no GPU."""

import json

import pytest

from bench import gpu_check
from bench.gpu_check import Stage

HEADER = {"hardware": "none", "kernel_sha256": "a"}


@pytest.fixture
def stage(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(gpu_check.os, "cpu_count", lambda: 1)
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)  # it would turn the stages' benchmarks off
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("PYTEST_ADDOPTS", "-p xdist.plugin -p pytest_timeout -p pytest_benchmark.plugin")

    def make_stage(name, body, timeout=100, timed=False):
        (tmp_path / f"test_{name}.py").write_text(f"import pytest, time\ndef test_it(benchmark): {body}\n")
        return Stage([f"test_{name}.py"], timeout, timed)

    return make_stage


def read_results(directory, name="check"):
    return json.loads((directory / f"{name}.json").read_text())


def test_a_hang_ends_its_stage_and_each_stage_is_saved_before_the_next(tmp_path, monkeypatch, stage):
    stages = {
        "hung": stage("hung", "time.sleep(1000)", timeout=2, timed=True),
        "reads": stage("reads", "assert 'timed out' in open('out/check.json').read()"),
        "skips": stage("skips", "pytest.skip()"),
        "times": stage("times", "benchmark.pedantic(int)", timed=True),
    }
    monkeypatch.setattr(gpu_check, "STAGES", stages)
    assert not gpu_check.run_stages(list(stages), HEADER, tmp_path / "out")
    outcomes = {
        name: stage_result["outcome"]
        for name, stage_result in read_results(tmp_path / "out")["stages"].items()
    }
    assert outcomes == {"hung": "timed out", "reads": "passed", "skips": "failed", "times": "passed"}
    assert len(read_results(tmp_path / "out", "times")["benchmarks"]) == 1


def test_passing_needs_every_stage_on_the_same_kernels(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_check, "run_stage", lambda *_: {"outcome": "passed", "seconds": 0})
    first, *rest = gpu_check.STAGES
    stage_results = []
    for names, kernels in [([first], "a"), (rest, "a"), (rest, "b")]:
        assert gpu_check.run_stages(names, HEADER | {"kernel_sha256": kernels}, tmp_path)
        stage_results.append(read_results(tmp_path)["passed"])
    assert stage_results == [False, True, False]
