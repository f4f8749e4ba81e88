import numpy as np
import pytest
import torch

from steer_kernels import InputError
from steer_kernels.values.layers import resolve_layers


@pytest.mark.parametrize(
    ("spec", "layers"),
    [
        ("all", [0, 1, 2, 3, 4, 5]),
        (2, [2]),
        ([-1, 0, 5], [0, 5]),
        (" 5, 1..3 ", [1, 2, 5]),
        ("4..6", [4, 5]),
        ("-2..", [4, 5]),
        ("..-4", [0, 1]),
        (range(1, 3), [1, 2]),
        (np.int64(3), [3]),
        (torch.tensor([3, 1]), [1, 3]),
    ],
)
def test_valid_specifications(spec, layers):
    assert resolve_layers(spec, 6) == layers


@pytest.mark.parametrize("spec", ["", "1,,2", "1-3", "two", [], None, 1.5, True, ["1"]])
def test_invalid_syntax_is_rejected(spec):
    with pytest.raises(InputError, match="layers must be"):
        resolve_layers(spec, 6)


@pytest.mark.parametrize("spec", [6, -7, "2..7", "0..999999999"])
def test_out_of_range_layer_is_rejected(spec):
    with pytest.raises(InputError, match="out of range: the model has layers 0 to 5"):
        resolve_layers(spec, 6)


@pytest.mark.parametrize("spec", ["3..3", "4..2", "5..-3", "..0"])
def test_empty_range_is_rejected(spec):
    with pytest.raises(InputError, match="is empty"):
        resolve_layers(spec, 6)


def test_available_layers_restrict_the_result():
    assert resolve_layers("all", 6, (2, 5)) == [2, 5]
    assert resolve_layers(-1, 6, (2, 5)) == [5]
    with pytest.raises(InputError, match="layer 3 is not among the layers held: 2,5"):
        resolve_layers(3, 6, (2, 5))
