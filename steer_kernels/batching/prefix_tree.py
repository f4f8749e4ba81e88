"""Token sequences merged into prefix trees, so that each shared prefix is computed once.

A tree runs as one row: its nodes in depth-first order, each with its depth as its position id and an
attention mask that exposes only its ancestors. Sorting the sequences gives that order without building a
tree: each sequence contributes the tokens after the prefix that it shares with its predecessor.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from steer_kernels.batching.passes import TokenSequences, copy_indices_to_device
from steer_kernels.batching.prefixes import count_common_prefix
from steer_kernels.models.structure import get_compute_dtype, get_input_device
from steer_kernels.models.types import Model


class PrefixTree(NamedTuple):
    """`prefix_lengths[i]` counts the leading tokens that `members[i]` shares with `members[i - 1]`."""

    members: list[int]
    prefix_lengths: list[int]
    node_count: int


def build_tree(sequences: TokenSequences, members: Sequence[int]) -> PrefixTree:
    """Return one tree of the sequences at the indices `members`, in that order."""
    prefix_lengths = [count_common_prefix(sequences[a], sequences[b]) for a, b in pairwise(members)]
    return _slice_tree(sequences, PrefixTree(list(members), [0, *prefix_lengths], 0), 0, len(members))


def build_forest(
    sequences: TokenSequences, members: Sequence[int], attention_span: int, max_nodes: int
) -> list[PrefixTree]:
    """Return the cheapest trees that hold `members`. Only a tree of one sequence can exceed `max_nodes`.

    Every cut repeats a prefix, but attention is quadratic in the size of a tree: see `estimate_row_cost`.
    """
    whole = build_tree(sequences, sorted(members, key=sequences.__getitem__))
    lengths = [len(sequences[member]) for member in whole.members]
    cuts = _find_cheapest_cuts(lengths, whole.prefix_lengths, attention_span)
    pending, trees = [_slice_tree(sequences, whole, start, stop) for start, stop in pairwise(cuts)], []
    while pending:
        tree = pending.pop()
        if tree.node_count > max_nodes and len(tree.members) > 1:
            pending.extend(_split_tree(sequences, tree))
        else:
            trees.append(tree)
    return trees


def estimate_row_cost(length: int, attention_span: int) -> float:
    """Return the cost of a row in tokens. At `attention_span` tokens, attention is half of that cost."""
    return length + length * length / attention_span


@dataclass(frozen=True)
class TreeBatch:
    """One prefix tree per row."""

    sequences: TokenSequences
    trees: Sequence[PrefixTree]

    @property
    def members(self) -> list[int]:
        return [member for tree in self.trees for member in tree.members]

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.trees), max(tree.node_count for tree in self.trees)

    def build_inputs(self, model: Model) -> dict[str, Any]:
        table = np.zeros((2, *self.shape), dtype=np.int64)
        for row, tree in enumerate(self.trees):
            tokens: list[int] = []
            depths: list[int] = []
            for member, prefix_length in zip(tree.members, tree.prefix_lengths, strict=True):
                tokens += self.sequences[member][prefix_length:]
                depths += range(prefix_length, len(self.sequences[member]))
            table[0, row] = tokens[0]  # padding repeats the root, so it is finite wherever the texts are
            table[:, row, : tree.node_count] = tokens, depths
        ids, positions = copy_indices_to_device(table, get_input_device(model))
        mask = _build_ancestor_mask(positions, get_compute_dtype(model))
        return {"input_ids": ids, "position_ids": positions, "attention_mask": mask, "use_cache": False}

    def get_flat_indices(self, spans: Sequence[range]) -> list[int]:
        indices: list[int] = []
        path: list[int] = []  # the flat indices of the current member's tokens
        row_length, span_iterator = self.shape[1], iter(spans)
        for row, tree in enumerate(self.trees):
            next_index = row * row_length
            for member, prefix_length, span in zip(
                tree.members, tree.prefix_lengths, span_iterator, strict=False
            ):
                added = len(self.sequences[member]) - prefix_length
                path[prefix_length:] = range(next_index, next_index + added)
                next_index += added
                indices += path[span.start : span.stop]
        return indices

    def split_in_half(self) -> list["TreeBatch"]:
        trees = self.trees if len(self.trees) > 1 else _split_tree(self.sequences, self.trees[0])
        middle = len(trees) // 2
        return [TreeBatch(self.sequences, trees[:middle]), TreeBatch(self.sequences, trees[middle:])]


def _build_ancestor_mask(depths: Tensor, dtype: torch.dtype) -> Tensor:
    """Return an additive mask [B, 1, T, T]. Eager attention adds the mask, so a boolean one would not work.

    A node's subtree extends from it to the next node that is no deeper.
    """
    index = torch.arange(depths.shape[1], device=depths.device)
    has_end, end = ((depths[:, None, :] <= depths[:, :, None]) & (index > index[:, None])).max(-1)
    subtree_ends = torch.where(has_end, end, len(index))
    is_masked = (index[:, None] < index) | (index[:, None] >= subtree_ends[:, None, :])
    return torch.zeros_like(is_masked, dtype=dtype).masked_fill_(is_masked, torch.finfo(dtype).min)[:, None]


def _slice_tree(sequences: TokenSequences, tree: PrefixTree, start: int, stop: int) -> PrefixTree:
    members, prefix_lengths = tree.members[start:stop], [0, *tree.prefix_lengths[start + 1 : stop]]
    return PrefixTree(members, prefix_lengths, sum(len(sequences[i]) for i in members) - sum(prefix_lengths))


def _split_tree(sequences: TokenSequences, tree: PrefixTree) -> list[PrefixTree]:
    """Cut in the middle third of the members, where the shortest prefix is repeated."""
    total = len(tree.members)
    candidates = range(max(total // 3, 1), 2 * total // 3 + 1)
    cut = min(candidates, key=lambda index: (tree.prefix_lengths[index], abs(2 * index - total)))
    return [_slice_tree(sequences, tree, 0, cut), _slice_tree(sequences, tree, cut, total)]


def _find_cheapest_cuts(lengths: list[int], prefix_lengths: list[int], attention_span: int) -> list[int]:
    """Return where to cut sorted sequences into trees of minimal total cost, in linear time.

    Sequences i to j - 1 form a tree of x - b nodes, where x counts the nodes before j and b those before i,
    minus the prefix that i must repeat. With K the attention span, K times the minimal cost up to j is
    x² + K x + min over i of (best[i] + b² - K b - 2 b x): the lower envelope of lines in x. Both b and x
    only increase, so a deque holds the lines that can still be lowest (the convex hull trick).
    """
    nodes = [0, *accumulate(length - prefix for length, prefix in zip(lengths, prefix_lengths, strict=True))]
    lines: deque[tuple[int, int, int]] = deque()  # b, intercept, i
    best, previous = 0, [0]
    for i, prefix_length in enumerate(prefix_lengths):
        b = nodes[i] - prefix_length
        intercept = best + b * (b - attention_span)
        if not lines or b > lines[-1][0]:  # with the same b, the earlier start is never worse
            while len(lines) > 1:
                (b0, c0, _), (b1, c1, _) = lines[-2], lines[-1]
                if (intercept - c0) * (b1 - b0) > (c1 - c0) * (b - b0):
                    break
                lines.pop()
            lines.append((b, intercept, i))
        x = nodes[i + 1]
        while len(lines) > 1 and lines[1][1] - 2 * lines[1][0] * x <= lines[0][1] - 2 * lines[0][0] * x:
            lines.popleft()
        b, intercept, start = lines[0]
        best = x * (x + attention_span - 2 * b) + intercept
        previous.append(start)
    cuts = [len(lengths)]
    while cuts[-1]:
        cuts.append(previous[cuts[-1]])
    return cuts[::-1]
