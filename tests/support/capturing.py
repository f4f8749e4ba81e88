"""Helpers for capture tests: a reference that runs one text at a time, and a recorder of passes."""

from contextlib import contextmanager

import torch

import steer_kernels as sk
from steer_kernels.text.encoding import encode_pairs
from steer_kernels.values.encoding import Encoding
from tests.support.models import compute_block_outputs


def capture_individually(model, tokenizer, pairs):
    """Return [L, 2N, D]: the last token of every positive, then of every negative."""
    texts = encode_pairs(tokenizer, sk.load_pairs(pairs), Encoding()).texts
    return torch.stack([compute_block_outputs(model, text.ids)[:, -1] for text in texts], dim=1)


def assert_rows_match(activations, expected, tolerance=1e-4):
    actual, expected = (
        torch.cat([activations.positive, activations.negative], dim=1).float(),
        expected.float(),
    )
    assert ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).max() < tolerance


@contextmanager
def record_passes(model):
    """Yield a list that receives the keyword arguments of every forward pass."""
    passes = []
    with model.register_forward_pre_hook(
        lambda module, args, kwargs: passes.append(kwargs), with_kwargs=True
    ):
        yield passes


def is_tree(inputs):
    return "position_ids" in inputs


def count_hooks(model):
    return sum(len(module._forward_hooks) + len(module._forward_pre_hooks) for module in model.modules())
