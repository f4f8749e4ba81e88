"""The host's part of `detect`: from texts to the token sequences that the model must read."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched, chain, pairwise

import numpy as np

from steer_kernels.batching.prefix_tree import count_common_prefix
from steer_kernels.detection.segments import SegmentedText, segment_text
from steer_kernels.errors import InputError
from steer_kernels.models.types import Model, Tokenizer
from steer_kernels.text.encoding import Encoded, encode_texts
from steer_kernels.text.prefetch import CHUNK_SIZE
from steer_kernels.text.rendering import Renderer
from steer_kernels.values.encoding import Encoding
from steer_kernels.values.pairs import Text

# Up to this many characters of repeated context per text, segments are batched with those of other texts,
# where prefix trees share the context. Above it, the context is encoded once and read into a cache.
_MAX_REPEATED_CONTEXT = 2**16


class PackedTexts:
    """Encoded texts in arrays, which take a tenth of the memory of lists."""

    def __init__(self, texts: Sequence[Encoded]) -> None:
        self.ids = np.fromiter(chain.from_iterable(text.ids for text in texts), np.int32)
        bounds = pairwise(np.cumsum([0, *(len(text.ids) for text in texts)]).tolist())
        rows = [(*ends, t.read.start, t.read.stop, t.answer) for ends, t in zip(bounds, texts, strict=True)]
        self.table = np.array(rows, np.int32)  # start and stop in `ids`, then indices within the text

    def __getitem__(self, index: int) -> Encoded:
        start, stop, read_start, read_stop, answer = self.table[index].tolist()
        return Encoded(self.ids[start:stop].tolist(), range(read_start, read_stop), answer)

    def unpack(self) -> list[Encoded]:
        """Return all texts, as the model's batching takes them."""
        return [self[index] for index in range(len(self.table))]


@dataclass(frozen=True)
class ScoringTask:
    """Sequence n adds its score for vector v, times `weights[n, v]`, to that of text `text_indices[n]`."""

    sequences: PackedTexts
    text_indices: list[int]
    weights: np.ndarray
    has_token_scores: bool = False
    prefix: list[int] | None = None  # token ids that precede every sequence


class TaskPlanner:
    """Plans for vectors that share an encoding. `limits` holds each vector's segment limit, or None."""

    def __init__(
        self, model: Model, tokenizer: Tokenizer, encoding: Encoding, limits: list[int | None], tokens: bool
    ) -> None:
        self._model, self._tokenizer, self._encoding, self._tokens = model, tokenizer, encoding, tokens
        self._limits = np.array([limit or 0 for limit in limits])
        self._renderer = Renderer(tokenizer, encoding)
        self.separator_id = tokenizer.bos_token_id or tokenizer.eos_token_id or 0

    def plan_tasks(self, texts: Sequence[Text], chunk: slice) -> list[ScoringTask]:
        """Return the tasks of `texts[chunk]`. Segments are weighted by their length."""
        indices, tasks = range(len(texts))[chunk], []
        whole_weights = np.ones((len(indices), len(self._limits)), np.float32)
        for limit in set(self._limits.tolist()) - {0}:
            columns = self._limits == limit
            segmented = {i: s for i in indices if (s := segment_text(texts[i], limit, self._renderer))}
            whole_weights[np.ix_([index - indices.start for index in segmented], columns)] = 0
            tasks += self._plan_segments(segmented, columns)
        rows = np.flatnonzero(whole_weights.any(1) | self._tokens)
        if whole := (rows + indices.start).tolist():
            sequences = PackedTexts(self._encode([texts[index] for index in whole], whole))
            tasks.append(ScoringTask(sequences, whole, whole_weights[rows], self._tokens))
        return tasks

    def _plan_segments(self, segmented: dict[int, SegmentedText], columns: np.ndarray) -> list[ScoringTask]:
        tasks: list[ScoringTask] = []
        pending: list[tuple[int, str, float]] = []
        for index, text in segmented.items():
            fractions = np.array(list(map(len, text.segments))) / sum(map(len, text.segments))
            is_costly = text.context_length * len(text.segments) > _MAX_REPEATED_CONTEXT
            if is_costly and (shared := self._encode_context_once(text, index)):
                weights = np.outer(fractions, columns)
                tasks.append(ScoringTask(shared[1], [index] * len(weights), weights, prefix=shared[0]))
            else:
                pending += zip([index] * len(fractions), text.segments, fractions, strict=True)
        for batch in batched(pending, CHUNK_SIZE):
            indices = [index for index, _, _ in batch]
            sequences = self._encode([segmented[i].build_text(segment) for i, segment, _ in batch], indices)
            weights = np.outer([fraction for _, _, fraction in batch], columns)
            tasks.append(ScoringTask(PackedTexts(sequences), indices, weights))
        return tasks

    def _encode_context_once(self, text: SegmentedText, index: int) -> tuple[list[int], PackedTexts] | None:
        """Return the context's token ids and each segment's, or None if a stub is tokenised differently.

        The segments are tokenised in stubs. The longest is also tokenised in full, to check the stubs.
        """
        try:
            stubs = self._encode(list(map(text.build_stub, text.segments)), [index] * len(text.segments))
        except InputError:
            return None
        longest = max(range(len(stubs)), key=lambda i: len(stubs[i].ids))
        (full,) = self._encode([text.build_text(text.segments[longest])], [index])
        start = min(min(count_common_prefix(stub.ids, stubs[0].ids), stub.answer) for stub in stubs)
        suffixes = [stub.replace_prefix(start, []) for stub in stubs]
        prefix = full.ids[: -len(suffixes[longest].ids)]
        return (prefix, PackedTexts(suffixes)) if prefix + suffixes[longest].ids == full.ids else None

    def _encode(self, texts: Sequence[Text], indices: Sequence[int]) -> list[Encoded]:
        encoded = encode_texts(
            self._tokenizer, texts, self._encoding, answers=True, label=lambda i: f"text {indices[i] + 1}"
        )
        encoded.validate_context(self._model)
        # The first token has a large activation whatever it is, so it is read after a separator.
        return [
            text._replace(answer=min(text.answer, text.read.start))
            if text.read.start
            else text.replace_prefix(0, [self.separator_id])
            for text in encoded.texts
        ]
