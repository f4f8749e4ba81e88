"""Plots of a sweep: held-out scores by concept and layer, or the success rate of each tuned concept."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from steer_kernels.report.figures import create_figure, format_label

type ConceptCandidates = Iterable[tuple[str, Sequence[Mapping[str, Any]]]]  # (concept, its candidates)

_MAX_ROW_LABELS = 250  # beyond this the figure stops growing, and labels every few rows
_ROW_HEIGHT = 0.17  # inches


def plot_concepts(concepts: ConceptCandidates, title: str | None = None) -> Figure:
    """Draw heatmaps of concept × layer. A cell holds the best method's held-out score."""
    names, cells, selected_columns = [], [], []
    for name, candidates in concepts:  # reduced one at a time, to bound memory
        layers = sorted({row["layer"] for row in candidates})
        scores = np.array([(row["accuracy"], row["effect"]) for row in candidates], dtype=float)
        cells.append(np.fmax.reduce(scores.reshape(len(layers), -1, 2), axis=1))
        selected_columns.append(next(layers.index(row["layer"]) for row in candidates if row["selected"]))
        names.append(format_label(name))
    accuracy, effect = np.moveaxis(np.array(cells), -1, 0)
    # One near-constant concept has a huge effect, which would flatten the colour scale of the others.
    finite = effect[np.isfinite(effect)]
    max_effect = max(float(np.percentile(finite, 98)), 1.0) if finite.size else 1.0
    panels = [
        ("accuracy", accuracy, 0.5, 1.0, "min"),
        ("effect", np.minimum(effect, max_effect), 0.0, max_effect, "both"),
    ]

    figure = create_figure(12, 2.6 + _ROW_HEIGHT * min(len(names), _MAX_ROW_LABELS))
    figure.suptitle(
        f"{format_label(title or 'Concepts', 60)}: the best method's held-out scores (● selected)"
    )
    all_axes = figure.subplots(1, 2, sharey=True)
    for axes, (score, values, low, high, extend) in zip(all_axes, panels, strict=True):
        axes.set_facecolor("0.85")  # visible where every method failed
        image = axes.imshow(values, aspect="auto", interpolation="nearest", vmin=low, vmax=high)
        axes.scatter(
            selected_columns, range(len(names)), s=18, color="black", edgecolors="white", linewidths=0.7
        )
        step = math.ceil(len(layers) / 16)
        axes.set_xticks(range(0, len(layers), step), [str(layer) for layer in layers[::step]])
        axes.set_xlabel("layer")
        inch = 1 / (figure.get_figheight() - 1.5)  # as a fraction of the heatmap's height
        bar = axes.inset_axes((0, 1 + 0.12 * inch, 1, 0.13 * inch))
        figure.colorbar(image, cax=bar, location="top", label=score, extend=extend, extendfrac=0.02)
    _label_rows(figure, names)
    return figure


def plot_tuned_concepts(concepts: ConceptCandidates, title: str | None = None) -> Figure:
    """Draw a bar for each concept's fraction of good answers, and a marker for the unsteered model's."""
    names, baseline, tuned = [], [], []
    for name, candidates in concepts:
        names.append(format_label(name))
        baseline.append(candidates[0]["good"])
        tuned.append(next(row["good"] for row in candidates if row["selected"]))
    figure = create_figure(8, 1.8 + _ROW_HEIGHT * min(len(names), _MAX_ROW_LABELS))
    axes = figure.subplots()
    axes.barh(range(len(names)), tuned, label="tuned")
    axes.scatter(
        baseline, range(len(names)), marker="|", color="black", label="unsteered", clip_on=False, zorder=3
    )
    axes.set(xlim=(0, 1), ylim=(len(names) - 0.5, -0.5), xlabel="fraction of good answers")
    axes.set_title(format_label(title or "Concepts", 60))
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    _label_rows(figure, names)
    return figure


def _label_rows(figure: Figure, names: Sequence[str]) -> None:
    step = math.ceil(len(names) / _MAX_ROW_LABELS)
    figure.axes[0].set_yticks(range(0, len(names), step), names[::step], fontsize=8)
