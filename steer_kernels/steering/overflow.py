"""Detection of fp16 overflow, after which a model produces meaningless output without an error."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from steer_kernels.errors import InputError
from steer_kernels.models import structure
from steer_kernels.models.hooks import Hooks
from steer_kernels.models.types import Model


class OverflowDetector:
    """Accumulates each block's outputs in place: a sum stays non-finite once it is. Only fp16 is checked."""

    def __init__(self, model: Model) -> None:
        is_fp16 = structure.get_compute_dtype(model) == torch.float16
        self.layers = range(len(structure.get_blocks(model)) if is_fp16 else 0)
        with torch.inference_mode(False):  # an inference tensor could not be updated outside that mode
            device = structure.get_input_device(model) if is_fp16 else "cpu"
            self._sums = torch.zeros(len(self.layers), dtype=torch.float32, device=device)

    def record_output(self, layer: int, hidden: Tensor) -> None:
        self._sums[layer].add_(hidden.detach().sum(dtype=torch.float32).to(self._sums.device))

    def add_hooks(self, hooks: Hooks) -> None:
        for layer in self.layers:
            hooks.add_hidden_hook(layer, self.record_output)

    def raise_on_overflow(self) -> None:
        """Read the sums on the host, and raise InputError for the first layer that overflowed."""
        if self.layers and False in (is_finite := self._sums.isfinite().tolist()):
            raise InputError(
                f"layer {is_finite.index(False)} overflowed fp16; load the model in bf16, or lower strength"
            )

    @contextmanager
    def check_on_exit(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError:  # sampling from NaN fails with a message that hides the cause
            self.raise_on_overflow()
            raise
        self.raise_on_overflow()


@contextmanager
def detect_overflow(model: Model) -> Iterator[None]:
    """On exit, raise InputError if an fp16 model overflowed inside. That is the only read on the host."""
    detector = OverflowDetector(model)
    with Hooks(model) as hooks, detector.check_on_exit():
        detector.add_hooks(hooks)
        yield
