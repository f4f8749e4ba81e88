"""Select the layer and method that separate held-out pairs best."""

from dataclasses import dataclass, field, replace
from typing import Any

from steer_kernels.fitting.fit import fit_sides
from steer_kernels.fitting.labelled import LabelledRows
from steer_kernels.fitting.labelled_sweep import sweep_labelled
from steer_kernels.fitting.selection import Selection
from steer_kernels.fitting.sweep import sweep_sides
from steer_kernels.models.types import Tokenizer
from steer_kernels.options import accepts_options
from steer_kernels.probing.options import OptimizeOptions
from steer_kernels.probing.source import (
    ActivationSource,
    ModelOrActivations,
    build_solver_input,
    measure_token_levels,
)
from steer_kernels.probing.train import build_vector
from steer_kernels.values.layers import Layers
from steer_kernels.values.vector import SteeringVector


@dataclass(frozen=True, eq=False)
class OptimizeResult(Selection):
    """The result of `optimize`.

    Attributes:
        vector: The best candidate, refitted on all pairs or texts.
        best: Its row of held-out scores.
        ties: The number of other candidates with the same accuracy.
        p_value: The result of the permutation test, or None.
        held_out: The number of pairs or texts that were scored.
    """

    vector: SteeringVector = field(repr=False)


@accepts_options(OptimizeOptions)
def optimize(
    model: ModelOrActivations,
    tokenizer: Tokenizer | None = None,
    pairs: Any = None,
    layers: Layers = OptimizeOptions.layers,
    **keywords: Any,
) -> OptimizeResult:
    """Score every layer and method on held-out pairs, and refit the best one on all pairs.

    It finds the direction that best detects a trait. To steer, use `tune` or `calibrate`.

    Args:
        model: A causal language model. Or activations, or the path of a file of them, without `tokenizer`
            and `pairs`.
        tokenizer: The model's tokenizer.
        pairs: Anything that `load_pairs` reads, or labelled texts. For labelled texts every split is
            stratified, and pca is omitted. Their own groups are the default of `groups`.

    Returns:
        The refitted vector, and the held-out scores of every candidate.

    Raises:
        DegenerateError: No candidate has a direction.
        InputError: An option is invalid, or there are too few pairs for the split.

    Example:
        ```python
        result = sk.optimize(model, tokenizer, "statements.csv", folds=5)
        result.vector.save("truth.safetensors")
        ```
    """
    options = OptimizeOptions(layers=layers, **keywords)
    source = ActivationSource(model, tokenizer, pairs, options, options.backend, options.site)
    recipes = options.select_recipes(is_labelled=bool(source.labels))
    splits = options.build_split_plan(source.data.groups)
    splits.validate_counts(source.count, source.labels)
    activations = source.load_activations(options.layers)
    data = build_solver_input(activations, options.backend)
    selection: Any = (
        sweep_labelled(data, recipes, splits)
        if isinstance(data, LabelledRows)
        else sweep_sides(data, recipes, splits)
    )
    best_layer = activations.select(selection.best.layer)
    recipe = next(recipe for recipe in recipes if recipe.method == selection.best.method)
    if isinstance(data, LabelledRows):
        directions = fit_sides(build_solver_input(best_layer, options.backend), recipe)
    else:
        directions = selection.direction[None]
    vector = build_vector(source, best_layer, recipe, directions, options.backend, best_layer.layers)
    vector = measure_token_levels(replace(vector, candidates=selection.candidates), activations)
    return OptimizeResult.from_selection(selection, vector=vector)
