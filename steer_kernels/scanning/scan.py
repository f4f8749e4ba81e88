"""The public `scan_layers`: the probability of the positive answer, by steered layer and strength."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from steer_kernels.datasets.pairs import load_pairs
from steer_kernels.elicitation.answer_pairs import detect_objective, encode_answers
from steer_kernels.errors import InputError
from steer_kernels.evaluation.assess import validate_single_vector
from steer_kernels.evaluation.holdout import find_unseen_pairs, select_pairs
from steer_kernels.evaluation.objectives import build_preference_metric, select_tokenized_pairs
from steer_kernels.evaluation.refit import refit_vector
from steer_kernels.evaluation.token_metrics import TokenMetricEvaluator
from steer_kernels.models.hooks import inference_context
from steer_kernels.models.types import Model, Tokenizer
from steer_kernels.options import accepts_options
from steer_kernels.report.tables import Table
from steer_kernels.scanning.options import ScanOptions
from steer_kernels.scanning.plot import plot_layer_effects
from steer_kernels.steering.overflow import detect_overflow
from steer_kernels.values.encoding import Encoding
from steer_kernels.values.pairs import PairSet
from steer_kernels.values.vector import SteeringVector

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class LayerEffect:
    """The effect of steering one layer at one strength.

    Attributes:
        layer: The only layer that was steered.
        strength: The strength of `vector.select(layer)`.
        probability: The mean probability of the positive answer, given one of a pair's two answers.
        standard_error: That of `probability`. The pairs of a group count as one sample, and one sample
            gives NaN.
        change: `probability` minus that of the unsteered model.
        change_standard_error: That of `change`, from each pair's own difference.
        pair_count: The number of held-out pairs that were scored.
    """

    layer: int
    strength: float
    probability: float
    standard_error: float
    change: float
    change_standard_error: float
    pair_count: int


class LayerScan(Table[LayerEffect]):
    """The result of `scan_layers`: a `LayerEffect` for each layer and strength, ordered by layer."""

    __slots__ = ()

    def plot(self) -> "Figure":
        """Plot the change in probability against the layer, with a band of one standard error.

        Returns:
            A matplotlib figure with a curve for each strength.

        Example:
            ```python
            sk.scan_layers(model, tokenizer, pairs, vector).plot().savefig("layers.png")
            ```
        """
        return plot_layer_effects(self)


@accepts_options(ScanOptions)
def scan_layers(
    model: Model,
    tokenizer: Tokenizer,
    pairs: Any,
    vector: SteeringVector,
    strengths: Sequence[float] = ScanOptions.strengths,
    **keywords: Any,
) -> LayerScan:
    """Steer each layer alone at each strength, and measure how likely the positive answers become.

    Nothing is generated, and the blocks below each layer run once for all settings.

    Args:
        model: A causal language model.
        tokenizer: Its tokenizer.
        pairs: Two answers to each prompt, in anything that `load_pairs` reads. Those that the vector was not
            trained on are scored; if there are none, its recipe is refitted without a fifth of them.
        vector: A vector with a direction at each layer to scan, at any site.

    Returns:
        A row for each layer and strength.

    Raises:
        InputError: An option is invalid, the vector does not fit the model, the pairs contrast instructions,
            or no pair can be held out.

    Example:
        ```python
        scan = sk.scan_layers(model, tokenizer, pairs, vector, strengths=[-1, 1])
        best = max(scan, key=lambda row: row.change)
        ```
    """
    options, pairs = ScanOptions(strengths=strengths, **keywords), load_pairs(pairs)
    validate_single_vector(model, vector)
    if vector.space != "residual":
        raise InputError(f'a vector in the "{vector.space}" space has no layers to scan; use assess')
    if detect_objective(pairs) == "instruction":
        raise InputError(
            "pairs contrast instructions, but scan_layers compares two answers to one prompt; "
            "create such pairs with elicit"
        )
    with inference_context(model):
        vector, pairs = _hold_out_pairs(model, tokenizer, pairs, vector.select(options.layers))
        encoded = encode_answers(model, tokenizer, pairs, Encoding.from_recorded(vector.encoding), "answer")
        metric = build_preference_metric(
            select_tokenized_pairs(encoded, range(len(pairs))),
            partial(_summarize_probabilities, _index_groups(pairs)),
        )
        evaluator = TokenMetricEvaluator(model, {layer: vector.select(layer) for layer in vector.layers})
        with detect_overflow(model):
            results = evaluator.evaluate_metric(
                metric, dict.fromkeys(vector.layers, sorted(set(options.strengths)))
            )
    return LayerScan(LayerEffect(*setting, *values, len(pairs)) for setting, values in results.items())


def _hold_out_pairs(
    model: Model, tokenizer: Tokenizer, pairs: PairSet, vector: SteeringVector
) -> tuple[SteeringVector, PairSet]:
    """Return `vector` or its refit, and the pairs that it was not trained on."""
    if indices := find_unseen_pairs(pairs, vector.training_pairs):
        return vector, select_pairs(pairs, indices)
    if refit := refit_vector(model, tokenizer, pairs, vector):
        return refit[0], select_pairs(pairs, refit[1])
    raise InputError(
        f"the vector was trained on all {len(pairs)} pairs and cannot be refitted without some; "
        "pass pairs that it was not trained on"
    )


def _index_groups(pairs: PairSet) -> NDArray:
    """Return each pair's group as a consecutive index. A pair without a group gets its own."""
    indices: dict[object, int] = {}
    keys = (number if pair.group is None else pair.group for number, pair in enumerate(pairs))
    return np.array([indices.setdefault(key, len(indices)) for key in keys])


def _summarize_probabilities(
    groups: NDArray, unsteered: Tensor, steered: Tensor
) -> tuple[float, float, float, float]:
    """Return the mean probability and the mean change, each with its standard error, from the log odds."""
    before, after = unsteered.sigmoid().numpy(), steered.sigmoid().numpy()
    return *_estimate_mean(after, groups), *_estimate_mean(after - before, groups)


def _estimate_mean(values: NDArray, groups: NDArray) -> tuple[float, float]:
    """Return the mean and its cluster-robust standard error, which for groups of one is the usual one."""
    residuals = np.bincount(groups, values - values.mean())
    correction = len(residuals) / (len(residuals) - 1) if len(residuals) > 1 else math.nan
    return values.mean().item(), math.sqrt(correction * (residuals @ residuals)) / len(values)
