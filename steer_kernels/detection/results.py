"""The results of `detect`. Rows are built on demand, since there can be hundreds for each text."""

from bisect import bisect_right
from collections.abc import Sequence
from copy import copy
from dataclasses import InitVar, dataclass
from functools import cached_property
from typing import Any, NamedTuple, overload

from torch import Tensor

from steer_kernels.detection.highlighting import format_scored_tokens_html, print_scored_tokens
from steer_kernels.detection.reading import TokenScoreChunk
from steer_kernels.models.types import Tokenizer
from steer_kernels.report.tables import format_html_table, format_text_table
from steer_kernels.text.decoding import decode_each_token
from steer_kernels.values.pairs import Text
from steer_kernels.values.vector import Levels

_MAX_DISPLAYED_ROWS = 50  # in a repr or a notebook
_RECORD_FIELDS = ("trait", "layer", "score", "flagged", "text")


class ScoreColumn(NamedTuple):
    """One vector's results. Its token scores are column `chunk_column` of `chunks`, scaled by `levels`."""

    trait: str | None
    layer: int
    has_levels: bool
    threshold: float | None
    tokenizer: Tokenizer
    chunks: list[TokenScoreChunk]
    chunk_column: int
    levels: Levels
    token_levels: Levels

    def decode_tokens(self, text_index: int) -> list[str]:
        """Return the answer tokens of a text."""
        chunk, row = self._find_chunk(text_index)
        ids, _, answer = chunk.texts[row]
        context = min(answer, 1)  # decoded alone, a token can lose its leading space
        return decode_each_token(self.tokenizer, ids[answer - context :])[context:]

    def compute_token_scores(self, text_index: int) -> list[float]:
        """Return the scores of a text's answer tokens, on the scale of `token_levels`."""
        chunk, row = self._find_chunk(text_index)
        scores = chunk.scores[chunk.offsets[row] : chunk.offsets[row + 1], self.chunk_column].double()
        (negative, positive), (token_negative, token_positive) = self.levels, self.token_levels
        token_gap = token_positive - token_negative
        scale, offset = (positive - negative) / token_gap, (negative - token_negative) / token_gap
        return (scores * scale + offset).tolist()

    def _find_chunk(self, text_index: int) -> tuple[TokenScoreChunk, int]:
        chunk = self.chunks[bisect_right(self.chunks, text_index, key=lambda chunk: chunk.first_index) - 1]
        return chunk, text_index - chunk.first_index


@dataclass
class Detection:
    """One text's result for one vector.

    Attributes:
        text: The string or conversation.
        trait: The vector's name in a mapping, or else its trait.
        layer: The layer that was read.
        score: 0 at the mean of the vector's negative texts, and 1 at that of its positive ones.
        flagged: Whether `score` is above `threshold`, or None without one.
        threshold: The vector's threshold, or None if it has none for the pooling and encoding used.
    """

    text: Text
    trait: str | None
    layer: int
    score: float
    flagged: bool | None
    threshold: float | None
    source: InitVar[tuple[ScoreColumn, int]]  # the vector's column and the text's index

    def __post_init__(self, source: tuple[ScoreColumn, int]) -> None:
        self._column, self._text_index = source

    @cached_property
    def tokens(self) -> list[str]:
        """The tokens of the text, or of a conversation's last message. Empty with `tokens=False`."""
        return self._column.decode_tokens(self._text_index) if self._column.chunks else []

    @cached_property
    def token_scores(self) -> list[float]:
        """A score for each of `tokens`: 0 for the mean token of the negative texts, 1 for the positive."""
        return self._column.compute_token_scores(self._text_index) if self._column.chunks else []

    def show(self) -> None:
        """Print the score, and the tokens coloured by their scores."""
        print_scored_tokens(*self._prepare_display())

    def _repr_html_(self) -> str:
        return format_scored_tokens_html(*self._prepare_display())

    def _prepare_display(self) -> tuple[str, list[str], list[float]]:
        """Return the heading, tokens and colour intensities. Raw projections span the whole range."""
        scores = self.token_scores
        if not self._column.has_levels and scores:
            low, high = min(scores), max(scores)
            scores = [(score - low) / (high - low or 1) for score in scores]
        heading = f"{self.trait or 'score'} {self.score:.2f}" + (", flagged" if self.flagged else "")
        return heading, self.tokens, scores


class Detections(Sequence[Detection]):
    """A `Detection` for each text and vector, text by text.

    Attributes:
        scores: The scores of the whole call as a tensor [texts, vectors], also on a slice of the rows.
    """

    def __init__(self, texts: list[Text], scores: Tensor, columns: list[ScoreColumn]) -> None:
        self.scores, self._texts, self._columns = scores, texts, columns
        self._array, self._row_indices = scores.numpy(), range(scores.numel())

    def __len__(self) -> int:
        return len(self._row_indices)

    @overload
    def __getitem__(self, index: int) -> Detection: ...
    @overload
    def __getitem__(self, index: slice) -> "Detections": ...
    def __getitem__(self, index: int | slice) -> "Detection | Detections":
        if isinstance(index, slice):
            rows = copy(self)
            rows._row_indices = self._row_indices[index]
            return rows
        text_index, vector_index = divmod(self._row_indices[index], len(self._columns))
        column, score = self._columns[vector_index], self._array.item(text_index, vector_index)
        flagged = None if column.threshold is None else score > column.threshold
        text = self._texts[text_index]
        return Detection(
            text, column.trait, column.layer, score, flagged, column.threshold, (column, text_index)
        )

    def records(self) -> list[dict[str, Any]]:
        """Return a dict for each row, without its tokens.

        Returns:
            Dicts with the keys `trait`, `layer`, `score`, `flagged` and `text`.

        Example:
            >>> frame = pandas.DataFrame(rows.records())
        """
        return [{name: getattr(row, name) for name in _RECORD_FIELDS} for row in self]

    def show(self) -> None:
        """Print every row, with its tokens coloured by their scores."""
        for row in self:
            row.show()

    def __repr__(self) -> str:
        return f"{format_text_table(self[:_MAX_DISPLAYED_ROWS].records())}\n{self._format_footer()}".rstrip()

    def _repr_html_(self) -> str:
        rows = self[:_MAX_DISPLAYED_ROWS]
        highlighted = "".join(row._repr_html_() for row in rows if row.tokens)
        return (highlighted or format_html_table(rows.records())) + self._format_footer()

    def _format_footer(self) -> str:
        return f"and {len(self) - _MAX_DISPLAYED_ROWS:,} more rows" if len(self) > _MAX_DISPLAYED_ROWS else ""
