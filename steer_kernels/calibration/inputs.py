"""The vectors that `calibrate` tries, and the pairs and prompts that may evaluate them."""

from dataclasses import dataclass

from steer_kernels.calibration.layer_selection import LayerSelection, split_vector
from steer_kernels.calibration.options import CalibrationOptions
from steer_kernels.datasets.examples import load_bundled_prompts
from steer_kernels.evaluation.assess import validate_single_vector
from steer_kernels.evaluation.holdout import (
    find_unseen_pairs,
    select_judged_prompts,
    select_pairs,
    split_prompts,
)
from steer_kernels.evaluation.refit import refit_vector
from steer_kernels.models.structure import get_blocks
from steer_kernels.models.types import Model, Tokenizer
from steer_kernels.probing.train import train_layers
from steer_kernels.values.layers import get_middle_layers
from steer_kernels.values.pairs import PairSet, Text
from steer_kernels.values.vector import SteeringVector


@dataclass
class CalibrationInputs:
    """`training` and `scored` are indices of pairs.

    If `vectors` were trained on the scored pairs, the `refitted` ones are scored in their place. Where
    that is impossible, `is_held_out` is False.
    """

    vectors: dict[LayerSelection, SteeringVector]
    training: list[int]
    scored: list[int]
    prompts: list[Text]
    refitted: dict[LayerSelection, SteeringVector] | None = None
    is_held_out: bool = True


def train_candidates(
    model: Model, tokenizer: Tokenizer, pairs: PairSet, options: CalibrationOptions
) -> CalibrationInputs:
    """Train vectors on the pairs that are not held out, and that answer no judged prompt."""
    keywords = options.get_training_keywords(has_vector=False)
    (training, scored), prompts = options.split_pairs(pairs, has_vector=False), _get_prompts(options)
    if prompts:
        prompts, _, kept = split_prompts(prompts, select_pairs(pairs, training))
        training = [training[index] for index in kept]
    depth, explicit = len(get_blocks(model)), options.layers is not None
    layers = get_middle_layers(depth) if options.layers is None else options.layers
    inputs, subset = CalibrationInputs({}, training, scored, prompts), select_pairs(pairs, training)
    for token in [options.token] if options.token else ["last", "mean"]:
        vector = train_layers(model, tokenizer, subset, layers, explicit, **keywords | {"token": token})
        inputs.vectors |= split_vector(vector, depth, explicit)
    return inputs


def split_given_vector(
    model: Model, tokenizer: Tokenizer, pairs: PairSet, vector: SteeringVector, options: CalibrationOptions
) -> CalibrationInputs:
    """Split `vector` by layers, and select pairs and prompts that it was not trained on."""
    options.get_training_keywords(has_vector=True)
    validate_single_vector(model, vector)
    (training, scored), prompts = options.split_pairs(pairs, has_vector=True), _get_prompts(options)
    prompts = prompts and select_judged_prompts(prompts, pairs, vector.training_pairs)
    vector, depth = (
        vector if options.layers is None else vector.select(options.layers),
        len(get_blocks(model)),
    )
    inputs = CalibrationInputs(split_vector(vector, depth, explicit=True), training, scored, prompts)
    if unseen := find_unseen_pairs(pairs, vector.training_pairs):
        inputs.scored = sorted(set(scored) & set(unseen)) or options.sample_scored_pairs(unseen)
    elif not callable(options.objective):  # a function must see the vector that is returned
        split = {"holdout": options.holdout, "shuffle": options.shuffle, "seed": options.seed}
        if options.holdout != 1 and (refit := refit_vector(model, tokenizer, pairs, vector, **split)):
            inputs.refitted = split_vector(refit[0], depth, explicit=True)
            inputs.scored = options.sample_scored_pairs(refit[1])
        else:
            inputs.is_held_out = False
    return inputs


def _get_prompts(options: CalibrationOptions) -> list[Text]:
    """The default is twice `tune`'s number: these vectors are close to repetition, so noise matters more."""
    bundled: list[Text] = [*load_bundled_prompts("judging"), *load_bundled_prompts("calibration")]
    return (options.prompts or bundled) if options.max_new_tokens else []
