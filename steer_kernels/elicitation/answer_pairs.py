"""Convert users' pairs, which contrast answers or instructions, to two answers to one prompt."""

import json
import re
import reprlib
from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Literal

from steer_kernels.batching.prefixes import count_common_prefix
from steer_kernels.elicitation.guided_answers import (
    InstructedPrompt,
    generate_answer_pairs,
    load_elicitation_prompts,
)
from steer_kernels.errors import InputError
from steer_kernels.models.types import Model, Tokenizer
from steer_kernels.text.encoding import EncodedTexts, encode_pairs
from steer_kernels.values.encoding import Encoding
from steer_kernels.values.pairs import Pair

type _Turns = list[Mapping[str, str]]

_MAX_ELICITED_PAIRS = 24
_LAST_SENTENCES = re.compile(r"(?:[.!?:\]][^\w\s]*\s|[\n。！？：])\W*(\w.*)", re.DOTALL)
_OPEN_ENDING = re.compile(r"(?:[:：\]>]|\[/\w+\].*)\s*$")  # "Answer:", or the tag of a chat template


def resolve_objective(pairs: Sequence[Pair], objective: str) -> str:
    """Return "answer" or "instruction". Raise if `objective` is "auto" and the pairs are ambiguous."""
    if objective != "auto":
        return objective
    if detected := detect_objective(pairs):
        return detected
    example = next(filter(None, map(_find_shared_ending, pairs)))
    raise InputError(
        f"both sides of most pairs end in the same sentences, such as {reprlib.repr(example)}, so "
        'they may be texts or instructions; give objective="answer" (--objective answer) to use them as '
        'written, or objective="instruction" to have the model answer them'
    )


def detect_objective(pairs: Sequence[Pair]) -> Literal["answer", "instruction"] | None:
    """Return what the sides of most pairs differ in, or None if that is ambiguous.

    Plain texts that end in the same sentences are instructions if a few beginnings recur with different
    endings, and answers if one closed ending, such as a signature, follows different beginnings.
    """
    if 2 * sum(map(_has_instructions, pairs)) > len(pairs):
        return "instruction"
    shared = [(pair, ending) for pair in pairs if (ending := _find_shared_ending(pair))]
    if 2 * len(shared) <= len(pairs):
        return "answer"
    endings = {ending for _, ending in shared}
    beginnings = {(p.positive[: -len(ending)], p.negative[: -len(ending)]) for p, ending in shared}
    if len(endings) > 1 and 2 * len(beginnings) <= len({(p.positive, p.negative) for p, _ in shared}):
        return "instruction"
    is_signature = len(endings) == 1 < len(beginnings) and not _OPEN_ENDING.search(str(shared[0][0].positive))
    return "answer" if is_signature else None


def _has_instructions(pair: Pair) -> bool:
    """Return whether the sides are conversations whose answer is the same, or is yet to be generated."""
    positive, negative = pair.positive, pair.negative
    if isinstance(positive, str) or isinstance(negative, str):
        return False
    return positive[-1] == negative[-1] or positive[-1]["role"] != "assistant"


def _find_shared_ending(pair: Pair) -> str:
    """Return the complete sentences in which both sides end, if they are plain texts without a prompt."""
    positive, negative = pair.positive, pair.negative
    if pair.prompt or not (isinstance(positive, str) and isinstance(negative, str)):
        return ""
    suffix_length = count_common_prefix(positive[::-1], negative[::-1])
    matches = (_LAST_SENTENCES.search(side[-suffix_length - 1 :]) for side in (positive, negative))
    return min((match[1] if match else "" for match in matches), key=len)


def build_answer_pairs(
    model: Model, tokenizer: Tokenizer, pairs: Sequence[Pair], encoding: Encoding, objective: str
) -> tuple[list[Pair], Encoding]:
    """Return `pairs` as two answers to one prompt, and the encoding that reads each over its answer.

    For the objective "instruction" the model generates the answers. For "answer" the pairs keep their order.
    """
    encoding = Encoding.from_recorded(encoding, token="mean")
    if objective == "answer":
        return [_remove_system_prompts(pair) for pair in pairs], encoding
    used = encode_pairs(tokenizer, pairs, Encoding.from_recorded(encoding, token="last")).encoding
    answers = generate_answer_pairs(model, tokenizer, _collect_instructed_prompts(pairs), used)
    return answers, encoding if used.templated else Encoding.from_recorded(encoding, chat=False)


def encode_answers(
    model: Model, tokenizer: Tokenizer, pairs: Sequence[Pair], encoding: Encoding, objective: str = "auto"
) -> EncodedTexts:
    """Encode the result of `build_answer_pairs`, and validate it against the model's context."""
    objective = resolve_objective(pairs, objective)
    encoded = encode_pairs(tokenizer, *build_answer_pairs(model, tokenizer, pairs, encoding, objective))
    encoded.validate_context(model)
    return encoded


def _collect_instructed_prompts(pairs: Sequence[Pair]) -> list[InstructedPrompt]:
    """Return the distinct prompts of `pairs`. If system prompts differ, bundled prompts are appended."""
    prompts, system_pairs = [], []
    for number, pair in enumerate(pairs, 1):
        if isinstance(pair.positive, str) or isinstance(pair.negative, str):
            if pair.prompt:
                raise InputError(
                    f'pair {number} has a prompt, so its sides are answers; use objective="answer", or '
                    "give the instructions as system messages"
                )
            prompts.append(InstructedPrompt(pair.positive, pair.negative, pair.negative))
            continue
        sides = [turns[:-1] if turns[-1]["role"] == "assistant" else turns for turns in _join_prompt(pair)]
        (positive_system, _), (negative_system, uninstructed) = map(_split_system_prompt, sides)
        if positive_system == negative_system:
            uninstructed = sides[1]
        else:
            system_pairs.append((positive_system, negative_system))
        if uninstructed:
            prompts.append(InstructedPrompt(sides[0], sides[1], uninstructed))
    for (positive_system, negative_system), prompt in zip(cycle(system_pairs), load_elicitation_prompts()):
        turns: _Turns = [{"role": "user", "content": prompt}]
        prompts.append(InstructedPrompt(positive_system + turns, negative_system + turns, turns))
    return list({json.dumps(prompt): prompt for prompt in prompts}.values())[:_MAX_ELICITED_PAIRS]


def _remove_system_prompts(pair: Pair) -> Pair:
    """Remove system prompts that differ: they would explain the answers, leaving the vector no gradient."""
    if isinstance(pair.positive, str) or isinstance(pair.negative, str):
        return pair
    (positive_system, positive), (negative_system, negative) = map(_split_system_prompt, _join_prompt(pair))
    return pair if positive_system == negative_system else Pair(positive, negative)


def _join_prompt(pair: Pair) -> list[_Turns]:
    """Return both sides, which are conversations, each preceded by the pair's prompt."""
    prompt = [{"role": "user", "content": pair.prompt}] if isinstance(pair.prompt, str) else pair.prompt
    return [[*(prompt or []), *side] for side in (pair.positive, pair.negative)]


def _split_system_prompt(turns: _Turns) -> tuple[_Turns, _Turns]:
    count = sum(turn["role"] == "system" for turn in turns[:1])
    return turns[:count], turns[count:]
