"""Compile what the launchers launch at production shapes, for an A100 and an H100, and inspect the code."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

pytest.importorskip("triton")

from steer_kernels.backends import first_use
from steer_kernels.backends.base import pad_row_count
from steer_kernels.backends.triton import (
    backend,
    combine,
    gram,
    persistent_loop,
    resident_loops,
    row_loops,
    tiled_loops,
)
from steer_kernels.backends.variants import Variant
from tests.support.compiler import DEVICE_PROPERTIES, record_binaries, record_kernel_keys

pytestmark = pytest.mark.slow

# Compute capability 8.6 and 8.9 run what an A100 runs, in less shared memory than it has.
SHARED_MEMORY = {80: 101_376, 90: 232_448}
TENSOR_CORES = {80: r"HMMA\.16816\.F32", 90: r"HGMMA\..*\.F32"}
LOGISTIC = (2, 0.1, 0.01, 1e-4)
DTYPES = [torch.float32, torch.bfloat16, torch.float16]

parametrize_capability = pytest.mark.parametrize("capability", DEVICE_PROPERTIES, ids="sm_{}".format)


def make_meta_tensor(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def assert_efficient(binaries, capability, names, tensor_core_kernels=()):
    assert [binary.name for binary in binaries] == [f"{name}_kernel" for name in names]
    for name, binary in zip(names, binaries, strict=True):
        assert binary.spilled == 0, name
        assert binary.shared <= SHARED_MEMORY[capability], name
        assert binary.count(r"LDG.*\.128"), name
        assert bool(binary.count(TENSOR_CORES[capability])) == (name in tensor_core_kernels), name
        assert not binary.count(r"ATOM|RED\."), f"{name} uses atomics"


def run_loops(loops, pairs, with_power=True, with_descent=True):
    matrix = make_meta_tensor(32, 2 * pairs, 2 * pairs)
    if with_power:
        start, skip = make_meta_tensor(32, 2, pairs), make_meta_tensor(32, 2, dtype=torch.bool)
        loops.iterate_power(matrix[:, :pairs, :pairs], make_meta_tensor(2, pairs), start, skip, 2, True)
    for gain in (None, make_meta_tensor(32, 2)) if with_descent else ():
        loops.run_descent(matrix, make_meta_tensor(2, 2, pairs), gain, *LOGISTIC)


@parametrize_capability
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("pairs", "parts"), [(24, 2), (512, 1), (512, 2)])
def test_single_pass_kernels(capability, dtype, pairs, parts):
    side = make_meta_tensor(32, pairs, 4096, dtype=dtype)
    with record_binaries(capability) as binaries:
        origin, _, matrix, _ = gram.compute_gram(side, side, parts, shifted=False)
        combine.combine_rows(side, side, origin, matrix[:, :1])
    assert_efficient(binaries, capability, ["mean", "project", "gram", "combine"], ["gram"])


@parametrize_capability
@pytest.mark.parametrize("pairs", [32, 128])
def test_resident_loops(capability, pairs):
    with_descent = pairs <= 64 or DEVICE_PROPERTIES[capability].is_hopper
    with record_binaries(capability) as binaries:
        run_loops(resident_loops, pairs, with_descent=with_descent)
    loops = ["resident_power"] + with_descent * 2 * ["resident_descend"]
    assert_efficient(binaries, capability, ["pack", *loops], loops)


def test_persistent_loop_keeps_its_tiles_in_shared_memory():
    with record_binaries(90) as binaries:
        for pairs, splits in [(144, 1), (512, 2), (1024, 8)]:
            matrix, labels = make_meta_tensor(32, 2 * pairs, 2 * pairs), make_meta_tensor(splits, 2, pairs)
            persistent_loop.run_descent(matrix, labels, *LOGISTIC)
    _, binary = binaries
    assert binary.spilled == 0
    assert 3 * 2**16 <= binary.shared <= SHARED_MEMORY[90]
    assert binary.count(TENSOR_CORES[90])


@parametrize_capability
def test_tiled_loops_need_one_set_of_kernels_for_every_size(capability):
    with record_binaries(capability) as binaries:
        for pairs in (144, 512, 3072):
            run_loops(tiled_loops, pairs)
    names = ["pack", "power_step", "multiply", "descend_step", "descend_step"]
    assert_efficient(binaries, capability, names, ["multiply"])


@parametrize_capability
@pytest.mark.parametrize(
    ("width", "dtype"), [(768, DTYPES[0]), (4096, DTYPES[1]), (8192, DTYPES[2])], ids=str
)
def test_row_loops(capability, width, dtype):
    side = make_meta_tensor(32, 8192, width, dtype=dtype)
    data = side, side, make_meta_tensor(32, 2, width)
    with record_binaries(capability) as binaries:
        row_loops.multiply_scatter(*data, make_meta_tensor(1, 8192), make_meta_tensor(32, 1, width))
        row_loops.run_row_descent(*data, make_meta_tensor(1, 2, 8192), None, *LOGISTIC)
    assert_efficient(binaries, capability, ["scatter", "descend_rows"])


def collect_kernel_keys(capability, primitive, arguments):
    """Return the keys of the kernels that a call would launch. CPU tensors have addresses for Triton."""
    with record_kernel_keys(capability) as keys:
        getattr(backend, primitive)(*(arguments[name] for name in first_use.get_parameter_names(primitive)))
    return keys


def build_arguments(layers, pairs, width, splits=2, parts=2, centered=False, allocate=torch.empty):
    """Return arguments for any primitive. The tensors are never written, so they use no memory."""
    size = pad_row_count(pairs)
    return {
        "positive": allocate((layers, pairs, width)),
        "negative": torch.empty(layers, pairs, width),
        "origin": torch.empty(layers + 1, 2, width)[1:],
        "vectors": torch.empty(layers, splits, width),
        "coefficients": torch.empty(layers, splits, parts * size),
        "labels": torch.ones(splits, 2, size),
        **dict.fromkeys(["signs", "mask"], torch.ones(splits, size)),
        "start": torch.empty(layers, splits, size),
        "skip": torch.empty(layers + 1, splits, dtype=torch.bool)[1:],
        "gain": torch.empty(layers + 1, splits)[1:] if centered else None,
        **{"parts": parts, "shifted": centered, "train_count": pairs, "center": centered},
        **dict(zip(["steps", "rate", "decay", "l2"], LOGISTIC, strict=True)),
    }


def add_gram_matrix(primitive, arguments):
    layers, _, size = arguments["start"].shape
    matrix = torch.empty(layers, 2 * size, 2 * size)
    return arguments | {"matrix": matrix[:, :size, :size] if primitive == "iterate_power" else matrix}


@pytest.mark.parametrize(
    ("first_shape", "second_shape"),
    [
        ((32, 128, 4096), (41, 101, 2576, 9)),
        ((1, 144, 576, 1), (16, 801, 1024, 8)),
        ((1, 144, 576, 9), (2, 1100, 1024, 16)),
    ],
    ids=str,
)
def test_a_new_shape_needs_no_new_kernel(first_shape, second_shape):
    for primitive in first_use.PRIMITIVES:
        first, second = (
            collect_kernel_keys(90, primitive, add_gram_matrix(primitive, build_arguments(*s)))
            for s in (first_shape, second_shape)
        )
        assert first == second != set(), primitive


ALLOCATORS = [
    torch.empty,
    lambda shape: torch.empty(shape, dtype=torch.bfloat16),
    lambda shape: torch.empty(shape[::-1], dtype=torch.float16).permute(2, 1, 0),
    lambda shape: torch.empty(shape[1], shape[0], shape[2]).transpose(0, 1),
    lambda shape: torch.empty(*shape[:2], shape[2] + 16)[..., 1:-15],
    lambda shape: torch.empty(*shape, 2)[..., 0],
    lambda shape: torch.empty(shape[2]).expand(shape),
    lambda shape: torch.empty(shape).as_strided((1, *shape[1:]), (2**31, shape[2], 1)),
]


@pytest.mark.parametrize("primitive", first_use.PRIMITIVES)
@settings(max_examples=40)
@given(
    st.sampled_from(list(DEVICE_PROPERTIES)),
    st.tuples(
        st.sampled_from([1, 3, 16]),
        st.sampled_from([1, 16, 64, 65, 128, 129, 256, 600]),
        st.sampled_from([1, 7, 64, 100, 1040]),
        st.sampled_from([1, 2, 16]),
        st.sampled_from([1, 2]),
        st.booleans(),
        st.sampled_from(ALLOCATORS),
    ),
)
def test_the_first_use_check_runs_the_same_kernels_as_the_call(primitive, capability, sizes):
    real = add_gram_matrix(primitive, build_arguments(*sizes))
    variant = Variant.from_call(
        primitive, {name: real[name] for name in first_use.get_parameter_names(primitive)}
    )
    assert collect_kernel_keys(capability, primitive, variant.build_probe_arguments()) == collect_kernel_keys(
        capability, primitive, real
    )
