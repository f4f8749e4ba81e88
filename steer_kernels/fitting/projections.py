"""Host-side scores from each text's projection on a direction: levels, thresholds and AUROC."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from steer_kernels.fitting.scoring import compute_effect


@dataclass(frozen=True, eq=False)
class Projections:
    values: NDArray  # [L, M]: each text's projection on each layer's direction
    labels: NDArray  # [M]: True for a positive
    paired: bool  # whether the n-th positive is paired with the n-th negative

    def compute_levels(self) -> tuple[NDArray, NDArray]:
        """Return the mean projection [L] of the negatives, and that of the positives."""
        return compute_masked_means(self.values, ~self.labels, self.labels)

    def compute_threshold_accuracy(self, negative: NDArray, positive: NDArray) -> NDArray:
        """Return the balanced accuracy [L] of classifying each text by the nearer level."""
        distances = (self.values - (negative + positive)[:, None] / 2) * (positive - negative)[:, None]
        return compute_two_sample_scores(distances, self.labels)[:, 0]

    def compute_scores(self, negative: NDArray, positive: NDArray) -> tuple[NDArray, NDArray, NDArray]:
        """Return accuracy, margin and effect, each [L]. The levels are used only for unpaired texts."""
        if not self.paired:
            _, margins, effects = compute_two_sample_scores(self.values, self.labels).T
            return self.compute_threshold_accuracy(negative, positive), margins, effects
        differences = self.values[:, self.labels] - self.values[:, ~self.labels]
        margins = differences.mean(1)
        with np.errstate(all="ignore"):
            effects = compute_effect(
                margins, np.linalg.norm(differences - margins[:, None], axis=1), differences.shape[1]
            )
        return (differences > 0).mean(1), margins, effects


def compute_masked_means(values: NDArray, first: NDArray, second: NDArray) -> tuple[NDArray, NDArray]:
    """Return the means of `values` [..., M] over the masks `first` and `second`."""
    return (values * first).sum(-1) / first.sum(-1), (values * second).sum(-1) / second.sum(-1)


@np.errstate(all="ignore")
def compute_two_sample_scores(values: NDArray, labels: NDArray) -> NDArray:
    """Return the accuracy, margin and effect [..., 3] of `values` [..., M], for a threshold at 0.

    The accuracy is balanced. The effect is that of a random pairing of the texts.
    """
    positives, negatives = labels.sum(-1), (~labels).sum(-1)
    true_positives, true_negatives = ((values > 0) & labels).sum(-1), ((values <= 0) & ~labels).sum(-1)
    accuracy = (true_positives * negatives + true_negatives * positives) / (2 * positives * negatives)
    positive_mean, negative_mean = compute_masked_means(values, labels, ~labels)
    deviations = values - np.where(labels, positive_mean[..., None], negative_mean[..., None])
    positive_variance, negative_variance = compute_masked_means(deviations**2, labels, ~labels)
    deviation = np.sqrt(
        positive_variance * positives / (positives - 1) + negative_variance * negatives / (negatives - 1)
    )
    return np.stack(
        [accuracy, positive_mean - negative_mean, (positive_mean - negative_mean) / deviation], -1
    )


def compute_auroc(values: NDArray, labels: NDArray) -> NDArray:
    """Return the probability [...] that a positive has a higher value than a negative. Ties count half."""

    def compute_area(row: NDArray) -> float:
        positives, negatives = row[labels], np.sort(row[~labels])
        ranks = negatives.searchsorted(positives, "left") + negatives.searchsorted(positives, "right")
        return ranks.mean() / (2 * len(negatives))

    return np.apply_along_axis(compute_area, -1, values)
