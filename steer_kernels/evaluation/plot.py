"""Plots of evaluation metrics against the strength."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from steer_kernels.evaluation.answer_metrics import AnswerMetrics
from steer_kernels.report.figures import create_figure, format_label, mark_selected

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_ANSWER_LABELS = {
    "good": "good",
    "trait": "show the trait",
    "on_topic": "on topic",
    "loops": "repetitive",
    "facts": "facts retained",
}
_PAIR_LABELS = {
    "probability": "probability of the positive answer",
    "wrong_way": "fraction that moves the wrong way",
}


def plot_candidates(rows: Sequence[AnswerMetrics], title: str | None = None) -> "Figure":
    """Plot the answer metrics of each strength that `tune` evaluated."""
    figure = create_figure(6.5, 4.4)
    axes = figure.subplots()
    for row in rows:
        if getattr(row, "selected", False):
            mark_selected(axes, row.strength, row.good)
    _plot_fractions(axes, rows, _ANSWER_LABELS, "fraction of the answers")
    axes.set_title(format_label(title or "Tuning"))
    return figure


def plot_effects(rows: Sequence[AnswerMetrics], title: str | None = None) -> "Figure":
    """Plot the rows of `assess` in three panels: answers, held-out pairs and neutral text."""
    figure = create_figure(13, 4.4)
    answers, pairs, neutral = figure.subplots(1, 3, sharex=True)
    _plot_fractions(answers, rows, _ANSWER_LABELS, "fraction of the answers")
    _plot_fractions(pairs, rows, _PAIR_LABELS, "held-out pairs")
    lines = _plot_columns(neutral, rows, {"kl": "KL divergence"})
    neutral.set(ylabel="neutral text: KL, nats per token", ylim=(0, None))
    perplexity_axes = neutral.twinx()
    lines += _plot_columns(perplexity_axes, rows, {"perplexity": "perplexity"}, first_colour=1)
    perplexity_axes.set_ylabel("perplexity")
    neutral.legend(handles=lines, frameon=False, loc="upper center", bbox_to_anchor=(0.5, -0.14), ncols=2)
    figure.suptitle(format_label(title or "Assessment"))
    return figure


def _plot_fractions(
    axes: "Axes", rows: Sequence[AnswerMetrics], labels: dict[str, str], y_label: str
) -> None:
    _plot_columns(axes, rows, labels)
    axes.set(ylabel=y_label, ylim=(-0.04, 1.04))
    axes.legend(frameon=False, loc="upper center", bbox_to_anchor=(0.5, -0.14), ncols=len(labels) // 2)


def _plot_columns(
    axes: "Axes", rows: Sequence[AnswerMetrics], labels: dict[str, str], first_colour: int = 0
) -> list:
    axes.set_xlabel("strength")
    strengths = [row.strength for row in rows]
    return [
        axes.plot(strengths, [getattr(row, name) for row in rows], ".-", color=f"C{colour}", label=text)[0]
        for colour, (name, text) in enumerate(labels.items(), first_colour)
    ]
