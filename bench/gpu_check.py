"""Test and time the kernels on this machine's GPU, offline and uninstalled, the most valuable stage first.

Each stage runs in processes of its own and is saved as it ends, so a hung kernel costs only its stage.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import psutil
import torch

from bench.results import (
    ROOT,
    describe_environment,
    find_commit,
    get_results_directory,
    get_suite_path,
    run_benchmarks,
    save_results,
)


class Stage(NamedTuple):
    arguments: list  # for pytest
    timeout: float  # in seconds
    timed: bool = False


_PARITY, _FULL_SIZE = "tests/gpu/test_headline.py", "tests/gpu/test_full_size.py"
_HEADLINE = "sweep and 096 and (128 or 512) and not (compile or folds or permutations or blocked)"
# `serving` needs vLLM's environment. Elsewhere it only skips, which a timed stage would record as a pass.
_SUITES = sorted({path.stem.removeprefix("test_") for path in ROOT.glob("bench/test_*.py")} - {"serving"})
STAGES = {
    "parity": Stage([_PARITY], 120),
    "headline": Stage([str(get_suite_path("fitting")), "-k", _HEADLINE], 120, timed=True),
    "workflows": Stage([str(get_suite_path("workflows"))], 300, timed=True),
    "full-size": Stage([_FULL_SIZE], 400),
    "kernels": Stage(["tests/kernels"], 400),
    "library": Stage(["tests/gpu", f"--ignore={_PARITY}", f"--ignore={_FULL_SIZE}"], 400),
    **{
        f"time-{suite}": Stage([str(get_suite_path(suite))], 600, timed=True)
        for suite in sorted(_SUITES, key=lambda suite: suite not in ("fitting", "generation"))
        if suite != "workflows"
    },
}
# Falling back on torch would pass every test, and put torch's times under our name.
_NO_FALLBACK = ["-W", "error:the Triton kernels failed", "-W", "error:the solver could not be captured"]


@contextmanager
def enforce_timeout(seconds):
    """Kill the processes started inside after `seconds`. Yield an event that is set if that happened."""
    expired, earlier = threading.Event(), set(psutil.Process().children(recursive=True))

    def kill_children():
        expired.set()
        for process in set(psutil.Process().children(recursive=True)) - earlier:
            with suppress(psutil.NoSuchProcess):
                process.kill()

    timer = threading.Timer(seconds, kill_children)
    timer.start()
    try:
        yield expired
    finally:
        timer.cancel()


def run_tests(stage):
    """Pytest's exit status, and each test's outcome. A test that hangs ends the stage, with a report."""
    workers = min(max((os.cpu_count() or 1) // 2, 1), 8)  # the time goes into compiling kernels
    options = ["-q", "--tb=short", f"-n{workers}", "--max-worker-restart=0", *_NO_FALLBACK]
    options += [f"--timeout={stage.timeout / 2}", "--timeout-method=thread"]
    with tempfile.TemporaryDirectory() as directory:
        report = Path(directory, "tests.xml")
        status = subprocess.call(
            [sys.executable, "-m", "pytest", *stage.arguments, *options, f"--junitxml={report}"]
        )
        cases = ElementTree.parse(report).iter("testcase") if report.exists() else []
    return status, {f"{case.get('classname')}::{case.get('name')}": _parse_outcome(case) for case in cases}


def _parse_outcome(case):
    return next((child.tag for child in case if child.tag in ("failure", "error", "skipped")), "passed")


def run_stage(stage, header, directory):
    """Run it, save any figures, and return its outcome. A skipped test fails it."""
    start, outcomes = time.perf_counter(), {}
    with enforce_timeout(stage.timeout) as expired:
        if stage.timed:
            status, rows = run_benchmarks([*stage.arguments, *_NO_FALLBACK])
            save_results(header, rows, directory)
        else:
            status, outcomes = run_tests(stage)
    not_passed = [name for name, outcome in outcomes.items() if outcome != "passed"]
    return {
        "outcome": "timed out" if expired.is_set() else "failed" if status or not_passed else "passed",
        "seconds": round(time.perf_counter() - start),
        "tests": Counter(outcomes.values()),
        "not_passed": not_passed,
    }


def run_stages(names, header, directory):
    """Return whether these stages passed. `check.json` keeps earlier outcomes for the same kernels."""
    directory.mkdir(parents=True, exist_ok=True)
    path = directory / "check.json"
    earlier = json.loads(path.read_text()) if path.exists() else {}
    stage_results = (
        earlier["stages"]
        if all(earlier.get(key) == header[key] for key in header.keys() - {"commit"})
        else {}
    )

    def have_passed(stages):
        return all(name in stage_results and stage_results[name]["outcome"] == "passed" for name in stages)

    for name in names:
        stage_results[name] = stage_result = run_stage(STAGES[name], header, directory)
        path.write_text(
            json.dumps(header | {"passed": have_passed(STAGES), "stages": stage_results}, indent=1) + "\n"
        )
        print(
            f"{name}: {stage_result['outcome']} after {stage_result['seconds']} s; saved in {directory}",
            flush=True,
        )
    return have_passed(names)


def main():
    parser = argparse.ArgumentParser(prog="python -m bench.gpu_check", description=__doc__)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"by default all: {', '.join(STAGES)}")
    parser.add_argument("--output", type=Path, metavar="DIRECTORY", help="by default bench/results/<device>")
    parser.add_argument("--commit", help="recorded with the results; by default the checkout's, from git")
    options = parser.parse_args()
    if unknown := [name for name in options.stages if name not in STAGES]:
        parser.error(f'unknown stage "{unknown[0]}"; expected {", ".join(STAGES)}')
    if not torch.cuda.is_available() or os.environ.get("TRITON_INTERPRET") == "1":
        parser.error("this needs a CUDA device, and TRITON_INTERPRET unset")
    header = describe_environment() | {"commit": options.commit or find_commit()}
    directory = options.output.resolve() if options.output else get_results_directory(header["hardware"])
    paths = [ROOT, ROOT / ".venv" / "peers", *filter(None, [os.environ.get("PYTHONPATH")])]
    os.environ.update(HF_HUB_OFFLINE="1", PYTHONPATH=os.pathsep.join(map(str, paths)))
    os.chdir(ROOT)
    sys.exit(not run_stages(options.stages or list(STAGES), header, directory))


if __name__ == "__main__":
    main()
