"""`fit` and `sweep` on tensors of layers × pairs × width, beside their peers, which get fp32 for free.

- *Batched torch* is the recipes on all layers at once, and *cache-blocked torch* the same with a layer per
  thread at a time, so on one layer they are the same. *torch.compile* compiles a step of batched torch.
  In the two loops it is no faster than that and takes long to compile, so they show it on one shape each.
- *scikit-learn* fits layer by layer, as repeng and steering-vectors do. Its logistic solver is another
  algorithm, L-BFGS to convergence under its own penalty, and its PCA gives the eigenvector.
- The rows hold a planted trait and a clear top component, unless they are pure *noise* or *GPT-2*'s
  activations on Marks and Tegmark's cities statements, each pair also led by "Fact:" and by "Note:".
"""

import functools
import math
import subprocess
import sys
from typing import NamedTuple

import pytest
import torch
from safetensors.torch import load_file, save_file

import steer_kernels as sk
from bench import peers
from bench.capture_pairs import build_city_pairs
from bench.measure import (
    CUDA,
    DEVICE,
    get_peak_memory,
    measure_ceilings,
    measure_seconds,
    record_benchmark,
    reset_peak_memory,
)
from bench.results import ROOT
from steer_kernels.backends import graphs, registry
from steer_kernels.fitting.planning import plan_solver
from steer_kernels.fitting.recipes import METHODS, build_recipes
from steer_kernels.fitting.split_masks import SplitMasks
from tests.support.activations import TOLERANCE, compute_distance, make_sides

OURS, GRAPHED = "steer_kernels", "steer_kernels, torch backend in a CUDA graph"
TORCH, FOLDS = "steer_kernels, torch backend", "steer_kernels, folds=5"
NEW_ADDRESS = "steer_kernels, no graph"
SWEEP_VARIANTS = {FOLDS: {"folds": 5}, "steer_kernels, 100 permutations": {"permutations": 100}}
BATCHED, BLOCKED, COMPILE, SKLEARN = peers.PEERS
FP32, BF16 = torch.float32, torch.bfloat16


class Case(NamedTuple):
    work: str
    shape: tuple
    dtype: torch.dtype
    others: tuple = ()  # beyond the peers that every case has
    source: str = ""  # "noise" or "GPT-2"; else planted

    def __str__(self):
        shape = " × ".join(f"{n:,}" for n in self.shape)
        dtype = "fp32" if self.dtype == FP32 else "bf16"
        return ", ".join(filter(None, [self.work, shape, dtype, self.source]))

    @property
    def contenders(self):
        if CUDA:
            return OURS, NEW_ADDRESS, BATCHED, *self.others
        blocked = [BLOCKED] if self.shape[0] > 1 else []
        return OURS, BATCHED, *blocked, COMPILE if self.work == "caa" else SKLEARN, *self.others


