"""The C++ loops of a decoding step agree with torch in fp64, at every SIMD width."""

from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, LlamaConfig

from steer_kernels.backends.registry import load_native_loops
from steer_kernels.generation.attention import AttentionParameters, build_mask, compute_attention
from steer_kernels.generation.requests import Request
from tests.support.generation import generate_ids, generate_individually

LOOPS = load_native_loops()
ROW_COUNTS = st.integers(1, 3) | st.integers(4, 128)  # each range has its own loop
LANE_COUNTS = st.sampled_from([4, 8, 16])

pytestmark = pytest.mark.skipif(LOOPS is None, reason="needs the C++ library and AVX2")


def draw_normal(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator) for shape in shapes]


@settings(max_examples=60, derandomize=True, deadline=None)
@given(ROW_COUNTS, st.integers(1, 70), st.integers(12, 200), st.booleans(), LANE_COUNTS)
def test_linear_matches_torch_on_any_thread_count(row_count, input_size, output_size, has_bias, lane_count):
    inputs, weight, bias = draw_normal((input_size, row_count), (output_size, input_size), (output_size,))
    inputs, bias = inputs.T[:, None], bias if has_bias else None
    with mock.patch.object(LOOPS.library, "LANES", lane_count):
        actual = LOOPS.compute_linear(inputs, weight, bias)
        with mock.patch.object(torch, "get_num_threads", lambda: 3):
            assert torch.equal(LOOPS.compute_linear(inputs, weight, bias), actual)
    expected = inputs.double() @ weight.double().T + (bias if has_bias else 0)
    assert_close(actual.double(), expected, rtol=0, atol=2e-5)


@given(st.integers(0, 150), st.integers(1, 300), st.sampled_from([1e-3, 1.0, 1e4]), LANE_COUNTS)
def test_rms_norm_matches_torch(row_count, size, scale, lane_count):
    inputs, weight = draw_normal((size, row_count), (2 * size,))
    inputs, weight = scale * inputs.T[:, None], weight[::2]
    with mock.patch.object(LOOPS.library, "LANES", lane_count):
        actual = LOOPS.compute_rms_norm(inputs, weight, 1e-6)
    assert_close(
        actual.double(), torch.rms_norm(inputs.double(), [size], weight.double(), 1e-6), rtol=1e-6, atol=0
    )


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.lists(st.integers(0, 39), min_size=1, max_size=5),
    st.sampled_from([(16, 16), (48, 80), (64, 32)]),
    st.sampled_from([None, 1, 7]),
    st.sampled_from([0.1, 3.0]),
    LANE_COUNTS,
)
def test_attention_matches_torch_and_reads_no_later_column(positions, sizes, window, scale, lane_count):
    row_count, positions = len(positions), torch.tensor(positions)
    queries, keys, values = draw_normal((row_count, 2, 3, sizes[0]), *((6, 2, 40, size) for size in sizes))
    mask = build_mask(positions[:, None], 40, window, torch.float64)
    expected = compute_attention(
        *(x[:row_count].double() for x in (queries, keys, values)), mask, AttentionParameters(scale)
    )
    for stored in (keys, values):
        stored[:row_count].masked_fill_(mask.mT.isinf(), torch.nan)
    with mock.patch.object(LOOPS.library, "LANES", lane_count):
        actual = LOOPS.attend_step(queries, keys, values, positions, scale, window)
    assert_close(actual.double(), expected, rtol=0, atol=2e-5)


def test_decode_loop_uses_every_loop_and_matches_single_runs():
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 160, "num_hidden_layers": 2, "vocab_size": 260}
    config = LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2, initializer_range=0.2)
    model = AutoModelForCausalLM.from_config(config).eval()
    requests = [Request(list(range(start, 2 * start))) for start in range(3, 9)]
    with mock.patch.object(LOOPS.library, "call_function", wraps=LOOPS.library.call_function) as call:
        actual = generate_ids(model, requests, 6)
    assert {arguments.args[0] for arguments in call.call_args_list} == {"linear", "rms_norm", "attend"}
    assert actual == generate_individually(model, requests, 6)
