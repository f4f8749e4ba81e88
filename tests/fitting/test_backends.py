"""The primitives of the CPU backends, against their definitions in fp64."""

from contextlib import contextmanager

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.nn.functional import pad

from steer_kernels.backends import library, registry
from steer_kernels.backends.base import get_working_dtype, pad_row_count
from steer_kernels.fitting import reference
from tests.support.activations import TOLERANCE, make_sides


def run_reference_descent(rows, labels, gain, steps):
    x, y = rows[labels != 0].double(), (labels[labels != 0] > 0).double()
    if gain is not None:
        x = x - x.mean(0)
    w = torch.zeros_like(x[0])
    for t in range(steps):
        w -= 0.5 / (1 + 0.01 * t) * (x.T @ (torch.sigmoid(x @ w * (gain or 1)) - y) / len(x) + 0.01 * w)
    return w


@pytest.mark.parametrize("name", ["torch", "native"])
@pytest.mark.parametrize("gain", [None, 3.0])
@pytest.mark.parametrize("splits", [1, 4])
def test_descent_on_rows_with_per_row_labels(name, gain, splits):
    backend, data, size = registry.load_backend(name), make_sides(2, 21, 37), pad_row_count(21)
    labels = torch.randint(-1, 2, (splits, 2, size), generator=torch.Generator().manual_seed(0)).float()
    labels[..., 21:] = 0
    origin = torch.zeros(2, 2, 37)
    matrix = backend.project_rows(
        *data, origin, backend.combine_rows(*data, origin, torch.eye(2 * size).expand(2, -1, -1)), 2
    )
    settings = labels, gain and torch.full((2, splits), gain), 20, 0.5, 0.01, 0.01
    expected = [
        run_reference_descent(rows, split[:, :21].flatten(), gain, 20)
        for rows in torch.cat(data, 1)
        for split in labels
    ]
    for coefficients in (
        backend.run_descent(matrix, *settings),
        backend.run_row_descent(*data, origin, *settings),
    ):
        actual = backend.combine_rows(*data, origin, coefficients).flatten(0, 1).double()
        torch.testing.assert_close(actual, torch.stack(expected), atol=TOLERANCE, rtol=0)


@pytest.fixture(params=[4, 8, 16])
def lanes(request, monkeypatch):
    """Each instruction set that this processor has."""
    monkeypatch.setattr(library, "LANES", request.param)


@contextmanager
def use_thread_count(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def call_primitives(backend, positive, negative, splits=3):
    """Return the result of every primitive, for arguments that depend only on the shape."""
    layers, pairs, width = positive.shape
    size, generator = pad_row_count(pairs), torch.Generator().manual_seed(0)

    def sample_normal(*shape):
        return (torch.randn(*shape, generator=generator) / shape[-1] ** 0.5).to(get_working_dtype(positive))

    rows, vectors = (
        (positive, negative, sample_normal(layers, 2, width)),
        sample_normal(layers, splits, width),
    )
    labels = pad(sample_normal(splits, 2, pairs).sign(), (0, size - pairs))
    baseline = positive, negative, pad(rows[2][:, 1:], (0, 0, 1, 0))
    gram = backend.compute_gram(positive, negative, 2, True, pairs)
    return [
        *backend.compute_mean(positive, negative),
        *gram,
        *backend.compute_gram(positive, negative, 1, False, pairs),
        *backend.multiply_scatter(*rows, labels[:, 0].relu(), vectors),
        *(backend.project_rows(*rows, vectors, parts) for parts in (1, 2)),
        *(backend.combine_rows(*rows, sample_normal(layers, splits, parts * size)) for parts in (1, 2)),
        *(backend.compute_norms(*rows, parts) for parts in (1, 2)),
        backend.run_row_descent(*baseline, labels, sample_normal(layers, splits).abs(), 3, 0.5, 0.01, 0.01),
        backend.run_row_descent(positive, negative, rows[2] * 0, labels, None, 3, 0.5, 0.01, 0.01),
        *(
            backend.run_descent(gram.matrix, labels[:count], None, 3, 0.5, 0.01, 0.01)
            for count in (1, splits)
        ),
    ]


def assert_native_is_torch_in_fp64(positive, negative, splits=3):
    actual = call_primitives(registry.load_backend("native"), positive, negative, splits)
    expected = call_primitives(registry.load_backend("torch"), positive.double(), negative.double(), splits)
    for index, (actual_value, expected_value) in enumerate(zip(actual, expected, strict=True)):
        assert (actual_value - expected_value).norm() <= 2e-6 * expected_value.norm() + 1e-7, index


@settings(max_examples=15, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(1, 60), st.integers(32, 100), st.sampled_from(library.DTYPES), st.integers(1, 10))
def test_native_reads_ragged_rows_in_place(lanes, pairs, width, dtype, splits):
    positive, negative = make_sides(2, pairs, width, dtype=dtype)
    padded_with_nans = pad(positive.transpose(0, 1), (1, 3, 0, 0, 1, 1), value=torch.nan)[1:-1, :, 1:-3]
    assert_native_is_torch_in_fp64(padded_with_nans.transpose(0, 1), negative, splits)


def test_native_converts_every_fp16_value(lanes):
    values = torch.arange(-(2**15), 2**15).short().view(torch.float16).view(1, 1, -1)
    actual, _ = registry.load_backend("native").compute_mean(values, torch.zeros_like(values))
    finite = values[0].isfinite()
    assert torch.equal(actual.isfinite(), finite)
    assert torch.equal(actual[finite], values[0][finite].float())


def test_native_bits_do_not_depend_on_the_thread_count():
    data, results = make_sides(3, 530, 545, dtype=torch.bfloat16), []
    for count in (1, 2, 5):
        with use_thread_count(count):
            results.append(call_primitives(registry.load_backend("native"), *data))
    assert all(torch.equal(a, b) and torch.equal(a, c) for a, b, c in zip(*results, strict=True))
    assert_native_is_torch_in_fp64(*(side[:1] for side in data))


@pytest.mark.parametrize("name", ["torch", "native"])
def test_the_squares_come_from_all_pairs(name):
    backend, (positive, negative) = registry.load_backend(name), make_sides(2, 40, 50, dtype=torch.bfloat16)
    negative[1, 3] *= 1e5
    expected = reference.sum_squares(positive.float(), negative.float())
    torch.testing.assert_close(backend.compute_mean(positive, negative)[1], expected, rtol=1e-5, atol=0)
    torch.testing.assert_close(
        backend.compute_gram(positive, negative, 2, False, 2).squares, expected, rtol=1e-5, atol=0
    )