CPU_CASES = [
    Case("sweep", (32, 128, 4096), FP32, (COMPILE, *SWEEP_VARIANTS)),
    Case("sweep", (32, 512, 4096), FP32, (FOLDS,)),
    Case("sweep", (80, 32, 8192), BF16),
    Case("sweep", (12, 8, 768), FP32),
    Case("sweep", (30, 101, 577), BF16),
    Case("sweep", (12, 748, 768), FP32, source="GPT-2"),
    Case("logistic", (32, 128, 4096), FP32, (COMPILE, TORCH)),
    Case("logistic", (1, 512, 4096), FP32),
    Case("logistic", (12, 2048, 768), BF16),
    Case("logistic", (12, 2048, 768), FP32, source="GPT-2"),
    Case("logistic", (1, 16384, 576), FP32),
    Case("logistic", (1, 8192, 4096), FP32),
    Case("logistic", (1, 8192, 4096), BF16),
    Case("pca", (32, 256, 4096), FP32, (COMPILE,)),
    Case("pca", (12, 32, 768), BF16),
    Case("pca", (12, 1024, 768), FP32, source="GPT-2"),
    Case("pca", (12, 2048, 768), FP32, source="GPT-2"),
    Case("pca", (12, 2048, 768), BF16, source="GPT-2"),
    Case("pca", (12, 4096, 768), FP32),
    Case("pca", (1, 16384, 4096), FP32),
    Case("pca", (1, 3000, 512), FP32, source="noise"),
    Case("pca", (12, 2048, 768), FP32, source="noise"),
    Case("caa", (32, 512, 4096), FP32),
    Case("caa", (80, 256, 8192), BF16),
    Case("caa", (12, 2048, 768), FP32, source="GPT-2"),
    Case("caa", (12, 32, 768), FP32),
]
GPU_CASES = [
    Case("sweep", (32, 128, 4096), BF16, (COMPILE, *SWEEP_VARIANTS)),
    Case("sweep", (32, 512, 4096), BF16, (FOLDS,)),
    Case("sweep", (80, 256, 8192), BF16),
    Case("sweep", (12, 8, 768), FP32, (SKLEARN,)),
    Case("sweep", (30, 101, 577), BF16),
    Case("sweep", (32, 4096, 4096), BF16),
    Case("logistic", (32, 128, 4096), FP32, (GRAPHED,)),
    Case("logistic", (1, 512, 4096), BF16, (GRAPHED,)),
    Case("logistic", (32, 1024, 4096), BF16, (GRAPHED,)),
    Case("logistic", (12, 2048, 768), BF16, (GRAPHED,)),
    Case("logistic", (1, 16384, 8192), BF16, (GRAPHED,)),
    Case("pca", (32, 256, 4096), BF16, (GRAPHED, COMPILE)),
    Case("pca", (12, 32, 768), BF16, (GRAPHED,)),
    Case("pca", (12, 16384, 576), BF16),  # Lanczos tests for convergence on the host, so no graph holds it
    Case("caa", (32, 512, 4096), BF16, (COMPILE,)),
    Case("caa", (80, 2048, 8192), BF16),
]


@functools.cache
def load_gpt2_rows():
    """[12, 2048, 768] for each side. Capturing them takes a minute on two cores, so they are kept."""
    path = ROOT / ".pytest_cache" / "gpt2-cities.safetensors"
    if not path.exists():
        from transformers import AutoModelForCausalLM, AutoTokenizer

        name, leads = "openai-community/gpt2", ("", "Fact: ", "Note: ")
        pairs = [
            (lead + pair.positive, lead + pair.negative) for lead in leads for pair in build_city_pairs(748)
        ]
        model, tokenizer = AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)
        found = sk.capture(model, tokenizer, pairs[:2048])
        path.parent.mkdir(exist_ok=True)
        save_file({"rows": torch.stack([found.positive, found.negative])}, path)
    return load_file(path)["rows"]


def make_case_sides(case):
    if case.source == "GPT-2":
        return [
            side[:, : case.shape[1]].to(DEVICE, case.dtype).contiguous().clone() for side in load_gpt2_rows()
        ]
    if case.source == "noise":
        return list(
            torch.randn(2, *case.shape, generator=torch.Generator().manual_seed(0)).to(DEVICE, case.dtype)
        )
    return make_sides(*case.shape, dtype=case.dtype, device=DEVICE)


@functools.lru_cache(1)
def prepare_case(case):
    """The input, and the fp64 reference's answer: the first layer's direction, or a sweep's refit."""
    data = make_case_sides(case)
    best = sk.sweep(*data).best if case.work == "sweep" else None
    layer, method = (best.layer, best.method) if best else (0, case.work)
    return data, sk.fit(*(side[layer].double() for side in data), method, backend="reference")


def capture_torch_backend(method, data):
    """The device's share of `fit` on the torch backend, replayed without Python."""
    chosen, columns = build_recipes(method), SplitMasks.for_all_pairs(*data)
    work = plan_solver(*data, chosen, 1, "torch")

    def solve():
        vectors = work.create_solver(*data).compute_directions(chosen[0], columns)
        return torch.nn.functional.normalize(vectors, dim=-1)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        directions = solve()

    def replay(held=solve):  # `solve` holds the tensors that the graph reads
        graph.replay()
        return directions

    return replay


def run_eagerly(function):
    """Call `function` as if its tensors were at a new address, for which no CUDA graph exists."""
    graphs._graphs.clear()
    graphs._seen_calls.clear()
    return function()


def build_runner(work, contender, data):
    if contender == GRAPHED:
        return capture_torch_backend(work, data)
    if contender in peers.PEERS:
        torch.compiler.reset()  # or the limit on recompilations would end in eager mode
        return functools.partial(peers.get_peer_function(contender, work), *(side.float() for side in data))
    backend = "torch" if contender == TORCH else "auto"
    if contender == NEW_ADDRESS:
        return lambda: run_eagerly(build_runner(work, OURS, data))
    if work == "sweep":
        return lambda: sk.sweep(*data, backend=backend, **SWEEP_VARIANTS.get(contender, {})).direction
    return lambda: sk.fit(*data, work, backend=backend)


