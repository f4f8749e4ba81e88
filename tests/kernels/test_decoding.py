"""The edit, attention and rotary kernels against their torch references."""

import math
import os

import pytest
import torch
from torch.testing import assert_close

import steer_kernels as sk
from steer_kernels.backends.triton import attention, edit, rotary
from steer_kernels.generation.attention import AttentionParameters, StepAttention, check_attention_kernel
from steer_kernels.generation.cache import LayerCache, SlotCache
from steer_kernels.generation.rotary import check_rotation
from steer_kernels.steering.edits import plan_changes
from steer_kernels.steering.kernels import check_edit_kernel
from steer_kernels.steering.table import EditTable, Program, apply_edits
from tests.support.steering import make_random_vector

# Triton's interpreter neither rounds to bf16 nor multiplies it correctly.
IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1" and "GPU_SIM" not in os.environ
DTYPES = [torch.float32, torch.float16, *([] if IS_INTERPRETED else [torch.bfloat16])]


def draw_normal(*shape, dtype, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("width", [37, 1536])
def test_edit_kernel_matches_torch_over_two_layers(device, dtype, width):
    first, second = (make_random_vector([0, 1], seed, width, scale=0.01) for seed in (0, 1))
    edit_lists = [
        [sk.Add(first)],
        [sk.Ablate([first, second]), sk.Add(second), sk.Cap(second, 0.1), sk.Add(first, preserve_norm=True)],
        [sk.Add(first.select(1))],
    ]
    programs = [Program(plan_changes(edits), strength=0.5 + k) for k, edits in enumerate(edit_lists)]
    table = EditTable.from_programs(programs, 2, width).to_device(torch.device(device))
    token_programs, positions = torch.tensor([[0, 1, 2, 2, 2, 3, 1], [3, 0, 0, 1, 9, 2, 5]], device=device)
    hidden, score_axis = draw_normal(7, width, dtype=dtype).to(device), first.directions[0].to(device)
    results = []
    for function in (edit.apply_edits, apply_edits):
        remainder = torch.zeros(7, width, device=device)
        edited, no_scores = function(hidden, table.select_point(0), token_programs, positions, remainder)
        edited, scores = function(
            edited, table.select_point(1), token_programs, positions, remainder, score_axis
        )
        assert no_scores is None
        assert torch.equal(edited[0], hidden[0])
        assert_close(scores, (edited.double() @ score_axis.double()).float())
        results.append((edited + remainder, edited[[1, 5, 6]]))
    assert_close(results[0][0], results[1][0], atol=1e-5, rtol=0)
    assert torch.equal(results[0][1], results[1][1])  # additions round identically


def test_edit_kernel_takes_strided_hidden_states_without_a_remainder(device):
    vector = make_random_vector([0])
    table = EditTable.from_programs([Program(plan_changes([sk.Ablate(vector)]))], 1, 32)
    hidden, ones = (
        draw_normal(3, 65, dtype=torch.float32).to(device)[:, 1::2],
        torch.ones(3, dtype=torch.long, device=device),
    )
    edited, _ = edit.apply_edits(hidden, table.to_device(hidden.device).select_point(0), ones, ones)
    assert_close(edited.cpu(), sk.Ablate(vector)(hidden.cpu()))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("shape", "capacity", "positions", "window", "softcap", "has_sinks"),
    [
        ((4, 2, 8, 8), 80, [0, 1, 64, 79], None, None, False),
        ((3, 3, 24, 16), 80, [2, 70], 5, 0.7, True),
        ((6, 1, 16, 16), 1100, [3, 512, 1030], 30, None, True),
    ],
    ids=["grouped", "window-softcap-sinks", "split"],
)
def test_attention_kernel_reads_only_filled_columns_and_matches_torch(
    device, dtype, shape, capacity, positions, window, softcap, has_sinks
):
    (head_count, key_head_count, key_size, value_size), rows = shape, len(positions)
    query = draw_normal(rows, 1, head_count, key_size, dtype=dtype).transpose(1, 2)
    key, value, keys, values = (
        draw_normal(slots, key_head_count, length, size, dtype=dtype, seed=slots + length + index)
        for slots, length in ((rows, 1), (rows + 1, capacity))
        for index, size in enumerate((key_size, value_size))
    )
    sinks = draw_normal(head_count, dtype=dtype) if has_sinks else None
    parameters, indices = AttentionParameters(0.3, window, softcap, sinks), torch.tensor(positions)
    expected_cache = LayerCache(keys.double(), values.double())
    expected = StepAttention(SlotCache(0, 0), indices, capacity, use_kernel=False).attend(
        query.double(), key.double(), value.double(), expected_cache, parameters
    )
    for row, position in enumerate(positions):
        keys[row, :, position:] = values[row, :, position:] = math.nan
    inputs = [x if x is None else x.to(device) for x in (query, key, value, keys, values, indices, sinks)]
    actual = attention.attend_step(*inputs[:6], *parameters[:3], inputs[6])
    assert (actual.cpu() - expected).norm() < max(torch.finfo(dtype).eps, 1e-5) * expected.norm()
    for stored, reference in zip(inputs[3:5], expected_cache, strict=True):
        for row, position in enumerate(positions):
            reference[row, :, position + 1 :] = math.nan
        assert_close(stored.cpu().double(), reference, atol=0, rtol=0, equal_nan=True)


def test_the_checks_on_first_use_accept_the_kernels_and_reject_wrong_ones(device):
    def ignore_positions(hidden, table, programs, positions, *arguments):
        return edit.apply_edits(hidden, table, programs, positions + 1, *arguments)

    def ignore_window(*arguments):
        return attention.attend_step(*arguments[:7], None, *arguments[8:])

    arguments = (torch.device(device), DTYPES[-1])
    check_edit_kernel(edit.apply_edits, *arguments, 37)
    check_attention_kernel(attention.attend_step, *arguments, (2, 1, 8, 8), False, False)
    with pytest.raises(ArithmeticError):
        check_edit_kernel(ignore_positions, *arguments, 37)
    with pytest.raises(ArithmeticError):
        check_attention_kernel(ignore_window, *arguments, (2, 1, 8, 8), False, False)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(4, 2, 128), (3, 3, 24)], ids=str)
def test_rotary_kernel_has_the_bits_of_torch(device, dtype, shape):
    check_rotation(rotary.rotate_step, torch.device(device), dtype, shape)
    with pytest.raises(ArithmeticError):
        check_rotation(
            lambda q, k, cos, sin: rotary.rotate_step(q, k, cos, -sin), torch.device(device), dtype, shape
        )
