"""From hidden states to scores, on the hidden states' device."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from steer_kernels.backends.precision import full_precision
from steer_kernels.errors import InputError
from steer_kernels.values.activations import Activations, LabelledActivations
from steer_kernels.values.vector import Levels, SteeringVector

THRESHOLD = 0.5
_UNSCALED = Levels(0.0, 1.0)
_ACCURACY_TOLERANCE = 0.02


def select_detection_layer(vector: SteeringVector) -> int:
    """Return the layer nearest the model's middle among those with about the best training accuracy.

    Early layers represent single words. Late layers cost more, and represent the next token.
    """
    if vector.space != "residual":
        raise InputError(f'a vector in the "{vector.space}" space belongs to no block and cannot score texts')
    accuracies = {layer: vector.accuracies.get(layer, 0.0) for layer in vector.levels or vector.layers}
    minimum = max(accuracies.values()) - _ACCURACY_TOLERANCE
    middle = (vector.model.layer_count or vector.layers[-1] + 1) // 2
    candidates = [layer for layer, accuracy in accuracies.items() if accuracy >= minimum]
    return min(candidates, key=lambda layer: abs(layer - middle))


def get_levels(vector: SteeringVector, layer: int, per_token: bool) -> Levels:
    """Return the projections that score 0 and 1. Without levels, a score is the raw projection."""
    levels = vector.levels.get(layer, _UNSCALED)
    return vector.token_levels.get(layer, levels) if per_token else levels


def attach_token_levels(
    vector: SteeringVector, activations: Activations | LabelledActivations | None
) -> SteeringVector:
    """Return `vector` with the `token_levels` of `activations`, or with none if they have no token means.

    A layer gets none if its token means are not ordered as its `levels` are, which would invert the scores.
    """
    if activations is None or activations.token_means is None:
        return replace(vector, token_levels={}) if vector.token_levels else vector
    means = activations.token_means[[activations.layers.index(layer) for layer in vector.layers]]
    directions = torch.stack([direction.to(means) for direction in vector.directions.values()])
    projections = dict(zip(vector.layers, (means * directions[:, None]).sum(-1).tolist(), strict=True))
    token_levels = {
        layer: Levels(*projections[layer])
        for layer, (negative, positive) in vector.levels.items()
        if (projections[layer][1] - projections[layer][0]) * (positive - negative) > 0
    }
    return replace(vector, token_levels=token_levels)


class ProjectionScorer:
    """The affine map `hidden @ weight.T + bias` from one layer's hidden states to each vector's score."""

    def __init__(self, vectors: Sequence[SteeringVector], layer: int, *, per_token: bool = False) -> None:
        levels = [get_levels(vector, layer, per_token) for vector in vectors]
        if any(negative == positive for negative, positive in levels):
            raise InputError(f"a vector's two sides have the same level at layer {layer}; call set_threshold")
        negatives, positives = torch.tensor(levels, dtype=torch.float64, device="cpu").unbind(1)
        device = vectors[0].directions[layer].device
        directions = torch.stack([vector.directions[layer].to(device) for vector in vectors]).cpu()
        self.weight = (directions / (positives - negatives)[:, None]).float()
        self.bias = (-negatives / (positives - negatives)).float()

    def __call__(self, hidden: Tensor) -> Tensor:
        """Map [..., D] to [..., vectors] in fp32."""
        self.weight, self.bias = self.weight.to(hidden.device), self.bias.to(hidden.device)
        with full_precision(hidden.device):
            return torch.nn.functional.linear(hidden.float(), self.weight, self.bias)
