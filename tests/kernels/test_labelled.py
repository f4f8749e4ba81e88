"""Labelled rows through the kernels: two overlapping views, with a label of its own for each row."""

import pytest

import steer_kernels as sk
from tests.support.activations import force_regime
from tests.support.labelled import assert_labelled_fits, make_labelled_activations


@pytest.mark.parametrize("regime", ["gram", "rows"])
@pytest.mark.parametrize("standardize", [False, True])
def test_logistic_matches_the_reference(device, regime, standardize):
    with force_regime(regime):
        activations = make_labelled_activations(1, 21, 40, device=device)
        assert_labelled_fits(activations, "logistic", "triton", steps=3, standardize=standardize)


def test_a_sweep_matches_the_reference(device):
    activations = make_labelled_activations(2, 21, 40, device=device)
    actual, expected = (
        sk.optimize(activations, folds=2, steps=3, backend=name) for name in ("triton", "reference")
    )
    for actual_value, expected_value in zip(
        actual.candidates.records(), expected.candidates.records(), strict=True
    ):
        assert actual_value == {
            k: pytest.approx(v, rel=1e-3) if isinstance(v, float) else v for k, v in expected_value.items()
        }
