"""Captured hidden states with their provenance."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import Any, Self

from torch import Tensor

from steer_kernels.errors import InputError
from steer_kernels.values.encoding import Encoding
from steer_kernels.values.layers import Layers, resolve_layers
from steer_kernels.values.model_info import ModelInfo
from steer_kernels.values.sites import Site, validate_site
from steer_kernels.values.validation import convert_to_tuple, validate_integer


class _LayerTensors:
    """The base of dataclasses whose tensors all have the layers as their first axis."""

    layers: tuple[int, ...]
    model: ModelInfo
    site: Site

    def select(self, layers: Layers) -> Self:
        """Keep a subset of the layers.

        Args:
            layers: An index, several indices, or a string such as "3,8..16".

        Returns:
            The activations at these layers. Consecutive layers are a view, not a copy.

        Raises:
            InputError: If a layer was not captured.

        Example:
            >>> activations.select("12..18")
        """
        selected = resolve_layers(layers, self.model.layer_count, self.layers)
        index = _convert_to_slice([self.layers.index(layer) for layer in selected])
        tensors = {name: value[index] for name, value in vars(self).items() if isinstance(value, Tensor)}
        return replace(self, layers=tuple(selected), **tensors)  # type: ignore[type-var]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the activations atomically, in their own dtype.

        Args:
            path: A file name that ends in .safetensors.

        Raises:
            InputError: If `path` is not writable or holds something other than activations.

        Example:
            >>> activations.save("activations.safetensors")
        """
        from steer_kernels.storage.saving import save_activations

        save_activations(self, path)

    def _validate_shape(self, rows: Tensor, unit: str, **columns: Any) -> None:
        """Require `rows` of shape [L, N, D], and N values in each of the `columns` that is not None."""
        validate_site(self.site)
        layers = list(self.layers)
        if rows.ndim != 3 or 0 in rows.shape or not len(rows) == len(layers) == len(set(layers)):
            raise InputError(f"activations of shape {list(rows.shape)} are not [L, N, D] for layers={layers}")
        means = getattr(self, "token_means", None)
        if means is not None and means.shape != (expected := (len(layers), 2, rows.shape[2])):
            raise InputError(f"token_means has the shape {list(means.shape)}, not {list(expected)}")
        head_width = getattr(self, "head_width", None)
        if head_width is not None and rows.shape[2] % validate_integer("head_width", head_width):
            raise InputError(f"head_width={head_width} does not divide the width {rows.shape[2]}")
        for name, values in columns.items():
            if values is not None and len(values) != rows.shape[1]:
                raise InputError(f"got {len(values)} {name} for {rows.shape[1]} {unit}; pass one for each")


@dataclass(frozen=True, eq=False)
class Activations(_LayerTensors):
    """The activations of contrastive pairs, as `capture` returns them.

    Attributes:
        positive: `positive[i, n]` is the positive side of pair n at the `site` of block `layers[i]`.
        negative: The same for the negative side.
        layers: The indices of the blocks.
        model: The identity of the model.
        trait: The name of the trait.
        encoding: How the texts were tokenized.
        groups: Each pair's group, if the pairs are grouped.
        token_means: [L, 2, D]: the mean over answer tokens of the negative and of the positive texts.
        site: Where in each block the states were read.
        head_width: At the site "heads", the width of one head. A row holds the heads in order.

    Example:
        >>> activations = sk.capture(model, tokenizer, pairs)
        >>> vector = sk.train(activations, method="pca")
    """

    positive: Tensor = field(repr=False)
    negative: Tensor = field(repr=False)
    layers: tuple[int, ...]
    model: ModelInfo = field(default_factory=ModelInfo)
    trait: str | None = None
    encoding: Encoding | None = None
    groups: tuple[str | None, ...] | None = field(default=None, repr=False)
    token_means: Tensor | None = field(default=None, repr=False)
    site: Site = "residual"
    head_width: int | None = None

    def __post_init__(self) -> None:
        self._validate_shape(self.positive, "pairs", groups=self.groups)
        if self.positive.shape != self.negative.shape:
            shapes = f"{list(self.positive.shape)} and {list(self.negative.shape)}"
            raise InputError(f"the positive and negative activations differ in shape: {shapes}")


