"""The search over layer selections and strengths.

Scores on held-out pairs and the KL divergence on neutral text are cheap, and yield a few top candidates.
The shared strength search then selects among those, on generated answers.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from steer_kernels.calibration.layer_selection import LayerSelection
from steer_kernels.calibration.results import Setting
from steer_kernels.errors import InputError
from steer_kernels.evaluation.strength_search import StrengthSearch
from steer_kernels.values.layers import format_layers

type SettingKey = tuple[LayerSelection, float]
type StrengthsBySelection = Mapping[LayerSelection, Sequence[float]]
type SettingMetric = Callable[[StrengthsBySelection], Mapping[SettingKey, float]]

_MAX_KL_ITERATIONS = 6
_RELATIVE_STRENGTH_GRID = (0.02, 0.1, 0.25, 0.45, 0.65, 0.82, 1.0, 1.18, 1.4, 1.7, 2.0)
_FALLBACK_COUNT = 3
_SINGLE_LAYER_SCORE_RATIO = 1.25  # at equal KL, a single layer causes more repetition than a band


@dataclass
class SettingSearch:
    """`strengths` are the only ones to evaluate, if given. `answer_search` judges generated answers."""

    kl_budget: float
    strengths: Sequence[float] | None
    measure_scores: SettingMetric
    measure_kls: SettingMetric
    answer_search: StrengthSearch[LayerSelection]
    scores: dict[SettingKey, float] = field(default_factory=dict)
    kls: dict[SettingKey, float] = field(default_factory=dict)

    def measure_settings(self, keys: Iterable[SettingKey]) -> None:
        keys = list(keys)
        _measure_missing(self.scores, self.measure_scores, keys)
        _measure_missing(self.kls, self.measure_kls, keys)

    def search_strength_for_kl(self, selections: Sequence[LayerSelection], target_kl: float) -> None:
        """Measure each selection at the given strengths, or else until its KL is just under `target_kl`."""
        if self.strengths:
            self.measure_settings((one, strength) for one in selections for strength in self.strengths)
            return
        for _ in range(_MAX_KL_ITERATIONS):
            known = {
                one: {s: kl for (other, s), kl in self.kls.items() if other == one} for one in selections
            }
            estimates = [(one, _estimate_strength(known[one], target_kl)) for one in selections]
            _measure_missing(self.kls, self.measure_kls, estimates)
        self.measure_settings(self.kls)  # only now, so that a selection's strengths are scored in one pass

    def list_within_budget(self) -> list[SettingKey]:
        """Return the settings within the budget, by descending score and then ascending KL."""
        finite = [key for key, kl in self.kls.items() if not math.isnan(kl + self.scores[key])]
        if not finite:
            raise InputError("no setting got a finite score and KL divergence; try smaller strengths")
        if within := [key for key in finite if self.kls[key] <= self.kl_budget]:
            return sorted(within, key=lambda key: (-self.scores[key], self.kls[key]))
        lowest = min(finite, key=self.kls.__getitem__)
        raise InputError(
            f"no setting is within kl_budget={self.kl_budget:g}: the lowest KL is {self.kls[lowest]:.3g}, at "
            f"{self.build_row(lowest)}; raise kl_budget or try smaller strengths"
        )

    def select_top_candidates(self, target_kl: float) -> list[SettingKey]:
        """Return the best-scoring band near `target_kl`, and a single layer if it scores clearly higher."""
        within = self.list_within_budget()
        positive = [key for key in within if self.scores[key] > 0] or within
        nearest = {key[0]: key for key in sorted(positive, key=lambda key: -abs(self.kls[key] - target_kl))}
        ranked = sorted(nearest.values(), key=self.scores.__getitem__)
        best, band = ranked[-1], [key for key in ranked if len(key[0].layers) > 1][-1:]
        if band and (band[0] == best or self.scores[best] < _SINGLE_LAYER_SCORE_RATIO * self.scores[band[0]]):
            return band
        return [*band, best]

    def select_by_score(self) -> SettingKey:
        """Return the highest-scoring setting whose answers are acceptable."""
        within = self.list_within_budget()
        for keys in (within[:1], within[1 : 1 + _FALLBACK_COUNT]):
            self.answer_search.evaluate_settings(keys)
            if acceptable := list(filter(self.answer_search.is_acceptable, keys)):
                return acceptable[0]
        return self.select_by_answers(within[:1])

    def select_by_answers(self, candidates: Sequence[SettingKey]) -> SettingKey:
        """Judge `candidates`, then other strengths of the best. Return the one with the most good answers."""
        search = self.answer_search

        def rank_setting(key: SettingKey) -> tuple[float, ...]:
            return *search.rank_setting(key), self.scores[key]

        def is_within_budget(strength: float) -> bool:
            self.measure_settings([(selection, strength)])
            return (selection, strength) in self.list_within_budget()

        search.evaluate_settings(candidates)
        selection, start = max(candidates, key=rank_setting)
        grid = self.strengths or [_round_strength(start * factor) for factor in _RELATIVE_STRENGTH_GRID]
        search.explore_grid(selection, sorted((s for s in grid if s * start > 0), key=abs), is_within_budget)
        if not any(map(search.is_acceptable, search.metrics)):
            search.evaluate_settings(
                sorted(self.list_within_budget(), key=self.kls.__getitem__)[:_FALLBACK_COUNT]
            )
        if not search.is_acceptable(best := max(search.metrics, key=rank_setting)):
            reason = min(search.metrics.values(), key=lambda row: row.loops).describe_failure(search.baseline)
            raise InputError(f"every setting degrades the model: {reason}; try smaller strengths")
        return best

    def build_row(self, key: SettingKey, selected: bool = False) -> Setting:
        (layers, token, guard), strength = key
        metrics, kl = self.answer_search.metrics.get(key), self.kls[key]
        return Setting(
            layers[len(layers) // 2],
            strength,
            self.scores[key],
            kl,
            kl <= self.kl_budget,
            selected,
            band=format_layers(layers) if len(layers) > 1 else None,
            token=token,
            guard=guard,
            **{name: getattr(metrics, name, None) for name in ("good", "trait", "loops", "on_topic")},
        )


def _measure_missing(
    values: dict[SettingKey, float], measure: SettingMetric, keys: Iterable[SettingKey]
) -> None:
    """Add the `keys` that `values` lacks, in one call of `measure`. A non-finite value becomes NaN."""
    missing: dict[LayerSelection, list[float]] = {}
    for selection, strength in keys:
        if (selection, strength) not in values:
            missing.setdefault(selection, []).append(strength)
    if missing:
        values.update((key, x if math.isfinite(x) else math.nan) for key, x in measure(missing).items())


def _estimate_strength(kls: Mapping[float, float], target_kl: float) -> float:
    """Return a strength in `kls` that is close enough to `target_kl`, or else extrapolate a power law."""
    finite = sorted((s for s in kls if kls[s] > 0), key=lambda s: abs(math.log(kls[s] / target_kl)))
    if not finite:  # nothing was measured, the model overflowed, or the offset rounded to zero
        return 1.0 if not kls else min(kls) / 16 if any(map(math.isnan, kls.values())) else max(kls) * 16
    if close := [s for s in finite if 0.7 * target_kl <= kls[s] <= target_kl]:
        return close[0]
    nearest, exponent = finite[0], 2.2
    if len(finite) > 1:
        exponent = min(max(math.log(kls[nearest] / kls[finite[1]], nearest / finite[1]), 0.5), 4)
    return _round_strength(nearest * (0.87 * target_kl / kls[nearest]) ** (1 / exponent))


def _round_strength(strength: float) -> float:
    return float(f"{strength:.3g}")
