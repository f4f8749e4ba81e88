"""Generate pairs of answers to prompts that differ in their instruction."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from steer_kernels.datasets.examples import load_bundled_prompts
from steer_kernels.elicitation.answer_generation import AnswerGenerator
from steer_kernels.elicitation.options import ElicitOptions
from steer_kernels.errors import InputError
from steer_kernels.generation.requests import Request
from steer_kernels.models.types import Model, Tokenizer
from steer_kernels.values.encoding import Encoding
from steer_kernels.values.pairs import Pair, Text

_COMPLETE_SENTENCES = re.compile(r".*(?:\D[.!?](?=\s|$)|[。！？])", re.DOTALL)


class InstructedPrompt(NamedTuple):
    """A prompt with the positive instruction, with the negative one, and with neither."""

    positive: Text
    negative: Text
    uninstructed: Text


def load_elicitation_prompts() -> list[str]:
    return load_bundled_prompts("eliciting") + load_bundled_prompts("practice")


def generate_answer_pairs(
    model: Model,
    tokenizer: Tokenizer,
    prompts: Sequence[InstructedPrompt],
    encoding: Encoding,
    max_new_tokens: int = ElicitOptions.max_new_tokens,
    guidance: float = ElicitOptions.guidance,
) -> list[Pair]:
    """Return a pair of greedy answers for each prompt whose two answers are non-empty and differ.

    A small model follows instructions weakly, so the positive side is decoded with guidance: its
    log-probabilities move away from those after the negative prompt, by `guidance` times the difference.
    """
    *sides, uninstructed = zip(*prompts, strict=True)
    positive, negative = (AnswerGenerator(model, tokenizer, side, encoding, max_new_tokens) for side in sides)
    requests = [
        Request(ids, contrast_ids=contrast_ids if guidance else None, guidance=guidance)
        for ids, contrast_ids in zip(positive.prompt_ids, negative.prompt_ids, strict=True)
    ]
    generator = min(positive, negative, key=lambda side: side.max_new_tokens)
    texts = generator.generate_answers([*requests, *map(Request, negative.prompt_ids)])
    answers = list(map(_drop_incomplete_sentence, texts))
    pairs = map(Pair, answers[: len(prompts)], answers[len(prompts) :], uninstructed)
    if usable := [p for p in pairs if p.positive and p.negative and p.positive != p.negative]:
        return usable
    raise InputError(
        f"the model answers alike under both instructions, for all {len(prompts)} prompts; "
        "use instructions that differ more, a larger model, or pairs of answers"
    )


def _drop_incomplete_sentence(text: str) -> str:
    """Cut `text` after its last complete sentence, unless that removes more than half of it."""
    complete = _COMPLETE_SENTENCES.match(text)
    return (complete[0] if complete and 2 * complete.end() >= len(text) else text).strip()
