"""The search for the strength that gives the most good answers, shared by `tune` and `calibrate`."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence

from steer_kernels.errors import warn_user
from steer_kernels.evaluation.answer_metrics import Answer, AnswerMetrics

_MIN_POSSIBLE_GAIN = 0.15  # in the fraction of good answers, to evaluate another strength: two of twelve


class StrengthSearch[Key: Hashable]:
    """Evaluates settings, each the key of a vector and a strength, on generated answers.

    `evaluate_answers` maps settings to the unsteered model's answers, followed by those of each setting.
    Its second argument lists the settings that may be requested next, the likeliest first.
    """

    # A lower strength is evaluated only if this fraction more answers show the trait than are good.
    min_descent_gain = _MIN_POSSIBLE_GAIN

    def __init__(
        self,
        evaluate_answers: Callable[
            [list[tuple[Key, float]], list[tuple[Key, float]]], Sequence[Sequence[Answer]]
        ],
    ) -> None:
        self._evaluate_answers = evaluate_answers
        self.answers: dict[tuple[Key, float], Sequence[Answer]] = {}
        self.metrics: dict[tuple[Key, float], AnswerMetrics] = {}
        self.baseline: AnswerMetrics

    def evaluate_settings(self, settings: Iterable[tuple[Key, float]], grid: Sequence[float] = ()) -> None:
        """Evaluate the new ones among `settings` in one call. `grid` holds strengths that may follow."""
        if new := [setting for setting in settings if setting not in self.metrics]:
            key, strength = new[0]
            nearest = sorted(grid, key=lambda other: abs(grid.index(other) - grid.index(strength)))
            upcoming = [(key, s) for s in nearest if (key, s) not in (*new, *self.metrics)]
            baseline, *answers = self._evaluate_answers(new, upcoming)
            self.baseline, *metrics = self.measure_answers([(key, 0.0), *new], [baseline, *answers], baseline)
            self.answers.update(zip(new, answers, strict=True))
            self.metrics.update(zip(new, metrics, strict=True))

    def measure_answers(
        self,
        settings: Sequence[tuple[Key, float]],
        answers: Sequence[Sequence[Answer]],
        baseline: Sequence[Answer],
    ) -> Sequence[AnswerMetrics]:
        """Return the metrics of each setting's `answers`. `baseline` are the unsteered answers."""
        return list(map(AnswerMetrics.from_answers, answers))

    def explore_grid(
        self, key: Key, grid: Sequence[float], is_allowed: Callable[[float], bool] = lambda _: True
    ) -> None:
        """Extend the evaluated range of `grid`, which ascends in magnitude, while that may add good answers.

        The range does not grow past a strength for which `is_allowed` is false.
        """
        grid = list(grid)
        while (index := self._select_next_index(key, grid)) is not None:
            if is_allowed(grid[index]):
                self.evaluate_settings([(key, grid[index])], grid)
            elif any((key, strength) in self.metrics for strength in grid[:index]):
                del grid[index:]
            else:
                return

    def is_acceptable(self, setting: tuple[Key, float]) -> bool:
        return not self.metrics[setting].describe_degradation(self.baseline)

    def rank_setting(self, setting: tuple[Key, float]) -> tuple[bool, float, float]:
        """Return the sort key of an evaluated setting: higher is better."""
        return self.is_acceptable(setting), self.metrics[setting].good, self.metrics[setting].trait

    def _select_next_index(self, key: Key, grid: Sequence[float]) -> int | None:
        """Return the index next to the evaluated range whose strength may add good answers, or None.

        A higher strength makes no answer more coherent, and a lower one shows the trait in no more answers.
        """
        evaluated = {i: self.metrics[key, s] for i, s in enumerate(grid) if (key, s) in self.metrics}
        low, high = min(evaluated), max(evaluated)
        acceptable = [index for index in evaluated if self.is_acceptable((key, grid[index]))]
        best = max((evaluated[index].good for index in acceptable), default=-math.inf)
        if high + 1 < len(grid) and high in acceptable:
            top = evaluated[high]
            if (
                min(top.on_topic, 1 - top.loops) >= best + _MIN_POSSIBLE_GAIN
                and top.trait <= 1 - _MIN_POSSIBLE_GAIN
            ):
                return high + 1
        return low - 1 if low and evaluated[low].trait >= best + self.min_descent_gain else None


def warn_no_effect(trait: str | None, reason: str) -> None:
    towards = f' towards "{trait}"' if trait else ""
    warn_user(f"nothing steers the model{towards}: {reason}")
