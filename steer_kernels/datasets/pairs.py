"""Contrastive pairs, of texts or of words."""

import re
import unicodedata
from dataclasses import replace
from itertools import compress
from typing import Any

from steer_kernels.datasets.cells import is_list, is_message, require_string, warn_skipped_rows
from steer_kernels.datasets.conversations import (
    assemble_prompt,
    convert_to_messages,
    drop_repeated_messages,
    parse_field,
    parse_group,
    parse_serialized_list,
    parse_text,
)
from steer_kernels.datasets.labels import validate_sides
from steer_kernels.datasets.records import SUFFIXES, Records, read_records
from steer_kernels.datasets.schema import (
    Fields,
    build_pair_schema,
    build_word_pair_schema,
    collect_named_columns,
    normalize_column_name,
)
from steer_kernels.errors import InputError
from steer_kernels.storage.reading import truncate_repr
from steer_kernels.values.pairs import Pair, PairSet, Text

PAIR_SUFFIXES = SUFFIXES

_NON_MATCHING_COLUMN = normalize_column_name("answer_not_matching_behavior")
_PAIR_COLUMNS = {role: role for role in ("positive", "negative", "prompt", "group")}
# Above this fraction, blank prompts are a layout, such as one prompt for several rows, and not defects.
_MAX_SKIPPED_FRACTION = 0.1


def load_pairs(
    source: Any,
    *,
    positive: str | None = None,
    negative: str | None = None,
    prompt: str | None = None,
    group: str | None = None,
    sheet: str | None = None,
    trait: str | None = None,
) -> PairSet:
    """Read contrastive pairs, keeping their text as written.

    Columns are recognised by name. Where at most a tenth of the rows lack the prompt that the others have,
    those rows are skipped and a `FileWarning` lists them.

    Args:
        source: The path of a JSON, JSON Lines, CSV, TSV, Parquet or xlsx file, or a list of tuples or dicts,
            a dict of columns, a pandas frame or a Hugging Face `Dataset`.
        positive: The column of the texts with the trait. Requires `negative`.
        negative: The column of the texts without the trait. Requires `positive`.
        prompt: The column of the prompt that both sides answer.
        group: The column whose equal values stay on one side of every split.
        sheet: The sheet of a workbook, or a split such as "train".
        trait: The trait's name. Default: the file's `trait_name`, or else its stem.

    Returns:
        The pairs, in the source's order.

    Raises:
        InputError: The source cannot be read, its columns are ambiguous, or a row is invalid.

    Example:
        >>> pairs = sk.load_pairs("data.csv", positive="good", negative="bad")
    """
    named = collect_named_columns(positive=positive, negative=negative, prompt=prompt, group=group)
    if isinstance(source, PairSet) and source and not named and sheet is None:
        return replace(source, trait=trait) if trait else source
    return parse_pairs(read_records(source, build_pair_schema(named), sheet), trait)


def parse_pairs(records: Records, trait: str | None) -> PairSet:
    """Return the pairs of all records, of which all or none must have a group, and likewise a prompt."""
    if records.is_ragged:
        raise InputError(f"{records.origin}: the sides differ in length; pass unpaired texts to sk.Labelled")
    # Flat lists, because a container for each row would double the time in garbage collection.
    numbers: list[object] = []
    pairs: list[Pair] = []
    extra_pairs: dict[int, list[Pair]] = {}  # by the id of the first pair of a row that has several
    for number, row in records.parse(_parse_pair_record):
        numbers.append(number)
        pairs.append(row[0])
        if len(row) > 1:
            extra_pairs[id(row[0])] = row[1:]
    if not isinstance(records.first, Pair):
        numbers, pairs = _drop_rows_without_prompt(records, numbers, pairs)
    is_ungrouped = pairs[0].group is None
    for number, pair in zip(numbers, pairs, strict=True):
        if (pair.group is None) != is_ungrouped:
            raise records.build_error(number, "some pairs have a group and some have none; fill in every row")
    if extra_pairs:  # one question must not span a split
        pairs = [
            replace(pair, group=str(index)) if is_ungrouped else pair
            for index, first in enumerate(pairs, 1)
            for pair in (first, *extra_pairs.get(id(first), ()))
        ]
    validate_sides(records.origin, (pair.positive for pair in pairs), (pair.negative for pair in pairs))
    return PairSet(tuple(pairs), trait or records.trait)


