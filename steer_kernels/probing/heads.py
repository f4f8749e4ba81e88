"""Select the attention heads that separate held-out texts best, as in Inference-Time Intervention."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import normalize

from steer_kernels.backends.base import get_working_dtype
from steer_kernels.errors import DegenerateError
from steer_kernels.fitting.labelled import LabelledRows
from steer_kernels.fitting.labelled_sweep import sweep_labelled
from steer_kernels.fitting.recipes import Recipe, build_recipes
from steer_kernels.fitting.selection import Selection
from steer_kernels.fitting.sides import Sides, build_degenerate_error
from steer_kernels.fitting.splits import SplitPlan
from steer_kernels.fitting.sweep import sweep_sides
from steer_kernels.models.types import Tokenizer
from steer_kernels.options import accepts_options
from steer_kernels.probing.options import HeadOptions
from steer_kernels.probing.plot import plot_heads
from steer_kernels.probing.source import (
    ActivationSource,
    ContrastiveActivations,
    ModelOrActivations,
    measure_token_levels,
)
from steer_kernels.probing.train import build_vector
from steer_kernels.report.tables import Table
from steer_kernels.values.activations import Activations
from steer_kernels.values.layers import Layers
from steer_kernels.values.vector import SteeringVector

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_CPU_BUFFER_BYTES = 2**25


@dataclass(frozen=True)
class HeadCandidate:
    """The held-out scores of one head's probe. They are NaN if the head holds no direction.

    Attributes:
        layer: The index of the block.
        head: The index of the head in that block.
        rank: 1 for the best head.
        selected: Whether the vector steers this head.
        accuracy: The fraction of held-out pairs or texts that the probe classifies correctly.
        margin: The mean difference between the positive and negative projections.
        effect: The margin divided by its standard deviation.
        auroc: The area under the ROC curve, for labelled texts only.
    """

    layer: int
    head: int
    rank: int
    selected: bool
    accuracy: float
    margin: float
    effect: float
    auroc: float | None = None


@dataclass(frozen=True, eq=False, repr=False)
class HeadSelection:
    """The result of `select_heads`.

    Attributes:
        vector: At strength 1 it adds each selected head's mean difference to that head, and zero to others.
        candidates: A row for every head, by layer and then by head.
        p_value: The result of the permutation test for the largest effect of any head, or None.
        held_out: The number of pairs or texts that were scored.
    """

    vector: SteeringVector
    candidates: Table[HeadCandidate]
    p_value: float | None
    held_out: int

    @property
    def selected(self) -> Table[HeadCandidate]:
        """The rows of the selected heads, best first."""
        return Table(sorted((row for row in self.candidates if row.selected), key=lambda row: row.rank))

    def plot(self) -> "Figure":
        """Draw the held-out accuracies as a heatmap of layers by heads, and mark the selected heads.

        Returns:
            A matplotlib figure.

        Example:
            ```python
            sk.select_heads(model, tokenizer, pairs).plot().savefig("heads.png")
            ```
        """
        return plot_heads(self.candidates, self.held_out, self.vector.trait)

    def __repr__(self) -> str:
        return repr(self.selected)

    def _repr_html_(self) -> str:
        return self.selected._repr_html_()


@accepts_options(HeadOptions)
def select_heads(
    model: ModelOrActivations,
    tokenizer: Tokenizer | None = None,
    pairs: Any = None,
    head_count: int | None = None,
    layers: Layers = HeadOptions.layers,
    **keywords: Any,
) -> HeadSelection:
    """Fit a probe to every attention head, rank the heads on held-out data, and build a vector on the best.

    Heads rank by accuracy, then by effect. Whichever `method` probes them, the vector holds their mean
    differences on all pairs, which steered best in Li et al. (arXiv:2306.03341).

    Args:
        model: A causal language model. Or activations that were captured with `site="heads"`, or the path of
            a file of them, without `tokenizer` and `pairs`.
        tokenizer: The model's tokenizer.
        pairs: Anything that `load_pairs` reads, or labelled texts. They are split as in `optimize`.

    Returns:
        The vector, and the held-out scores of every head.

    Raises:
        DegenerateError: Fewer than `head_count` heads hold a direction.
        InputError: An option is invalid, the model has no attention heads or fewer than `head_count`, or
            there are too few pairs for the split.

    Example:
        ```python
        result = sk.select_heads(model, tokenizer, "statements.csv", head_count=48)
        sk.generate(model, tokenizer, prompts, result.vector, strength=2)
        ```
    """
    options = HeadOptions(head_count=head_count, layers=layers, **keywords)
    source = ActivationSource(model, tokenizer, pairs, options, options.backend, "heads")
    recipe = options.select_recipe(is_labelled=bool(source.labels))
    splits = options.build_split_plan(source.data.groups)
    splits.validate_counts(source.count, source.labels)
    head_layers, heads_per_layer = source.find_heads(options.layers)
    head_count = options.resolve_head_count(len(head_layers) * heads_per_layer)
    activations = source.load_activations(head_layers)

    scores, selection = _probe_heads(activations, heads_per_layer, recipe, splits, options.backend)
    accuracy, margin, effect = scores.T[:3]
    if (usable_count := int(np.isfinite(margin).sum())) < head_count:
        raise DegenerateError(f"only {usable_count} heads hold a direction; lower head_count={head_count}")
    # The last key is the primary one, and NaN sorts last. Margins, which depend on a head's scale, decide
    # only where one held-out pair leaves no effect.
    keys = [-margin, -accuracy, -effect] if options.rank == "effect" else [-margin, -effect, -accuracy]
    ranks = (np.lexsort(keys).argsort() + 1).reshape(len(head_layers), -1)
    candidates = Table(
        HeadCandidate(head_layers[index], head, int(rank), bool(rank <= head_count), *row)
        for ((index, head), rank), row in zip(np.ndenumerate(ranks), scores.tolist(), strict=True)
    )
    vector = _build_head_vector(source, activations, ranks <= head_count, options.backend)
    heads = [[row.layer, row.head] for row in candidates if row.selected]
    vector = replace(vector, options={"probe": recipe.method, **recipe.options, "heads": heads})
    return HeadSelection(vector, candidates, selection.p_value, selection.held_out)


def _probe_heads(
    activations: ContrastiveActivations, heads_per_layer: int, recipe: Recipe, splits: SplitPlan, backend: str
) -> tuple[NDArray, Selection]:
    """Return the scores [L * H, 3 or 4] of sweeps in which each head has the role of a layer, and one sweep.

    The solver needs [heads, N, d], which is a copy. On a CPU, page faults in a whole copy take longer than
    the fit, so the heads pass through one buffer in groups. A group spans all layers, and so finds the same
    repeated texts and splits as the others. A permutation test takes its maximum over one group.
    """
    is_paired = isinstance(activations, Activations)
    sides = [
        getattr(activations, name).detach().unflatten(2, (heads_per_layer, -1)).permute(2, 0, 1, 3)
        for name in (("positive", "negative") if is_paired else ("rows",))
    ]
    group_size = heads_per_layer
    if sides[0].is_cpu and not splits.permutations:
        group_size = min(max(_CPU_BUFFER_BYTES // sum(side[0].nbytes for side in sides), 1), group_size)
    buffers = [side.new_empty(side[:group_size].shape) for side in sides]
    selections: dict[int, Selection] = {}
    for start in range(0, heads_per_layer, group_size):
        count = min(group_size, heads_per_layer - start)
        rows = [
            b[:count].copy_(s[start : start + count]).flatten(0, 1)
            for b, s in zip(buffers, sides, strict=True)
        ]
        layers = activations.layers * count
        with suppress(DegenerateError):  # the scores of these heads stay NaN
            if isinstance(activations, Activations):
                selections[start] = sweep_sides(
                    Sides.from_tensors(rows[0], rows[1], layers, backend), [recipe], splits
                )
            else:
                labelled = LabelledRows.from_tensors(rows[0], activations.labels, layers, backend)
                selections[start] = sweep_labelled(labelled, [recipe], splits)
    if not selections:
        raise build_degenerate_error(" at every head")
    scores = np.full((heads_per_layer, len(activations.layers), 3 if is_paired else 4), np.nan)
    for start, selection in selections.items():
        scores[start : start + group_size] = selection.scores.pooled.reshape(-1, *scores.shape[1:])
    return scores.swapaxes(0, 1).reshape(-1, scores.shape[2]), selection


def _build_head_vector(
    source: ActivationSource, activations: ContrastiveActivations, is_selected: NDArray, backend: str
) -> SteeringVector:
    """Return the mean difference, zeroed outside the heads of the mask `is_selected` [L, H]."""
    layer_indices, head_indices = is_selected.nonzero()

    def gather_heads(rows: Tensor) -> Tensor:
        """Return [K, N, d]: the rows of the K selected heads."""
        heads = rows.unflatten(2, (is_selected.shape[1], -1))[layer_indices, :, head_indices]
        return heads.to(get_working_dtype(rows))

    if isinstance(activations, Activations):
        means = (gather_heads(activations.positive) - gather_heads(activations.negative)).mean(1)
    else:
        rows = gather_heads(activations.rows)
        labels = rows.new_tensor(activations.labels).bool()
        means = rows[:, labels].mean(1) - rows[:, ~labels].mean(1)
    offsets = means.new_zeros(*is_selected.shape, means.shape[1])
    offsets[layer_indices, head_indices] = means.detach()
    directions, (recipe,) = normalize(offsets.flatten(1), dim=1, eps=1e-30), build_recipes("caa")
    layers = [layer for layer, row in zip(activations.layers, directions, strict=True) if row.any()]
    vector = build_vector(source, activations, recipe, directions, backend, layers)
    # Each head contributes its own term to the residual stream, so the layers do not divide one gap.
    vector = replace(vector, lengths=vector.margins, shares_total=False, method="select_heads")
    return measure_token_levels(vector, activations)
