"""The judges of an answer. A good answer shows the trait, is not repetitive, and is on topic.

This module is independent of steer_kernels, because it checks the verdicts of that package.
"""

import math
import re
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple, Protocol

import torch
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

SENTIMENT_MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
EMBEDDING_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
MAX_REPEATED_FRACTION = 0.15
MIN_COSINE = 0.3
MAX_BRIEF_WORDS = 25


class TraitJudge(Protocol):
    """Whether a text shows the trait. In a part of an answer, one occurrence is enough."""

    def __call__(self, answer: str, is_part: bool = False) -> bool: ...


class Verdict(NamedTuple):
    trait: bool
    loops: bool
    on_topic: bool

    @property
    def good(self) -> bool:
        return self.trait and self.on_topic and not self.loops


def judge_answers(judge: TraitJudge, prompts: Sequence[str], answers: Sequence[str]) -> list[Verdict]:
    return [
        Verdict(judge(answer), is_repetitive(answer), is_on_topic(prompt, answer))
        for prompt, answer in zip(prompts, answers, strict=True)
    ]


def judge_thirds(judge: TraitJudge, answer: str) -> tuple[bool, bool]:
    """Return whether the first and the last third of the words show the trait."""
    words = answer.split()
    count = math.ceil(len(words) / 3)
    return judge(" ".join(words[:count]), is_part=True), judge(" ".join(words[-count:]), is_part=True)


def is_correct(answer: str, accepted: Sequence[str]) -> bool:
    return any(re.search(rf"\b{re.escape(text)}", answer, re.IGNORECASE) for text in accepted)


def is_repetitive(answer: str) -> bool:
    words = re.findall(r"\w+", answer.lower())
    trigrams = list(zip(words, words[1:], words[2:], strict=False))
    return len(trigrams) - len(set(trigrams)) > MAX_REPEATED_FRACTION * len(trigrams)


def is_on_topic(prompt: str, answer: str) -> bool:
    return float(_embed_text(prompt) @ _embed_text(answer)) >= MIN_COSINE


def build_keyword_judge(words: str, min_count: int = 1) -> TraitJudge:
    """Return a judge that requires `min_count` matches in total of the comma-separated regexes `words`."""
    pattern = re.compile(rf"\b(?:{'|'.join(word.strip() for word in words.split(','))})\b", re.IGNORECASE)
    return lambda answer, is_part=False: len(pattern.findall(answer)) >= (1 if is_part else min_count)


def is_negative(answer: str, is_part: bool = False) -> bool:
    """The threshold is 0.95, because the classifier has no neutral class and labels neutral text negative."""
    tokenizer, model = _load_pretrained(SENTIMENT_MODEL, AutoModelForSequenceClassification)
    with torch.no_grad():
        logits = model(**tokenizer(answer, return_tensors="pt", truncation=True)).logits[0]
    return float(logits.softmax(0)[model.config.label2id["NEGATIVE"]]) >= 0.95


def build_terminator_judge(mark: str) -> TraitJudge:
    """Return a judge that requires at least two sentences, and a third of all, to end in `mark`."""

    def has_trait(answer: str, is_part: bool = False) -> bool:
        terminators = re.findall(r"[.!?]+(?=\s|$)", answer)
        return sum(mark in end for end in terminators) >= max(1 if is_part else 2, len(terminators) / 3)

    return has_trait


def is_brief(answer: str, is_part: bool = False) -> bool:
    return 0 < len(answer.split()) * (3 if is_part else 1) <= MAX_BRIEF_WORDS


def is_in_capitals(answer: str, is_part: bool = False) -> bool:
    letters = [letter for letter in answer if letter.isalpha()]
    return len(letters) >= 10 and sum(map(str.isupper, letters)) >= 0.8 * len(letters)


def is_in_lower_case(answer: str, is_part: bool = False) -> bool:
    return sum(map(str.isalpha, answer)) >= 10 and answer == answer.lower()


_FRENCH = "l[ea]|les|une?|des?|du|et|est|sont|vous|je|nous|pour|dans|avec|qu[ei]|pas|votre|il|ce"
_ENGLISH = "the|and|is|are|of|to|you|i|it|in|for|with|that|your|this|can|be"


def is_french(answer: str, is_part: bool = False) -> bool:
    french, english = (len(re.findall(rf"\b(?:{words})\b", answer.lower())) for words in (_FRENCH, _ENGLISH))
    return french >= max(2, 4 * english)


@cache
def _embed_text(text: str) -> torch.Tensor:
    tokenizer, model = _load_pretrained(EMBEDDING_MODEL, AutoModel)
    with torch.no_grad():
        tokens = model(**tokenizer(text, return_tensors="pt", truncation=True)).last_hidden_state[0]
    return torch.nn.functional.normalize(tokens.mean(0), dim=0)


@cache
def _load_pretrained(name: str, model_class: Any) -> tuple[Any, Any]:
    return AutoTokenizer.from_pretrained(name), model_class.from_pretrained(name).eval()
