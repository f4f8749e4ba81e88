"""Edits of hidden states: the public descriptions, and the planning of their arithmetic."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor

from steer_kernels.errors import InputError
from steer_kernels.models.layers import resolve_model_layers
from steer_kernels.models.types import Model
from steer_kernels.steering.changes import Change, Changes, NormPreservingShift, Removal, Replacement, Shift
from steer_kernels.steering.points import make_point, split_point
from steer_kernels.values.layers import Layers, parse_layers, resolve_layers
from steer_kernels.values.sites import Site, validate_site
from steer_kernels.values.validation import is_finite_number, validate_strengths
from steer_kernels.values.vector import HookPoint, Levels, SteeringVector

type Strength = float | Sequence[float] | Tensor


@dataclass(frozen=True, eq=False)
class Edit:
    """The base class of `Add`, `Ablate`, `Cap` and `Transform`.

    Args:
        vector: One vector, or several that act at once.
        strength: A number, or one per batch row. A tensor that requires a gradient receives it.

    Raises:
        InputError: If `strength` is not finite, or a vector is in the unembedding space.

    Example:
        ```python
        edits: list[sk.Edit] = [sk.Ablate(formal), sk.Add(poetic, strength=2)]
        ```
    """

    vector: SteeringVector | Sequence[SteeringVector]
    strength: Strength = 1.0

    def __post_init__(self) -> None:
        validate_strengths(self.strength)
        if not self.vectors:
            raise InputError("no steering vector was given; pass a SteeringVector or a non-empty list")
        for vector in self.vectors:
            if not isinstance(vector, SteeringVector):
                raise InputError(
                    f"expected a SteeringVector, got {type(vector).__name__}; load a file with "
                    "steer_kernels.load, or wrap tensors with SteeringVector.from_offsets"
                )
            if vector.space == "unembedding":
                raise InputError(
                    'a vector with space="unembedding" cannot be applied to hidden states; '
                    "convert it with CausalGeometry.to_steering"
                )

    @property
    def vectors(self) -> Sequence[SteeringVector]:
        """`vector` as a sequence."""
        return self.vector if isinstance(self.vector, Sequence) else [self.vector]

    @property
    def hook_points(self) -> list[HookPoint]:
        """Where the edit acts: a layer for a block's output, and the pair (layer, site) for another site."""
        points = (make_point(k, vector.site) for vector in self.vectors for k in self.get_layers(vector))
        return list(dict.fromkeys(points))

    def __call__(self, hidden: Tensor, layer: HookPoint | None = None) -> Tensor:
        """Apply the edit to hidden states, at every token.

        Args:
            hidden: Hidden states of shape [..., D].
            layer: The layer that they come from. An edit of one layer does not need it.

        Returns:
            The edited hidden states, with the shape and dtype of `hidden`.

        Raises:
            InputError: If the edit does not act at `layer`.

        Example:
            ```python
            ablated = sk.Ablate(vector)(hidden, layer=12)
            ```
        """
        changes = plan_changes([self])
        points = [point for point in changes if layer in (None, point, split_point(point)[0])]
        if len(points) != 1 and layer not in changes:
            raise InputError(f"layer must be one of the edit's, {list(changes)}, got {layer}")
        rows = hidden.reshape(len(hidden) if hidden.ndim > 1 else 1, -1, hidden.shape[-1])
        (change,) = changes[layer if layer in changes else points[0]]
        return (rows + change(rows)).to(hidden.dtype).view_as(hidden)

    def get_layers(self, vector: SteeringVector) -> Sequence[HookPoint]:
        """Return the layers at which `vector`, one of the edit's vectors, acts."""
        return vector.layers

    def _select_vectors(self, layer: HookPoint, site: Site) -> list[SteeringVector]:
        return [vector for vector in self.vectors if vector.site == site and layer in self.get_layers(vector)]

    def _bind_layers(self, model: Model) -> Self:
        """Return the edit with its layers resolved for `model`."""
        return self

    def _build_change(self, layer: HookPoint, site: Site, strengths: Tensor) -> Change:
        """Return the arithmetic at `site` of `layer`, for fp64 strengths of shape [B or 1, 1, 1]."""
        raise InputError(f"{type(self).__name__} is not a concrete edit; use Add, Ablate, Cap or Transform")


