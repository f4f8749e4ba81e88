"""The result types of `calibrate`."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from steer_kernels.report.tables import Table

if TYPE_CHECKING:
    from steer_kernels.values.vector import SteeringVector


@dataclass(frozen=True)
class Setting:
    """A row of `Calibration.candidates`: steering at some layers and one strength.

    Attributes:
        layer: The layer, or the middle one of several.
        band: The layers as `layers=` takes them, if there are several.
        token: The token at which the pairs were read.
        guard: Whether the direction against repetition is added.
        strength: The strength, in gaps.
        score: The objective on held-out pairs. NaN if the model overflowed, and None if a given vector
            was trained on every pair and cannot be refitted.
        kl: The KL divergence on neutral text, in nats per token. NaN if the model overflowed.
        within_budget: Whether `kl` is at most `kl_budget`.
        good: The fraction of good answers. It and `trait`, `loops` and `on_topic` are None if the setting
            was not judged on generated answers.
        selected: Whether this is the best setting.
    """

    layer: int | Literal["final"]
    band: str | None = field(default=None, kw_only=True)
    token: str | int | None = field(default=None, kw_only=True)
    guard: bool = field(default=False, kw_only=True)
    strength: float
    score: float | None
    kl: float
    within_budget: bool
    good: float | None = field(default=None, kw_only=True)
    trait: float | None = field(default=None, kw_only=True)
    loops: float | None = field(default=None, kw_only=True)
    on_topic: float | None = field(default=None, kw_only=True)
    selected: bool = False

    def __str__(self) -> str:
        location = "after the final norm" if self.layer == "final" else f"layer {self.layer}"
        return f"{f'layers {self.band}' if self.band else location}, strength {self.strength:g}"


@dataclass(frozen=True, repr=False)
class Calibration:
    """The result of `calibrate`.

    Attributes:
        candidates: A row for each evaluated setting.
        best: The selected row.
        vector: A vector whose strength 1 is the selected setting.
        objective: "answer", "instruction" or "custom".
        kl_budget: The budget that applied.
        steers: False if even the best setting does not move the model towards the positives.
    """

    candidates: Table[Setting]
    best: Setting
    vector: "SteeringVector"
    objective: str
    kl_budget: float
    steers: bool

    def __repr__(self) -> str:
        return repr(self.candidates)

    def _repr_html_(self) -> str:
        return self.candidates._repr_html_()
