"""Selects the C++ loops for the parts of a decoding step that they run faster than torch."""

from collections.abc import Callable
from functools import partial

from torch import Tensor, nn

from steer_kernels.backends.registry import load_native_loops
from steer_kernels.models.hooks import Hooks
from steer_kernels.models.types import Model

_MIN_WEIGHT_SIZE = 128  # in both dimensions; a smaller product gains less than the call costs


def patch_linear_layers(model: Model, hooks: Hooks) -> None:
    """Run the large linear layers natively on few rows, unless their `forward` is already replaced."""
    if not (loops := load_native_loops()):
        return

    def forward(layer: nn.Linear, original: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
        weight, size = layer.weight, inputs.shape[-1]
        is_faster = size == weight.shape[1] and inputs.numel() // size in loops.LINEAR_ROW_COUNTS
        if is_faster and loops.is_supported(inputs):
            return loops.compute_linear(inputs, weight, layer.bias)
        return original(inputs)

    for layer in model.modules():
        if type(layer) is nn.Linear and "forward" not in vars(layer):
            weight = layer.weight
            if (
                loops.is_supported(weight)
                and weight.is_contiguous()
                and min(weight.shape) >= _MIN_WEIGHT_SIZE
            ):
                hooks.wrap_method(layer, "forward", partial(forward, layer))
