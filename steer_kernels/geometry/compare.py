"""Compare directions under the Euclidean and the causal inner product."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import combinations
from statistics import median

import torch

from steer_kernels.errors import InputError
from steer_kernels.geometry import operands as ops
from steer_kernels.geometry.causal import CausalGeometry
from steer_kernels.geometry.concepts import Concept
from steer_kernels.report.tables import format_html_table
from steer_kernels.values.vector import SteeringVector


@dataclass(frozen=True)
class Comparison:
    """The cosines between K directions at one layer, as `compare` returns them.

    Attributes:
        names: The names of the directions, in the order of the matrices' rows.
        space: The space of the directions.
        layer: The layer, or None for concepts and for one-layer vectors of different layers.
        extrapolation: True before the last layer, since the theory covers only the input of the head.
        euclidean: The Euclidean cosines, K lists of K values.
        causal: The causal cosines, K lists of K values.
        median_euclidean: The median absolute off-diagonal value of `euclidean`.
        median_causal: The median absolute off-diagonal value of `causal`.

    Example:
        ```python
        for comparison in sk.compare(geometry, {"calm": calm, "formal": formal}):
            print(comparison.title, comparison.causal[0][1])
        ```
    """

    names: tuple[str, ...]
    space: str
    layer: int | None
    extrapolation: bool
    euclidean: list[list[float]] = field(repr=False)
    causal: list[list[float]] = field(repr=False)
    median_euclidean: float
    median_causal: float

    @property
    def title(self) -> str:
        """The space and the layer, as a heading."""
        layer = "" if self.layer is None else f", layer {self.layer}"
        return f"{self.space} space{layer}{' (an extrapolation)' if self.extrapolation else ''}"

    def records(self) -> list[dict[str, str]]:
        """List the cosines as table rows.

        Returns:
            One dict per pair of directions, with the strings `first`, `second`, `euclidean` and `causal`.

        Example:
            ```python
            pandas.DataFrame(comparison.records())
            ```
        """
        return [
            {"first": first, "second": second}
            | {metric: f"{getattr(self, metric)[i][j]: z.3f}" for metric in ("euclidean", "causal")}
            for (i, first), (j, second) in combinations(enumerate(self.names), 2)
        ]

    def _repr_html_(self) -> str:
        return format_html_table(self.records())


def compare(geometry: CausalGeometry, directions: Mapping[str, SteeringVector | Concept]) -> list[Comparison]:
    """Compute the Euclidean and the causal cosine of every pair of directions.

    Args:
        geometry: The geometry of the directions' model.
        directions: At least two vectors, or at least two concepts, by name.

    Returns:
        One comparison per layer that the vectors share. Concepts and one-layer vectors give one comparison.

    Raises:
        InputError: There are fewer than two directions, or they share no layer, or differ in space, width or
            model.

    Example:
        ```python
        comparisons = sk.compare(geometry, {"calm": calm, "formal": formal})
        print(comparisons[-1].median_causal)
        ```
    """
    if not isinstance(geometry, CausalGeometry):
        raise InputError(f"geometry must be a CausalGeometry, not {type(geometry).__name__}; use from_model")
    if not isinstance(directions, Mapping) or len(directions) < 2:
        raise InputError(f"directions must map at least two names to vectors, got {directions!r:.60}")
    vectors = [v for v in map(ops.parse_direction, directions.values()) if isinstance(v, SteeringVector)]
    if len(vectors) < len(directions):
        raise InputError("directions must be vectors or concepts; for tensors, use CausalGeometry.similarity")
    causal, shared_layers = geometry.similarity(vectors).cpu(), ops.find_shared_layers(vectors)
    rows = ops.stack_rows([ops.convert_to_tensor(vector, shared_layers, causal.device) for vector in vectors])
    units = torch.nn.functional.normalize(rows, dim=-1, eps=0)
    cosines = torch.stack([(units @ units.mT).clamp(-1, 1), causal], -3)

    names, space, comparisons = tuple(map(str, directions)), vectors[0].space, []
    # Each comparison has one layer, unless one-layer vectors come from different layers.
    layer_sets = [{layer} for layer in shared_layers] or [{vector.layers[0] for vector in vectors}]
    for layers, matrices in zip(layer_sets, cosines.view(-1, *cosines.shape[-3:]).tolist(), strict=True):
        layer = min(layers) if space == "residual" and len(layers) == 1 else None
        extrapolation = space == "residual" and min(layers) + 1 != geometry.model.layer_count
        medians = [median(abs(x) for i, row in enumerate(matrix) for x in row[:i]) for matrix in matrices]
        comparisons.append(Comparison(names, space, layer, extrapolation, *matrices, *medians))
    return comparisons