@dataclass(frozen=True, eq=False)
class Add(Edit):
    """Add a vector to the hidden states.

    Args:
        vector: One vector, or several, which are summed.
        strength: Multiplies the vector's lengths. A number, or one per batch row.
        absolute: Add `strength` times the unit direction at each layer, scaled by the vector's weight.
        preserve_norm: Rescale each token's sum to the norm that the token had before the addition.

    Raises:
        InputError: If a vector is marked for removal only.

    Example:
        ```python
        with sk.steer(model, sk.Add(vector, strength=2)):
            model.generate(**inputs)
        ```
    """

    absolute: bool = False
    preserve_norm: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.preserve_norm, bool):
            raise InputError(f"preserve_norm must be True or False, got {self.preserve_norm!r}")
        for vector in self.vectors:
            vector.validate_addable()

    def _build_change(self, layer: HookPoint, site: Site, strengths: Tensor) -> Change:
        def sum_offsets(sign: int) -> Tensor:
            """Return what strength `sign` adds, divided by `sign`."""
            first, *others = (
                (vector.weight if self.absolute else vector.lengths[layer])
                * vector.get_direction(layer, sign).cpu().double()
                for vector in self._select_vectors(layer, site)
            )
            return sign * sum(others, first)

        unit_offsets = sum_offsets(1)
        if any(vector.negative_directions for vector in self.vectors):
            unit_offsets = torch.where(strengths < 0, sum_offsets(-1), unit_offsets)
        offsets = (strengths * unit_offsets).float()
        if not offsets.isfinite().all():
            raise InputError(f"strength {strengths.abs().max():g} is too large for fp32; use a smaller one")
        return NormPreservingShift(offsets) if self.preserve_norm else Shift(offsets)


@dataclass(frozen=True, eq=False)
class _RemovalEdit(Edit):
    layers: Layers | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        parts = None if self.layers is None else parse_layers(self.layers)
        if parts and all(vector.space != "residual" for vector in self.vectors):
            raise InputError(f"layers={self.layers!r} needs a vector in the residual space; omit layers")
        if parts and not isinstance(self.layers, str):
            object.__setattr__(self, "layers", parts)  # an iterator can be read only once

    def get_layers(self, vector: SteeringVector) -> Sequence[HookPoint]:
        layers: Sequence[HookPoint] = vector.removal_layers
        if self.layers is not None and vector.space == "residual":
            named = self.layers if isinstance(self.layers, list) else []
            last_layer = max((vector.model.layer_count or 0) - 1, *vector.layers, *named)
            layers = resolve_layers(self.layers, last_layer + 1)
        return [layer for layer in layers if vector.lengths[_find_nearest_layer(vector, layer)]]

    def _bind_layers(self, model: Model) -> Self:
        if self.layers is None:
            return self
        by_site = (resolve_model_layers(model, self.layers, site) for site in {v.site for v in self.vectors})
        return replace(self, layers=sorted(set().union(*by_site)))


class Ablate(_RemovalEdit):
    """Project a vector's direction out of the hidden states. The first token of each text is not edited.

    Args:
        vector: One vector, or several, whose whole span is removed.
        strength: The fraction to remove. A number, or one per batch row.
        layers: The layers to edit, such as "all" or "8..16". Where the vector has no direction, that of its
            nearest layer is removed. Default: the middle layers for a vector of every depth, else its own.

    Raises:
        InputError: If `layers` is malformed.

    Example:
        ```python
        with sk.steer(model, sk.Ablate(refusal, layers="all")):
            model.generate(**inputs)
        ```
    """

    def _build_change(self, layer: HookPoint, site: Site, strengths: Tensor) -> Change:
        directions = torch.stack([_get_direction(v, layer) for v in self._select_vectors(layer, site)])
        return Removal(compute_orthonormal_basis(directions), strengths)


@dataclass(frozen=True, eq=False)
class Cap(_RemovalEdit):
    """Lower the score along a vector to `level` wherever it is higher. The first token is not edited.

    Args:
        vector: One vector.
        level: A score on the scale of `detect`, where 0 is a typical negative text and 1 a typical positive
            one. Default: 0.5. For a vector without class means it is a raw projection, and is required.
        strength: The fraction of the excess to remove. A number, or one per batch row.
        layers: As for `Ablate`. A score is defined only at the layers where the vector has class means.

    Raises:
        InputError: If several vectors are given, or `level` is missing or not finite.

    Example:
        ```python
        with sk.steer(model, sk.Cap(gloomy, level=0.5)):
            model.generate(**inputs)
        ```
    """

    level: float | None = None
    strength: Strength = field(default=1.0, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.vectors) > 1:
            raise InputError(f"Cap takes one vector, got {len(self.vectors)}; use a Cap for each")
        if self.level is None and not self.vectors[0].levels:
            raise InputError(
                "Cap needs `level`, because the vector has no class means; call set_threshold first"
            )
        if self.level is not None and not is_finite_number(self.level):
            raise InputError(f"level must be a finite number, got {self.level!r}")

    def get_layers(self, vector: SteeringVector) -> Sequence[HookPoint]:
        layers = super().get_layers(vector)
        return (self.layers is None and [layer for layer in layers if layer in vector.levels]) or layers

    def _build_change(self, layer: HookPoint, site: Site, strengths: Tensor) -> Change:
        (vector,) = self.vectors
        if vector.levels and layer not in vector.levels:
            raise InputError(
                f"Cap has no score at layer {layer}, because the vector has class means only at layers "
                f"{list(vector.levels)}; pass those as layers="
            )
        negative, positive = vector.levels.get(layer, Levels(0, 1))
        ceiling = negative + (0.5 if self.level is None else self.level) * (positive - negative)
        sign = -1 if positive < negative else 1  # the score then rises as the projection falls
        return Removal(sign * _get_direction(vector, layer)[None], strengths, sign * ceiling)


