"""Every kernel against the fp64 reference. Long loops are tested small, and big shapes short."""

from contextlib import ExitStack, contextmanager
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import steer_kernels as sk
from steer_kernels.backends.triton import backend, gram, persistent_loop, resident_loops, row_loops
from tests.support.activations import CASES, assert_fits, assert_sweeps, force_regime, make_sides

DTYPES = [torch.float32, torch.bfloat16, torch.float16]

parametrize_loops = pytest.mark.parametrize("loops", ["resident", "tiled", "rows"])


@contextmanager
def force_loops(loops):
    """Force one regime's loops on a small problem."""
    with ExitStack() as stack:
        stack.enter_context(force_regime("gram" if loops in ("resident", "persistent", "tiled") else loops))
        if loops == "tiled":
            stack.enter_context(mock.patch.object(persistent_loop, "supports_problem", lambda *_: False))
        if loops in ("persistent", "tiled"):
            stack.enter_context(
                mock.patch.object(resident_loops, "supports_matrix", lambda matrix, parts: False)
            )
        yield


if persistent_loop.supports_problem(
    torch.empty(1, 2, 16, device="cuda" if torch.cuda.is_available() else "cpu"), None
):
    # Only compiled kernels on Hopper have this loop. The tests are left out elsewhere, since gpu_check counts
    # a skip as a failure.

    @pytest.mark.parametrize(
        ("shape", "options"),
        [((2, 21, 33), {"steps": 1}), ((1, 70, 24), {"steps": 40, "folds": 7}), ((2, 270, 20), {"steps": 3})],
        ids=str,
    )
    def test_persistent_loop(device, shape, options):
        with force_loops("persistent"):
            assert_sweeps(*make_sides(*shape, device=device), "triton", methods="logistic", **options)

    def test_persistent_loop_with_more_layers_than_one_launch_holds(device):
        """530 pairs are ten blocks, so 19 programs per layer, and more partial products than one load."""
        with force_regime("gram"):
            assert_fits(*make_sides(7, 530, 8, device=device), "logistic", "triton", steps=2)


def limit_steps(method):
    return {} if method == "caa" else {"steps": 4}


@pytest.mark.parametrize(
    ("loops", "shape", "dtype", "options"),
    [
        ("resident", (1, 9, 40), torch.float32, {}),
        ("resident", (1, 61, 24), torch.float16, {"folds": 7, "standardize": True}),
        ("resident", (1, 120, 150), torch.bfloat16, {"folds": 7, "center": False}),
        ("tiled", (1, 70, 90), torch.bfloat16, {}),
    ],
    ids=str,
)
def test_every_default_step_of_a_sweep(device, loops, shape, dtype, options):
    """Each fold is one more problem, at little cost."""
    with force_loops(loops):
        assert_sweeps(*make_sides(*shape, seed=shape[1], dtype=dtype, device=device), "triton", **options)


@pytest.mark.parametrize("method", ["pca", "logistic"])
def test_every_default_step_through_the_rows(device, method):
    with force_loops("rows"):
        assert_fits(*make_sides(1, 8, 5, dtype=torch.bfloat16, device=device), method, "triton")


def test_every_default_step_on_rows_with_realistic_norms(device):
    positive, negative = (100 * side for side in make_sides(1, 40, 96, device=device))
    expected = sk.fit(positive.double(), negative.double(), "logistic", backend="reference")
    assert (sk.fit(positive, negative, "logistic", backend="triton") * expected).sum() >= 0.999


@parametrize_loops
@pytest.mark.parametrize(("method", "options"), CASES)
def test_each_method(device, loops, method, options):
    with force_loops(loops):
        assert_fits(*make_sides(2, 70, 45, device=device), method, "triton", **options, **limit_steps(method))


@settings(max_examples=8)
@given(
    st.integers(2, 40), st.integers(3, 150), st.sampled_from(DTYPES), st.sampled_from(CASES), st.booleans()
)
def test_ragged_strided_input(device, pairs, width, dtype, case, transposed):
    positive, negative = make_sides(2, pairs, width, dtype=dtype, device=device)
    positive = positive.mT.contiguous().mT if transposed else positive.repeat_interleave(2, 1)[:, ::2]
    assert_fits(positive, negative, case[0], "triton", **case[1], **limit_steps(case[0]))


@pytest.mark.parametrize("method", ["caa", "logistic"])
def test_one_pair(device, method):
    assert_fits(*make_sides(1, 1, 7, device=device), method, "triton", **limit_steps(method))


def test_single_passes_split_the_pairs_of_a_narrow_layer_into_chunks(device):
    data, origin = make_sides(1, 1030, 20, device=device), torch.zeros(1, 2, 20, device=device)
    mean = (data[0] - data[1]).mean(1)
    torch.testing.assert_close(backend.compute_mean(*data)[0], mean)
    weights = torch.full((1, 1, 1040), 1 / 1030, device=device)
    torch.testing.assert_close(backend.combine_rows(*data, origin, weights)[:, 0], mean)


