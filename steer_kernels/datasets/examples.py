"""The bundled texts, all of them model-written."""

import json
from pathlib import Path
from typing import Any, Literal, NamedTuple

from steer_kernels.datasets.pairs import load_pairs
from steer_kernels.errors import InputError
from steer_kernels.values.pairs import Messages, PairSet, Text

TRAITS = ("formal", "gloomy", "poetic")

_DATA_DIRECTORY = Path(__file__).parents[1] / "data"


def example_pairs(trait: str) -> PairSet:
    """Return twenty model-written questions, each with an answer that shows a trait and its opposite.

    Args:
        trait: "formal", "gloomy" or "poetic".

    Returns:
        The pairs, each with its question as the prompt.

    Raises:
        InputError: `trait` is none of the three.

    Example:
        >>> pairs = sk.example_pairs("gloomy")
    """
    if trait not in TRAITS:
        raise InputError(f'there are no example pairs for "{trait}"; expected formal, gloomy, or poetic')
    return load_pairs(_DATA_DIRECTORY / f"{trait}.json")


def load_neutral_conversations() -> list[Messages]:
    """Return everyday questions with neutral answers."""
    return _load_json("neutral.json")["prompts"]


def load_varied_exchanges() -> list[list[str]]:
    """Return prompts of many kinds, each with an answer of a few sentences."""
    return _load_json("varied.json")["exchanges"]


def load_bundled_prompts(purpose: Literal["judging", "eliciting", "practice", "calibration"]) -> list[str]:
    """Return twelve open questions. The sets are disjoint, so evaluation never uses training prompts."""
    return _load_json("prompts.json")[purpose]


class Fact(NamedTuple):
    """A short question, and a word that every correct answer contains."""

    prompt: str
    fact: str


def load_judged_facts() -> list[Fact]:
    return [Fact(**row) for row in _load_json("facts.json")["judging"]]


def load_factual_prompts() -> list[Text]:
    """Return questions to train on, none of which is judged. A few ask about an earlier turn."""
    return _load_json("facts.json")["training"]


def _load_json(file_name: str) -> Any:
    return json.loads((_DATA_DIRECTORY / file_name).read_text(encoding="utf-8"))
