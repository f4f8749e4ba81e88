"""Held-out scores for a vector that was fitted to all the given pairs."""

from dataclasses import fields, replace
from functools import partial
from typing import Any

from steer_kernels.errors import DegenerateError, InputError
from steer_kernels.evaluation.holdout import select_pairs, split_pair_indices
from steer_kernels.fitting.recipes import METHODS, Recipe
from steer_kernels.models.types import Model, Tokenizer
from steer_kernels.probing.train import train
from steer_kernels.values.pairs import PairSet, hash_pairs
from steer_kernels.values.vector import SteeringVector

_MIN_REPRODUCTION_COSINE = 0.99


def refit_vector(
    model: Model, tokenizer: Tokenizer, pairs: PairSet, vector: SteeringVector, **split: Any
) -> tuple[SteeringVector, list[int]] | None:
    """Return `vector` with the directions that its recipe yields on a split, and the held-out indices.

    Return None unless the recipe, run on all `pairs`, reproduces the vector's directions up to sign. It
    does not for a tuned vector, a sum or a projection. `split` goes to `split_pair_indices`.
    """
    encoding = vector.encoding
    if not (encoding and vector.method in METHODS):
        return None
    if vector.training_pairs != set(hash_pairs(pairs)):
        return None
    keywords = {f.name: vector.options[f.name] for f in fields(Recipe) if f.name in vector.options}
    keywords |= {"chat": encoding.chat, "token": encoding.token, "method": vector.method}
    keywords |= {"template_options": encoding.template_options or None, "layers": vector.layers}
    keywords["site"] = vector.site
    fit_pairs = partial(train, model, tokenizer, **keywords)
    try:
        training, held_out = split_pair_indices(pairs, **split)
        full, partial_fit = fit_pairs(pairs=pairs), fit_pairs(pairs=select_pairs(pairs, training))
    except (InputError, DegenerateError):  # too few pairs to hold some out, or to fit
        return None
    cosines = {
        k: unit.cpu().double() @ full.directions[k].cpu().double() for k, unit in vector.directions.items()
    }
    if min(map(abs, cosines.values())) < _MIN_REPRODUCTION_COSINE:
        return None
    directions = {k: unit * cosines[k].sign().item() for k, unit in partial_fit.directions.items()}
    return replace(vector, directions=directions), held_out
