"""Select the best candidate from held-out scores, and compute its p-value. This runs on the host."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from steer_kernels.fitting.sides import build_degenerate_error
from steer_kernels.report.tables import Table
from steer_kernels.values.candidates import Candidate

_EFFECT_RTOL = 1e-4  # the identity permutation must count as reaching the observed effect


@dataclass(frozen=True, eq=False)
class CandidateScores:
    """Held-out scores as arrays. Candidates are indexed by layer, and then by method."""

    pooled: NDArray  # [candidates, 3 or 4]: accuracy, margin, effect, and AUROC for labelled texts
    by_fold: NDArray  # [candidates, F, 3]
    layers: Sequence[int]
    methods: Sequence[str]
    winner: int

    @np.errstate(invalid="ignore")
    def build_candidate(self, index: int) -> Candidate:
        layer_index, method_index = divmod(index, len(self.methods))
        accuracy, margin, effect, *auroc = self.pooled[index].tolist()
        failed = math.isnan(margin)
        deviations: list[Any] = [None] * 3
        if self.by_fold.shape[1] > 1:
            deviations = [math.nan] * 3 if failed else self.by_fold[index].std(0, ddof=1).tolist()
        name = self.layers[layer_index], self.methods[method_index]
        return Candidate(*name, accuracy, margin, effect, index == self.winner, failed, *deviations, *auroc)


@dataclass(frozen=True, eq=False)
class Selection:
    """The best layer and method on held-out data, and every other candidate.

    Attributes:
        best: The selected candidate.
        ties: The number of other candidates with the same accuracy.
        p_value: The result of the permutation test, or None without `permutations`.
        held_out: The number of pairs or texts that were scored, over all folds.
    """

    scores: CandidateScores = field(repr=False)
    best: Candidate
    ties: int
    p_value: float | None
    held_out: int

    @cached_property
    def candidates(self) -> Table[Candidate]:
        """A row for each layer and method, scored on held-out data. The rows are built on first access."""
        indices, scores = range(len(self.scores.pooled)), self.scores
        return Table(
            self.best if index == scores.winner else scores.build_candidate(index) for index in indices
        )

    @classmethod
    def from_selection(cls, selection: "Selection", **subclass_fields: Any) -> Self:
        """Build a subclass's instance from the fields of `selection` and `subclass_fields`."""
        return cls(*(getattr(selection, item.name) for item in fields(Selection)), **subclass_fields)

    def _repr_html_(self) -> str:
        return self.candidates._repr_html_()


def select_candidate(
    pooled: NDArray,
    by_fold: NDArray,
    null_effects: NDArray,
    layers: Sequence[int],
    methods: Sequence[str],
    rank: str,
    held_out: int,
) -> Selection:
    """Select from accuracy, margin and effect: `pooled` [L, methods, 3] and `by_fold` [L, methods, F, 3].

    For labelled texts, `pooled` has the AUROC as a fourth score. A non-finite margin marks a failure.
    `null_effects` [L, B] holds each permutation's largest effect.
    """
    scores = pooled.reshape(len(layers) * len(methods), -1)
    usable = np.isfinite(scores[:, 1])
    if not usable.all():
        if not usable.any():
            raise build_degenerate_error(f" at layer {layers[0]}" if len(layers) == 1 else " at every layer")
        scores = np.where(usable[:, None], scores, np.nan)
    accuracy, margin, effect = scores.T[:3]
    effect = np.fmax(effect, -np.inf)  # replaces NaN
    # The sort is stable and puts NaN last, so the earliest of equal candidates wins, and no failed one does.
    keys = [np.array(layers).repeat(len(methods)), -margin, -accuracy]
    winner = np.lexsort([*keys, -effect] if rank == "effect" else keys)[0].item()

    table = CandidateScores(scores, by_fold.reshape(len(scores), -1, 3), layers, methods, winner)
    ties = int(np.count_nonzero(accuracy == accuracy[winner])) - 1
    p_value = _compute_p_value(effect.max(), null_effects.max(0)) if null_effects.size else None
    return Selection(table, table.build_candidate(winner), ties, p_value, held_out)


def _compute_p_value(observed: float, null_effects: NDArray) -> float:
    """Return the fraction of permutations, counting the identity, whose largest effect reaches `observed`."""
    reached = (null_effects >= observed) | np.isclose(null_effects, observed, rtol=_EFFECT_RTOL, atol=0)
    return (1 + int(reached.sum())) / (1 + len(null_effects))
