"""Compile the edit, attention and rotary kernels at production shapes, for an A100 and an H100."""

import pytest
import torch

pytest.importorskip("triton")

from steer_kernels.backends.triton import attention, edit, rotary
from tests.support.compiler import DEVICE_PROPERTIES, record_binaries, record_kernel_keys

SHARED_MEMORY_LIMIT = 101_376  # of compute capability 8.6, the smallest that is supported


def make_meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def launch_edit_kernel(dtype, width, token_count=32, term_count=2, is_watched=True):
    table = make_meta(256, width), make_meta(64, term_count, dtype=torch.int32), make_meta(64, term_count, 5)
    programs = make_meta(token_count, dtype=torch.long)
    optional = [make_meta(token_count, width), make_meta(width)] if is_watched else []
    edit.apply_edits(make_meta(token_count, width, dtype=dtype), table, programs, programs, *optional)


@pytest.mark.parametrize("capability", DEVICE_PROPERTIES, ids="sm_{}".format)
def test_edit_kernel_has_vector_loads_and_no_spills(capability):
    with record_binaries(capability) as binaries:
        for dtype, width in [(torch.bfloat16, 4096), (torch.float16, 16384), (torch.float32, 576)]:
            launch_edit_kernel(dtype, width)
    assert [binary.name for binary in binaries] == ["edit_kernel"] * 3
    for binary in binaries:
        assert binary.spilled == 0
        assert binary.count(r"LDG.*\.128")


def test_one_edit_binary_serves_every_batch_and_combination_of_edits():
    with record_kernel_keys(90) as keys:
        for arguments in [(1, 1, False), (32, 2, True), (4097, 16, False)]:
            launch_edit_kernel(torch.bfloat16, 4096, *arguments)
    assert len(keys) == 1


@pytest.mark.parametrize("capability", DEVICE_PROPERTIES, ids="sm_{}".format)
@pytest.mark.parametrize(
    ("dtype", "head_count", "size", "capacity"),
    [(torch.bfloat16, 32, 128, 256), (torch.float16, 16, 256, 4096)],
)
def test_attention_kernel_uses_tensor_cores_without_spills(capability, dtype, head_count, size, capacity):
    new, stored = make_meta(32, 8, 1, size, dtype=dtype), make_meta(32, 8, capacity, size, dtype=dtype)
    query, positions = make_meta(32, head_count, 1, size, dtype=dtype), make_meta(32, dtype=torch.long)
    with record_binaries(capability) as binaries:
        attention.attend_step(query, new, new, stored, stored, positions, 0.1, None, None, None)
    (binary,) = binaries
    assert binary.spilled == 0
    assert binary.shared <= SHARED_MEMORY_LIMIT
    assert binary.count(r"HMMA\.16816")
    assert binary.count(r"LDGSTS.*\.128|LDG.*\.128")


@pytest.mark.parametrize("capability", DEVICE_PROPERTIES, ids="sm_{}".format)
def test_rotary_kernel_rounds_its_products_before_adding_them(capability):
    query, key = (make_meta(32, count, 1, 128, dtype=torch.bfloat16) for count in (32, 8))
    with record_binaries(capability) as binaries:
        rotary.rotate_step(query, key, query[:, 0], query[:, 0])
    (binary,) = binaries
    assert binary.spilled == 0
    assert not binary.count("FFMA")
