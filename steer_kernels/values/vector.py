"""The steering vector: a unit direction and a length for each layer, with provenance."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral, Real
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
import torch
from torch import Tensor

from steer_kernels.errors import InputError
from steer_kernels.report.tables import Table
from steer_kernels.values.candidates import Candidate
from steer_kernels.values.encoding import Encoding
from steer_kernels.values.frozen import FrozenDict
from steer_kernels.values.layers import Layers, format_layers, get_middle_layers, parse_layers, resolve_layers
from steer_kernels.values.model_info import ModelInfo
from steer_kernels.values.sites import Site, validate_site
from steer_kernels.values.validation import validate_integer

Space = Literal["residual", "embedding", "unembedding"]

HookPoint = Any  # a layer index, or FINAL
FINAL: HookPoint = "final"
"""The hook point after the final norm: the only key of a vector outside the residual space."""

UNIT_NORM_TOLERANCE = 1e-2  # admits a unit vector that was rounded to bf16


class Levels(NamedTuple):
    """The mean projections of the negative and the positive texts on one layer's unit direction.

    A detection score is 0 at `negative` and 1 at `positive`.

    Example:
        >>> negative, positive = vector.levels[12]
    """

    negative: float
    positive: float

    def at(self, score: float) -> float:
        """Return the projection that has the detection score `score`."""
        return self.negative + score * (self.positive - self.negative)

    @property
    def threshold(self) -> float:
        """The projection midway between the two levels."""
        return self.at(0.5)


@dataclass(frozen=True, eq=False, repr=False)
class SteeringVector:
    """An immutable steering vector. Strength 1 adds `lengths[k] * directions[k]` at the `site` of block k.

    `+`, `-`, `*` and `/` act on these offsets: steering with `a + 2 * b` equals steering with both at once.
    `dataclasses.replace` creates a modified copy.

    Attributes:
        directions: The unit direction of each layer.
        lengths: The norm that strength 1 adds at each layer.
        space: "residual" (block outputs), "embedding" (after the final norm) or "unembedding".
        model: The identity of the model that the vector was made on.
        trait: The name of the trait.
        method: The name of the training method. It is a record, and affects no operation.
        options: The options of training, as JSON values. They too are only a record.
        encoding: How the training texts were tokenized. Prompts for steering are tokenized the same way.
        accuracies: The accuracy at each layer, on the texts that determined `levels`.
        margins: The training margin at each layer.
        candidates: The held-out scores from which `optimize` selected the vector.
        weight: The product of the factors applied with `*` and `/`. `lengths` already include it.
        levels: The mean projection of each side at each layer.
        token_levels: The same over all answer tokens, for per-token scores. Where absent, `levels` apply.
        threshold_encoding: How the texts of `set_threshold` were tokenized.
        shares_total: Whether the layers divide one total length, which `select` then preserves.
        removal_layers: Where `Ablate` and `Cap` act by default. Unless given, these are the middle layers
            for a vector that covers the model's depth, and all layers for any other.
        removal_only: Whether the vector may only be projected out, and never added.
        training_pairs: Digests of the training pairs, with which evaluation excludes them.
        negative_directions: What a negative strength, or negation, uses in place of `-directions[k]`. They
            need not be unit vectors. `tune` trains them, because its negated offsets cause repetition.
        any_model: Whether the check against `model` is skipped. It is not saved.
        detached: Whether an offset or a factor required a gradient, which a vector does not propagate.
        site: Where in each block the vector acts: "residual" (the block's output), "attention" or "mlp"
            (that module's output), or "heads" (the input of attention's output projection).
        thresholds: The score above which `detect` flags a text, by layer. Where absent, it is 0.5.
        threshold_window: The window of max pooling for which `thresholds` hold, or None for mean pooling.
        false_positive_rate: The rate for which `set_threshold` selected `thresholds`.

    Raises:
        InputError: If a direction is not a finite unit vector, or a length or a level is not finite.

    Example:
        >>> mixed = calm + 0.5 * formal - verbose
        >>> mixed.select("12..18").save("mixed.safetensors")
    """

    directions: Mapping[int, Tensor]
    lengths: Mapping[int, float]
    space: Space = "residual"
    model: ModelInfo = field(default_factory=ModelInfo)
    trait: str | None = None
    method: str | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    encoding: Encoding | None = None
    accuracies: Mapping[int, float] = field(default_factory=dict)
    margins: Mapping[int, float] = field(default_factory=dict)
    candidates: Sequence[Candidate] = ()
    weight: float = 1.0
    levels: Mapping[int, Levels] = field(default_factory=dict)
    token_levels: Mapping[int, Levels] = field(default_factory=dict)
    threshold_encoding: Encoding | None = None
    shares_total: bool = False
    removal_layers: tuple[int, ...] = ()
    removal_only: bool = False
    training_pairs: frozenset[str] = frozenset()
    negative_directions: Mapping[int, Tensor] = field(default_factory=dict)
    any_model: bool = False
    detached: bool = False
    site: Site = "residual"
    thresholds: Mapping[int, float] = field(default_factory=dict)
    threshold_window: int | None = None
    false_positive_rate: float | None = None

    def __post_init__(self) -> None:
        directions = _copy_tensors(self.directions)
        _validate_directions(directions, self.space)
        validate_site(self.site)
        if self.site != "residual" and self.space != "residual":
            raise InputError(f"a vector in the {self.space} space cannot have site={self.site!r}")
        if set(self.lengths) != set(directions):
            raise InputError(f"lengths are given for layers {list(self.lengths)}, not {list(directions)}")
        values: dict[str, Any] = {"directions": FrozenDict(directions), "options": FrozenDict(self.options)}
        for name in ("lengths", "accuracies", "margins", "levels", "token_levels", "thresholds"):
            by_layer, convert = getattr(self, name), _convert_levels if "levels" in name else float
            layers = values["levels"] if name == "token_levels" else directions
            values[name] = FrozenDict({k: convert(by_layer[k]) for k in layers if k in by_layer})
        if not all(map(math.isfinite, values["thresholds"].values())):
            raise InputError(f"thresholds must be finite, not {dict(values['thresholds'])}")
        if self.threshold_window is not None:
            values["threshold_window"] = validate_integer("threshold_window", self.threshold_window)
        removal_layers = tuple(layer for layer in directions if layer in self.removal_layers)
        vars(self).update(
            values,
            negative_directions=FrozenDict(_copy_negative_directions(self.negative_directions, directions)),
            candidates=Table(self.candidates),
            removal_layers=removal_layers or self._find_removal_layers(tuple(directions)),
            training_pairs=frozenset(self.training_pairs),
            detached=self.detached or _requires_gradient(*self.directions.values(), *self.lengths.values()),
        )
        for layer, length in self.lengths.items():
            if not abs(length) <= torch.finfo(torch.float32).max:
                raise InputError(f"the length of layer {layer} is {length:g}, which is not finite in fp32")

    def _find_removal_layers(self, layers: tuple[int, ...]) -> tuple[int, ...]:
        """Spare the first and last layers, whose directions also encode the input and output tokens."""
        depth = self.model.layer_count or 0
        middle = get_middle_layers(depth)
        covers_depth = depth > 3 and set(layers).issuperset(range(middle.start - 1, depth))
        return tuple(middle) if covers_depth and not self.removal_only else layers

    @classmethod
    def from_offsets(cls, offsets: Mapping[int, Tensor | np.ndarray], **fields: Any) -> "SteeringVector":
        """Create the vector that adds `offsets` at strength 1.

        Args:
            offsets: A one-dimensional tensor or array for each layer. The values are copied.
            **fields: Other attributes of the vector, such as `trait`.

        Returns:
            A vector without the layers whose offset is zero.

        Raises:
            InputError: If the offsets differ in width, are not finite, or are all zero.

        Example:
            >>> vector = sk.SteeringVector.from_offsets({12: torch.randn(768)}, trait="noise")
        """
        tensors = _copy_tensors(offsets)
        lengths = {layer: norm for layer, norm in _compute_norms(tensors).items() if norm > 0}
        if not lengths:
            raise InputError("offsets are zero at every layer; at least one must be non-zero")
        units = {k: (tensors[k].cpu().double() / norm).to(tensors[k]) for k, norm in lengths.items()}
        return cls(units, lengths, **{"detached": _requires_gradient(*offsets.values()), **fields})

    @property
    def width(self) -> int:
        """The size of each direction."""
        return len(next(iter(self.directions.values())))

    @property
    def layers(self) -> tuple[int, ...]:
        """The layer indices, in ascending order."""
        return tuple(self.directions)

    @property
    def offsets(self) -> dict[int, Tensor]:
        """The tensor that strength 1 adds at each layer."""
        return {layer: self.lengths[layer] * direction for layer, direction in self.directions.items()}

    @property
    def negative_offsets(self) -> dict[int, Tensor]:
        """The tensor that strength -1 adds at each layer."""
        return {layer: length * self.get_direction(layer, -1) for layer, length in self.lengths.items()}

    def get_direction(self, layer: HookPoint, sign: int) -> Tensor:
        """Return what strength `sign`, which is 1 or -1, adds at `layer` for each unit of its length."""
        direction = self.directions[layer]
        return direction if sign > 0 else self.negative_directions.get(layer, -direction)

    def with_negative_offsets(self, offsets: Mapping[int, Tensor]) -> "SteeringVector":
        """Set what negative strengths add. Positive strengths are unaffected.

        Args:
            offsets: The tensor that strength -1 adds, by layer. At other layers it adds `-self.offsets`.

        Returns:
            The vector with these `negative_directions`.

        Raises:
            InputError: If an offset is zero, is not finite, or differs from the vector in width.

        Example:
            >>> mood = gloomy.with_negative_offsets(cheerful.offsets)
        """
        directions = {k: offsets[k] / length for k, length in self.lengths.items() if length and k in offsets}
        return replace(self, negative_directions=directions)

    @property
    def detection_encoding(self) -> Encoding | None:
        """The encoding under which `levels` were measured, and with which texts are scored."""
        return self.threshold_encoding or self.encoding

    def select(self, layers: Layers) -> "SteeringVector":
        """Keep a subset of the layers.

        Args:
            layers: An index, several indices, or a string such as "3,8..16".

        Returns:
            The vector at these layers. With `shares_total`, keeping 6 of 30 multiplies their lengths by 5.

        Raises:
            InputError: If the vector lacks one of the layers.

        Example:
            >>> middle = vector.select("12..18")
        """
        if self.space != "residual":
            if parse_layers(layers) is not None:
                raise InputError(f"layers={layers!r}: a vector in the {self.space} space has no layers")
            return self
        kept = resolve_layers(layers, self.model.layer_count, self.layers)
        scale = len(self.layers) / len(kept) if self.shares_total else 1
        # Dropping only early layers, as GGUF does, leaves a vector that still covers the depth.
        covers_depth = all(layer in kept for layer in self.layers if layer >= self.removal_layers[0] - 1)
        return replace(
            self,
            directions={layer: self.directions[layer] for layer in kept},
            lengths={layer: self.lengths[layer] * scale for layer in kept},
            removal_layers=self.removal_layers if covers_depth else tuple(kept),
        )

    def for_any_model(self) -> "SteeringVector":
        """Skip the model identity check, to use the vector on a fine-tuned or merged model of its width.

        Returns:
            The vector with `any_model` set. Nothing else changes, and a saved file is checked as before.

        Example:
            >>> sk.generate(merged, tokenizer, prompts, vector.for_any_model())
        """
        return replace(self, any_model=True)

    def validate_addable(self) -> None:
        """Raise InputError if `removal_only` is set."""
        if self.removal_only:
            raise InputError("this vector is marked to be projected out, not added: use Ablate, or --ablate")

    def save(self, path: str | os.PathLike[str], *, model: str | None = None) -> None:
        """Write the vector atomically, without rescaling it.

        Args:
            path: The suffix selects the format: .safetensors, .gguf for llama.cpp, or .json for Ster.
            model: The model id to record in the file. Ster requires the exact id.

        Raises:
            InputError: If the format cannot represent the vector, or if `path` is not writable or holds
                something other than a vector. An existing file is then unchanged.

        Example:
            >>> vector.save("calm.gguf")
        """
        from steer_kernels.storage.saving import save_vector

        save_vector(self, path, model)

    def push_to_hub(
        self, repo_id: str, *, private: bool = True, model: str | None = None, token: str | None = None
    ) -> str:
        """Upload the vector and a model card to the Hugging Face Hub, in one commit.

        Local paths, the digests of the training pairs and the texts in `options` are omitted.

        Args:
            repo_id: "owner/name", or "owner/name@branch". The repository and branch are created if absent.
            private: Whether the repository is private. The visibility of an existing one is never changed.
            model: The model id to record, for a vector that was made on a local directory.
            token: An access token. Default: that of `hf auth login` or HF_TOKEN.

        Returns:
            The `hf://` path of the commit, which `load` reads.

        Raises:
            InputError: If the Hub rejects a request, or the repository exists with another visibility.

        Example:
            >>> path = vector.push_to_hub("owner/calm")
        """
        from steer_kernels.storage.saving import push_vector

        return push_vector(self, repo_id, private, model, token)

    def __mul__(self, factor: float) -> "SteeringVector":
        """Scale the lengths. A negative factor negates the directions, as swapping the pairs would."""
        detached = self.detached or _requires_gradient(factor)
        if isinstance(factor, Tensor) and factor.ndim == 0:
            factor = factor.item()
        if not isinstance(factor, Real):
            return NotImplemented
        scale = abs(float(factor))
        lengths = {layer: length * scale for layer, length in self.lengths.items()}
        scaled = replace(self, lengths=lengths, weight=self.weight * scale, detached=detached)
        return -scaled if factor < 0 else scaled

    __rmul__ = __mul__

    def __truediv__(self, divisor: float) -> "SteeringVector":
        if divisor == 0:
            raise InputError("a vector cannot be divided by zero")
        return self * (1 / divisor)

    def __neg__(self) -> "SteeringVector":
        if trait := self.trait:
            trait = f"-({trait})" if " " in trait else trait[1:] if trait[0] == "-" else f"-{trait}"
        norms = _compute_norms(self.negative_directions) if self.negative_directions else {}
        levels, token_levels = (  # those of a replaced direction no longer apply
            {k: Levels(-positive, -negative) for k, (negative, positive) in rows.items() if k not in norms}
            for rows in (self.levels, self.token_levels)
        )
        return replace(
            self,
            directions={k: self.get_direction(k, -1) / norms.get(k, 1) for k in self.layers},
            lengths={k: length * norms.get(k, 1) for k, length in self.lengths.items()},
            negative_directions={k: self.directions[k] / norm for k, norm in norms.items()},
            accuracies={k: accuracy for k, accuracy in self.accuracies.items() if k not in norms},
            levels=levels,
            token_levels=token_levels,
            thresholds={},
            threshold_window=None,
            false_positive_rate=None,
            trait=trait,
        )

    def __add__(self, other: "SteeringVector") -> "SteeringVector":
        """Add the offsets. The sum merges the operands' model records, and has no scores."""
        if not isinstance(other, SteeringVector):
            return NotImplemented
        self.validate_addable()
        other.validate_addable()
        for name in ("space", "site", "width"):
            if (left := getattr(self, name)) != (right := getattr(other, name)):
                raise InputError(f"vectors that differ in {name} cannot be added: {left} and {right}")
        # The records that must be checked determine the model of the sum.
        checked = [v.model for v in (self, other) if not v.any_model and v.model != ModelInfo()]
        models = checked or [self.model, other.model]
        if checked and not (models[0].matches(models[-1]) or models[-1].matches(models[0])):
            names = " and ".join(info.id or info.model_type or "unnamed" for info in models)
            raise InputError(f"vectors from different models cannot be added: {names}; see for_any_model()")
        trait = f"{self.trait} + {other.trait}".replace("+ -", "- ") if self.trait and other.trait else None
        total = self.from_offsets(
            _add_offsets(self.offsets, other.offsets),
            space=self.space,
            site=self.site,
            model=models[0].merge_with(models[-1]),
            trait=trait,
            method="sum",
            encoding=self.encoding or other.encoding,
            training_pairs=self.training_pairs | other.training_pairs,
            any_model=not checked and (self.any_model or other.any_model),
            detached=self.detached or other.detached,
        )
        if not (asymmetric_layers := {*self.negative_directions, *other.negative_directions}):
            return total
        negative_offsets = _add_offsets(self.negative_offsets, other.negative_offsets)
        return total.with_negative_offsets({layer: negative_offsets[layer] for layer in asymmetric_layers})

    def __radd__(self, other: int) -> "SteeringVector":
        return self if isinstance(other, int) and other == 0 else NotImplemented  # sum() starts at 0

    def __sub__(self, other: "SteeringVector") -> "SteeringVector":
        return self + -other if isinstance(other, SteeringVector) else NotImplemented

    def __repr__(self) -> str:
        where: dict[str, str] = (
            {"layers": format_layers(self.layers)} if self.space == "residual" else {"space": self.space}
        )
        where |= {} if self.site == "residual" else {"site": self.site}
        items = dict(trait=self.trait, method=self.method, **where, width=self.width, model=self.model.id)
        return f"SteeringVector({', '.join(f'{k}={v!r}' for k, v in items.items() if v is not None)})"


def _add_offsets(first: dict[int, Tensor], second: dict[int, Tensor]) -> dict[int, Tensor]:
    device = next(iter(first.values())).device
    return first | {layer: first.get(layer, 0) + offset.to(device) for layer, offset in second.items()}


def _copy_negative_directions(rows: Mapping[int, Tensor], directions: dict[int, Tensor]) -> dict[int, Tensor]:
    """Return validated copies of those `rows` whose layer has a direction, with its dtype and device."""
    if not (rows := {layer: rows[layer] for layer in directions if layer in rows}):
        return {}
    rows = _copy_tensors(rows)
    for layer, norm in _compute_norms(rows).items():
        if not norm or rows[layer].shape != directions[layer].shape:
            raise InputError(
                f"the negative direction of layer {layer} must be non-zero and of width "
                f"{len(directions[layer])}, got norm {norm:g} and width {len(rows[layer])}"
            )
    return {layer: row.to(directions[layer]) for layer, row in rows.items()}


def _requires_gradient(*values: object) -> bool:
    return torch.is_grad_enabled() and any(getattr(value, "requires_grad", False) for value in values)


def _convert_levels(values: Sequence[float]) -> Levels:
    levels = Levels(*map(float, values))
    if not all(map(math.isfinite, levels)):
        raise InputError(f"levels must be finite, not {tuple(levels)}")
    return levels


def _copy_tensors(by_layer: Mapping[int, Tensor | np.ndarray]) -> dict[int, Tensor]:
    """Return validated, detached copies in layer order, in fp32 or fp64."""
    if not isinstance(by_layer, Mapping) or not by_layer:
        raise InputError("a steering vector needs a mapping from layers to tensors, with at least one layer")
    tensors = {}
    for layer, row in by_layer.items():
        if not isinstance(layer, Integral) and list(by_layer) != [FINAL]:
            raise InputError(f"a layer index must be an integer, not {layer!r}")
        if isinstance(row, np.ndarray) and row.dtype.kind == "f":
            row = torch.from_numpy(row.astype(np.float64 if row.itemsize > 4 else np.float32))
        if not isinstance(row, Tensor) or row.ndim != 1 or not row.is_floating_point():
            raise InputError(f"the direction of layer {layer} must be a one-dimensional tensor of floats")
        dtype = torch.float64 if row.itemsize > 4 else torch.float32
        tensors[layer if layer == FINAL else int(layer)] = row.detach().to(dtype, copy=True)
    if len(widths := {len(tensor) for tensor in tensors.values()}) > 1:
        raise InputError(f"the directions differ in width: {sorted(widths)}")
    return {layer: tensors[layer] for layer in sorted(tensors)}


def _validate_directions(directions: dict[int, Tensor], space: Space) -> None:
    if space not in get_args(Space):
        raise InputError(f'unknown space "{space}"; expected residual, embedding, or unembedding')
    if space != "residual" and list(directions) != [FINAL]:
        raise InputError(f'a vector in the {space} space has one direction, under the key "{FINAL}"')
    if space == "residual" and (FINAL in directions or min(directions) < 0):
        raise InputError(f"layer indices start at 0, so there is no layer {min(directions)}")
    for layer, norm in _compute_norms(directions).items():
        if abs(norm - 1) > UNIT_NORM_TOLERANCE:
            raise InputError(
                f"the direction of layer {layer} has norm {norm:.3g}, not 1; "
                "SteeringVector.from_offsets accepts vectors of any length"
            )


def _compute_norms(tensors: Mapping[int, Tensor]) -> dict[int, float]:
    """Return each layer's finite norm, with a single copy from the device."""
    device = next(iter(tensors.values())).device
    rows = torch.stack([tensor.to(device) for tensor in tensors.values()]).cpu()
    norms = torch.linalg.vector_norm(rows, dim=1, dtype=torch.float64).tolist()
    for layer, norm in zip(tensors, norms, strict=True):
        if not math.isfinite(norm):
            raise InputError(f"the direction of layer {layer} is not finite")
    return dict(zip(tensors, norms, strict=True))
