"""Plots of scores by layer, for `optimize`, `evaluate` and `select_heads`."""

import math
from collections.abc import Sequence
from itertools import batched
from typing import TYPE_CHECKING

from steer_kernels.report.figures import create_figure, format_label, mark_selected
from steer_kernels.values.candidates import Candidate

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from steer_kernels.probing.evaluate import LayerScore
    from steer_kernels.probing.heads import HeadCandidate

_STYLES = {"caa": ("#0072B2", "o"), "pca": ("#E69F00", "s"), "logistic": ("#009E73", "^")}
_CHANCE_LEVELS = {"accuracy": 0.5, "auroc": 0.5, "effect": 0.0, "margin": 0.0}


def plot_candidates(
    candidates: Sequence[Candidate], held_out_count: int, title: str | None = None
) -> "Figure":
    """Draw a panel per score. Bands are the standard deviation between folds, or else the standard error."""
    is_labelled, has_folds = candidates[0].auroc is not None, candidates[0].accuracy_std is not None
    scores = [score for score in _CHANCE_LEVELS if is_labelled or score != "auroc"]
    figure = create_figure(4 * len(scores), 4.2)
    for axes, score in zip(figure.subplots(1, len(scores), sharex=True), scores, strict=True):
        axes.axhline(_CHANCE_LEVELS[score], color="0.6", linewidth=0.8, linestyle=":")
        for method, (colour, marker) in _STYLES.items():
            if not (rows := [row for row in candidates if row.method == method]):
                continue
            layers, values = [row.layer for row in rows], [getattr(row, score) for row in rows]
            axes.plot(
                layers, values, color=colour, marker=marker, markersize=3.5, linewidth=1.3, label=method
            )
            if score == "auroc" or (is_labelled and not has_folds):
                continue
            low, high = zip(*(compute_error_band(row, score, held_out_count) for row in rows), strict=True)
            if len(rows) > 1:
                axes.fill_between(layers, low, high, color=colour, alpha=0.15, linewidth=0)
            else:
                axes.vlines(layers, low, high, color=colour, alpha=0.3, linewidth=8)
        for row in candidates:
            if row.selected:
                mark_selected(axes, row.layer, getattr(row, score))
        axes.set(xlabel="layer", ylabel=score)
        axes.locator_params("x", integer=True, min_n_ticks=1)
        if _CHANCE_LEVELS[score]:
            axes.set_ylim(-0.04, 1.04)
    figure.legend(
        *figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False
    )
    spread = (
        ", ± one standard deviation between folds"
        if has_folds
        else ""
        if is_labelled
        else ", ± one standard error"
    )
    unit = "texts" if is_labelled else "pairs"
    figure.suptitle(
        f"{format_label(title or 'Candidates')}: scores on {held_out_count} held-out {unit}{spread}"
    )
    return figure


def plot_scores(
    rows: Sequence["LayerScore"], trait: str | None, dataset_name: str | None, paired: bool
) -> "Figure":
    """Draw the scores of one vector on one data set, layer by layer."""
    figure = create_figure(7, 4.2)
    axes = figure.subplots()
    axes.axhline(0.5, color="0.6", linewidth=0.8, linestyle=":")
    lines = {"auroc": "AUROC", "threshold_accuracy": "accuracy at the threshold"}
    if paired:
        lines["accuracy"] = "pairs in the right order"
    for (score, name), (colour, marker) in zip(lines.items(), _STYLES.values(), strict=False):
        if points := {row.layer: value for row in rows if (value := getattr(row, score)) is not None}:
            axes.plot([*points], [*points.values()], color=colour, marker=marker, markersize=3.5, label=name)
    axes.set(
        xlabel="layer",
        ylim=(-0.04, 1.04),
        title=f"{format_label(trait or 'The vector')} on {format_label(dataset_name or 'the texts')}",
    )
    axes.locator_params("x", integer=True, min_n_ticks=1)
    figure.legend(loc="outside lower center", ncols=len(lines), frameon=False)
    return figure


def plot_heads(candidates: Sequence["HeadCandidate"], held_out_count: int, title: str | None) -> "Figure":
    """Draw a heatmap of the accuracies, with a row per layer and a dot on each selected head."""
    layers = list(dict.fromkeys(row.layer for row in candidates))
    accuracies = list(batched((row.accuracy for row in candidates), len(candidates) // len(layers)))
    figure = create_figure(max(0.18 * len(accuracies[0]), 4) + 2, max(0.16 * len(layers), 2.5) + 1.4)
    axes = figure.subplots()
    # The limits are symmetric about chance, so that a head below it is not mistaken for one at it.
    image = axes.imshow(accuracies, vmin=0, vmax=1, cmap="RdBu", origin="lower", aspect="auto")
    axes.set_facecolor("0.6")  # visible at the heads that hold no direction
    points = [(row.head, layers.index(row.layer)) for row in candidates if row.selected]
    heads, rows = zip(*points, strict=True)
    axes.scatter(heads, rows, s=16, c="white", edgecolors="black", label="selected")
    step = math.ceil(len(layers) / 32)
    axes.set_yticks(range(0, len(layers), step), list(map(str, layers[::step])), fontsize=8)
    axes.locator_params("x", integer=True, min_n_ticks=1)
    axes.set(xlabel="head", ylabel="layer", title=format_label(title or "Heads"))
    unit = "pairs" if candidates[0].auroc is None else "texts"
    figure.colorbar(image, label=f"accuracy on {held_out_count} held-out {unit}")
    figure.legend(loc="outside lower center", frameon=False)
    return figure


def compute_error_band(row: Candidate, score: str, count: int) -> tuple[float, float]:
    """Return the lower and upper bound of the error band of `score`, from `count` held-out pairs."""
    value, spread = getattr(row, score), getattr(row, f"{score}_std")
    if spread is not None and score == "accuracy":
        return max(value - spread, 0.0), min(value + spread, 1.0)
    if score == "accuracy":  # Wilson's interval, which does not collapse at an accuracy of 1
        centre = (value * count + 0.5) / (count + 1)
        half_width = math.sqrt(value * (1 - value) * count + 0.25) / (count + 1)
        return centre - half_width, centre + half_width
    if spread is None and score == "effect":
        spread = math.sqrt((1 + value**2 / 2) / count)
    elif spread is None:
        spread = abs(value / row.effect) / math.sqrt(count) if row.effect else math.nan
    return value - spread, value + spread
