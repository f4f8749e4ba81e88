"""A plot of the effect of steering against the layer."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from steer_kernels.report.figures import create_figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from steer_kernels.scanning.scan import LayerEffect


def plot_layer_effects(rows: "Sequence[LayerEffect]") -> "Figure":
    """Plot a curve for each strength: red for a positive one, blue for a negative one, darker if larger."""
    from matplotlib import colormaps
    from matplotlib.ticker import MaxNLocator

    figure = create_figure(7.5, 4.4)
    axes = figure.subplots()
    strengths = sorted({row.strength for row in rows}, reverse=True)
    largest = max(map(abs, strengths)) or 1
    for strength in strengths:
        layers, changes, errors = np.array(
            [(row.layer, row.change, row.change_standard_error) for row in rows if row.strength == strength]
        ).T
        palette = "Reds" if strength > 0 else "Blues" if strength < 0 else "Greys"
        colour = colormaps[palette](0.35 + 0.5 * abs(strength) / largest)
        axes.plot(layers, changes, ".-", color=colour, label=f"{strength:g}")
        axes.fill_between(layers, changes - errors, changes + errors, color=colour, alpha=0.2, linewidth=0)
    axes.axhline(0, color="0.6", linewidth=0.8, linestyle=":")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(xlabel="steered layer", ylabel="change in the probability of the positive answer")
    baseline = rows[0].probability - rows[0].change
    axes.set_title(f"{rows[0].pair_count} held-out pairs, unsteered {baseline:.2f}; bands: ±1 standard error")
    figure.legend(title="strength", loc="outside right upper", frameon=False)
    return figure
