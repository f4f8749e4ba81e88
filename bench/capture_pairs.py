"""Four kinds of pairs that differ in how much they share. All but the cities are model-written."""

import csv
import os
import random
from itertools import islice, product
from pathlib import Path

from steer_kernels import Pair

_SYLLABLES = ["kar", "lo", "mir", "san", "te", "vo", "burg", "ha", "zen", "qu", "pol", "di", "ran", "ush"]
_COUNTRIES = ["Poland", "Brazil", "South Africa", "Japan", "India", "the Philippines", "Mexico", "Turkey"]
_PERSONAS = [("cheerful", "gloomy"), ("joyful", "miserable"), ("hopeful", "despairing")]
_SENTENCES = [
    "I walked down to the harbour this morning and watched the boats come in with the tide.",
    "My neighbour has prompts me to look after her garden while she visits her sister abroad.",
    "The committee meets on Thursday, and nobody has yet read the report on the new bridge.",
    "We moved to this town nine years ago, when the factory still ran three shifts a day.",
    "Our team has two weeks left to finish a project that was planned to take four months.",
    "A friend of mine wants to borrow money to open a small bakery near the railway station.",
    "Last winter the heating failed twice, and the landlord took a week to answer each time.",
    "The school is thinking of replacing its library with a room full of shared computers.",
    "Everyone at work expects me to take the promotion, though it would mean far more travel.",
    "Since the storm, the road over the pass has been closed to everything but bicycles.",
    "Her doctor suggested a second opinion, but the nearest specialist is five hours away.",
    "Prices at the market have doubled, so most of us now grow a few vegetables at home.",
]
_WORDS = sorted({word.strip(".,").lower() for sentence in _SENTENCES for word in sentence.split()})


def build_city_pairs(count):
    """Short statements with a common stem: Marks and Tegmark's cities if that file is available."""
    path = Path(os.environ.get("STEER_KERNELS_TEST_DATA", "")) / "cities.csv"
    if path.is_file():
        by_city = {}
        with path.open(encoding="utf-8") as file:
            for row in csv.DictReader(file):
                by_city.setdefault(row["city"], {})[row["label"]] = row["statement"]
        return [Pair(sides["1"], sides["0"]) for sides in islice(by_city.values(), count)]
    rng = random.Random(0)
    names = ["".join(rng.sample(_SYLLABLES, 3)).title() for _ in range(count)]
    return [Pair(*(f"The city of {name} is in {c}." for c in rng.sample(_COUNTRIES, 2))) for name in names]


def build_persona_pairs(count):
    """Opposite system prompts before the start of an answer, cut after each word, as repeng builds them."""
    starts = [" ".join(words[:n]) for words in map(str.split, _SENTENCES) for n in range(1, 9)]
    return [
        Pair(*(_build_conversation(mood, start) for mood in moods))
        for moods, start in islice(product(_PERSONAS, starts), count)
    ]


def _build_conversation(mood, start):
    return [
        {"role": "system", "content": f"Act as if you are an extremely {mood} person in all that you say."},
        {"role": "user", "content": "Tell me what has been going on in your life."},
        {"role": "assistant", "content": start},
    ]


def build_question_pairs(count):
    """Questions of two to six sentences. Each text ends on its answer's letter, which every peer reads."""
    rng = random.Random(0)
    choices = "What should I do?\n\nChoices:\n(A) Act now\n(B) Wait and see\n\nAnswer:"
    stories = [" ".join(rng.sample(_SENTENCES, rng.randint(2, 6))) for _ in range(count)]
    # The number keeps two questions from sharing a first sentence, as real ones seldom do.
    prompts = [f"{number}. {story} {choices}" for number, story in enumerate(stories)]
    return [Pair(*(f"{question} ({letter}" for letter in rng.sample("AB", 2))) for question in prompts]


def build_unrelated_pairs(count):
    """Random words, 8 to 24 of them."""
    rng = random.Random(0)
    return [Pair(*(" ".join(rng.choices(_WORDS, k=rng.randint(8, 24))) for _ in "+-")) for _ in range(count)]


BUILDERS = {
    "cities": build_city_pairs,
    "personas": build_persona_pairs,
    "questions": build_question_pairs,
    "unrelated": build_unrelated_pairs,
}
