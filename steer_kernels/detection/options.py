"""The options of `detect`, `evaluate` and `set_threshold`. This module imports no torch."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Literal

from steer_kernels.capturing.options import CaptureOptions
from steer_kernels.errors import InputError
from steer_kernels.options import option
from steer_kernels.values.layers import Layers, parse_layers

DEFAULT_WINDOW = 8


class PoolingOptions(CaptureOptions):
    pooling: Literal["mean", "max"] | None = option(
        None,
        "mean scores the whole text, and max its highest window of tokens. "
        "Default: that of the vector's threshold, or else mean.",
    )
    window: int | None = option(
        None, f"The number of tokens in a window. It implies max pooling. Default: {DEFAULT_WINDOW}.", ge=1
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self.resolve_window(None)

    def resolve_window(self, recorded: int | None) -> int | None:
        """Return the window of max pooling, or None for mean pooling. `recorded` is a vector's own."""
        if self.pooling == "mean":
            if self.window:
                raise InputError(f'window={self.window} does not apply to pooling="mean"; remove it')
            return None
        window = self.window or recorded or (DEFAULT_WINDOW if self.pooling else None)
        if window and self.token:
            raise InputError(f"token={self.token!r} does not apply to max pooling, which reads every token")
        return window


class ThresholdOptions(PoolingOptions):
    false_positive_rate: float | None = option(
        None,
        "The highest probability of flagging a new negative text, such as 0.01. "
        "Default: a threshold midway between the class means.",
        gt=0,
        lt=1,
        metavar="RATE",
    )

    def compute_rank(self, labels: Sequence[bool]) -> int | None:
        """Return the rank of the negative score that is the threshold, where 1 is the highest.

        A new negative exceeds the k-th highest of n exchangeable ones with probability at most k / (n + 1).
        """
        negative_count = labels.count(False)
        if self.false_positive_rate is None:
            if negative_count == len(labels):
                raise InputError("texts that are all negative need false_positive_rate, such as 0.01")
            return None
        rate = Fraction(str(self.false_positive_rate))  # in floating point, 0.29 * 100 is below 29
        if not (rank := math.floor(rate * (negative_count + 1))):
            raise InputError(
                f"false_positive_rate={self.false_positive_rate:g} needs at least "
                f"{math.ceil(1 / rate) - 1:,} negative texts, got {negative_count:,}; add texts or raise it"
            )
        return rank


class DetectOptions(PoolingOptions):
    layers: Layers = option(
        "all",
        "The layer to read, or several of which each vector's most accurate is read, such as 12..18.",
        check=parse_layers,
        metavar="LAYERS",
    )
    tokens: bool = option(True, "Whether to keep a score for each token, which takes memory.", flag=False)
