"""Least-squares coefficients a such that a·x predicts a target, such as 1, from a matrix's inputs x.

The solver is preconditioned conjugate gradients with early stopping, which needs no Gram matrix. On
SmolLM2-135M, 5 to 10 steps generalised as well as the best ridge penalty.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from steer_kernels.baking.matrices import MatrixInputs

_FOLD_COUNT = 5
_MAX_STEPS, _MAX_STALE_STEPS = 100, 4


def predict_outputs(inputs: Sequence[MatrixInputs], coefficients: Tensor, token_count: int) -> Tensor:
    """Return the predictions [T, R] of `coefficients` [E, R, I], summed over each token's experts."""
    outputs = coefficients.new_zeros(token_count, coefficients.shape[1])
    for expert, expert_coefficients in zip(inputs, coefficients, strict=True):
        outputs.index_add_(0, expert.token_indices, expert.rows @ expert_coefficients.T)
    return outputs


def fit_coefficients(inputs: Sequence[MatrixInputs], targets: Tensor, text_indices: Tensor) -> Tensor:
    """Return coefficients [E, I] for `targets` [T]. `text_indices` [T] is each token's text; -1 is padding.

    All folds are solved in one batch. Their held-out predictions select the step count and the scale.
    """
    is_token = text_indices >= 0
    held_out = (text_indices % _FOLD_COUNT)[:, None] == torch.arange(_FOLD_COUNT, device=targets.device)
    training, targets = is_token[:, None] & ~held_out, targets * is_token
    # Without the median term, rarely active inputs would be amplified and fitted to noise.
    energy = torch.stack([torch.linalg.vector_norm(expert.rows, dim=0).square() for expert in inputs])
    preconditioner = (energy + energy.median() + 1e-12 * energy.max()).reciprocal()[:, None]
    predictions = targets.new_zeros(len(targets), _FOLD_COUNT)
    coefficients = direction = energy.new_zeros(len(inputs), _FOLD_COUNT, energy.shape[1])
    best, best_similarity, stale_steps = coefficients[:, 0], 0.0, 0
    squared_norm = targets.new_ones(_FOLD_COUNT)
    for _ in range(_MAX_STEPS):
        errors = (targets[:, None] - predictions) * training
        residual = torch.stack([errors[expert.token_indices].T @ expert.rows for expert in inputs])
        previous_norm, squared_norm = squared_norm, (residual * (residual * preconditioner)).sum((0, 2))
        momentum = (squared_norm / previous_norm).nan_to_num(0, 0, 0)
        direction = residual * preconditioner + momentum[:, None] * direction
        change = predict_outputs(inputs, direction, len(targets))
        step = (squared_norm / (change * training).square().sum(0)).nan_to_num(0, 0, 0)
        coefficients, predictions = coefficients + step[:, None] * direction, predictions + step * change
        validation = predictions[held_out] * is_token
        if (similarity := torch.cosine_similarity(validation, targets, 0).item()) > best_similarity:
            # Rescale to remove the shrinkage of least squares: bias accumulates over layers, noise does not.
            best = coefficients.mean(1) * (targets @ targets) / (validation @ targets)
            best_similarity, stale_steps = similarity, 0
        elif (stale_steps := stale_steps + 1) == _MAX_STALE_STEPS:
            break
    return best
