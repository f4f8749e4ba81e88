"""Generate answers with the steered model, and judge them with the same model, unsteered."""

import reprlib
from collections.abc import Sequence
from itertools import batched
from random import Random

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity

from steer_kernels.batching.prefixes import count_common_prefix
from steer_kernels.capturing.buffer import ActivationBuffer
from steer_kernels.capturing.options import CaptureOptions
from steer_kernels.capturing.reader import read_layers
from steer_kernels.datasets.examples import load_bundled_prompts
from steer_kernels.elicitation.answer_generation import AnswerGenerator
from steer_kernels.elicitation.reasoning import can_start_reasoning
from steer_kernels.errors import InputError
from steer_kernels.evaluation.answer_metrics import TRAIT_THRESHOLD, Answer, is_repetitive
from steer_kernels.evaluation.options import Judge
from steer_kernels.generation.requests import Request
from steer_kernels.models import structure
from steer_kernels.models.layers import find_text_layers
from steer_kernels.models.types import Model, Tokenizer
from steer_kernels.text.encoding import Encoded, EncodedTexts
from steer_kernels.values.encoding import Encoding
from steer_kernels.values.pairs import Text
from steer_kernels.values.vector import SteeringVector

# These two thresholds agreed best with the benchmark's judges on its development traits, at 0.89.
_MIN_TRAIT_FRACTION = 1 / 3
_MIN_TOPIC_COSINE = 0.08

_MIN_BASELINE_PROMPTS = 8  # an answer is judged relative to the mean of the unsteered answers
_MAX_SAMPLED_PAIRS = 32
# By device type. On an H100, an 8B model decodes 256 rows in twice the time of 32; a CPU pays for each row.
_PREFETCH_ROW_COUNTS = {"cuda": 96}


