"""Fit a steering vector to pairs or labelled texts, with one method."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from steer_kernels.capturing.corpus import Corpus
from steer_kernels.errors import warn_user
from steer_kernels.fitting.fit import try_fit
from steer_kernels.fitting.projections import Projections
from steer_kernels.fitting.recipes import Recipe
from steer_kernels.fitting.sides import build_degenerate_error
from steer_kernels.models.structure import get_input_device
from steer_kernels.models.types import Tokenizer
from steer_kernels.options import accepts_options
from steer_kernels.probing.options import SiteTrainOptions
from steer_kernels.probing.source import (
    ActivationSource,
    ContrastiveActivations,
    ModelOrActivations,
    build_solver_input,
    compute_projections,
    measure_token_levels,
)
from steer_kernels.storage.reading import truncate_repr
from steer_kernels.values.layers import Layers, parse_layers
from steer_kernels.values.pairs import PairSet, hash_pairs
from steer_kernels.values.vector import Levels, SteeringVector

ACCURACY_SAMPLE_SIZE = 1024  # texts per side that run again for the accuracy, if only running sums were kept
_MAX_HASHED_PAIRS = 2**16


@accepts_options(SiteTrainOptions)
def train(
    model: ModelOrActivations,
    tokenizer: Tokenizer | None = None,
    pairs: Any = None,
    method: str = SiteTrainOptions.method,
    layers: Layers = SiteTrainOptions.layers,
    **keywords: Any,
) -> SteeringVector:
    """Fit a direction at each layer, from the negative texts to the positive ones.

    With `layers="all"`, layers that hold no direction are omitted with a warning.

    Args:
        model: A causal language model. Or activations, or the path of a file of them, without `tokenizer`
            and `pairs`.
        tokenizer: The model's tokenizer.
        pairs: Anything that `load_pairs` reads, or labelled texts for caa and logistic.

    Returns:
        The vector. At strength 1, each of its k layers adds 1/k of that layer's margin.

    Raises:
        DegenerateError: A layer that `layers` names, or every layer, holds no direction.
        InputError: An option or the input is invalid.

    Example:
        ```python
        vector = sk.train(model, tokenizer, "calm.csv", method="logistic", layers="8..16")
        ```
    """
    options = SiteTrainOptions(method=method, layers=layers, **keywords)
    require_all_layers = parse_layers(options.layers) is not None
    return train_layers(
        model, tokenizer, pairs, options.layers, require_all_layers, method=method, **keywords
    )


def train_layers(
    model: ModelOrActivations,
    tokenizer: Tokenizer | None,
    pairs: Any,
    layers: Layers,
    require_all_layers: bool,
    **keywords: Any,
) -> SteeringVector:
    """Run `train`. A layer without a direction is omitted, unless `require_all_layers` makes it an error."""
    options = SiteTrainOptions(**keywords)
    source = ActivationSource(model, tokenizer, pairs, options, options.backend, options.site)
    recipe = options.select_recipe(is_labelled=bool(source.labels))
    data = source.load_activations(layers, stream=recipe.method == "caa")
    activations, backend = (
        (data.compute_means(), "torch") if isinstance(data, Corpus) else (data, options.backend)
    )
    directions, usable = try_fit(build_solver_input(activations, backend), recipe)
    usable_layers = _select_usable_layers(activations.layers, usable.tolist(), require_all_layers)
    directions.nan_to_num_(0, 0, 0)
    sample = None
    if isinstance(data, Corpus):
        sample = compute_projections(data.sample_texts(ACCURACY_SAMPLE_SIZE), directions)
        directions = directions.float().to(get_input_device(data.model))
    vector = build_vector(source, activations, recipe, directions, backend, usable_layers, sample)
    return measure_token_levels(vector, data)


def _select_usable_layers(layers: Sequence[int], usable: Sequence[bool], require_all: bool) -> list[int]:
    degenerate = [layer for layer, is_usable in zip(layers, usable, strict=True) if not is_usable]
    if degenerate and (require_all or len(layers) == 1):
        raise build_degenerate_error(f" at layer {degenerate[0]}")
    if len(degenerate) == len(layers):
        raise build_degenerate_error(" at every layer")
    if degenerate:
        warn_user(f"omitted the layers that hold no direction for these texts: {truncate_repr(degenerate)}")
    return [layer for layer in layers if layer not in degenerate]


def build_vector(
    source: ActivationSource,
    activations: ContrastiveActivations,
    recipe: Recipe,
    directions: Tensor,
    backend: str,
    layers: Sequence[int],
    sample: Projections | None = None,
) -> SteeringVector:
    """Build the vector of `layers` from `directions`, which has a row for each layer of `activations`.

    If `activations` holds only the class means, the accuracies come from `sample`.
    """
    projections = compute_projections(activations, directions, backend)
    negative, positive = projections.compute_levels()
    accuracies, _, _ = (sample or projections).compute_scores(negative, positive)
    indices = {layer: activations.layers.index(layer) for layer in layers}
    pairs = source.data[:_MAX_HASHED_PAIRS] if isinstance(source.data, PairSet) else ()
    return SteeringVector(
        directions={layer: directions[i] for layer, i in indices.items()},
        lengths={layer: abs(positive[i] - negative[i]) / len(layers) for layer, i in indices.items()},
        site=activations.site,
        model=activations.model,
        trait=activations.trait,
        method=recipe.method,
        options={"accuracy_sample": len(sample.labels)} if sample else recipe.options,
        encoding=activations.encoding,
        accuracies={layer: accuracies[i] for layer, i in indices.items()},
        margins={layer: positive[i] - negative[i] for layer, i in indices.items()},
        levels={layer: Levels(float(negative[i]), float(positive[i])) for layer, i in indices.items()},
        shares_total=True,
        training_pairs=frozenset(hash_pairs(pairs)),
    )
