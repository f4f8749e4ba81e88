"""Concepts: directions between the unembedding rows of counterfactual word pairs."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from steer_kernels.errors import InputError
from steer_kernels.geometry.checksums import Checksums
from steer_kernels.models.types import Tokenizer
from steer_kernels.values.vector import SteeringVector

_PREFIX = "the"  # encoded before each word, because tokenizers treat a leading space specially


@dataclass(frozen=True, eq=False)
class Concept:
    """A direction from base words to target words, as `CausalGeometry.concept` returns it.

    Attributes:
        name: The name given to `concept`, or None.
        kept: The number of word pairs that were used.
        dropped: The number of word pairs that are not two different single tokens.
        direction: The mean of target minus base unembedding rows, `[D]`.
        vector: The steering vector. At strength 1 it raises the kept pairs' mean logit difference by 1.

    Example:
        ```python
        female = geometry.concept([("man", "woman"), ("boy", "girl")])
        female.vector.save("female.safetensors")
        ```
    """

    name: str | None
    kept: int
    dropped: int
    direction: Tensor = field(repr=False)
    vector: SteeringVector = field(repr=False)


@dataclass(frozen=True, eq=False)
class Vocabulary:
    """A tokenizer, its unembedding rows, and the checksum that each row had when Σ was computed."""

    tokenizer: Tokenizer
    rows: Tensor
    row_checksums: Tensor

    def compute_direction(
        self, word_pairs: Iterable[Sequence[str]], name: str | None, device: torch.device
    ) -> tuple[Tensor, int, int]:
        """Return the fp64 mean of target minus base rows, and the numbers of kept and dropped pairs."""
        token_ids = self._encode_words(_flatten_word_pairs(word_pairs))
        pairs = list(zip(token_ids[::2], token_ids[1::2], strict=True))
        kept_pairs = [pair for pair in pairs if None not in pair and pair[0] != pair[1]]
        subject = f"the concept {name!r}" if name else "the concept"
        if not kept_pairs:
            raise InputError(
                f"{subject} has no usable pair among its {len(pairs)}: "
                "a pair needs two different words that are one token each after a space"
            )
        unique_ids, indices = torch.tensor(kept_pairs, device="cpu").unique(return_inverse=True)
        base_counts, target_counts = (side.bincount(minlength=len(unique_ids)) for side in indices.T)
        rows = self.rows[unique_ids]
        if not torch.equal(Checksums.from_rows(rows).by_row, self.row_checksums[unique_ids]):
            raise InputError("the unembedding has changed since this geometry was created; create a new one")
        total = (target_counts - base_counts).to(device, torch.float64) @ rows.to(device).double()
        if not total.any():
            raise InputError(f"{subject} is a zero vector: its pairs cancel out; remove the reversed pairs")
        return total / len(kept_pairs), len(kept_pairs), len(pairs) - len(kept_pairs)

    def _encode_words(self, words: list[str]) -> list[int | None]:
        """Return each word's mid-sentence token id, or None if the word is not exactly one known token."""
        texts = [_PREFIX, *(f"{_PREFIX} {word}" for word in words)]
        prefix_ids, *encoded = self.tokenizer(texts, add_special_tokens=False)["input_ids"]
        unknown_id, row_count = self.tokenizer.unk_token_id, len(self.rows)
        return [
            ids[-1] if word and ids[:-1] == prefix_ids and unknown_id != ids[-1] < row_count else None
            for word, ids in zip(words, encoded, strict=True)
        ]


def _flatten_word_pairs(word_pairs: Iterable[Sequence[str]]) -> list[str]:
    """Return the stripped words in the order base, target, base, target, ..."""
    if isinstance(word_pairs, str) or not isinstance(word_pairs, Iterable):
        raise InputError(f"word_pairs must be (base, target) pairs, got {word_pairs!r}; use load_word_pairs")
    words = []
    for number, pair in enumerate(word_pairs, 1):
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and all(isinstance(w, str) for w in pair)):
            raise InputError(f"word pair {number} must be two strings, base and target, got {pair!r}")
        words += [word.strip() for word in pair]
    return words
