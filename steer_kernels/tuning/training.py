"""The training loop, with its initial offsets and its learning rate schedule."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from steer_kernels.errors import DegenerateError
from steer_kernels.models.types import Model, Tokenizer
from steer_kernels.report.progress import create_progress_bar, suppress_progress
from steer_kernels.text.encoding import EncodedTexts
from steer_kernels.tuning.options import TuneOptions
from steer_kernels.tuning.schedule import LossSchedule
from steer_kernels.tuning.trainer import OffsetTrainer
from steer_kernels.values.pairs import Text

_INITIAL_SCALE = 0.15  # of the pairs' mean difference
_NEGATIVE_STEP_FRACTION = 0.2
_DECAY_FRACTION = 0.4  # of the steps, over which the learning rate falls to zero


class OffsetTraining:
    """Trains offsets repeatedly on the same texts. Use it inside `freeze_parameters`."""

    def __init__(
        self,
        model: Model,
        tokenizer: Tokenizer,
        pairs: EncodedTexts,
        states: Mapping[int, Tensor],
        prompts: Sequence[Text],
        options: TuneOptions,
    ) -> None:
        """`states` are the pairs' mean states [2, N, D] by steered layer. Rollouts answer `prompts`."""
        sides = torch.stack(list(states.values()), 1)
        difference, scale = sides[0].mean(1) - sides[1].mean(1), sides.abs().median().item()
        if difference.abs().max() <= 1e-5 * scale:
            raise DegenerateError(
                "both sides of the pairs give the same hidden states; use sides that differ"
            )
        self._model, self._layers = model, list(states)
        self._initial_offsets = _INITIAL_SCALE * difference / len(states)
        self._rate = options.learning_rate * scale * min(16 / len(states), 4)  # normalized to 16 layers
        self.step_count = options.resolve_steps(len(pairs.texts) // 2)
        self._schedule = LossSchedule(model, tokenizer, pairs, prompts, options, self.step_count)

    def train_offsets(self, sign: int, pair_weight: float) -> dict[int, Tensor]:
        """Return the offsets by layer for strengths of `sign`. `pair_weight` scales the pairs' likelihood."""
        step_count = self.step_count if sign > 0 else math.ceil(_NEGATIVE_STEP_FRACTION * self.step_count)
        trainer = OffsetTrainer(self._model, self._layers, sign * self._initial_offsets)
        description = "Tuning" if sign > 0 else "Tuning the opposite"
        with create_progress_bar(step_count, description, " steps") as bar, suppress_progress():
            for step, terms in enumerate(
                self._schedule.iterate_steps(trainer, sign, step_count, pair_weight)
            ):
                trainer.step(terms, self._rate * min(1, (1 - step / step_count) / _DECAY_FRACTION))
                bar.update()
        return trainer.get_trait_offsets()
