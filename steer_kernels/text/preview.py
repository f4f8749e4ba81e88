"""The input that a model would receive, and the tokens that would be read. Needs no weights."""

from collections.abc import Sequence
from dataclasses import dataclass

from steer_kernels.datasets.labelled import Labelled
from steer_kernels.models.types import Tokenizer
from steer_kernels.text.decoding import decode_each_token
from steer_kernels.text.encoding import Encoded, encode_texts
from steer_kernels.values.encoding import Encoding
from steer_kernels.values.pairs import PairSet, Text

_TEXTS_PER_SIDE = 3


@dataclass(frozen=True)
class Preview:
    """One text as its tokens decode, special ones included, split around those that are read."""

    label: str
    before: str
    read: str
    after: str
    token_count: int

    def __str__(self) -> str:
        return f"{self.before}⟦{self.read}⟧{self.after}"


def preview_texts(
    tokenizer: Tokenizer,
    texts: PairSet | Labelled | Sequence[Text],
    encoding: Encoding,
    context_length: int | None = None,
) -> list[Preview]:
    """Return the first few texts of each side. All are encoded, so that an invalid one is rejected."""
    encoded = encode_texts(tokenizer, texts, encoding)
    encoded.validate_lengths(context_length)
    encoded.validate_read_tokens()
    if isinstance(texts, PairSet):
        sides, first = {"positive": 0, "negative": len(texts)}, range(len(texts))[:_TEXTS_PER_SIDE]
        indices = {f"pair {i + 1}, {side}": start + i for i in first for side, start in sides.items()}
    else:
        split = len(texts.positive) if isinstance(texts, Labelled) else len(texts)
        ranges = range(split), range(split, len(texts))
        indices = {encoded.label(index): index for side in ranges for index in side[:_TEXTS_PER_SIDE]}
    return [_build_preview(tokenizer, label, encoded.texts[index]) for label, index in indices.items()]


def _build_preview(tokenizer: Tokenizer, label: str, text: Encoded) -> Preview:
    tokens, start, stop = decode_each_token(tokenizer, text.ids), text.read.start, text.read.stop
    before, read, after = map("".join, (tokens[:start], tokens[start:stop], tokens[stop:]))
    return Preview(label, before, read, after, len(text.ids))