@dataclass(frozen=True, eq=False)
class LabelledActivations(_LayerTensors):
    """The activations of labelled texts, as `capture` returns them.

    Attributes:
        rows: `rows[i, n]` is text n at the `site` of block `layers[i]`.
        labels: True for each positive text.
        layers: The indices of the blocks.
        model: The identity of the model.
        trait: The name of the trait.
        encoding: How the texts were tokenized.
        groups: Each text's group, if the texts are grouped.
        token_means: [L, 2, D]: the mean over answer tokens of the negative and of the positive texts.
        site: Where in each block the states were read.
        head_width: At the site "heads", the width of one head. A row holds the heads in order.

    Example:
        >>> activations = sk.capture(model, tokenizer, sk.load_labelled("cities.csv"))
        >>> activations.positive.shape
    """

    rows: Tensor = field(repr=False)
    labels: tuple[bool, ...] = field(repr=False)
    layers: tuple[int, ...]
    model: ModelInfo = field(default_factory=ModelInfo)
    trait: str | None = None
    encoding: Encoding | None = None
    groups: tuple[str | None, ...] | None = field(default=None, repr=False)
    token_means: Tensor | None = field(default=None, repr=False)
    site: Site = "residual"
    head_width: int | None = None

    def __post_init__(self) -> None:
        labels = convert_to_tuple(self.labels)
        self._validate_shape(self.rows, "texts", labels=labels, groups=self.groups)
        if not all(label in (0, 1) for label in labels) or len(set(labels)) < 2:
            raise InputError("labels must be true or false (1 or 0), and both values must occur")
        object.__setattr__(self, "labels", tuple(map(bool, labels)))

    @property
    def positive(self) -> Tensor:
        """The rows of the positive texts: a view if they are consecutive, as `capture` orders them."""
        return self.rows[:, _convert_to_slice([i for i, label in enumerate(self.labels) if label])]

    @property
    def negative(self) -> Tensor:
        """The rows of the negative texts."""
        return self.rows[:, _convert_to_slice([i for i, label in enumerate(self.labels) if not label])]


@dataclass(frozen=True, eq=False)
class PromptActivations(_LayerTensors):
    """The activations of unlabelled prompts, as `capture_prompts` returns them.

    Attributes:
        rows: `rows[i, n]` is prompt n at the `site` of block `layers[i]`.
        layers: The indices of the blocks.
        model: The identity of the model.
        encoding: How the prompts were tokenized.
        site: Where in each block the states were read.

    Example:
        >>> sk.capture_prompts(model, tokenizer, ["Hello"], layers=12).rows.shape
    """

    rows: Tensor = field(repr=False)
    layers: tuple[int, ...]
    model: ModelInfo = field(default_factory=ModelInfo)
    encoding: Encoding | None = None
    site: Site = "residual"

    def __post_init__(self) -> None:
        self._validate_shape(self.rows, "prompts")


@dataclass(frozen=True, eq=False)
class TokenActivations(_LayerTensors):
    """The activations of every token of some prompts, as `capture_tokens` returns them.

    Attributes:
        states: [L, T, D]: the tokens of all prompts, concatenated. `rows` splits it by prompt.
        tokens: `tokens[i][t]` is the text of token t of prompt i. Special tokens are included.
        token_ids: The ids of these tokens.
        layers: The indices of the blocks.
        model: The identity of the model.
        encoding: How the prompts were tokenized.
        site: Where in each block the states were read.

    Example:
        >>> activations = sk.capture_tokens(model, tokenizer, ["The sea is calm."], layers=12)
        >>> dict(zip(activations.tokens[0], activations.rows[0][0].norm(dim=-1).tolist()))
    """

    states: Tensor = field(repr=False)
    tokens: Sequence[Sequence[str]] = field(repr=False)
    token_ids: Sequence[Sequence[int]] = field(repr=False)
    layers: tuple[int, ...]
    model: ModelInfo = field(default_factory=ModelInfo)
    encoding: Encoding | None = None
    site: Site = "residual"

    def __post_init__(self) -> None:
        self._validate_shape(self.states, "states", tokens=list(chain(*self.tokens)))
        if list(map(len, self.tokens)) != list(map(len, self.token_ids)):
            raise InputError("tokens and token_ids differ in length; pass one id for each token")

    @cached_property
    def rows(self) -> tuple[Tensor, ...]:
        """`rows[i]` is [L, T_i, D]: the states of the tokens of prompt i, as a view."""
        return self.states.split(list(map(len, self.tokens)), 1)


def _convert_to_slice(indices: list[int]) -> slice | list[int]:
    """Return a slice if `indices` are consecutive, so that indexing gives a view; otherwise `indices`."""
    first, stop = indices[0], indices[-1] + 1
    return slice(first, stop) if indices == list(range(first, stop)) else indices
