"""These tests run vLLM's CUDA wheel on a CPU. They are collected only by `make test-vllm`."""

import atexit
import os
import shutil
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[3]
ENVIRONMENT = {
    "TRITON_INTERPRET": "1",  # for the kernels of vLLM's model runner
    "CUDA_VISIBLE_DEVICES": "",  # vLLM then accepts Triton without a driver
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_WORKER_MULTIPROC_METHOD": "fork",  # so that a rank does not import vLLM again
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
}


def declare_entry_points(directory):
    """Declare the checkout's plug-in and the CPU platform, without building the package."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    groups = project["entry-points"] | {"vllm.platform_plugins": {"torch_cpu": "select_platform:get_name"}}
    (directory / "select_platform.py").write_text(
        "def get_name(): return 'tests.serving.engine.cpu_platform.TorchCpuPlatform'"
    )
    metadata = directory / f"steer_kernels-{project['version']}.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text(f"Name: {project['name']}\nVersion: {project['version']}\n")
    with (metadata / "entry_points.txt").open("w") as file:
        for group, entries in groups.items():
            print(
                f"[{group}]", *(f"{name} = {value}" for name, value in entries.items()), sep="\n", file=file
            )


if os.environ.get("STEER_KERNELS_TEST_VLLM"):
    site_directory = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, site_directory)
    declare_entry_points(Path(site_directory))
    sys.path.insert(0, site_directory)
    os.environ.update(ENVIRONMENT, PYTHONPATH=f"{site_directory}:{ROOT}", VLLM_CACHE_ROOT=site_directory)
else:
    collect_ignore_glob = ["*"]
