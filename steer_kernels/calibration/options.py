"""The options of `calibrate`. This module imports no torch."""

import math
from collections.abc import Callable
from random import Random
from typing import Any

from steer_kernels.errors import InputError
from steer_kernels.evaluation.holdout import split_pair_indices
from steer_kernels.evaluation.options import JudgingOptions, NeutralTextOptions
from steer_kernels.options import option
from steer_kernels.probing.options import TrainOptions
from steer_kernels.values.layers import Layers, parse_layers
from steer_kernels.values.pairs import PairSet

CustomObjective = Callable[[Any, Any, PairSet], float]
"""Maps the steered model, its tokenizer and the held-out pairs to a score. Higher is better."""

MAX_SCORED_PAIRS = 32  # unless `holdout` is given: each scored pair runs again at every setting


def _validate_objective(objective: object) -> None:
    if not callable(objective) and objective not in ("auto", "answer", "instruction"):
        raise InputError(f'unknown objective "{objective}"; expected auto, answer, or instruction')


class CalibrationOptions(TrainOptions, NeutralTextOptions, JudgingOptions, panel="Calibration"):
    layers: Layers | None = option(  # type: ignore[assignment]
        None,
        "Layers to try, each alone and all together. Default: the vector's, or some of the middle ones.",
        check=parse_layers,
        metavar="LAYERS",
    )
    kl_budget: float = option(0.5, "The maximum KL divergence, in nats per neutral token.", gt=0, le=math.inf)
    objective: str | CustomObjective = option(
        "auto",
        "The score on pairs: answer, instruction or auto. In Python also a function (steered model, "
        "tokenizer, held-out pairs) -> score.",
        check=_validate_objective,
    )
    holdout: float | None = option(
        None,
        f"The fraction of the pairs to score. Default: 0.2, at most {MAX_SCORED_PAIRS} pairs.",
        gt=0,
        le=1,
    )
    shuffle: bool = option(False, "Shuffle the pairs before splitting them.")
    seed: int = option(0, "Seeds the shuffle and the sample of scored pairs.", ge=0)
    max_new_tokens: int = option(
        JudgingOptions.max_new_tokens,
        "The maximum length of a judged answer, in tokens. With 0, the highest score is selected unjudged.",
        ge=0,
        panel="Judging",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if 0 in (self.strengths or ()):
            raise InputError(
                "strength 0 does not steer, so it cannot be calibrated; remove it from strengths"
            )
        keywords = self.to_keywords()
        if not self.max_new_tokens and (unused := keywords.keys() & {"judge", "prompts"}):
            raise InputError(f"{min(unused)} has no effect with max_new_tokens=0, which generates no answers")
        if self.holdout == 1 and (unused := keywords.keys() & {"seed", "shuffle"}):
            raise InputError(f"{min(unused)} has no effect with holdout=1, which scores every pair")

    def get_training_keywords(self, has_vector: bool) -> dict[str, Any]:
        """Return the options for `train`, which a given vector does not take."""
        keywords = self.to_keywords(TrainOptions)
        keywords.pop("layers", None)
        if keywords and has_vector:
            raise InputError(
                f'calibrating a given vector takes no option "{min(keywords)}", which applies to training; '
                "omit the option or the vector"
            )
        return keywords

    def split_pairs(self, pairs: PairSet, has_vector: bool) -> tuple[list[int], list[int]]:
        """Return the indices of the training pairs and of the scored pairs."""
        if self.holdout == 1:
            if not has_vector:
                raise InputError("holdout=1 leaves no pair to train on; give a vector, or a smaller holdout")
            return [], list(range(len(pairs)))
        training, held_out = split_pair_indices(pairs, self.holdout, self.shuffle, self.seed, not has_vector)
        return training, self.sample_scored_pairs(held_out)

    def sample_scored_pairs(self, indices: list[int]) -> list[int]:
        if self.holdout is None and len(indices) > MAX_SCORED_PAIRS:
            return sorted(Random(self.seed).sample(indices, MAX_SCORED_PAIRS))
        return indices
