"""Keep the pairs and prompts that evaluate a vector apart from those that trained it. No torch import."""

import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from random import Random

from steer_kernels.errors import InputError
from steer_kernels.fitting.chained_pairs import select_separable_pairs
from steer_kernels.fitting.splits import SplitPlan
from steer_kernels.values.pairs import Pair, PairSet, Text, hash_pairs


def split_pair_indices(
    pairs: PairSet,
    holdout: float | None = None,
    shuffle: bool = False,
    seed: int = 0,
    for_training: bool = True,
) -> tuple[list[int], list[int]]:
    """Return the indices of the training pairs and of the held-out pairs, as `optimize` splits them.

    `for_training` also omits the pairs that would carry a text from one part into the other.
    """
    if len(pairs) < 4:
        raise InputError(
            f"holding pairs out needs at least four pairs, got {len(pairs)}; "
            "add pairs, or give a vector and holdout=1"
        )
    texts = [(json.dumps([p.prompt, p.positive]), json.dumps([p.prompt, p.negative])) for p in pairs]
    plan = SplitPlan(holdout, shuffle=shuffle, seed=seed, groups=pairs.groups, texts=texts)
    separable = select_separable_pairs(plan, len(pairs)) if for_training else None
    indices, plan = separable or (list(range(len(pairs))), plan)
    held_out = {indices[position] for position in plan.select_held_out_pairs(len(indices))[0]}
    return sorted(set(indices) - held_out), sorted(held_out)


def select_pairs(pairs: PairSet, indices: Iterable[int]) -> PairSet:
    return replace(pairs, pairs=tuple(pairs[index] for index in indices))


def find_unseen_pairs(pairs: Sequence[Pair], training_digests: frozenset[str]) -> list[int]:
    """Return the indices of the pairs that are not among a vector's `training_pairs`."""
    return [index for index, digest in enumerate(hash_pairs(pairs)) if digest not in training_digests]


def exclude_prompts(prompts: Sequence[Text], excluded: Iterable[Text | Pair]) -> list[Text]:
    """Return the `prompts` that ask none of the questions of the `excluded` prompts or pairs."""
    questions = set(map(_get_question, excluded))
    return [prompt for prompt in prompts if _get_question(prompt) not in questions]


def select_judged_prompts(
    prompts: Sequence[Text], pairs: Sequence[Pair], training_digests: frozenset[str]
) -> list[Text]:
    """Return the `prompts` that no training pair of a vector answers. Raise if there are none."""
    trained = (
        pair for pair, digest in zip(pairs, hash_pairs(pairs), strict=True) if digest in training_digests
    )
    if remaining := exclude_prompts(prompts, trained):
        return remaining
    raise InputError(f"the vector was trained on all {len(prompts)} prompts; give other prompts to judge on")


def split_prompts(
    prompts: Sequence[Text], pairs: Sequence[Pair], reserved_count: int = 0
) -> tuple[list[Text], list[Text], list[int]]:
    """Return the prompts to judge on, the other prompts, and the indices of the pairs that may be trained on.

    The judged prompts are those that no pair answers, less as many as it takes to leave `reserved_count`
    others, or half. At least a third are judged, even if the pairs that answer them must then be dropped.
    """
    questions = list(dict.fromkeys(map(_get_question, prompts)))
    pair_questions = list(map(_get_question, pairs))
    trained, total = set(pair_questions), len(questions)
    Random(0).shuffle(questions)  # files are often sorted by topic
    questions.sort(key=trained.__contains__)
    count = min(total - len(trained.intersection(questions)), total - min(reserved_count, total // 2))
    judged = set(questions[: max(count, math.ceil(total / 3))])
    if trained <= judged:
        raise InputError(
            "every pair answers one of the prompts to judge on; add prompts that no pair answers"
        )
    return (
        [prompt for prompt in prompts if _get_question(prompt) in judged],
        [prompt for prompt in prompts if _get_question(prompt) not in judged],
        [index for index, question in enumerate(pair_questions) if question not in judged],
    )


def _get_question(prompt: Text | Pair) -> str:
    """Return the text or its last user message, ignoring case and spacing. System prompts do not count."""
    if isinstance(prompt, Pair):
        prompt = prompt.prompt or prompt.negative
    if not isinstance(prompt, str):
        prompt = next((turn["content"] for turn in reversed(prompt) if turn["role"] == "user"), "")
    return " ".join(prompt.casefold().split())