def estimate_floor_seconds(case, data):
    """What the ceilings allow for the heaviest part: the Gram product, or every read of the rows."""
    chosen = build_recipes(METHODS if case.work == "sweep" else case.work)
    work = plan_solver(*data, chosen, 1, registry.select_backend("auto", data[0].device, ()))
    if work.streams and case.work == "pca":
        return None  # the number of reads depends on the data
    (layers, pairs, width), reads = case.shape, chosen[-1].steps if work.streams else 1
    if case.work == "sweep" and (work.streams or not CUDA):
        pairs = (
            0.8 * pairs if work.streams else 0.9 * pairs
        )  # held-out pairs are not read, or have no midpoints
    reading = (
        reads * 2 * layers * pairs * width * case.dtype.itemsize / measure_ceilings()["bytes_per_second"]
    )
    return max(
        reading, layers * (work.gram_parts * pairs) ** 2 * width / measure_ceilings()["flop_per_second"]
    )


def assert_direction(case, contender, data, found, expected):
    if contender in (FOLDS, SKLEARN):  # other splits, or another algorithm
        assert float(found.double().norm()) == pytest.approx(1)
        assert (sk.score(*data, found).margin > 0).any()
    elif case.source == "GPT-2" and case.work in ("logistic", "sweep"):  # the recipe's step is past stable
        assert found.double() @ expected >= 0.999
    else:
        assert compute_distance(found, expected) < (TOLERANCE if contender.startswith(OURS) else 1e-3)


@pytest.mark.parametrize(
    ("case", "contender"),
    [(case, name) for case in (GPU_CASES if CUDA else CPU_CASES) for name in case.contenders],
    ids=str,
)
def test_fitting(benchmark, case, contender):
    data, expected = prepare_case(case)
    function, results = build_runner(case.work, contender, data), []

    def run():
        results[:] = [function()]

    descends = case.work in ("logistic", "sweep")
    slow = contender in peers.PEERS and not CUDA and math.prod(case.shape) >= 2 ** (22 if descends else 26)
    if contender == COMPILE:
        peers.compile_all_shapes(function)
    if slow:
        record_benchmark(benchmark, run, str(case), contender, rounds=1)
    else:
        before = reset_peak_memory()
        once = measure_seconds(run)
        extra = round((get_peak_memory() - before) / 1e6)
        if CUDA:
            run()  # the second call captures the graph
        rounds = min(int((0.3 if CUDA else 1) / (once if once > 1 else measure_seconds(run))), 50)
        record_benchmark(benchmark, run, str(case), contender, max(rounds, 1), extra_memory_mb=extra)

    assert_direction(case, contender, data, results[0].reshape(-1, case.shape[2])[0], expected)
    if contender == OURS and (floor := estimate_floor_seconds(case, data)):
        benchmark.extra_info["share_of_ceiling"] = floor / benchmark.stats["median"]
        benchmark.extra_info["ceilings"] = measure_ceilings()


FIRST_CALLS = f"""
import time, torch, steer_kernels as sk
torch.ones(8, 8, device="{DEVICE}").matmul(torch.ones(8, 8, device="{DEVICE}")).sum().item()
for shape in (32, 128, 4096), (12, 100, 768):
    positive, negative = torch.randn(2, *shape, device="{DEVICE}").bfloat16()
    start = time.perf_counter()
    assert sk.sweep(positive + 1, negative).best.accuracy == 1
    print(time.perf_counter() - start)
"""


@pytest.mark.parametrize("cache", ["empty", "filled"] if CUDA else ["no"])
def test_first_call(benchmark, monkeypatch, tmp_path_factory, cache):
    """A new process's first sweep, and then its first at another N and D."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "kernels"))
    benchmark.group = f"new process, {cache} kernel cache"
    printed = benchmark.pedantic(subprocess.check_output, ([sys.executable, "-c", FIRST_CALLS],))
    first, second = map(float, printed.split())
    benchmark.extra_info.update(contender=OURS, first_sweep_seconds=first, next_shape_seconds=second)
