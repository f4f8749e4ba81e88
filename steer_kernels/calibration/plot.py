"""A plot of the calibration score against the KL divergence."""

import math
from collections.abc import Sequence
from itertools import groupby
from typing import TYPE_CHECKING

from steer_kernels.calibration.results import Setting
from steer_kernels.report.figures import create_figure, format_label, mark_selected

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def plot_settings(settings: Sequence[Setting], kl_budget: float, title: str | None = None) -> "Figure":
    """Plot a line for each layer selection, and label judged settings with their fraction of good answers."""
    import numpy as np
    from matplotlib.cm import ScalarMappable
    from matplotlib.colors import Normalize
    from matplotlib.ticker import MaxNLocator

    has_scores = all(row.score is not None for row in settings)
    figure = create_figure(8, 5.2)
    axes = figure.subplots()
    depths = {row.layer: 0 if row.layer == "final" else row.layer for row in settings}
    colours = ScalarMappable(Normalize(min(depths.values()), max(depths.values())), "viridis")
    for (layer, band, token, _), group in groupby(settings, lambda r: (r.layer, r.band, r.token, r.guard)):
        rows = [row for row in group if row.kl > 0]
        style = ("s" if band else ".") + ("--" if token == "mean" else "-")
        (colour,) = colours.to_rgba(np.array([depths[layer]]))
        axes.plot(
            [row.kl for row in rows], [row.score or 0 for row in rows], style, color=colour, linewidth=1
        )
    axes.axhline(0, color="0.6", linewidth=0.8, linestyle=":")
    axes.set(xscale="log", xlabel="cost: KL divergence on neutral text, nats per token")
    axes.set_ylabel("effect: score on held-out pairs" + ("" if has_scores else " (none is held out)"))
    if kl_budget < math.inf:
        axes.axvline(kl_budget, color="0.3", linestyle="--", linewidth=1, label=f"budget {kl_budget:g}")
    if any(row.band for row in settings):
        axes.plot([], [], "s", color="0.4", label="a band of layers")
    if any(row.token == "mean" for row in settings):
        axes.plot([], [], "--", color="0.6", linewidth=1, label="mean over the answer")
    heading = format_label(title or "Calibration")
    for row in settings:
        if row.good is not None:
            axes.annotate(
                f"{row.good:.0%} good", (row.kl, row.score or 0), (6, -9), textcoords="offset points", size=7
            )
        if row.selected:
            mark_selected(axes, row.kl, row.score or 0)
            heading += f": {row}"
    _limit_score_axis(axes, settings)
    if len(depths) > 1:
        figure.colorbar(colours, ax=axes, label="layer", ticks=MaxNLocator(integer=True))
    axes.legend(loc="upper left", frameon=False)
    axes.set_title(heading)
    return figure


def _limit_score_axis(axes: "Axes", settings: Sequence[Setting]) -> None:
    """Clip scores far below zero, which would compress the range of the useful settings."""
    top = max(filter(math.isfinite, (row.score or 0 for row in settings)))
    if top > 0 and axes.get_ylim()[0] < -top:
        axes.set_ylim(-top, 1.15 * top)
        axes.text(0.01, 0.01, "lower scores are clipped", transform=axes.transAxes, color="0.4", size=8)
