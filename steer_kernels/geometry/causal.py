"""The causal inner product of Park, Choe and Veitch (2024), arXiv:2311.03658."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Self, cast
from weakref import WeakValueDictionary

from torch import Tensor

from steer_kernels.errors import InputError
from steer_kernels.geometry import operands as ops
from steer_kernels.geometry.checksums import Checksums
from steer_kernels.geometry.concepts import Concept, Vocabulary
from steer_kernels.geometry.covariance import Spectrum
from steer_kernels.geometry.metric import Metric, compute_dot
from steer_kernels.geometry.operands import Direction, Operand
from steer_kernels.models import head, identity
from steer_kernels.models.structure import get_output_head
from steer_kernels.models.types import Model, Tokenizer
from steer_kernels.values.vector import FINAL, ModelInfo, Space, SteeringVector

# The references are weak, because Σ and its roots take 1.6 GB at width 8,192.
_SPECTRUM_CACHE: WeakValueDictionary[Hashable, Spectrum] = WeakValueDictionary()


@dataclass(frozen=True, eq=False, repr=False)
class CausalGeometry:
    """Angles and projections under Σ, the covariance of a model's unembedding rows.

    Create one with `from_model` or `from_unembedding`. A *direction* is a `[..., D]` tensor, which broadcasts
    and needs `space=`, or a vector or concept, which stores its space. A vector stands for its offsets at
    strength 1: `[D]` for one layer, else `[L, D]`. Results are fp32, or fp64 for fp64 input.

    Example:
        ```python
        geometry = sk.CausalGeometry.from_model(model, tokenizer)
        print(geometry.cosine(calm, formal))
        ```
    """

    _spectrum: Spectrum
    _vocabulary: Vocabulary | None = None
    _path: head.PathToHead | None = None
    model: ModelInfo = field(default_factory=ModelInfo)
    _logit_scale: float = 1.0

    @classmethod
    def from_model(cls, model: Model, tokenizer: Tokenizer) -> Self:
        """Compute the geometry of a causal language model. Geometries of equal weights share one Σ.

        Args:
            model: The model. Under tensor parallelism, every rank must make this call.
            tokenizer: Its tokenizer. Unembedding rows past `len(tokenizer)` are padding, and are excluded.

        Returns:
            The geometry, on the device of the output head.

        Raises:
            InputError: The model has no linear output head, or its weights are non-finite or not loaded.

        Example:
            ```python
            geometry = sk.CausalGeometry.from_model(model, tokenizer)
            ```
        """
        rows = _remove_padding_rows(head.get_unembedding(model), tokenizer)
        checksums = Checksums.from_rows(rows)
        key = rows.dtype, rows.device, checksums.to_bytes()
        spectrum = _SPECTRUM_CACHE[key] = _SPECTRUM_CACHE.get(key) or Spectrum.from_rows(rows)
        # An offloaded or sharded head was materialized for this call, and must not stay on the accelerator.
        is_copy = any(p.is_meta or hasattr(p, "full_tensor") for p in get_output_head(model).parameters())
        vocabulary = Vocabulary(tokenizer, rows.cpu() if is_copy else rows, checksums.by_row)
        if path := head.measure_path_to_head(model):
            path = path.to(spectrum.covariance.device)
        logit_scale = head.measure_logit_scale(model)
        return cls(spectrum, vocabulary, path, identity.identify_model(model), logit_scale)

    @classmethod
    def from_unembedding(cls, weight: Tensor, tokenizer: Tokenizer | None = None) -> Self:
        """Compute the geometry of a matrix. It has no final norm, and so no `"residual"` space.

        Args:
            weight: The unembedding, `[V, D]`. No gradient flows to it.
            tokenizer: Excludes the rows past `len(tokenizer)`, and is required by `concept`.

        Returns:
            The geometry, on the device of `weight`.

        Raises:
            InputError: `weight` is not a non-empty, finite, floating-point matrix.

        Example:
            ```python
            geometry = sk.CausalGeometry.from_unembedding(model.lm_head.weight, tokenizer)
            ```
        """
        if not (isinstance(weight, Tensor) and weight.ndim == 2 and weight.is_floating_point()):
            raise InputError(f"weight must be a floating-point tensor of shape [V, D], got {weight!r:.60}")
        if weight.numel() == 0 or weight.is_meta:
            raise InputError("weight has no values; for an offloaded head, use from_model")
        if tokenizer is None:
            return cls(Spectrum.from_rows(weight.detach()))
        rows = _remove_padding_rows(weight.detach(), tokenizer)
        return cls(Spectrum.from_rows(rows), Vocabulary(tokenizer, rows, Checksums.from_rows(rows).by_row))

    @property
    def covariance(self) -> Tensor:
        """Σ, `[D, D]` in fp64."""
        return self._spectrum.covariance

    @property
    def inverse_sqrt(self) -> Tensor:
        """Σ^-1/2, `[D, D]` in fp64. It is zero outside the support of Σ."""
        return self._spectrum.inverse_sqrt

    @property
    def sqrt(self) -> Tensor:
        """Σ^1/2, `[D, D]` in fp64."""
        return self._spectrum.sqrt

    @property
    def rank(self) -> int:
        """The dimension of the support of Σ. A direction outside the support has norm zero."""
        return self._spectrum.rank

    def __repr__(self) -> str:
        width, device = len(self.covariance), self.covariance.device
        return f"CausalGeometry(width={width}, rank={self.rank}, device={device})"

    def whiten(self, u: Direction, *, space: Space | None = None) -> Tensor:
        """Map a direction to coordinates in which the causal product is the dot product.

        Args:
            u: The direction.
            space: The space of a tensor. `"unembedding"` also overrides the space of a vector.

        Returns:
            The whitened direction, `[..., D]`.

        Raises:
            InputError: `u` is non-finite, or has the wrong width, space or model.

        Example:
            ```python
            whitened = geometry.whiten(hidden_states, space="residual")
            ```
        """
        metric, operands, (x,) = self._prepare_operands([u], space)
        return ops.cast_result(metric.whiten(x), operands)

    def inner(self, u: Direction, v: Direction, *, space: Space | None = None) -> Tensor:
        """Compute the causal inner product.

        Args:
            u: The first direction.
            v: The second direction. Tensors broadcast, and vectors are compared at their shared layers.
            space: The space of a tensor. `"unembedding"` also overrides the space of a vector.

        Returns:
            The products, `[...]`.

        Raises:
            InputError: A direction is non-finite, or has the wrong width, space or model.

        Example:
            ```python
            geometry.inner(u, v, space="embedding")
            ```
        """
        metric, operands, tensors = self._prepare_operands([u, v], space)
        return ops.cast_result(compute_dot(*map(metric.whiten, tensors)), operands)

    def cosine(self, u: Direction, v: Direction, *, space: Space | None = None) -> Tensor:
        """Compute the cosine under the causal inner product.

        Args:
            u: The first direction.
            v: The second direction. Tensors broadcast, and vectors are compared at their shared layers.
            space: The space of a tensor. `"unembedding"` also overrides the space of a vector.

        Returns:
            The cosines, `[...]`.

        Raises:
            InputError: A direction is zero or non-finite, or has the wrong width, space or model.

        Example:
            ```python
            geometry.cosine(calm, formal)  # one value per shared layer
            ```
        """
        metric, operands, tensors = self._prepare_operands([u, v], space)
        return ops.cast_result(compute_dot(*map(metric.whiten_to_unit_norm, tensors)).clamp(-1, 1), operands)

    def similarity(self, rows: Tensor | Sequence[Direction], *, space: Space | None = None) -> Tensor:
        """Compute the causal cosine of every pair of directions.

        Args:
            rows: A `[..., K, D]` tensor, or a list of K directions.
            space: The space of a tensor. `"unembedding"` also overrides the space of a vector.

        Returns:
            The cosines, `[..., K, K]`.

        Raises:
            InputError: A direction is zero or non-finite, or has the wrong width, space or model.

        Example:
            ```python
            geometry.similarity([calm, formal, poetic])
            ```
        """
        metric, operands, stacked = self._prepare_rows(rows, space)
        units = metric.whiten_to_unit_norm(stacked)
        return ops.cast_result((units @ units.mT).clamp(-1, 1), operands)

    def project_out(
        self, u: Direction, v: Direction | Sequence[Direction], *, space: Space | None = None
    ) -> Tensor | SteeringVector:
        """Remove from `u` its component along `v`: `u - (⟨u, v⟩ / ⟨v, v⟩) v`.

        Args:
            u: The direction to change.
            v: A direction, or a list of directions whose span is removed. A vector needs every layer of `u`,
                or exactly one layer, which is then removed from every layer.
            space: The space of a tensor. `"unembedding"` also overrides the space of a vector.

        Returns:
            A tensor for a tensor `u`. Otherwise a vector, without the scores and levels of `u`.

        Raises:
            InputError: `v` is zero or linearly dependent, nothing is left of a vector `u`, or a direction has
                the wrong width, space or model.

        Example:
            ```python
            calm_only = geometry.project_out(calm, [formal, poetic])
            ```
        """
        target, removed = ops.parse_direction(u), ops.parse_directions(v)
        layers = target.layers if isinstance(target, SteeringVector) else ()
        metric, operands, (x, *tensors) = self._prepare_operands([target, *removed], space, layers)
        basis = ops.stack_rows(tensors)
        metric.validate_independent(basis, list(map(ops.get_trait, removed)))
        remainder = metric.project_out(x, basis)
        if isinstance(target, Tensor):
            return ops.cast_result(remainder, operands)
        if metric.has_negligible_row(remainder, x.norm(dim=-1)):
            raise InputError(f"nothing is left of {ops.format_name(target)}: it is in the span of v")
        return ops.replace_offsets(target, remainder)

    def orthogonalize(
        self, rows: Tensor | Sequence[Direction], *, space: Space | None = None
    ) -> Tensor | list[SteeringVector]:
        """Remove from each direction its components along the earlier ones, without normalizing.

        Args:
            rows: A `[..., K, D]` tensor, or a list of K directions.
            space: The space of a tensor. `"unembedding"` also overrides the space of a vector.

        Returns:
            A `[..., K, D]` tensor if any direction is a tensor. Otherwise a list of vectors, without their
            scores and levels.

        Raises:
            InputError: The directions are linearly dependent, or differ in layers, width, space or model.

        Example:
            ```python
            calm, formal = geometry.orthogonalize([calm, formal])
            ```
        """
        metric, operands, stacked = self._prepare_rows(rows, space)
        vectors = [operand for operand in operands if isinstance(operand, SteeringVector)]
        if len({vector.layers if len(vector.layers) > 1 else () for vector in vectors}) > 1:
            raise InputError("rows must have the same layers, or one layer each; use vector.select(layers)")
        metric.validate_independent(stacked, list(map(ops.get_trait, operands)))
        result = metric.orthogonalize(stacked)
        if len(vectors) < len(operands):
            return ops.cast_result(result, operands)
        return list(map(ops.replace_offsets, vectors, result.unbind(-2)))

    def to_steering(self, gamma: Direction) -> Tensor | SteeringVector:
        """Map an unembedding direction γ to the hidden-state direction Σ⁻¹γ.

        Args:
            gamma: A tensor, a concept, or a vector in the unembedding space.

        Returns:
            Σ⁻¹γ for a tensor. Otherwise a vector, scaled so that strength 1 raises the logit difference along
            γ by 1.

        Raises:
            InputError: `gamma` is zero, or is a vector in another space.

        Example:
            ```python
            vector = geometry.to_steering(geometry.project_out(female, plural))
            ```
        """
        metric, (operand,), (x,) = self._prepare_operands([gamma], "unembedding")
        if isinstance(operand, SteeringVector) and operand.space != "unembedding":
            raise InputError(f"gamma must be an unembedding direction, not one in the {operand.space} space")
        metric.validate_nonzero(x)
        whitened = metric.whiten(x)
        steering = whitened @ self.inverse_sqrt
        if isinstance(operand, Tensor):
            return ops.cast_result(steering, [operand])
        offsets = steering / (self._logit_scale * whitened.square().sum())
        return ops.replace_offsets(operand, offsets, space="embedding")

    def concept(self, word_pairs: Iterable[Sequence[str]], name: str | None = None) -> Concept:
        """Compute the direction from base words to target words.

        Args:
            word_pairs: `(base, target)` words, such as `load_word_pairs` returns. Each word is encoded after
                a space. A pair that is not two different single tokens is dropped.
            name: The concept's name, and the `trait` of its vector.

        Returns:
            The concept, with its direction and its steering vector.

        Raises:
            InputError: No pair is usable, the pairs cancel out, the geometry has no tokenizer, or the
                unembedding has changed since the geometry was created.

        Example:
            ```python
            female = geometry.concept([("man", "woman"), ("boy", "girl")], "female")
            ```
        """
        if self._vocabulary is None:
            raise InputError("concept needs a tokenizer; pass one to from_unembedding, or use from_model")
        if not isinstance(name, str | None):
            raise InputError(f"name must be a string or None, got {name!r}")
        device = self.covariance.device
        direction, kept, dropped = self._vocabulary.compute_direction(word_pairs, name, device)
        direction = ops.cast_result(direction, [self._vocabulary.rows])
        gamma = SteeringVector.from_offsets({FINAL: direction}, space="unembedding", model=self.model)
        gamma = replace(gamma, trait=name, method="concept", options={"kept": kept, "dropped": dropped})
        return Concept(name, kept, dropped, direction, cast(SteeringVector, self.to_steering(gamma)))

    def _prepare_operands(
        self, directions: Sequence[Direction], space: Space | None, layers: Sequence[int] = ()
    ) -> tuple[Metric, list[Operand], list[Tensor]]:
        """Validate `directions`. Return the metric of their space, their operands and their fp64 tensors."""
        operands = ops.parse_directions(directions)
        space = ops.resolve_space(operands, space)
        if space == "residual" and self._path is None:
            raise InputError('space="residual" needs the final norm; create the geometry with from_model')
        path = self._path if space == "residual" else None
        width = len(path.gain if path else self.covariance)
        for operand in operands:
            if (actual := ops.get_prototype(operand).shape[-1]) != width:
                name = ops.format_name(operand)
                raise InputError(f"{name} has width {actual}, but the {space} space has width {width}")
            if isinstance(operand, SteeringVector):
                identity.validate_vector_source(self.model, width, operand)
        layers = layers or ops.find_shared_layers(operands)
        tensors = [ops.convert_to_tensor(operand, layers, self.covariance.device) for operand in operands]
        ops.validate_tensors(tensors)
        return Metric(self._spectrum, space, path, ops.compute_tolerance(operands)), operands, tensors

    def _prepare_rows(
        self, rows: Tensor | Sequence[Direction], space: Space | None
    ) -> tuple[Metric, list[Operand], Tensor]:
        """Like `_prepare_operands`, but return one [..., K, D] tensor."""
        if not isinstance(rows, Sequence) and getattr(rows, "ndim", 0) < 2:
            raise InputError(f"rows must be a list of directions or a [..., K, D] tensor, got {rows!r:.60}")
        metric, operands, tensors = self._prepare_operands(ops.parse_directions(rows), space)
        return metric, operands, ops.stack_rows(tensors) if isinstance(rows, Sequence) else tensors[0]


def _remove_padding_rows(rows: Tensor, tokenizer: Tokenizer) -> Tensor:
    if not hasattr(tokenizer, "unk_token_id"):
        raise InputError(f"tokenizer must be a transformers tokenizer, got {tokenizer!r:.60}")
    return rows[: len(tokenizer)]
