"""Contrastive pairs of texts."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import overload

Messages = Sequence[Mapping[str, str]]
Text = str | Messages


@dataclass(frozen=True)
class Pair:
    """Two texts that differ in one trait.

    Attributes:
        positive: The text that shows the trait: a string or a list of chat messages.
        negative: The text that lacks it.
        prompt: If given, both sides are answers to it.
        group: Pairs of one group stay on the same side of every split.

    Example:
        >>> sk.Pair("Calm and flat.", "Wild and grey.", prompt="How is the sea?")
    """

    positive: Text
    negative: Text
    prompt: Text | None = None
    group: str | None = None


@dataclass(frozen=True)
class PairSet(Sequence[Pair]):
    """An immutable sequence of pairs, as `load_pairs` returns it. A slice is a `PairSet`.

    Attributes:
        pairs: The pairs, in their original order.
        trait: The name of the trait that they contrast.

    Example:
        >>> pairs = sk.load_pairs("calm.csv")
        >>> training, held_out = pairs[:40], pairs[40:]
    """

    pairs: tuple[Pair, ...]
    trait: str | None = None

    @property
    def groups(self) -> list[str | None] | None:
        """Each pair's group, or None if the pairs are not grouped."""
        groups = [pair.group for pair in self.pairs]
        return groups if any(group is not None for group in groups) else None

    def __repr__(self) -> str:
        return f"PairSet({len(self)} pairs, trait={self.trait!r})"

    @overload
    def __getitem__(self, index: int) -> Pair: ...
    @overload
    def __getitem__(self, index: slice) -> "PairSet": ...
    def __getitem__(self, index: int | slice) -> "Pair | PairSet":
        if isinstance(index, slice):
            return PairSet(self.pairs[index], self.trait)
        return self.pairs[index]

    def __iter__(self) -> Iterator[Pair]:
        return iter(self.pairs)

    def __len__(self) -> int:
        return len(self.pairs)


def hash_pairs(pairs: Iterable[Pair]) -> list[str]:
    """Return a 48-bit digest of each pair's prompt and sides. Swapping the sides does not change it."""
    encode = json.JSONEncoder(sort_keys=True, default=dict).encode
    texts = (encode([p.prompt or None, *sorted(map(encode, (p.positive, p.negative)))]) for p in pairs)
    return [hashlib.blake2b(text.encode(), digest_size=6).hexdigest() for text in texts]