@dataclass(frozen=True, eq=False)
class Transform(Edit):
    """Replace the hidden states with the result of a torch function. Gradients pass through it.

    Args:
        function: Called as `function(hidden, layer)` with a copy of the hidden states [B, T, D] in fp32 (or
            fp64), and returns the new ones. It should treat each token on its own, because a pass can
            hold padding, several texts in a row, or only the newest token.
        layers: The layers to edit, such as 12, "8..16" or "all".
        site: Where in each block: "residual", "attention", "mlp" or "heads".
        strength: The fraction of the function's change to apply. A number, or one per batch row.

    Raises:
        InputError: If `function` is not callable, or `layers` or `site` is invalid. During a forward pass,
            if the function's result has another shape than its argument.

    Example:
        ```python
        with sk.steer(model, sk.Transform(lambda hidden, layer: hidden.clamp(-50, 50), layers=12)):
            model.generate(**inputs)
        ```
    """

    vector: Sequence[SteeringVector] = field(default=(), init=False, repr=False)
    function: Callable[[Tensor, int], Tensor]
    layers: Layers
    site: Site = "residual"
    strength: Strength = field(default=1.0, kw_only=True)

    def __post_init__(self) -> None:
        validate_strengths(self.strength)
        validate_site(self.site)
        if not callable(self.function):
            raise InputError(f"function must be callable, got {type(self.function).__name__}")
        parts = parse_layers(self.layers)
        if not isinstance(self.layers, str):
            object.__setattr__(self, "layers", parts)  # an iterator can be read only once

    @property
    def hook_points(self) -> list[HookPoint]:
        """As for any edit. Without a model, `layers` must be non-negative integers."""
        if not isinstance(self.layers, list) or min(self.layers) < 0:
            raise InputError(f"layers={self.layers!r} is resolved only by a model; pass a list of indices")
        return [make_point(layer, self.site) for layer in sorted(set(self.layers))]

    def _bind_layers(self, model: Model) -> Self:
        return replace(self, layers=resolve_model_layers(model, self.layers, self.site))

    def _build_change(self, layer: HookPoint, site: Site, strengths: Tensor) -> Change:
        return Replacement(self.function, layer, strengths)


def _find_nearest_layer(vector: SteeringVector, layer: HookPoint) -> HookPoint:
    return layer if layer in vector.directions else min(vector.layers, key=lambda own: abs(own - layer))


def _get_direction(vector: SteeringVector, layer: HookPoint) -> Tensor:
    return vector.directions[_find_nearest_layer(vector, layer)].cpu().double()


def compute_orthonormal_basis(directions: Tensor) -> Tensor:
    """Return orthonormal axes [K, D] that span the rows of `directions`. A repeated direction counts once."""
    _, singular_values, axes = torch.linalg.svd(directions, full_matrices=False)
    return axes[singular_values > 1e-5 * singular_values[0]]


def count_strength_rows(edits: Sequence[Edit], strength: Strength = 1.0) -> int:
    """Return the batch size that the strengths are given for. 1 broadcasts to any batch."""
    counts = {len(validate_strengths(value)) for value in (strength, *(edit.strength for edit in edits))}
    if len(counts - {1}) > 1:
        raise InputError(
            f"strengths are given for batches of different sizes, {sorted(counts - {1})}; "
            "pass one strength, or one per row"
        )
    return max(counts)


def plan_changes(edits: Iterable[Edit], strength: Strength = 1.0) -> Changes:
    """Return the changes at each hook point, in order, with each edit's strength multiplied by `strength`."""
    changes: dict[HookPoint, list[Change]] = defaultdict(list)
    for edit in edits:
        strengths = _convert_strength(edit.strength) * _convert_strength(strength)
        for point in edit.hook_points:
            change, planned = edit._build_change(*split_point(point), strengths), changes[point]
            if isinstance(change, Shift) and planned and isinstance(previous := planned[-1], Shift):
                planned[-1] = Shift(previous.source + change.source)
            else:
                planned.append(change)
    return dict(changes)


def _convert_strength(strength: Strength) -> Tensor:
    """Return fp64 strengths [B or 1, 1, 1] on the CPU. A tensor stays in its autograd graph."""
    values = strength if isinstance(strength, Tensor) else validate_strengths(strength)
    return torch.as_tensor(values, dtype=torch.float64, device="cpu").reshape(-1, 1, 1)
