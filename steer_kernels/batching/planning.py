"""Batch planning: prefix trees where they are exact and cheaper, length-sorted padded rows elsewhere."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from steer_kernels.batching.padded import PaddedBatch
from steer_kernels.batching.passes import Batch, TokenSequences
from steer_kernels.batching.prefix_tree import TreeBatch, build_forest, build_tree, estimate_row_cost
from steer_kernels.batching.tree_check import TreeExtent, are_trees_exact
from steer_kernels.models import structure
from steer_kernels.models.head import is_offloaded
from steer_kernels.models.hooks import get_active_hooks
from steer_kernels.models.types import Model

_MAX_TREE_NODES = 4096  # the mask then has 16 million entries
_MAX_TREE_COST_RATIO = 0.9  # relative to one row per sequence
_WINDOW_ATTRIBUTES = (
    "sliding_window",
    "sliding_window_size",
    "window_size",
    "attention_window_size",
    "attention_chunk_size",
)


class _CostModel(NamedTuple):
    """Every field is a number of tokens."""

    token_budget: int  # the size of a batch
    pass_overhead: float  # the fixed cost of a forward pass
    attention_span: int  # the row length at which attention costs as much as the rest of a block

    @classmethod
    def from_model(cls, model: Model, token_budget: int | None) -> "_CostModel":
        width = structure.get_hidden_size(model)
        if structure.get_input_device(model).type == "cpu" and not is_offloaded(model):
            # On SmolLM2-135M a pass cost 75 tokens, and batches above 1,024 tokens were no faster.
            return cls(
                token_budget or min(max(2**20 // width, 1024), 8192), max(2**15 // width, 32), 4 * width
            )
        # A pass costs a thousand kernel launches, or one read of every weight.
        return cls(token_budget or min(2**26 // width, 65536), 2**21 // width, 2 * width)


def plan_batches(
    model: Model,
    sequences: TokenSequences,
    *,
    depth: int | None = None,
    token_budget: int | None = None,
    share_prefixes: bool = True,
    minimize_passes: bool = False,
) -> list[Batch]:
    """Return batches that hold every sequence once, for passes through the first `depth` blocks.

    Call it inside `inference_context`: it may run the model, to check that prefix trees are exact for it.
    `minimize_passes` is for repeated small jobs, such as training steps: only the budget ends a batch, and
    all sequences form one tree if they fit.
    """
    costs = _CostModel.from_model(model, token_budget)
    if minimize_passes:
        costs = costs._replace(pass_overhead=math.inf)
    needs_whole_rows = any(hooks.needs_whole_rows for hooks in get_active_hooks(model))
    batches: list[Batch] = []
    if share_prefixes and not needs_whole_rows:
        batches += _plan_tree_batches(model, sequences, depth or len(structure.get_blocks(model)), costs)
    remaining = sorted(set(range(len(sequences))).difference(*(batch.members for batch in batches)))
    switch_length = structure.get_rope_switch_length(model) or math.inf
    masked = needs_whole_rows or not structure.has_causal_attention(model)
    for is_long in (True, False):
        members = [member for member in remaining if (len(sequences[member]) > switch_length) == is_long]
        groups = _group_rows([len(sequences[member]) for member in members], costs)
        batches += [PaddedBatch(sequences, [members[row] for row in group], masked) for group in groups]
    return batches


def _plan_tree_batches(
    model: Model, sequences: TokenSequences, depth: int, costs: _CostModel
) -> list[TreeBatch]:
    """Return batches of the sequences that fit a tree, or none if trees are inexact or save too little."""
    node_limit = _get_node_limit(model)
    members = [member for member, tokens in enumerate(sequences) if len(tokens) <= node_limit]
    if len(members) < 2:
        return []
    lengths = [len(sequences[member]) for member in members]
    # Sequences as long as the budget may still share a tree: that is where sharing saves the most.
    max_nodes = min(node_limit, max(costs.token_budget, 5 * max(lengths) // 4))
    minimize_passes = costs.pass_overhead == math.inf
    trees = [build_tree(sequences, sorted(members, key=sequences.__getitem__))] if minimize_passes else []
    is_single_tree = bool(trees) and trees[0].node_count <= max_nodes
    if not is_single_tree:
        trees = build_forest(sequences, members, costs.attention_span, max_nodes)
    sizes = [tree.node_count for tree in trees]
    tree_cost = sum(estimate_row_cost(size, costs.attention_span) for size in sizes)
    row_cost = sum(estimate_row_cost(length, costs.attention_span) for length in lengths)
    extent = TreeExtent(depth, max(lengths), max(sizes))
    if minimize_passes:  # every step has another shape, and each new maximum would repeat the check
        length, size = math.ceil(max(lengths) / 128) * 128, math.ceil(max(sizes) / 256) * 256
        extent = TreeExtent(depth, min(length, node_limit), min(size, node_limit))
    is_cheaper = is_single_tree or tree_cost <= _MAX_TREE_COST_RATIO * row_cost
    if not is_cheaper or not are_trees_exact(model, extent):
        return []
    return [TreeBatch(sequences, [trees[row] for row in group]) for group in _group_rows(sizes, costs)]


def _group_rows(lengths: Sequence[int], costs: _CostModel) -> Iterator[list[int]]:
    """Yield row indices, longest first. A group ends at the budget, or once padding costs two passes."""
    group: list[int] = []
    padding = 0
    for row in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        if group:
            longest = lengths[group[0]]
            padding += longest - lengths[row]
            if (len(group) + 1) * longest > costs.token_budget or padding > 2 * costs.pass_overhead:
                yield group
                group, padding = [], 0
        group.append(row)
    if group:
        yield group


def _get_node_limit(model: Model) -> int:
    """Return the maximum size of a tree. `are_trees_exact` detects a window under another attribute name."""
    config = structure.get_text_config(model)
    limits = [getattr(config, name, None) for name in _WINDOW_ATTRIBUTES]
    limits += [_MAX_TREE_NODES, structure.get_context_length(model), structure.get_rope_switch_length(model)]
    return min(limit for limit in limits if isinstance(limit, int) and limit > 0)