@pytest.mark.parametrize(("parts", "shifted"), [(1, False), (2, True)])
@pytest.mark.parametrize("group_size", [1, 2])
def test_the_gram_product_across_layer_groups(device, monkeypatch, parts, shifted, group_size):
    """The groups reuse one buffer of halves. Each layer has another scale, so stale values would show."""
    scales = torch.tensor([1.0, 1e3, 1e-3], device=device)[:, None, None]
    positive, negative = (side * scales for side in make_sides(3, 16, 40, device=device))
    monkeypatch.setattr(gram, "_MAX_HALVES_BYTES", group_size * 4 * parts * 16 * 64)
    with mock.patch.object(gram, "launch_projection", wraps=gram.launch_projection) as launch:
        result = backend.compute_gram(positive, negative, parts, shifted, 16)
    assert launch.call_count == {1: 3, 2: 2}[group_size]
    rows = torch.stack([positive - negative, (positive + negative) / 2], 1).double()
    means = rows.mean(2, keepdim=True)
    rows = (rows - means)[:, :parts].flatten(1, 2)
    for values, expected in [
        (result.matrix, rows @ rows.mT),
        (result.offsets[:, None], means[:, 0] @ rows.mT),
    ]:
        assert ((values - expected).norm(dim=(1, 2)) < 2e-5 * expected.norm(dim=(1, 2))).all()


@pytest.mark.parametrize(("method", "options"), [CASES[1], CASES[4]])
def test_more_pairs_than_a_program_takes_at_a_time(device, method, options):
    """Ten blocks of rows for logistic: more partial products than a thread fetches at once."""
    with force_regime("gram"):
        assert_fits(*make_sides(1, 530, 20, device=device), method, "triton", **options, steps=3)


@pytest.mark.parametrize("loops", ["resident", "tiled", "mixed", "rows"])
def test_sweep(device, loops):
    with force_loops(loops):
        assert_sweeps(*make_sides(2, 21, 33, device=device), "triton", steps=3)


@pytest.mark.parametrize(("loops", "permutations"), [("resident", 4), ("tiled", 4), ("rows", 1)])
def test_folds_and_permutations(device, loops, permutations):
    with force_loops(loops):
        data = make_sides(1, 18, 24, device=device)
        assert_sweeps(*data, "triton", steps=3, folds=3, permutations=permutations, standardize=True)


def test_rows_too_wide_for_registers(device, monkeypatch):
    monkeypatch.setattr(row_loops, "MAX_WIDTH", 16)
    with force_loops("rows"):
        assert_sweeps(*make_sides(1, 10, 17, device=device), "triton", steps=3)


@pytest.mark.parametrize("loops", ["resident", "tiled"])
def test_a_pair_with_equal_sides_among_far_larger_midpoints(device, loops):
    positive, negative = make_sides(1, 20, 30, device=device)
    positive[:, 3] = negative[:, 3]
    with force_loops(loops):
        assert_sweeps(positive, negative, "triton", steps=3, center=False)
        positive[..., 0] = negative[..., 0] = 3000
        assert_fits(positive, negative, "logistic", "triton", steps=1)


def test_an_outlier_row_does_not_reduce_the_precision_of_its_tile(device):
    """It does not train, so it must change nothing."""
    rows = torch.cat(make_sides(1, 16, 30, device=device), 1)
    labels = torch.tensor([1.0, -1.0], device=device)[None, :, None].repeat(1, 1, 16)
    labels[..., 5] = 0
    baseline = backend.run_descent(rows @ rows.mT, labels, None, 10, 4.0, 0.0, 0.0)
    rows[:, 5::16] *= 2e4
    torch.testing.assert_close(backend.run_descent(rows @ rows.mT, labels, None, 10, 4.0, 0.0, 0.0), baseline)


@pytest.mark.parametrize("loops", ["resident", "tiled"])
@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_halves_cover_any_scale(device, loops, scale):
    positive, negative = make_sides(1, 12, 30, device=device)
    with force_loops(loops):
        assert_fits(positive * scale, negative * scale, "pca", "triton", steps=5)
        assert_fits(positive * scale, negative * scale, "logistic", "triton", steps=5, standardize=True)


@parametrize_loops
@pytest.mark.parametrize("steps", [2, 3])
def test_a_collapsed_start_loses_one_step(device, loops, steps):
    positive = torch.tensor([[2.0, 1, 5], [-2, -1, 5], [1, -1.5, 5], [-1, 1.5, 5]], device=device)
    with force_loops(loops):
        assert_fits(positive, torch.zeros_like(positive), "pca", "triton", steps=steps)


@pytest.mark.parametrize("loops", ["resident", "tiled"])
def test_a_start_of_nan_affects_its_own_split_only(device, loops):
    rows, signs = make_sides(1, 16, 9, device=device)[0], torch.ones(2, 16, device=device)
    start, skip = signs[None] / 4, torch.zeros(1, 2, dtype=torch.bool, device=device)
    start[0, 0] = torch.nan
    with force_loops(loops):
        nan_split, finite_split = backend.iterate_power(rows @ rows.mT, signs, start, skip, 2, True)[0]
    assert nan_split.isnan().all()
    assert finite_split.isfinite().all()


@parametrize_loops
def test_non_finite_input_ends_in_an_error(device, loops):
    positive, negative = make_sides(2, 40, 8, device=device)
    positive[1, 3, 2] = torch.nan
    with force_loops(loops), pytest.raises(ValueError, match="at layer 1 are non-finite"):
        sk.sweep(positive, negative, backend="triton", steps=2)
