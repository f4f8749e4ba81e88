"""How token scores become a text's score, and which threshold is valid for that score."""

from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from steer_kernels.detection.options import PoolingOptions
from steer_kernels.detection.scorer import THRESHOLD
from steer_kernels.detection.segments import get_segment_limit
from steer_kernels.values.encoding import Encoding
from steer_kernels.values.vector import SteeringVector


class Pooling(NamedTuple):
    """The settings that determine a text's score for one vector."""

    encoding: Encoding
    window: int | None  # None for mean pooling
    segment_limit: int | None

    @classmethod
    def from_options(cls, vector: SteeringVector, options: PoolingOptions) -> "Pooling":
        """Return the settings of `vector`, overridden by `options`."""
        window = options.resolve_window(vector.threshold_window)
        limit = None if window or options.token else get_segment_limit(vector.detection_encoding)
        return cls(options.resolve_encoding(vector.detection_encoding), window, limit)

    @property
    def uses_token_levels(self) -> bool:
        return bool(self.window) or self.encoding.token == "mean"

    def get_threshold(self, vector: SteeringVector, layer: int) -> float | None:
        """Return the score above which a text is flagged, or None if `vector` has none for these settings.

        The default is valid only for mean pooling: the maximum over windows grows with their number.
        """
        if not vector.thresholds:
            return THRESHOLD if layer in vector.levels and not self.window else None
        recorded = Pooling.from_options(vector, PoolingOptions())
        encoding = replace(self.encoding, templated=recorded.encoding.templated)  # an override resets it
        return vector.thresholds.get(layer) if self._replace(encoding=encoding) == recorded else None


def pool_window_maxima(token_scores: Tensor, offsets: np.ndarray, window: int) -> Tensor:
    """Return [N, vectors]: the highest mean of `window` consecutive rows between each two `offsets`.

    A text that is shorter than `window` is one window.
    """
    texts = (token_scores[start:stop] for start, stop in pairwise(offsets.tolist()))
    return torch.stack([rows.unfold(0, min(window, len(rows)), 1).mean(-1).amax(0) for rows in texts])
