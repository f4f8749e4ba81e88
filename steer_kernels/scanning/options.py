"""The options of `scan_layers`. This module imports no torch."""

from collections.abc import Sequence

from steer_kernels.options import Options, option
from steer_kernels.values.layers import Layers, parse_layers


class ScanOptions(Options):
    strengths: Sequence[float] = option(
        (-1.0, 1.0), "The strengths to evaluate at each layer.", flag="--strength"
    )
    layers: Layers = option(
        "all", "The layers of the vector to scan, such as 3,8..16.", check=parse_layers, metavar="LAYERS"
    )