class AnswerScorer:
    """Represents each answer by the mean of its hidden states at the middle layer.

    An answer shows the trait if that lies a third of the distance from the unsteered answers to the
    positives, along the pairs' mean difference. It is on topic if it deviates from the mean answer in the
    direction in which its prompt deviates from the mean prompt.
    """

    def __init__(
        self,
        model: Model,
        tokenizer: Tokenizer,
        pairs: EncodedTexts,
        prompts: Sequence[Text],
        judge: Judge | None,
        max_new_tokens: int,
        pair_states: Tensor | None = None,
    ) -> None:
        """`pairs` come from `encode_answers`. `judge` replaces the verdict on the trait.

        `pair_states` [2, N, D] are those at `get_scoring_layer`, if the caller has already captured them.
        """
        self._model, self._prompts, self._judge = model, list(prompts), judge
        self._layers = [get_scoring_layer(model)]
        fillers = load_bundled_prompts("judging")[: max(_MIN_BASELINE_PROMPTS - len(prompts), 0)]
        self._generator = AnswerGenerator(
            model, tokenizer, [*prompts, *fillers], pairs.encoding, max_new_tokens
        )
        topics = self._capture_states(_exclude_template_tokens(self._generator.prompt_ids))
        self._topics = (topics - topics.mean(0))[: len(prompts)]
        if pair_states is None:
            pair_states = capture_pair_states(model, pairs.texts, self._layers)[:, 0]
        self._positive, self._negative = pair_states.mean(1)
        self._texts: dict[tuple[SteeringVector, float], Sequence[str]] = {}
        self.baseline_answers: list[Answer] = []
        # Whether judging can fail for a cause that the unsteered answers already reveal.
        self.can_fail = bool(judge) or can_start_reasoning(tokenizer, self._generator.prompt_ids[0])

    def evaluate_settings(
        self,
        settings: Sequence[tuple[SteeringVector, float]],
        upcoming: Sequence[tuple[SteeringVector, float]] = (),
    ) -> list[list[Answer]]:
        """Return the judged answers of the unsteered model, then those under each vector and strength.

        If the generation call has rows to spare, they generate the `upcoming` settings for a later call.
        """
        steered, count = [setting for setting in settings if setting[1]], len(self._prompts)
        unsteered = [] if self.baseline_answers else list(map(Request, self._generator.prompt_ids))
        if (missing := [setting for setting in steered if setting not in self._texts]) or unsteered:
            row_count = _PREFETCH_ROW_COUNTS.get(structure.get_input_device(self._model).type, 0)
            spare_count = max((row_count - len(unsteered)) // count - len(missing), 0)
            missing += [setting for setting in upcoming if setting not in self._texts][:spare_count]
            requests = [r for setting in missing for r in self._generator.build_requests(*setting)[:count]]
            texts = self._generator.generate_answers(unsteered + requests)
            self._texts.update(zip(missing, batched(texts[len(unsteered) :], count), strict=True))
            if unsteered:
                self.set_baseline(texts[: len(unsteered)])
        texts = [text for setting in steered for text in self._texts[setting]]
        answers = self.score_texts([strength for _, strength in steered], texts) if steered else []
        return [self.baseline_answers, *(answers.pop(0) if s else self.baseline_answers for _, s in settings)]

    def set_baseline(self, texts: list[str]) -> None:
        """Take `texts` as the unsteered model's answers."""
        states, count = self._capture_states(self._generator.encode_answers(texts)), len(self._prompts)
        self._baseline_mean = states.mean(0)
        (self.baseline_answers,) = self.score_texts([0.0], texts[:count], states[:count])

    def score_texts(
        self, strengths: Sequence[float], texts: list[str], states: Tensor | None = None
    ) -> list[list[Answer]]:
        """Judge `texts`, which answer every prompt at the first strength, then at the next."""
        count, prompts = len(self._prompts), self._prompts * len(strengths)
        encoded = self._generator.encode_answers(texts, count)
        deviations = (self._capture_states(encoded) if states is None else states) - self._baseline_mean
        cosines = cosine_similarity(deviations, self._topics.repeat(len(strengths), 1)).tolist()
        scores = _call_judge(self._judge, prompts, texts) if self._judge else self._score_trait(deviations)
        answers = (
            Answer(
                prompt=prompts[row],
                strength=strengths[row // count],
                trait=scores[row],
                loops=is_repetitive(text, encoded[row].ids[encoded[row].answer :]),
                on_topic=bool(text.strip()) and cosines[row] >= _MIN_TOPIC_COSINE,
                text=text,
            )
            for row, text in enumerate(texts)
        )
        return list(map(list, batched(answers, count)))

    def _score_trait(self, deviations: Tensor) -> list[float]:
        gap = self._positive - self._negative
        # The lower bound applies if the unsteered answers already resemble the positives.
        distance = torch.maximum((self._positive - self._baseline_mean) @ gap, gap @ gap / 3)
        scores = deviations @ gap / distance / _MIN_TRAIT_FRACTION * TRAIT_THRESHOLD
        return scores.nan_to_num().clamp(0, 1).tolist()

    def _capture_states(self, texts: list[Encoded]) -> Tensor:
        return _capture_mean_states(self._model, texts, self._layers)[0]


def get_scoring_layer(model: Model) -> int:
    layers = find_text_layers(model)
    return layers[len(layers) // 2]


def capture_pair_states(model: Model, texts: Sequence[Encoded], layers: Sequence[int]) -> Tensor:
    """Return the states [2, L, N, D] of a sample of pairs. `texts` lists positives, then negatives."""
    count = len(texts) // 2
    sample = Random(0).sample(range(count), min(count, _MAX_SAMPLED_PAIRS))
    sampled = [texts[offset + index] for offset in (0, count) for index in sample]
    return _capture_mean_states(model, sampled, layers).unflatten(1, (2, -1)).transpose(0, 1)


def _capture_mean_states(model: Model, texts: list[Encoded], layers: Sequence[int]) -> Tensor:
    """Return each text's mean over its `read` span, [L, N, D], in fp64 on the CPU."""
    buffer = ActivationBuffer(layers, [len(texts)], structure.get_input_device(model))
    encoded = EncodedTexts(texts, Encoding(), lambda _: "a prompt or its answer")
    read_layers(model, encoded, layers, buffer, CaptureOptions())
    return buffer.split_sides()[0].cpu().double()


def _exclude_template_tokens(prompts: Sequence[list[int]]) -> list[Encoded]:
    """Read each prompt between the prefix and the suffix that all prompts share."""
    prefix, suffix = (
        min(count_common_prefix(prompts[0][::step], ids[::step]) for ids in prompts) for step in (1, -1)
    )
    padded = [ids if len(ids) > 1 else ids * 2 for ids in prompts]  # a first token is never read
    return [Encoded(ids, range(max(prefix, 1), len(ids) - suffix) or range(1, len(ids)), 0) for ids in padded]


def _call_judge(judge: Judge, prompts: list[Text], answers: list[str]) -> list[float]:
    result = judge(prompts, answers)
    try:
        scores = [float(score) for score in result]
    except (TypeError, ValueError, RuntimeError):
        raise InputError(f"judge must return a number for each answer, got {reprlib.repr(result)}") from None
    if len(scores) != len(answers):
        raise InputError(
            f"judge returned {len(scores)} scores for {len(answers)} answers; return one for each"
        )
    if invalid := [score for score in scores if not 0 <= score <= 1]:
        raise InputError(f"judge must return scores from 0 to 1, got {invalid[0]:g}")
    return scores
