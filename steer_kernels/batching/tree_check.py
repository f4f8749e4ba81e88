"""A run-time check that a model computes the same activations in a prefix tree as for one sequence.

A tolerance alone cannot decide this: a correct bf16 model differs by more than an incorrect hybrid model
does. The first probe therefore compares rows of one pass, which are rounded identically.
"""

import operator
import random
from collections.abc import Callable
from itertools import cycle, islice
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from steer_kernels.batching.padded import PaddedBatch
from steer_kernels.batching.passes import is_out_of_memory, run_blocks
from steer_kernels.batching.prefix_tree import TreeBatch, build_tree
from steer_kernels.models import structure
from steer_kernels.models.layers import find_text_layers
from steer_kernels.models.types import Model

_COMPARED_TOKENS = 32  # at the end of the probe sequence
_ISOLATION_TOLERANCE = 1e-5  # below one 16-bit rounding, and above an fp32 change of summation order
_FP32_TOLERANCE = 5e-5
_REDUCED_PRECISION_TOLERANCE = 3e-2


class TreeExtent(NamedTuple):
    """What a check covers: the number of blocks, the longest sequence and the largest tree."""

    depth: int
    length: int
    node_count: int

    def is_within(self, other: "TreeExtent") -> bool:
        return all(map(operator.le, self, other))


_CHECK_RESULTS: WeakKeyDictionary[nn.Module, dict[object, dict[TreeExtent, bool]]] = WeakKeyDictionary()


def are_trees_exact(model: Model, extent: TreeExtent) -> bool:
    """Return whether trees are exact. It is cached per model, attention implementation and precision."""
    attention = getattr(structure.get_text_config(model), "_attn_implementation", None) or ""
    if "flash" in attention:  # it would use the mask as indices, and a CUDA fault cannot be caught
        return False
    dtype, device = structure.get_compute_dtype(model), structure.get_input_device(model)
    is_reduced = (
        dtype.itemsize < 4
        or torch.is_autocast_enabled(device.type)
        or (device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32")
    )
    key = type(model), attention, dtype, device, is_reduced
    results = _CHECK_RESULTS.setdefault(structure.get_blocks(model), {}).setdefault(key, {})
    for checked, is_exact in results.items():
        if extent.is_within(checked) if is_exact else checked.is_within(extent):
            return is_exact
    try:
        is_exact = _check_branch_isolation(model, extent) and _check_single_sequence(
            model, extent, is_reduced
        )
    except Exception as error:  # each model rejects the mask differently; any other error recurs without it
        if is_out_of_memory(error):
            return False
        is_exact = False
    return results.setdefault(extent, is_exact)


def _check_branch_isolation(model: Model, extent: TreeExtent) -> bool:
    """Run one sequence in three rows of one pass: as a baseline, after other branches, at other positions.

    The branches must have no effect, but they do under recurrence, convolutions or an ignored mask.
    The positions must have an effect, but they do not under ALiBi.
    """
    sequences = _build_probe(model, length=4, branch_count=16)
    trees = [build_tree(sequences, [*range(start, start + 8), len(sequences) - 1]) for start in (0, 8, 0)]
    inputs = TreeBatch(sequences, trees).build_inputs(model)
    inputs["position_ids"][2] *= 2
    outputs = _read_last_outputs(model, inputs, extent.depth, 3, lambda _, output: output[0])
    _, branch_error, position_error = _compute_errors(outputs, outputs[:, :1]).amax((0, 2)).tolist()
    return branch_error <= _ISOLATION_TOLERANCE < position_error


def _check_single_sequence(model: Model, extent: TreeExtent, is_reduced_precision: bool) -> bool:
    """Compare the longest sequence, at the end of the largest tree, with the same sequence alone.

    This detects attention windows, whether the tree's mask replaces them or they count the tree's nodes.
    """
    sequences = _build_probe(model, max(extent.length, 2), max(extent.node_count - extent.length, 0))
    token_count = min(len(sequences[-1]) - 1, _COMPARED_TOKENS)
    inputs = PaddedBatch(sequences, [len(sequences) - 1]).build_inputs(model)
    expected = _read_last_outputs(model, inputs, extent.depth, token_count, lambda _, output: output)
    inputs = TreeBatch(sequences, [build_tree(sequences, range(len(sequences)))]).build_inputs(model)
    actual = _read_last_outputs(model, inputs, extent.depth, token_count, lambda index, _: expected[index])
    errors = _compute_errors(actual, expected)
    if is_reduced_precision:  # the median, because a rounding can route a few tokens to other experts
        return bool(errors.median(dim=-1).values.max() <= _REDUCED_PRECISION_TOLERANCE)
    return bool(errors.max() <= _FP32_TOLERANCE)


def _build_probe(model: Model, length: int, branch_count: int) -> list[list[int]]:
    """Return `branch_count` sequences of two random tokens, then one of `length`. All share one token."""
    size = structure.get_vocabulary_size(model)
    root, second, *rest = random.Random(0).sample(range(size), min(size, length + branch_count + 1))
    tokens = list(islice(cycle(rest), length - 2 + branch_count))
    return [*([root, token] for token in tokens[:branch_count]), [root, second, *tokens[branch_count:]]]


def _read_last_outputs(
    model: Model, inputs: dict[str, Any], depth: int, count: int, substitute: Callable[[int, Tensor], Tensor]
) -> Tensor:
    """Return the block outputs [L, B, count, D] at the last `count` tokens of each row.

    The next block receives `substitute(index, output)` instead, so that rounding errors do not accumulate.
    """
    outputs: list[Tensor] = []

    def record_output(_: int, hidden: Tensor) -> None:
        outputs.append(hidden[:, -count:].to(inputs["input_ids"].device, torch.float32, copy=True))
        hidden[:, -count:] = substitute(len(outputs) - 1, outputs[-1])

    run_blocks(model, inputs, [layer for layer in find_text_layers(model) if layer < depth], record_output)
    return torch.stack(outputs)


def _compute_errors(actual: Tensor, expected: Tensor) -> Tensor:
    return (actual - expected).norm(dim=-1) / expected.norm(dim=-1)
