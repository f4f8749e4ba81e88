"""The heatmaps of Park et al.: |cosine| between directions, Euclidean beside causal."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from steer_kernels.errors import InputError
from steer_kernels.geometry.compare import Comparison
from steer_kernels.report.figures import create_figure, format_label

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_TICK_COUNT = 60  # more labels would overlap
_MAX_ANNOTATED_SIZE = 8


def plot_similarity(comparisons: Sequence[Comparison], title: str | None = None) -> "Figure":
    """Plot the Euclidean and the causal cosines as heatmaps, one row per comparison.

    Args:
        comparisons: The result of `compare`, or a slice of it, such as `comparisons[::8]`.
        title: The title of the figure.

    Returns:
        A Matplotlib figure.

    Raises:
        InputError: `comparisons` is empty or mixes different directions, or Matplotlib is not installed.

    Example:
        ```python
        sk.plot_similarity(sk.compare(geometry, concepts)).savefig("concepts.png")
        ```
    """
    if not isinstance(comparisons, Sequence) or len({getattr(c, "names", ()) for c in comparisons}) != 1:
        raise InputError(f"comparisons must be a non-empty list from one `compare`, got {comparisons!r:.60}")
    size = len(comparisons[0].names)
    ticks = range(0, size, -(-size // _MAX_TICK_COUNT))
    names = [format_label(comparisons[0].names[index], 28) for index in ticks]
    panel_size, margin = max(3.2, 0.17 * len(names)), 0.07 * max(map(len, names))
    figure = create_figure(
        2 * panel_size + margin + 1.5, len(comparisons) * (panel_size + 0.6) + 0.75 * margin + 0.1
    )
    grid = figure.subplots(len(comparisons), 2, squeeze=False, sharex=True, sharey=True)
    for comparison, row in zip(comparisons, grid, strict=True):
        for axes, metric in zip(row, ("euclidean", "causal"), strict=True):
            cosines, median = getattr(comparison, metric), getattr(comparison, f"median_{metric}")
            image = axes.imshow(np.abs(cosines), vmin=0, vmax=1, cmap="Blues", interpolation="nearest")
            axes.set_title(f"{metric.title()}: median |cosine| {median:.3f}\n{comparison.title}", fontsize=9)
            axes.set_xticks(ticks, names, fontsize=8, rotation=50, ha="right", rotation_mode="anchor")
            axes.set_yticks(ticks, names, fontsize=8)
            if size <= _MAX_ANNOTATED_SIZE:
                for (i, j), value in np.ndenumerate(cosines):
                    color = "white" if abs(value) > 0.6 else "black"
                    axes.text(j, i, f"{value:z.2f}", ha="center", va="center", fontsize=8, color=color)
    figure.colorbar(image, ax=grid, label="|cosine|", shrink=0.6 / len(comparisons) ** 0.5)
    if title:
        figure.suptitle(format_label(title, 80))
    return figure
