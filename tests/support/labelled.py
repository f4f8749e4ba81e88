"""Seeded labelled rows, and the comparison of their fits with the reference backend."""

from dataclasses import replace

import torch

import steer_kernels as sk
from tests.support.activations import TOLERANCE, compute_distance


def make_labelled_activations(layers, count, width, *, shift=0.4, dtype=torch.float32, device="cpu"):
    """Rows in logistic's stable range. Every third is a positive."""
    rows = torch.randn(layers, count + 2, width, generator=torch.Generator().manual_seed(0))
    labels = torch.arange(count) % 3 == 0
    rows = (rows[:, 2:] + rows[:, :1] + shift * labels[:, None] * rows[:, 1:2]) * width**-0.5
    return sk.LabelledActivations(rows.to(device, dtype), labels, tuple(range(layers)))


def assert_labelled_fits(activations, method, backend, **options):
    actual = sk.train(activations, method=method, backend=backend, **options)
    expected = sk.train(
        replace(activations, rows=activations.rows.double()), method=method, backend="reference", **options
    )
    for layer in activations.layers:
        assert compute_distance(actual.directions[layer], expected.directions[layer]) < TOLERANCE
