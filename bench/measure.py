"""What the benchmarks share: the device, its measured ceilings, and peak memory."""

import ctypes
import functools
import os
import re
import sys
import time
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import torch

from steer_kernels.models import onednn

CUDA = torch.cuda.is_available()
DEVICE = "cuda" if CUDA else "cpu"
FULL = os.environ.get("STEER_KERNELS_BENCH_FULL") == "1"
NO_ONEDNN = "steer_kernels, without oneDNN"  # how much of a lead holds on other processors
BOTH_WAYS = ["steer_kernels", NO_ONEDNN] if onednn.is_onednn_faster() and not CUDA else ["steer_kernels"]


def synchronize_after(function):
    """`function`, returning only once the device has done its work."""

    def run(*arguments):
        result = function(*arguments)
        if CUDA:
            torch.cuda.synchronize()
        return result

    return run


def measure_seconds(function):
    start = time.perf_counter()
    synchronize_after(function)()
    return time.perf_counter() - start


def record_benchmark(benchmark, work, group, contender, rounds, **details):
    benchmark.group = group
    benchmark.extra_info.update(contender=contender, **details)
    with mock.patch.object(onednn, "is_onednn_faster", bool) if contender == NO_ONEDNN else nullcontext():
        benchmark.pedantic(synchronize_after(work), rounds=rounds)


@functools.cache
def measure_ceilings():
    """Bytes per second of a plain sum, and FLOP per second of a large product at fp32 accuracy.

    On a GPU that product is a third of the fp16 tensor cores' rate, since it takes three of theirs.
    """
    data = torch.rand(2**30 if CUDA else 2**27, device=DEVICE)
    size, dtype, passes = (8192, torch.float16, 3) if CUDA else (2048, torch.float32, 1)
    square = torch.randn(size, size, device=DEVICE, dtype=dtype)
    product = onednn.compute_linear if NO_ONEDNN in BOTH_WAYS else torch.matmul
    reading = min(measure_seconds(data.sum) for _ in range(8))
    multiplying = min(measure_seconds(lambda: product(square, square)) for _ in range(8))
    return {"bytes_per_second": data.nbytes / reading, "flop_per_second": 2 * size**3 / passes / multiplying}


def reset_peak_memory():
    """Forget the peak so far, and return the bytes in use."""
    if CUDA:
        torch.cuda.reset_peak_memory_stats()
    elif sys.platform == "linux":
        ctypes.CDLL(None).malloc_trim(0)  # memory that was freed but kept would be reused unseen
        Path("/proc/self/clear_refs").write_text("5")
    return get_peak_memory()


def get_peak_memory():
    """Bytes; always 0 on a CPU outside Linux."""
    if CUDA:
        return torch.cuda.max_memory_allocated()
    if sys.platform != "linux":
        return 0
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