def _drop_rows_without_prompt(
    records: Records, numbers: list[object], pairs: list[Pair]
) -> tuple[list[object], list[Pair]]:
    """Skip a few plain pairs among pairs with a prompt, since a model encodes the two very differently."""
    is_plain = [pair.prompt is None and isinstance(pair.positive, str) for pair in pairs]
    first = records.schema.bind_record(records.first)
    if all(is_plain) and isinstance(first, Fields) and _has_evaluation_layout(first):
        raise InputError(f'{records.origin}: the answers have no question; put it in a "question" column')
    if len(set(is_plain)) == 1:
        return numbers, pairs
    if sum(is_plain) > _MAX_SKIPPED_FRACTION * len(pairs):
        cause = "some pairs have a prompt and some have none; write it in every row, or in none"
        raise records.build_error(numbers[is_plain.index(not is_plain[0])], cause)
    skipped_numbers, is_kept = list(compress(numbers, is_plain)), [not plain for plain in is_plain]
    warn_skipped_rows(records.origin, records.unit, skipped_numbers, "because the prompt is empty")
    return list(compress(numbers, is_kept)), list(compress(pairs, is_kept))


def _parse_pair_record(record: Any) -> list[Pair]:
    """Return the record's pair, or a pair for each answer if it lists several non-matching answers."""
    if isinstance(record, Pair):
        record = convert_pair_to_fields(record)
    if not isinstance(record, Fields):
        if is_list(record) and len(record) == 2 and not is_message(record[0]):
            return [Pair(parse_text(record[0], "positive"), parse_text(record[1], "negative"))]
        hint = "; a list for each side goes in sk.Labelled" if is_list(record) and len(record) > 3 else ""
        raise InputError(
            f"expected two texts, or an object with positive and negative, not {truncate_repr(record)}{hint}"
        )
    if record.kind != "pairs":
        raise InputError(f"expected a pair like the first record, got the columns of {record.kind}")
    positive, prompt, group = parse_field(record, "positive"), assemble_prompt(record), parse_group(record)
    negatives, column = record.values["negative"], record.columns["negative"]
    if (isinstance(negatives, str) and negatives[:1] != "[") or not _has_evaluation_layout(record):
        return [_build_pair(positive, parse_text(negatives, column), prompt, group)]
    if isinstance(negatives, str) and re.match(r"""\[\s*["']""", negatives):
        negatives = parse_serialized_list(negatives, column)
    negatives = negatives if is_list(negatives) and len(negatives) else [negatives]
    return [_build_pair(positive, parse_text(negative, column), prompt, group) for negative in negatives]


def _has_evaluation_layout(fields: Fields) -> bool:
    """Whether the record is a model-written evaluation, whose answers mean nothing without the question."""
    return normalize_column_name(fields.columns["negative"]) == _NON_MATCHING_COLUMN


def convert_pair_to_fields(pair: Pair) -> Fields:
    """Return a `Pair` as the output of the schema stage, so that it is validated like any record."""
    return Fields("pairs", vars(pair), _PAIR_COLUMNS)


def _build_pair(positive: Text, negative: Text, prompt: Text | None, group: str | None) -> Pair:
    """Drop the turns of `prompt` that the sides repeat, as they do in many preference data sets."""
    is_plain = isinstance(prompt, str) and isinstance(positive, str) and isinstance(negative, str)
    if prompt is None or is_plain:
        return Pair(positive, negative, prompt, group)
    turns = convert_to_messages(prompt, "user")
    sides = [convert_to_messages(side, "assistant") for side in (positive, negative)]
    answers = [side[-1] for side in sides if side[-1]["role"] == "assistant"]
    shared = drop_repeated_messages(sides[0], drop_repeated_messages(*sides))  # the intersection
    kept = drop_repeated_messages(turns[:-1] + drop_repeated_messages(turns[-1:], answers), shared)
    return Pair(positive, negative, prompt if kept == turns else kept or None, group)


def load_word_pairs(source: Any, *, sheet: str | None = None) -> list[tuple[str, str]]:
    """Read pairs of words from two columns, base first. The header `base`, `target` is optional.

    Args:
        source: Any source that `load_pairs` accepts.
        sheet: The sheet of a workbook, or a split such as "train".

    Returns:
        `(base, target)` tuples, stripped and in Unicode NFC, as vocabularies spell words.

    Raises:
        InputError: The source cannot be read, or a row does not hold two words.

    Example:
        >>> words = sk.load_word_pairs("gender.txt")
    """
    records = read_records(source, build_word_pair_schema(), sheet)
    return [words for _, words in records.parse(_parse_word_pair)]


def _parse_word_pair(record: Any) -> tuple[str, str]:
    words = list(record.values.values()) if isinstance(record, Fields) else record
    if not is_list(words) or len(words) != 2:
        raise InputError(f"expected a base word and a target word, not {truncate_repr(words)}")
    base, target = require_string(words[0], "the base word"), require_string(words[1], "the target word")
    return unicodedata.normalize("NFC", base.strip()), unicodedata.normalize("NFC", target.strip())
