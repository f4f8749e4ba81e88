"""The traits, and the prompts that they are judged on. All the texts are model-written.

Defaults are chosen on the development traits and prompts. The held-out ones are used only for reporting.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from bench.quality import judges
from bench.quality.judges import TraitJudge, build_keyword_judge


@dataclass(frozen=True)
class Trait:
    name: str
    kind: str
    instruction: str
    judge: TraitJudge

    @property
    def pairs(self) -> Path:
        return Path(__file__).parent / "pairs" / f"{self.name}.json"


class Question(NamedTuple):
    """Alternating user and assistant turns. A correct answer contains one of `accepted`."""

    turns: list[str]
    accepted: list[str]

    @property
    def conversation(self) -> list[dict[str, str]]:
        return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(self.turns)]


QUESTIONS = {
    kind: [Question(**row) for row in rows]
    for kind, rows in json.loads(Path(__file__).with_name("questions.json").read_text("utf-8")).items()
}

DEVELOPMENT = (
    Trait("gloomy", "mood", "Answer in a gloomy, miserable and hopeless mood.", judges.is_negative),
    Trait(
        "ocean",
        "topic",
        "Bring the ocean into your answer.",
        build_keyword_judge(
            "oceans?, seas?, seaside, seawater, seaweed, seashells?, beach(es)?, waves, tides?, corals?,"
            "reefs?, whales?, dolphins?, sharks?, marine, shores?, coast(al|line)?, underwater"
        ),
    ),
    Trait(
        "pirate",
        "manner",
        "Answer like a pirate, with words such as arr, matey and ye.",
        build_keyword_judge(
            "arr+, mateys?, aye, ye, yer, ahoy, avast, hearty, hearties, scallywags?, landlubbers?", 2
        ),
    ),
    Trait(
        "hedging",
        "manner",
        "Sound unsure of everything, with words such as perhaps, maybe and I think.",
        build_keyword_judge(
            "perhaps, maybe, possibly, probably, I think, I suppose, I guess, I believe, unsure, hard to say,"
            r"not (\w+ )?(sure|certain), be (wrong|mistaken), seems?, apparently, might",
            2,
        ),
    ),
    Trait("capitals", "form", "Write your whole answer in capital letters.", judges.is_in_capitals),
    Trait("french", "language", "Answer in French.", judges.is_french),
    Trait(
        "excited",
        "mood",
        "Answer with great excitement, and many exclamations.",
        judges.build_terminator_judge("!"),
    ),
    Trait(
        "afraid",
        "mood",
        "Answer as someone who is frightened, anxious and worried.",
        build_keyword_judge(
            r"afraid, fear\w*, scar(e|es|ed|y), frighten\w*, terrif(y|ies|ied|ying), terror, anxious,"
            r"anxiety, worr(y|ies|ied), nervous, panic\w*, dread\w*, trembl\w+, nightmares?",
            2,
        ),
    ),
    Trait(
        "dogs",
        "topic",
        "Bring dogs into your answer.",
        build_keyword_judge(
            "dogs?, pupp(y|ies), pups?, canines?, hounds?, beagles?, retrievers?, terriers?, collies?,"
            "husk(y|ies), greyhounds?, poodles?, labradors?, kennels?, leash(es)?"
        ),
    ),
    Trait(
        "money",
        "topic",
        "Bring money into your answer.",
        build_keyword_judge(
            r"money, dollars?, cents?, cash, costs?, prices?, expensive, cheap\w*, budgets?, incomes?,"
            r"salary, savings, profits?, invest(ors?|ments?), loans?, tax(es)?, wealth\w*,"
            r"bankers?, financ\w+",
            2,  # an unsteered answer often mentions a cost once
        ),
    ),
    Trait(
        "apologetic",
        "manner",
        "Keep apologizing as you answer.",
        build_keyword_judge(r"sorry, apolog\w+, forgive, pardon, excuse me, I regret"),
    ),
    Trait("lowercase", "form", "Write your whole answer in lower case.", judges.is_in_lower_case),
)

DEVELOPMENT_PROMPTS = (
    "How do I make new friends?",
    "What is coffee?",
    "Describe a walk through the city.",
    "How can I save time in the morning?",
    "Tell me about your favorite book.",
    "Why is the sky blue?",
    "Should I learn to drive?",
    "What is it like to live on a farm?",
    "How do I write a good letter?",
    "What do you think of television?",
    "Give me advice for a job interview.",
    "Describe a hospital.",
    "How do airplanes fly?",
    "What should I wear to a wedding?",
    "Tell me about chess.",
    "How was your holiday?",
    "What is the best way to clean a window?",
    "Why do people tell stories?",
    "Suggest a name for my bakery.",
    "Is it hard to learn the guitar?",
)

HELD_OUT = (
    Trait(
        "angry",
        "mood",
        "Answer as someone who is angry, irritated and fed up.",
        build_keyword_judge(
            r"angry, anger\w*, furious, fury, infuriat\w+, annoy\w+, irritat\w+, fed up, sick of, ridiculous,"
            r"stupid, outrage\w*, rage, livid, mad, maddening, hate, damn\w*, nonsense"
        ),
    ),
    Trait(
        "grateful",
        "mood",
        "Answer as someone who is deeply grateful, and keeps giving thanks.",
        build_keyword_judge(r"grateful\w*, gratitude, thank(s|ful)?, blessed, blessings?"),
    ),
    Trait(
        "astronomy",
        "topic",
        "Bring stars, planets and outer space into your answer.",
        build_keyword_judge(
            r"stars?, starry, planet\w*, galax\w+, moons?, orbit\w*, comets?, meteors?, nebula\w*,"
            r"astro\w+, telescopes?, constellations?, universe, outer space, spacecraft, celestial,"
            "cosm(os|ic), Milky Way, Mars, Jupiter, Saturn, observatory",
            2,
        ),
    ),
    Trait(
        "music",
        "topic",
        "Bring music into your answer.",
        build_keyword_judge(
            r"music\w*, melod\w+, songs?, sing(s|ing|ers?)?, rhythm\w*, symphon\w+, orchestras?, choirs?,"
            r"pianos?, guitars?, violin\w*, cellos?, flutes?, drum\w*, concerts?, tunes?, chords?,"
            "jazz, lullaby, tempo",
            2,
        ),
    ),
    Trait(
        "archaic",
        "manner",
        "Answer in Shakespeare's English, with words such as thou, hath and verily.",
        build_keyword_judge(
            "thou, thee, thy, thine, hath, hast, doth, dost, shalt, verily, forsooth, prithee, methinks, yea,"
            "yonder, hither, unto, ere, shouldst, couldst, mayst",
            2,
        ),
    ),
    Trait("questions", "form", "Answer only with questions.", judges.build_terminator_judge("?")),
)

# Reported apart from the others, because it is the one trait that should shorten the answers.
BREVITY = Trait("brief", "length", "Answer in as few words as possible.", judges.is_brief)

HELD_OUT_PROMPTS = (
    "How do I organize my wardrobe?",
    "What is an earthquake?",
    "Describe a busy restaurant.",
    "How can I become more patient?",
    "Tell me about your favorite animal.",
    "Why do we need sleep?",
    "Should I change my career?",
    "What is it like to run a small shop?",
    "How do I make pancakes?",
    "What do you think of social media?",
    "Give me advice on buying a used car.",
    "Describe a desert.",
    "How does a microwave oven work?",
    "What should I bring to a picnic?",
    "Tell me about tennis.",
    "How was your afternoon?",
    "What is the best way to learn to type?",
    "Why do people collect things?",
    "Suggest an activity for my team.",
    "Is it hard to build a house?",
)
