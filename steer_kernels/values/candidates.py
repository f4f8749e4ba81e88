"""The row type of the candidate table that `sweep` and `optimize` return."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Candidate:
    """The held-out scores of one layer and method. The scores of a failed candidate are NaN.

    Attributes:
        layer: The index of the block.
        method: "caa", "pca" or "logistic".
        accuracy: The fraction of held-out pairs or texts that the direction classifies correctly.
        margin: The mean difference between the positive and negative projections.
        effect: The margin divided by its standard deviation; NaN for a single held-out pair.
        selected: Whether the selection rule chose this candidate.
        failed: Whether training produced no direction.
        accuracy_std: The standard deviation between folds; None for a single holdout.
        margin_std: The same for the margin.
        effect_std: The same for the effect.
        auroc: The area under the ROC curve, for labelled texts only.

    Example:
        >>> best = sk.optimize(model, tokenizer, pairs).best
        >>> best.layer, best.method, best.accuracy
    """

    layer: int
    method: str
    accuracy: float
    margin: float
    effect: float
    selected: bool = False
    failed: bool = False
    accuracy_std: float | None = None
    margin_std: float | None = None
    effect_std: float | None = None
    auroc: float | None = None
