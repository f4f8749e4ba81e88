"""Verification on first use: correct kernels pass, and the result of a faulty one never reaches the user."""

import warnings

import pytest
import torch

import steer_kernels as sk
from steer_kernels.backends import first_use, registry
from steer_kernels.backends.first_use import CheckedKernels, verify_variant
from steer_kernels.backends.triton import backend, persistent_loop, resident_loops, tiled_loops
from steer_kernels.backends.variants import Layout, Variant
from steer_kernels.errors import BackendError
from tests.support.activations import assert_fits, make_sides


@pytest.fixture
def auto_backend(monkeypatch):
    """The backend that "auto" selects on a GPU, with no variant verified, under the name "triton"."""
    kernels = CheckedKernels(falls_back=True)
    monkeypatch.setattr(first_use, "verify_variant", verify_variant)
    monkeypatch.setattr(registry, "load_backend", lambda name: kernels)
    return kernels


@pytest.mark.parametrize(
    ("primitive", "pairs", "parts", "centered"),
    [
        ("compute_mean", 61, 1, False),
        ("compute_gram", 61, 1, False),
        ("compute_gram", 125, 2, True),
        *((name, 61, 2, False) for name in ("combine_rows", "project_rows", "compute_norms")),
        ("multiply_scatter", 61, 1, False),
        *(("iterate_power", pairs, 1, False) for pairs in (61, 125, 141)),
        *(("run_descent", pairs, 2, centered) for pairs in (61, 125, 141) for centered in (False, True)),
        *(("run_row_descent", 61, 1, centered) for centered in (False, True)),
    ],
)
def test_correct_kernels_pass_and_a_small_error_fails(device, monkeypatch, primitive, pairs, parts, centered):
    layout = Layout.from_tensor(torch.empty(2, 3, 20))
    layouts = () if primitive in ("iterate_power", "run_descent") else (layout, layout)
    variant = Variant(primitive, torch.device(device), layouts, pairs, 20, parts, centered)
    original, results = getattr(backend, primitive), []
    monkeypatch.setattr(
        backend, primitive, lambda *arguments: results.append(original(*arguments)) or results[0]
    )
    verify_variant(backend, variant)

    last = results[0][-1] if isinstance(results[0], tuple) else results[0]
    last.copy_(last + 1e-4 * last.norm() * (torch.arange(last.numel(), device=device) == 0).view_as(last))
    monkeypatch.setattr(backend, primitive, lambda *arguments: results[0])
    with pytest.raises(BackendError, match=f"`{primitive}` differs from torch"):
        verify_variant(backend, variant)


def return_wrong_result(matrix, *rest):
    return torch.ones_like(matrix[:, :2])


def raise_compiler_error(*arguments):
    raise RuntimeError("no C compiler")


@pytest.mark.parametrize(
    ("fault", "message"),
    [(return_wrong_result, "differs from torch"), (raise_compiler_error, "no C compiler")],
)
def test_a_fault_in_a_larger_variant_warns_once_and_falls_back(
    device, monkeypatch, auto_backend, fault, message
):
    for loops in (tiled_loops, persistent_loop):
        monkeypatch.setattr(loops, "run_descent", fault)
    small, large = make_sides(1, 10, 16, device=device), make_sides(1, 130, 16, device=device)
    with warnings.catch_warnings(action="error"):
        assert_fits(*small, "logistic", "triton", steps=3)
    with pytest.warns(RuntimeWarning, match=f"{message}.*falling back to torch") as recorded:
        for data in (large, small, large):
            assert_fits(*data, "logistic", "triton", steps=3)
    assert len(recorded) == 1


def test_a_triton_that_cannot_be_imported_falls_back_to_torch(device, monkeypatch, auto_backend):
    monkeypatch.setattr(first_use, "import_module", raise_compiler_error)
    with pytest.warns(RuntimeWarning, match="falling back to torch"):
        assert_fits(*make_sides(1, 10, 16, device=device), "pca", "triton")


def test_an_explicit_backend_raises(device, monkeypatch, auto_backend):
    auto_backend.falls_back = False
    monkeypatch.setattr(resident_loops, "run_descent", return_wrong_result)
    for _ in range(2):
        with pytest.raises(BackendError, match=r'differs from torch.*use backend="torch"'):
            sk.fit(*make_sides(1, 10, 16, device=device), "logistic", backend="triton")


def test_running_out_of_memory_does_not_disable_the_kernels(device, monkeypatch, auto_backend):
    def raise_out_of_memory(*arguments):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(backend, "compute_mean", raise_out_of_memory)
    with pytest.raises(torch.OutOfMemoryError):
        sk.fit(*make_sides(1, 10, 16, device=device), backend="triton")
    assert not auto_backend.failed


def test_a_variant_is_checked_once(device, monkeypatch, auto_backend):
    checked = []
    monkeypatch.setattr(first_use, "verify_variant", lambda kernels, variant: checked.append(variant))
    for layers, pairs, dtype in [(2, 10, torch.float32), (3, 30, torch.float32), (2, 10, torch.bfloat16)]:
        sk.fit(*make_sides(layers, pairs, 16, dtype=dtype, device=device), backend="triton")
    assert [variant.layouts[0].dtype for variant in checked] == [torch.float32, torch.bfloat16]
