"""Time every shape, dtype and method against its fastest peer: `python -m bench.grid`.

Each completed case is appended to bench/results/<device>/grid.csv, so an interrupted run resumes.
"""

import argparse
import csv
import itertools
import math
import signal
import statistics
import time
import warnings
from functools import partial

import torch

import steer_kernels as sk
from bench import peers
from bench.measure import DEVICE, measure_seconds
from bench.results import describe_environment, get_results_directory
from tests.support.activations import make_sides

LAYERS, PAIRS, WIDTHS = (1, 12, 32, 80), (8, 101, 512, 2048, 16384), (576, 768, 4096, 8192)
OPERATIONS = ("caa", "pca", "logistic", "sweep")
COLUMNS = ("work", "layers", "pairs", "width", "fp32", "bf16", "torch", "scikit-learn")
PEER_TIMEOUT_FACTOR = 2.1  # a peer is stopped at this multiple of our time, and its cell starts with ">"


def measure_median_seconds(function, first_call_seconds):
    """Return the median time. A fast `function` is repeated for about 0.05 s."""
    rounds = min(round(0.05 / first_call_seconds), 15)
    return (
        statistics.median(measure_seconds(function) for _ in range(rounds)) if rounds else first_call_seconds
    )


def time_steer_kernels(operation, data):
    function = partial(sk.sweep, *data) if operation == "sweep" else partial(sk.fit, *data, operation)
    return measure_median_seconds(function, measure_seconds(function))


def time_peer(peer, operation, data, timeout):
    """Return the peer's time, or infinity if its first call exceeds `timeout`."""

    def raise_timeout(*_):
        raise TimeoutError

    function = partial(peers.get_peer_function(peer, operation), *data)
    signal.signal(signal.SIGALRM, raise_timeout)
    try:
        signal.setitimer(signal.ITIMER_REAL, timeout)
        first_call_seconds = measure_seconds(function)
        signal.setitimer(signal.ITIMER_REAL, 0)
    except TimeoutError:
        return math.inf
    return measure_median_seconds(function, first_call_seconds)


def time_fastest_torch_peer(operation, data, timeout):
    """Batched torch is timed only where it can win: for `caa`, or if all layers fit in cache."""
    best = time_peer("cache-blocked torch", operation, data, timeout)
    if len(data[0]) > torch.get_num_threads() and (operation == "caa" or data[0].nbytes < 2**25):
        return min(best, time_peer("batched torch", operation, data, timeout))
    return best


def measure_shape(shape, operations):
    """Return a CSV row per operation. Every layer is a copy of the first, which is faster to generate."""
    data = [side.repeat(shape[0], 1, 1) for side in make_sides(1, *shape[1:], device=DEVICE)]
    bf16_data = [side.bfloat16() for side in data]
    times = {
        operation: [time_steer_kernels(operation, data), time_steer_kernels(operation, bf16_data)]
        for operation in operations
    }
    timeouts = {operation: max(PEER_TIMEOUT_FACTOR * max(times[operation]), 0.03) for operation in operations}
    for operation in operations:
        times[operation].append(time_fastest_torch_peer(operation, data, timeouts[operation]))
    for operation in operations:
        if operation != "caa":
            times[operation].append(time_peer("scikit-learn", operation, data, timeouts[operation]))
    time.sleep(0.15)  # NumPy's threads spin for that long, and would slow the next shape
    return [
        [
            operation,
            *shape,
            *(f">{timeouts[operation]:.3g}" if t == math.inf else f"{t:.3g}" for t in times[operation]),
        ]
        for operation in operations
    ]


def main():
    parser = argparse.ArgumentParser(prog="python -m bench.grid", description=__doc__)
    parser.add_argument("--largest", type=int, default=2**28, help="the maximum element count of a side")
    parser.add_argument("--largest-descent", type=int, default=2**26, help="the same for logistic and sweep")
    parser.add_argument("--seconds", type=float, default=math.inf, help="start no new shape after this time")
    options = parser.parse_args()
    deadline = time.monotonic() + options.seconds

    path = get_results_directory(describe_environment()["hardware"]) / "grid.csv"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(",".join(COLUMNS) + "\n")
    completed = {tuple(row[:4]) for row in csv.reader(path.read_text().splitlines())}
    warnings.simplefilter("ignore")  # scikit-learn's, about convergence
    peers.get_peer_function("scikit-learn", "sweep")(
        *make_sides(1, 8, 8)
    )  # its imports must not be interrupted
    measure_shape((1, 8, 64), OPERATIONS)
    for shape in sorted(itertools.product(LAYERS, PAIRS, WIDTHS), key=math.prod):
        operations = OPERATIONS if math.prod(shape) <= options.largest_descent else OPERATIONS[:2]
        operations = [operation for operation in operations if (operation, *map(str, shape)) not in completed]
        if operations and math.prod(shape) <= options.largest and time.monotonic() < deadline:
            rows = measure_shape(shape, operations)
            with path.open("a") as file:
                csv.writer(file, lineterminator="\n").writerows(rows)


if __name__ == "__main__":
    main()
