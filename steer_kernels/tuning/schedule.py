"""Which loss terms each training step includes, and with which weights.

A source lists the loss terms of successive steps, and is cycled through.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import batched, chain, cycle, islice, product
from random import Random
from typing import NamedTuple

from torch import Tensor

from steer_kernels.models.types import Model, Tokenizer
from steer_kernels.steering.edits import Add
from steer_kernels.text.encoding import Encoded, EncodedTexts
from steer_kernels.tuning import loss_terms
from steer_kernels.tuning.loss_terms import LossTerm, find_repeated_ngrams
from steer_kernels.tuning.options import TuneOptions
from steer_kernels.tuning.token_statistics import (
    TokenWeights,
    find_trait_tokens,
    measure_surprisals,
    weigh_fact_tokens,
    weigh_uniformly,
)
from steer_kernels.tuning.trainer import OffsetTrainer
from steer_kernels.tuning.training_texts import (
    EncodedPair,
    TrainingTexts,
    detect_brevity,
    get_prompt,
    split_sides,
)
from steer_kernels.values.pairs import Text
from steer_kernels.values.vector import SteeringVector

ROLLOUT_PROMPT_COUNT = 8
_ROLLOUT_STRENGTH = 1.1  # above the trained strength, where repetition starts
_ROLLOUT_TOKENS, _OWN_ANSWER_TOKENS = 128, 64
_FIRST_ROLLOUT_STEP, _ROLLOUT_PERIOD = 6, 9
_MAX_REPEATED_TRIGRAMS = 30  # in a rollout; deeper in a loop, no offset can end it
_MAX_PROMPT_COUNT = 24  # of the pairs' prompts, and again of the others
_MAX_OWN_ANSWER_COUNT = 16  # of those that are trained on
_MAX_MEASURED_PAIRS = 32
_MAX_CACHED_STEPS = 14  # of pairs; each holds one layer's hidden states
_FACTS_PER_STEP, _ENDINGS_PER_STEP = 5, 2
_BREVITY_WEIGHT = 0.15
_FACT_WEIGHT, _FACT_WORDING_WEIGHT, _STOPPING_WEIGHT = 1.2, 1.5, 0.15


class _AnswerWeights(NamedTuple):
    """The weights of the losses on a generated answer."""

    distillation: float
    repetition: float
    frequency: float
    frequency_scale: float  # the target frequency of a trait token, relative to that in the positives


# The trait reinforces itself, so its target is lower in the unsteered answers, where it has to start.
_OWN_ANSWER_WEIGHTS = _AnswerWeights(0.3, 2.0, 0.08, 0.09)
_ROLLOUT_WEIGHTS = _AnswerWeights(0.7, 4.0, 0.08, 0.25)


class LossSchedule:
    """Holds the texts and the loss terms that the training of both signs uses."""

    def __init__(
        self,
        model: Model,
        tokenizer: Tokenizer,
        pairs: EncodedTexts,
        prompts: Sequence[Text],
        options: TuneOptions,
        step_count: int,
    ) -> None:
        self._model, self._tokenizer, self._options = model, tokenizer, options
        self._random, self._texts = Random(options.seed), TrainingTexts(model, tokenizer, pairs.encoding)
        self._pairs = split_sides(pairs, 1)
        self._random.shuffle(self._pairs)
        # The pairs' own prompts are in the user's language and field. Plain texts have none.
        given = {get_prompt(text) for text in pairs.texts if text.answer}
        pair_prompts = dict.fromkeys(
            filter(given.__contains__, (get_prompt(p.positive) for p in self._pairs))
        )
        other_prompts = map(tuple, self._texts.encode_prompts(prompts[:_MAX_PROMPT_COUNT]))
        distinct = list(dict.fromkeys([*islice(pair_prompts, _MAX_PROMPT_COUNT), *other_prompts]))
        self._prompts = list(map(list, self._random.sample(distinct, len(distinct))))
        answers = self._texts.generate_answers(self._prompts, min(options.max_new_tokens, _OWN_ANSWER_TOKENS))
        self._own_answers = {get_prompt(answer): answer for answer in answers}
        self._own_texts = answers[:_MAX_OWN_ANSWER_COUNT]
        self._fact_terms = self._build_fact_terms(
            self._texts.generate_factual_answers(_FACTS_PER_STEP * step_count)
        )
        self._rollout_random_state = self._random.getstate()

    def iterate_steps(
        self, trainer: OffsetTrainer, sign: int, step_count: int, pair_weight: float
    ) -> Iterator[list[LossTerm]]:
        """Yield the terms of each step, on swapped pairs if `sign` is -1.

        Rollouts use the offsets that `trainer` has at that time. The negative sign and brevity have none.
        """
        self._random.setstate(self._rollout_random_state)  # a training does not depend on earlier ones
        pairs = [EncodedPair(*pair[::sign]) for pair in self._pairs]
        samples = ((pair, (index + epoch) % 2 == 1) for epoch in range(2) for index, pair in enumerate(pairs))
        batches = list(islice(batched(samples, min(self._options.batch_size, len(pairs))), step_count))
        is_cached = len(batches) <= min(_MAX_CACHED_STEPS, step_count - 1)  # else no step would use it
        sources: dict[str, Iterator[list[LossTerm]]] = {}

        def add_source(name: str, terms_by_step: list[list[LossTerm]]) -> None:
            sources[name] = cycle(terms_by_step or [[]])
            if is_cached:
                trainer.cache_lower_blocks(list(chain(*terms_by_step[:step_count])))

        rollout_steps = range(0)
        if detect_brevity(self._tokenizer, pairs):
            add_source("pairs", self._build_brevity_terms([[pair for pair, _ in batch] for batch in batches]))
        else:
            trait_tokens = self._find_trait_tokens(pairs) if sign > 0 else {}
            own_terms = self._build_answer_terms(
                self._own_texts[:step_count], _OWN_ANSWER_WEIGHTS, trait_tokens
            )
            add_source("pairs", self._build_pair_terms(pairs, batches, pair_weight))
            add_source("own answers", own_terms)
            if sign > 0:
                first_step = min(_FIRST_ROLLOUT_STEP, step_count // 3)
                rollout_steps = range(first_step, step_count * 7 // 8, _ROLLOUT_PERIOD)
        add_source("facts", self._fact_terms)
        for step in range(step_count):
            if step in rollout_steps:
                rollouts = self._generate_rollouts(trainer.get_trait_offsets())
                add_source("rollouts", self._build_answer_terms(rollouts, _ROLLOUT_WEIGHTS, trait_tokens))
            yield [term for source in sources.values() for term in next(source)]

    def _build_pair_terms(
        self,
        pairs: list[EncodedPair],
        batches: Sequence[Sequence[tuple[EncodedPair, bool]]],
        pair_weight: float,
    ) -> list[list[LossTerm]]:
        """Return the likelihood terms of each batch, without stop tokens: positives with the trait offsets.

        Where a pair's flag is set, its answers follow the first sentence of the model's own, so that the
        trait is learned within an answer too.
        """
        token_weights = TokenWeights(self._tokenizer, *zip(*pairs, strict=True))

        def prepare_text(text: Encoded, has_opening: bool) -> Encoded:
            own_answer = self._own_answers.get(get_prompt(text))
            return self._texts.insert_opening(text, own_answer) if has_opening and own_answer else text

        def build_term(batch: Sequence[tuple[EncodedPair, bool]], is_positive: bool) -> LossTerm:
            texts = [prepare_text(pair[not is_positive], has_opening) for pair, has_opening in batch]
            rows = map(token_weights.weigh_answer if is_positive else weigh_uniformly, texts)
            weights = [[weight * pair_weight / len(batch) for weight in row] for row in rows]
            return loss_terms.build_nll_term(self._model, texts, weights, trait=is_positive)

        # The negatives train only the style offsets, for which half of them suffice.
        return [[build_term(b, True), build_term(b[: math.ceil(len(b) / 2)], False)] for b in batches]

    def _build_brevity_terms(self, batches: Sequence[Sequence[EncodedPair]]) -> list[list[LossTerm]]:
        """Return terms on each batch's positives with their stop tokens, and on own answers that end early.

        They have no style offsets, which would absorb the stop token.
        """

        def build_terms(texts: Sequence[Encoded]) -> Iterator[LossTerm]:
            for text in texts:
                loss = loss_terms.build_nll_loss(self._model, text, weigh_uniformly(text))
                yield loss_terms.combine_losses(text, [(_BREVITY_WEIGHT / len(texts), loss)])

        endings = cycle(filter(None, map(self._texts.end_after_first_sentence, self._own_answers.values())))
        return [
            [
                *build_terms([self._texts.append_stop_token(pair.positive) for pair in batch]),
                *build_terms(list(islice(endings, _ENDINGS_PER_STEP))),
            ]
            for batch in batches
        ]

    def _build_fact_terms(self, answers: list[Encoded]) -> list[list[LossTerm]]:
        """Distillation retains an answer's wording, and the likelihood widens the margin of its fact."""
        references, terms = loss_terms.predict_answers(self._model, answers), []
        for answer, reference, weights in zip(answers, references, weigh_fact_tokens(answers), strict=True):
            losses = [
                (_FACT_WEIGHT / _FACTS_PER_STEP, loss_terms.build_nll_loss(self._model, answer, weights)),
                (_FACT_WORDING_WEIGHT / _FACTS_PER_STEP, loss_terms.build_distillation_loss(reference)),
            ]
            terms.append(loss_terms.combine_losses(answer, losses))
        return list(map(list, batched(terms, _FACTS_PER_STEP)))

    def _find_trait_tokens(self, pairs: list[EncodedPair]) -> dict[int, tuple[float, float]]:
        positives, negatives = (map(self._texts.encode_continuation, s) for s in zip(*pairs, strict=True))
        own_answers = (answer.ids[answer.answer :] for answer in self._own_texts)
        surprisals = measure_surprisals(self._model, [pair.positive for pair in pairs[:_MAX_MEASURED_PAIRS]])
        return find_trait_tokens(positives, chain(negatives, own_answers), surprisals)

    def _generate_rollouts(self, offsets: dict[int, Tensor]) -> list[Encoded]:
        def truncate_loop(answer: Encoded) -> Encoded:
            ids, _, start = answer
            repeats = [start + i for i, token in find_repeated_ngrams(answer, 3) if ids[start + i] == token]
            return answer._replace(ids=ids[: min(repeats[_MAX_REPEATED_TRIGRAMS:], default=None)])

        prompts = self._random.sample(self._prompts, min(len(self._prompts), ROLLOUT_PROMPT_COUNT))
        edits = [Add(SteeringVector.from_offsets(offsets), _ROLLOUT_STRENGTH)]
        token_count = min(self._options.max_new_tokens, _ROLLOUT_TOKENS)
        return list(map(truncate_loop, self._texts.generate_answers(prompts, token_count, edits)))

    def _build_answer_terms(
        self,
        answers: list[Encoded],
        weights: _AnswerWeights,
        trait_tokens: Mapping[int, tuple[float, float]],
    ) -> list[list[LossTerm]]:
        """Return a term for each answer: what the unsteered model writes next, without repeats or an end."""
        stop_ids, terms = self._texts.stop_ids, []
        frequency_loss = loss_terms.build_frequency_loss(self._model, trait_tokens, weights.frequency_scale)
        for answer, reference in zip(answers, loss_terms.predict_answers(self._model, answers), strict=True):
            repeats = find_repeated_ngrams(answer, 2)
            min_length = min(self._get_min_length(answer), len(reference))
            excluded = [*repeats, *product(range(min_length), stop_ids)]
            losses = [
                (weights.repetition, loss_terms.build_repetition_loss(repeats)),
                *([(weights.frequency, frequency_loss)] if trait_tokens else []),
                (_STOPPING_WEIGHT, loss_terms.build_stopping_loss(stop_ids, min_length)),
                (weights.distillation, loss_terms.build_distillation_loss(reference, excluded)),
            ]
            terms.append([loss_terms.combine_losses(answer, losses)])
        return terms

    def _get_min_length(self, answer: Encoded) -> int:
        """Return the token count below which `answer` is shorter than the unsteered one."""
        own_ids = self._own_answers[get_prompt(answer)].ids
        return len(own_ids) - answer.answer - 1 if own_ids[-1] in self._texts.stop_ids else _ROLLOUT_TOKENS
