"""Run benchmarks and keep their figures: `python -m bench.results [SUITE ...] [pytest's options]`.

The suite `name` is bench/test_name.py, and its figures go to bench/results/<device>/name.json.
A partial run replaces only the groups that it measured.
"""

import hashlib
import json
import re
import subprocess
import sys
import tempfile
from datetime import date
from importlib.metadata import version
from itertools import takewhile
from pathlib import Path

import torch

ROOT = Path(__file__).parent.parent
RESULTS = ROOT / "bench" / "results"


def hash_kernel_sources():
    sources = sorted((ROOT / "steer_kernels" / "backends" / "triton").glob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


def find_commit():
    """Return the checkout's commit, or None in a copy without its repository."""
    if not (ROOT / ".git").exists():
        return None
    return subprocess.check_output(["git", "describe", "--always", "--dirty"], cwd=ROOT, text=True).strip()


def describe_environment():
    versions = {name: version(name) for name in ("torch", "transformers")} | {
        "python": sys.version.split()[0]
    }
    if torch.cuda.is_available():
        versions |= {"triton": version("triton"), "cuda": torch.version.cuda}
        return {
            "hardware": torch.cuda.get_device_name(),
            "versions": versions,
            "kernel_sha256": hash_kernel_sources(),
        }
    from cpuinfo import get_cpu_info

    return {
        "hardware": f"{get_cpu_info()['brand_raw']}, {torch.get_num_threads()} cores",
        "versions": versions,
    }


def run_benchmarks(arguments):
    """Pytest's exit status, and a row per benchmark."""
    with tempfile.TemporaryDirectory() as directory:
        report = Path(directory, "bench.json")
        report.touch()  # pytest may be killed before it does
        options = ["-q", "-rs", "--tb=short", "--benchmark-quiet", "--benchmark-columns=median,rounds"]
        command = [sys.executable, "-m", "pytest", "-o", "testpaths=bench", f"--benchmark-json={report}"]
        status = subprocess.call([*command, *options, *arguments])
        measured = json.loads(report.read_text() or "{}").get("benchmarks", [])
    return status, [
        {
            "suite": Path(row["fullname"].split("::")[0]).stem.removeprefix("test_"),
            "group": row["group"],
            "seconds": float(f"{row['stats']['median']:.4g}"),
            "rounds": row["stats"]["rounds"],
            **row["extra_info"],
        }
        for row in measured
    ]


def get_results_directory(hardware):
    return RESULTS / re.sub(r"[^a-z0-9]+", "-", hardware.lower()).strip("-")


def save_results(header, rows, directory=None):
    """Write a file per suite, and return their directory."""
    directory = directory or get_results_directory(header["hardware"])
    directory.mkdir(parents=True, exist_ok=True)
    for suite in {row["suite"] for row in rows}:
        _save_suite(directory / f"{suite}.json", header, [dict(row) for row in rows if row["suite"] == suite])
    return directory


def _save_suite(path, header, rows):
    old = json.loads(path.read_text()) if path.exists() else {}
    if old.get("kernel_sha256") != header.get("kernel_sha256"):
        old = {}  # figures for other kernels
    for row in rows:
        del row["suite"]
        if "ceilings" in row:  # those from which the shares were computed
            header = header | {"ceilings": row.pop("ceilings")}
    measured = {row["group"] for row in rows}
    rows = [row for row in old.get("benchmarks", []) if row["group"] not in measured] + rows
    document = old | header | {"date": date.today().isoformat(), "benchmarks": rows}
    path.write_text(json.dumps(document, indent=1, ensure_ascii=False) + "\n")


def get_suite_path(name):
    return ROOT / "bench" / f"test_{name}.py"


if __name__ == "__main__":
    suites = list(takewhile(lambda word: get_suite_path(word).exists(), sys.argv[1:]))
    status, rows = run_benchmarks(
        [*(str(get_suite_path(name)) for name in suites), *sys.argv[1 + len(suites) :]]
    )
    print("written to", save_results(describe_environment() | {"commit": find_commit()}, rows))
    sys.exit(status)
