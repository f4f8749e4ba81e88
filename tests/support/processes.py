"""Helpers for tests that start a Python subprocess."""

import os
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import steer_kernels

RANK_SCRIPT = """
import os, pathlib, pkgutil, sys
import torch.distributed as dist
pkgutil.resolve_name(sys.argv[1])(pathlib.Path(sys.argv[2]), int(os.environ["RANK"]))
if dist.is_initialized():
    dist.destroy_process_group()
"""


def build_child_environment(**variables):
    """Return an environment in which the package under test imports from any directory."""
    return os.environ | {"PYTHONPATH": str(Path(steer_kernels.__file__).parents[1])} | variables


def find_free_ports(count):
    with ExitStack() as stack:
        servers = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [str(server.getsockname()[1]) for server in servers]


def run_on_two_ranks(function, directory):
    """Call `function(directory, rank)` in two CPU processes, with the environment that torchrun would set."""
    command = [sys.executable, "-c", RANK_SCRIPT, f"{function.__module__}:{function.__name__}", directory]
    environment = build_child_environment(
        WORLD_SIZE="2",
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=find_free_ports(1)[0],
        GLOO_SOCKET_IFNAME="lo",
        CUDA_VISIBLE_DEVICES="",
        OMP_NUM_THREADS="1",
    )
    with ExitStack() as stack:
        processes = []
        for rank in "01":  # with different hash seeds, so that a dependence on the order of a set shows
            variables = dict.fromkeys(["RANK", "LOCAL_RANK", "PYTHONHASHSEED"], rank)
            process = subprocess.Popen(command, cwd=Path(__file__).parents[2], env=environment | variables)
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        for process in processes:
            assert process.wait(600) == 0
