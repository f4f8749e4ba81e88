"""The token sequences that tuning trains on: the pairs' sides and the model's own answers."""

import math
import re
from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

from steer_kernels.batching.prefixes import count_common_prefix
from steer_kernels.datasets.examples import load_factual_prompts
from steer_kernels.elicitation.reasoning import encode_answer_prompts
from steer_kernels.generation.requests import Request
from steer_kernels.generation.tokens import generate_tokens, get_stop_ids
from steer_kernels.models import structure
from steer_kernels.models.types import Model, Tokenizer
from steer_kernels.steering.edits import Edit
from steer_kernels.text.encoding import Encoded, EncodedTexts
from steer_kernels.values.encoding import Encoding
from steer_kernels.values.pairs import Text

_MAX_BREVITY_RATIO = 0.5  # of the sides' lengths in characters
_MIN_FACT_TOKENS, _MAX_FACT_TOKENS = 4, 16
_FIRST_SENTENCE = re.compile(r".+?(?:[.!?:](?=\s|$)|[。！？])", re.DOTALL)


class EncodedPair(NamedTuple):
    positive: Encoded
    negative: Encoded


class TrainingTexts:
    """Builds texts whose loss starts at `answer`. None exceeds the model's context."""

    def __init__(self, model: Model, tokenizer: Tokenizer, encoding: Encoding) -> None:
        self._model, self._tokenizer, self._encoding = model, tokenizer, encoding
        self._context_length = structure.get_context_length(model)
        self.stop_ids = sorted(get_stop_ids(model, tokenizer))

    def append_stop_token(self, text: Encoded) -> Encoded:
        """Append the stop token that ended the previous turn, if there is one."""
        stops = [token for token in text.ids[1 : text.answer] if token in self.stop_ids]
        return text._replace(ids=text.ids + stops[-1:]) if self._encoding.templated else text

    def insert_opening(self, text: Encoded, own_answer: Encoded) -> Encoded:
        """Return `text` with the first sentence of `own_answer` as context before its answer."""
        if not (opening := _FIRST_SENTENCE.match(self._decode_answer(own_answer))):
            return text
        context = text.ids[: text.answer] + self._encode_text(opening[0])
        ids = (
            context
            + self._encode_text(f"{opening[0]} {self._decode_answer(text)}")[len(context) - text.answer :]
        )
        fits = len(context) < len(ids) <= (self._context_length or len(ids))
        return Encoded(ids, range(0), len(context)) if fits else text

    def end_after_first_sentence(self, own_answer: Encoded) -> Encoded | None:
        """Return a text whose answer is the stop token, after the first sentence of `own_answer`."""
        if not (opening := _FIRST_SENTENCE.match(self._decode_answer(own_answer))):
            return None
        ids = own_answer.ids[: own_answer.answer] + self._encode_text(opening[0])
        ended = self.append_stop_token(own_answer._replace(ids=ids))
        return ended._replace(answer=len(ids)) if len(ended.ids) > len(ids) else None

    def encode_continuation(self, text: Encoded) -> list[int]:
        """Return the tokens that the answer has when it follows another sentence."""
        return self._encode_text(f" {self._decode_answer(text).lstrip()}")

    def encode_prompts(self, prompts: Sequence[Text]) -> list[list[int]]:
        return [text.ids for text in encode_answer_prompts(self._tokenizer, prompts, self._encoding).texts]

    def generate_factual_answers(self, max_count: int) -> list[Encoded]:
        """Return the start of the model's answer to each bundled question, up to its first full stop."""
        prompts = [
            text for text in load_factual_prompts() if self._encoding.templated or isinstance(text, str)
        ]
        prompt_ids = [
            ids for ids in self.encode_prompts(prompts) if len(ids) < (self._context_length or math.inf)
        ]

        def truncate_answer(text: Encoded) -> Encoded:
            indices = range(text.answer + _MIN_FACT_TOKENS, len(text.ids))
            ends = (index for index in indices if str(self._tokenizer.decode(text.ids[index])).strip() == ".")
            return text._replace(ids=text.ids[: next(ends, None)])

        return list(map(truncate_answer, self.generate_answers(prompt_ids[:max_count], _MAX_FACT_TOKENS)))

    def generate_answers(
        self, prompts: Sequence[list[int]], token_count: int, edits: Sequence[Edit] = ()
    ) -> list[Encoded]:
        """Return greedy answers. One that ends before `token_count` tokens gets a stop token."""
        if self._context_length:
            token_count = max(min(token_count, self._context_length - max(map(len, prompts), default=0)), 1)
        requests = [Request(ids, edits) for ids in prompts]
        completions = generate_tokens(self._model, self._tokenizer, requests, token_count)
        return [
            Encoded(prompt + (completion.ids + self.stop_ids[:1])[:token_count], range(0), len(prompt))
            for prompt, completion in zip(prompts, completions, strict=True)
        ]

    def _decode_answer(self, text: Encoded) -> str:
        return str(self._tokenizer.decode(text.ids[text.answer :], skip_special_tokens=True))

    def _encode_text(self, text: str) -> list[int]:
        return self._tokenizer(text, add_special_tokens=False).input_ids


def get_prompt(text: Encoded) -> tuple[int, ...]:
    return tuple(text.ids[: text.answer])


def detect_brevity(tokenizer: Tokenizer, pairs: Sequence[EncodedPair]) -> bool:
    """Return whether the positives are so much shorter than the negatives that their length is the trait."""
    lengths = ([len(tokenizer.decode(side.ids[side.answer :])) for side in pair] for pair in pairs)
    return median(positive / max(negative, 1) for positive, negative in lengths) <= _MAX_BREVITY_RATIO


def split_sides(pairs: EncodedTexts, sign: int) -> list[EncodedPair]:
    """Return each pair's sides, swapped if `sign` is -1. A plain text's answer starts where they differ."""

    def locate_answer(text: Encoded, other: Encoded) -> Encoded:
        start = text.answer or count_common_prefix(text.ids, other.ids)
        return text._replace(answer=max(min(start, len(text.ids) - 1), 1))

    count = len(pairs.texts) // 2
    sides = zip(*(pairs.texts[:count], pairs.texts[count:])[::sign], strict=True)
    return [
        EncodedPair(locate_answer(first, second), locate_answer(second, first)) for first, second in sides
    ]
