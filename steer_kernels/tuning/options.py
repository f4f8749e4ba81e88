"""The options of `tune`. This module imports no torch."""

import math
from collections.abc import Sequence

from steer_kernels.elicitation.options import ObjectiveOptions
from steer_kernels.evaluation.options import JudgingOptions
from steer_kernels.options import option
from steer_kernels.text.options import ChatOptions
from steer_kernels.values.layers import Layers, parse_layers, resolve_layers


class TuneOptions(ChatOptions, ObjectiveOptions, JudgingOptions, panel="Tuning"):
    layers: Layers | None = option(
        None,
        "The layers to steer, such as 12..28. Default: from 47% of the depth to just below the top.",
        check=parse_layers,
        metavar="LAYERS",
    )
    steps: int | None = option(
        None, "The number of gradient descent steps. Default: one epoch, but from 32 to 128 steps.", ge=1
    )
    batch_size: int = option(4, "The number of pairs in a step.", ge=1)
    learning_rate: float = option(0.021, "Adam's step size, relative to a hidden state's median.", gt=0)
    seed: int = option(0, "Seeds the order of the pairs and the choice of rollout prompts.", ge=0)
    strengths: Sequence[float] | None = option(
        None,
        "The multiples of the trained offsets to evaluate, such as 1,1.5,2. Default: a search.",
        gt=0,
        flag="--strength",
        panel="Judging",
    )

    # Most repetition starts after the first 100 tokens.
    max_new_tokens: int = option(
        192, "The maximum length of a judged answer, in tokens.", ge=1, panel="Judging"
    )

    def get_layers(self, layer_count: int) -> Layers:
        """Return `layers` or the default. Lower layers retained more facts, but let more answers loop."""
        default = range(7 * layer_count // 15, layer_count - layer_count // 30)
        return default if self.layers is None else self.layers

    def resolve_steps(self, pair_count: int) -> int:
        return self.steps or min(max(math.ceil(pair_count / self.batch_size), 32), 128)

    def resolve_layers(self, layer_count: int) -> list[int]:
        return resolve_layers(self.get_layers(layer_count), layer_count)
