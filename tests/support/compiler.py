"""Compile the kernels of a launcher for a GPU that is not present, and disassemble them."""

import re
import subprocess
import tempfile
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from triton.runtime.jit import JITFunction

from steer_kernels.backends.triton import launch as launch_module
from steer_kernels.backends.triton.launch import DeviceProperties

DEVICE_PROPERTIES = {
    80: DeviceProperties(108, is_hopper=False),
    90: DeviceProperties(132, is_hopper=True),
}  # an A100 and an H100


@dataclass(frozen=True)
class Binary:
    name: str
    registers: int
    spilled: int
    shared: int
    instructions: Counter

    def count(self, pattern):
        return sum(count for name, count in self.instructions.items() if re.match(pattern, name))


def _disassemble_kernel(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", file.name]
        listing = subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL)
    registers, spilled = map(int, re.search(r"REG:(\d+) STACK:(\d+)", listing).groups())
    names = re.findall(r"^\s+/\*\w{4,}\*/\s+(?:@\S+\s+)?([A-Z][\w.]*)", listing, re.MULTILINE)
    return Binary(kernel.name, registers, spilled, kernel.metadata.shared, Counter(names))


@contextmanager
def _patch_target(capability, launch):
    fake_driver = SimpleNamespace(
        get_current_device=lambda: f"sm_{capability}",
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    with (
        mock.patch.object(driver, "_active", fake_driver),
        mock.patch.object(JITFunction, "run", launch),
        mock.patch.object(launch_module, "DEFAULT_PROPERTIES", DEVICE_PROPERTIES[capability]),
    ):
        yield


@contextmanager
def record_binaries(capability):
    """Yield a list that receives a Binary for each distinct kernel. Pass meta tensors to the launchers."""
    binaries, recorded, run = [], set(), JITFunction.run

    def compile_only(function, *arguments, **keywords):
        kernel = run(function, *arguments, **keywords | {"warmup": True})
        if kernel.hash not in recorded:
            recorded.add(kernel.hash)
            binaries.append(_disassemble_kernel(kernel))

    with _patch_target(capability, compile_only):
        yield binaries


@contextmanager
def record_kernel_keys(capability):
    """Yield a set that receives Triton's cache key for each kernel. Nothing is compiled."""
    keys = set()

    def record_key(function, *arguments, grid, warmup, **keywords):
        bind = function.device_caches[driver.active.get_current_device()][-1]
        _, specialisation, options = bind(*arguments, **keywords)
        keys.add((function.__name__, str(specialisation), str(options)))

    with _patch_target(capability, record_key):
        yield keys
