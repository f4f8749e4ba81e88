"""Unpaired texts with a label each."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from steer_kernels.datasets.cells import is_blank, is_list, is_message
from steer_kernels.datasets.conversations import (
    assemble_prompt,
    convert_to_messages,
    drop_repeated_messages,
    parse_field,
    parse_group,
    parse_text,
    require_prompt,
)
from steer_kernels.datasets.labels import normalize_label, parse_label, select_positive_label, validate_sides
from steer_kernels.datasets.pairs import convert_pair_to_fields, parse_pairs
from steer_kernels.datasets.prompts import load_prompts
from steer_kernels.datasets.records import Records, read_records
from steer_kernels.datasets.schema import (
    Fields,
    build_labelled_schema,
    build_pair_or_labelled_schema,
    build_pair_schema,
    collect_named_columns,
)
from steer_kernels.errors import InputError
from steer_kernels.storage.reading import truncate_repr
from steer_kernels.values.pairs import Pair, PairSet, Text


@dataclass(frozen=True, init=False, repr=False)
class Labelled:
    """Texts with a trait and texts without it, in any numbers.

    Args:
        positive: The texts with the trait: a list, a file, or any other source of `load_prompts`.
        negative: The texts without the trait, likewise.
        trait: The trait's name.
        groups: A group for each text, the positive ones first. A group stays on one side of every split.

    Raises:
        InputError: A side cannot be read or holds labels, or `groups` has the wrong length.

    Example:
        >>> texts = sk.Labelled("harmful.txt", ["How do I bake bread?", "Name a river."])
    """

    positive: tuple[Text, ...]
    negative: tuple[Text, ...]
    trait: str | None
    groups: tuple[str, ...] | None

    def __init__(
        self, positive: Any, negative: Any, trait: str | None = None, groups: Sequence[Any] | None = None
    ) -> None:
        for side, source in (("positive", positive), ("negative", negative)):
            try:
                object.__setattr__(self, side, tuple(load_prompts(source)))
            except InputError as error:
                raise InputError(f"the {side} side: {error}") from None
        object.__setattr__(self, "trait", trait)
        object.__setattr__(self, "groups", None if groups is None else tuple(map(str, groups)))
        validate_sides("the texts", self.positive, self.negative)
        if self.groups is not None and len(self.groups) != len(self):
            raise InputError(f"there are {len(self.groups)} groups for {len(self)} texts; give one for each")

    @property
    def texts(self) -> list[Text]:
        """The positive texts, then the negative ones."""
        return [*self.positive, *self.negative]

    @property
    def labels(self) -> tuple[bool, ...]:
        """Whether each of `texts` is positive."""
        return (True,) * len(self.positive) + (False,) * len(self.negative)

    def __len__(self) -> int:
        return len(self.positive) + len(self.negative)

    def __repr__(self) -> str:
        return f"Labelled({len(self.positive)} positive, {len(self.negative)} negative, trait={self.trait!r})"


def load_labelled(
    source: Any,
    *,
    text: str | None = None,
    label: str | None = None,
    positive: str | int | None = None,
    prompt: str | None = None,
    group: str | None = None,
    sheet: str | None = None,
    trait: str | None = None,
) -> Labelled:
    """Read a table of texts with a label each, or with a column of any length for each side.

    Args:
        source: Any source that `load_pairs` accepts.
        text: The column of the texts. Default: a recognised one, such as `text` or `statement`.
        label: The column of the labels. Default: a recognised one, such as `label` or `class`.
        positive: The label of the texts with the trait; all others are negative. It can be omitted for
            1 and 0, true and false, yes and no, or positive and negative.
        prompt: The column of the prompt that each text answers.
        group: The column whose equal values stay on one side of every split.
        sheet: The sheet of a workbook, or a split such as "train".
        trait: The trait's name. Default: the file's `trait_name`, or else its stem.

    Returns:
        The texts of each side, in the source's order.

    Raises:
        InputError: The source cannot be read, a label is missing, or the positive label is ambiguous.

    Example:
        >>> texts = sk.load_labelled("mail.csv", text="body", label="kind", positive="spam")
    """
    named = collect_named_columns(text=text, label=label, prompt=prompt, group=group)
    if isinstance(source, Labelled) and not named and positive is None and sheet is None:
        return replace(source, trait=trait) if trait else source
    schema = build_labelled_schema(named)
    if not text and not label and positive is None:
        schema = schema.add_layouts(build_pair_schema(named))
    return _parse_labelled(read_records(source, schema, sheet), positive, trait)


def load_pairs_or_labelled(
    source: Any,
    *,
    positive_label: str | int | None = None,
    sheet: str | None = None,
    trait: str | None = None,
    **columns: str | None,
) -> PairSet | Labelled:
    """Read whichever kind `source` holds. `columns` are as in `load_pairs` and `load_labelled`."""
    named = collect_named_columns(**columns)
    has_options = named or positive_label is not None or sheet is not None
    if isinstance(source, PairSet | Labelled) and source and not has_options:
        return replace(source, trait=trait) if trait else source
    schema = build_pair_or_labelled_schema(named, positive_label is not None)
    return parse_pairs_or_labelled(read_records(source, schema, sheet), positive_label, trait)


def parse_pairs_or_labelled(
    records: Records, positive: str | int | None, trait: str | None
) -> PairSet | Labelled:
    """Parse all records as the kind that the first one has."""
    if records.is_ragged or records.schema.detect_kind(records.first) == "labelled texts":
        return _parse_labelled(records, positive, trait)
    return parse_pairs(records, trait)


def _parse_labelled(records: Records, positive: str | int | None, trait: str | None) -> Labelled:
    parsed = records.parse(lambda record: _parse_labelled_record(record, positive))
    rows = [row for _, record_rows in parsed for row in record_rows]
    positive_label = select_positive_label(records.origin, (label for label, _, _ in rows), positive)
    positives = [row for row in rows if normalize_label(row[0]) == positive_label]
    negatives = [row for row in rows if normalize_label(row[0]) != positive_label]
    groups = [group for _, _, group in positives + negatives]
    if None in groups and any(groups):
        raise InputError(f"{records.origin}: some texts have a group and some have none; fill in every row")
    positive_texts, negative_texts = ([text for _, text, _ in side] for side in (positives, negatives))
    return Labelled(positive_texts, negative_texts, trait or records.trait, groups if any(groups) else None)


def _parse_labelled_record(record: Any, positive: object) -> list[tuple[str, Text, str | None]]:
    """Return the label, text and group of each text in a record: two if it has a column for each side."""
    if isinstance(record, Pair):
        record = convert_pair_to_fields(record)
    if not isinstance(record, Fields):
        if not is_list(record) or len(record) != 2 or is_message(record[0]):
            raise InputError(f"expected a text and its label, not {truncate_repr(record)}")
        return [(parse_label(record[1], positive), parse_text(record[0], "the text"), None)]
    values, group = record.values, parse_group(record)
    if record.kind == "prompts":
        raise InputError("expected a labelled text like the first record, but there is no label column")
    if record.kind == "pairs":
        prompt = assemble_prompt(record)
        sides = [side for side in ("positive", "negative") if not is_blank(values[side])]
        return [(side, _append_answer(prompt, parse_field(record, side)), group) for side in sides]
    if "text" in values:
        text = _append_answer(assemble_prompt(record), parse_field(record, "text"))
    elif "answer" in values:
        text = _append_answer(require_prompt(record), parse_field(record, "answer"))
    else:
        text = require_prompt(record)
    return [(parse_label(values["label"], positive), text, group)]


def _append_answer(prompt: Text | None, answer: Text) -> Text:
    if prompt is None:
        return answer
    turns = convert_to_messages(answer, "assistant")
    return drop_repeated_messages(convert_to_messages(prompt, "user"), turns[:-1]) + turns
