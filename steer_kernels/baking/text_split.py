"""The training text that `bake` fits on, and the held-out text that it verifies on."""

from collections.abc import Sequence
from itertools import batched
from typing import NamedTuple

from steer_kernels.batching.prefixes import count_common_prefix
from steer_kernels.datasets.examples import load_varied_exchanges
from steer_kernels.evaluation.model_distance import ScoredRow
from steer_kernels.models import structure
from steer_kernels.models.types import Model, Tokenizer
from steer_kernels.text.encoding import EncodedTexts, encode_prompts, encode_texts
from steer_kernels.values.encoding import Encoding
from steer_kernels.values.pairs import Text

_MAX_ROW_LENGTH = 256
_MAX_TEXT_COUNT, _MAX_ROW_COUNT = 2048, 96  # of the caller's texts; all rows run as one batch
_HOLDOUT_INTERVAL = 6


class TextSplit(NamedTuple):
    training_rows: list[list[int]]
    held_out: list[ScoredRow]


def build_text_split(
    model: Model, tokenizer: Tokenizer, recorded_encoding: Encoding | None, texts: Sequence[Text]
) -> TextSplit:
    """Split the bundled texts and `texts`, which are encoded like prompts for the vector.

    A prefix that a held-out row shares with a training row, such as a system prompt, is not scored.
    """
    encoding = Encoding.from_recorded(recorded_encoding)
    bundled = _load_bundled_texts(chat=bool(getattr(tokenizer, "chat_template", None)))
    groups = [encode_texts(tokenizer, bundled, Encoding(template_options=encoding.template_options))]
    if texts:
        groups.append(encode_prompts(tokenizer, _sample_evenly(texts, _MAX_TEXT_COUNT), encoding))
    length = min(structure.get_context_length(model) or _MAX_ROW_LENGTH, _MAX_ROW_LENGTH)
    training: list[list[int]] = []
    held_out: list[list[int]] = []
    for group in groups:
        group.validate_vocabulary(model)
        for index, row in enumerate(_sample_evenly(_pack_rows(group, length), _MAX_ROW_COUNT)):
            (held_out if index % _HOLDOUT_INTERVAL == 1 else training).append(row)
    starts = [max(count_common_prefix(ids[:-2], row) for row in training) for ids in held_out]
    return TextSplit(training, list(map(ScoredRow, held_out, starts)))


def _load_bundled_texts(chat: bool) -> list[Text]:
    """Return model-written exchanges, two per text. With `chat`, three texts in four are conversations."""
    texts: list[Text] = []
    for index, (first, second) in enumerate(batched(load_varied_exchanges(), 2)):
        turns = zip(("user", "assistant") * 2, first + second, strict=True)
        conversation = [{"role": role, "content": content} for role, content in turns]
        texts.append(conversation if chat and index % 4 != 3 else "\n\n".join(first + second))
    return texts


def _pack_rows(encoded: EncodedTexts, length: int) -> list[list[int]]:
    """Truncate each distinct text to `length` tokens, and concatenate short ones to reduce padding."""
    rows: list[list[int]] = [[]]
    for ids in dict.fromkeys(tuple(text.ids[:length]) for text in encoded.texts):
        if len(rows[-1]) + len(ids) > length:
            rows.append([])
        rows[-1] += ids
    return [row for row in rows if len(row) > 1]


def _sample_evenly[T](items: Sequence[T], count: int) -> Sequence[T]:
    """Return at most `count` items at equal intervals, because a file may be sorted by topic."""
    return items if len(items) <= count else [items[i * len(items) // count] for i in range(count)]
