"""Score a vector on pairs or labelled texts, and set its threshold."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from steer_kernels.capturing.corpus import Corpus
from steer_kernels.detection.options import PoolingOptions, ThresholdOptions
from steer_kernels.detection.pooling import Pooling
from steer_kernels.errors import InputError
from steer_kernels.fitting.projections import Projections, compute_auroc, compute_two_sample_scores
from steer_kernels.models.types import Tokenizer
from steer_kernels.options import accepts_options
from steer_kernels.probing.projecting import ProjectionSource
from steer_kernels.probing.source import ModelOrActivations, measure_token_levels
from steer_kernels.report.tables import Table
from steer_kernels.values.activations import PromptActivations
from steer_kernels.values.pairs import PairSet, hash_pairs
from steer_kernels.values.vector import Levels, SteeringVector

_UNKNOWN_LEVELS = Levels(math.nan, math.nan)
_MIN_RELATIVE_MARGIN = 1e-4  # above the difference between two batchings of a text in fp32


@dataclass(frozen=True)
class LayerScore:
    """One row of `evaluate`.

    Attributes:
        layer: The index of the block.
        accuracy: The fraction of pairs whose positive projects higher. For labelled texts, the same as
            `threshold_accuracy`.
        margin: The difference between the mean projections of the positives and the negatives.
        effect: The margin in standard deviations.
        auroc: The area under the ROC curve.
        threshold_accuracy: The balanced accuracy at the vector's threshold, or None if it has no threshold.
        false_positive_rate: The fraction of negatives above that threshold, or None likewise.
        recall_at_1_percent: The highest recall of a threshold that flags at most 1% of these negatives, or
            None if there are fewer than 100.
    """

    layer: int
    accuracy: float | None
    margin: float
    effect: float
    auroc: float
    threshold_accuracy: float | None
    false_positive_rate: float | None
    recall_at_1_percent: float | None


@accepts_options(PoolingOptions)
def evaluate(
    model: ModelOrActivations,
    tokenizer: Tokenizer | None = None,
    pairs: Any = None,
    vector: SteeringVector | None = None,
    **keywords: Any,
) -> Table[LayerScore]:
    """Score each layer of a vector. By default the texts are encoded and pooled as for its threshold.

    Args:
        model: A causal language model. Or activations, or the path of a file of them, without `tokenizer`
            and `pairs`.
        tokenizer: The model's tokenizer.
        pairs: Anything that `load_pairs` reads, or labelled texts.
        vector: The vector to score. It is required.

    Returns:
        One row per layer of `vector`.

    Raises:
        InputError: An option or the input is invalid, or `vector` is from another model.

    Example:
        ```python
        print(sk.evaluate(model, tokenizer, "held_out.csv", vector))
        ```
    """
    options, vector = PoolingOptions(**keywords), _require_residual_vector(vector)
    source = ProjectionSource(model, tokenizer, pairs, vector, options)
    pooling, labels = Pooling.from_options(vector, options), source.labels
    if pooling.window or vector.thresholds:
        projections, (negative, positive) = source.project_pooled_texts(vector), source.get_scale(vector)
    else:
        projections, _ = source.project_whole_texts(vector)
        negative, positive = np.array([vector.levels.get(k, _UNKNOWN_LEVELS) for k in vector.layers]).T
    thresholds = np.array([pooling.get_threshold(vector, layer) for layer in vector.layers], float)
    distances = _compute_scores(projections, negative, positive) - thresholds[:, None]
    at_threshold, false_positive_rates = (
        [None if math.isnan(t) else value for t, value in zip(thresholds, column.tolist(), strict=True)]
        for column in (
            compute_two_sample_scores(distances, labels)[:, 0],
            (distances[:, ~labels] > 0).mean(1),
        )
    )
    accuracies, margins, effects = (c.tolist() for c in projections.compute_scores(negative, positive))
    columns = (
        accuracies if projections.paired else at_threshold,
        margins,
        effects,
        compute_auroc(projections.values, labels).tolist(),
        at_threshold,
        false_positive_rates,
        [_compute_recall_at_1_percent(values, labels) for values in projections.values],
    )
    return Table(LayerScore(*row) for row in zip(vector.layers, *columns, strict=True))


@accepts_options(ThresholdOptions)
def set_threshold(
    model: ModelOrActivations,
    tokenizer: Tokenizer | None = None,
    texts: Any = None,
    vector: SteeringVector | None = None,
    **keywords: Any,
) -> SteeringVector:
    """Set the score above which `detect` flags a text: midway between the classes, or by false-positive rate.

    The rate holds for texts from the distribution of these negatives, which must not have trained the vector.

    Args:
        model: A causal language model. Or activations, or the path of a file of them, without `tokenizer`
            and `texts`.
        tokenizer: The model's tokenizer.
        texts: Labelled texts or pairs. With `false_positive_rate` also unlabelled texts, as the negatives.
        vector: The vector. It is required, and is not modified.

    Returns:
        A copy of `vector` with this threshold and encoding and, if there are positives, with these texts'
        levels and accuracies. It steers as before.

    Raises:
        InputError: There are fewer than `1 / false_positive_rate - 1` negatives, the classes have equal means
            at every layer, or `vector` is from another model.

    Example:
        ```python
        vector = sk.set_threshold(model, tokenizer, "labelled.csv", sk.load("imported.gguf"))
        monitor = sk.set_threshold(model, tokenizer, "ordinary.txt", vector, false_positive_rate=0.01)
        ```
    """
    options, vector = ThresholdOptions(**keywords), _require_residual_vector(vector)
    window = options.resolve_window(vector.threshold_window)
    source = ProjectionSource(model, tokenizer, texts, vector, options, allow_unlabelled=True)
    labels = source.labels
    rank = options.compute_rank(labels.tolist())
    if rank and isinstance(source.data, PairSet) and vector.training_pairs & {*hash_pairs(source.data)}:
        raise InputError("false_positive_rate needs new texts, but some of these pairs trained the vector")
    vector = replace(
        vector, thresholds={}, threshold_window=window, false_positive_rate=options.false_positive_rate
    )
    projections = None
    if labels.any():
        projections, data = source.project_whole_texts(vector)
        vector = _replace_levels(vector, projections, data)
        if rank is None and window is None:
            return vector
    recorded = source.data.encoding if isinstance(source.data, PromptActivations) else None
    encoding = options.resolve_encoding(recorded or vector.detection_encoding)
    # An explicit `token` reads long texts whole, so the threshold is for texts that are read whole.
    vector = replace(
        vector, threshold_encoding=replace(encoding, longest=None) if options.token else encoding
    )
    if projections is None or window:
        projections = source.project_pooled_texts(vector)
    negative, positive = source.get_scale(vector)
    scores = _compute_scores(projections, negative, positive)
    if rank is None:
        thresholds = (scores[:, labels].mean(1) + scores[:, ~labels].mean(1)) / 2
    else:  # the margin keeps rounding from flagging all copies of a text that ties with the threshold
        thresholds = np.sort(scores[:, ~labels])[:, -rank]
        magnitudes = np.abs(projections.values[:, ~labels]).mean(1) / np.abs(positive - negative)
        thresholds += max(torch.finfo(source.dtype).eps, _MIN_RELATIVE_MARGIN) * magnitudes
    return replace(vector, thresholds=dict(zip(vector.layers, thresholds.tolist(), strict=True)))


def _replace_levels(vector: SteeringVector, projections: Projections, data: Any) -> SteeringVector:
    """Return `vector` with the class means of `projections`, which come from the activations `data`."""
    negative, positive = projections.compute_levels()
    means = zip(vector.layers, negative.tolist(), positive.tolist(), strict=True)
    levels = {layer: Levels(low, high) for layer, low, high in means if low != high}
    if not levels:
        raise InputError(
            "the two sides have the same level at every layer, so no threshold lies between them"
        )
    encoding = data.encoded.encoding if isinstance(data, Corpus) else data.encoding
    accuracies = projections.compute_threshold_accuracy(negative, positive)
    vector = replace(
        vector,
        levels=levels,
        accuracies=dict(zip(vector.layers, accuracies, strict=True)),
        threshold_encoding=encoding or vector.threshold_encoding,
    )
    return measure_token_levels(vector, data)


def _compute_scores(projections: Projections, negative: NDArray, positive: NDArray) -> NDArray:
    """Return the projections [L, M] on the scale on which `negative` [L] is 0 and `positive` is 1."""
    with np.errstate(all="ignore"):
        return (projections.values - negative[:, None]) / (positive - negative)[:, None]


def _compute_recall_at_1_percent(values: NDArray, labels: NDArray) -> float | None:
    negatives = np.sort(values[~labels])
    allowed_count = len(negatives) // 100
    return float((values[labels] > negatives[-1 - allowed_count]).mean()) if allowed_count else None


def _require_residual_vector(vector: SteeringVector | None) -> SteeringVector:
    if not isinstance(vector, SteeringVector):
        raise InputError(f"this call needs a SteeringVector as `vector`, got {type(vector).__name__}")
    if vector.space != "residual":
        raise InputError(
            f'a vector in the "{vector.space}" space belongs to no block, so no layer can score it'
        )
    return vector
