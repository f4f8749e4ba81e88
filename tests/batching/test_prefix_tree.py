from itertools import combinations, pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from steer_kernels.batching.prefix_tree import TreeBatch, build_forest, build_tree, estimate_row_cost
from steer_kernels.batching.prefixes import count_common_prefix
from tests.support.models import make_tiny_model

MODEL = make_tiny_model()


def draw_sequences(max_count):
    """Few distinct tokens, so that duplicates, prefixes of one another and branches all occur."""
    return st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=7), min_size=1, max_size=max_count)


@given(draw_sequences(30))
def test_every_distinct_prefix_is_one_node(sequences):
    trees = build_forest(sequences, range(len(sequences)), attention_span=10**9, max_nodes=10**9)
    prefixes = {tuple(tokens[: end + 1]) for tokens in sequences for end in range(len(tokens))}
    assert sum(tree.node_count for tree in trees) == len(prefixes)


@given(draw_sequences(20), st.integers(1, 40), st.integers(1, 20))
def test_each_token_sees_exactly_its_own_prefix(sequences, span, max_nodes):
    trees = build_forest(sequences, range(len(sequences)), span, max_nodes)
    assert all(tree.node_count <= max_nodes or len(tree.members) == 1 for tree in trees)
    whole = TreeBatch(sequences, trees)
    for batches in ([whole], whole.split_in_half() if len(sequences) > 1 else [whole]):
        assert sorted(member for batch in batches for member in batch.members) == list(range(len(sequences)))
        for batch in batches:
            inputs, width = batch.build_inputs(MODEL), batch.shape[1]
            indices = iter(
                batch.get_flat_indices([range(len(sequences[member])) for member in batch.members])
            )
            for tokens in (sequences[member] for member in batch.members):
                for position in range(len(tokens)):
                    row, column = divmod(next(indices), width)
                    visible = inputs["attention_mask"][row, 0, column] == 0
                    assert inputs["input_ids"][row, visible].tolist() == tokens[: position + 1]
                    assert inputs["position_ids"][row, column] == position


@given(draw_sequences(8), st.integers(1, 30))
def test_no_other_cuts_are_cheaper(sequences, span):
    sequences, count = sorted(sequences), len(sequences)
    minimum = min(
        sum(
            estimate_row_cost(build_tree(sequences, range(*part)).node_count, span)
            for part in pairwise([0, *cuts, count])
        )
        for cut_count in range(count)
        for cuts in combinations(range(1, count), cut_count)
    )
    trees = build_forest(sequences, range(count), span, max_nodes=10**9)
    assert sum(estimate_row_cost(tree.node_count, span) for tree in trees) == pytest.approx(minimum)


@given(st.text("ab", max_size=6), st.text("ab", max_size=6))
def test_the_common_prefix_is_the_longest_equal_slice(first, second):
    lengths = range(min(len(first), len(second)) + 1)
    assert count_common_prefix(first, second) == max(n for n in lengths if first[:n] == second[:n])
