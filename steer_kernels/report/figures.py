"""Helpers for all plots: figures that need no display, and escaped labels."""

from typing import TYPE_CHECKING

from steer_kernels.report.tables import escape_control_characters

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def create_figure(width: float, height: float) -> "Figure":
    """Return a figure of this size in inches, independent of pyplot's global state."""
    from matplotlib.figure import Figure

    return Figure(figsize=(width, height), dpi=130, layout="constrained")


def format_label(name: object, limit: int = 40) -> str:
    """Escape `name` so that Matplotlib does not parse it as mathtext, and shorten it to `limit`."""
    text = escape_control_characters(name)
    if len(text) > limit:  # keep both ends, where the names of a series differ
        text = f"{text[: limit // 2]}…{text[-(limit // 2 - 1) :]}"
    return text.replace("$", r"\$")


def mark_selected(axes: "Axes", x: float, y: float) -> None:
    axes.plot(x, y, "*", markersize=15, color="#D62728", markeredgecolor="white", label="selected", zorder=5)
