"""Reading a file of texts whose kind is not known in advance."""

from typing import NamedTuple

from steer_kernels.datasets.labelled import Labelled, parse_pairs_or_labelled
from steer_kernels.datasets.prompts import parse_prompt_record
from steer_kernels.datasets.records import is_text_file, read_lines, read_records
from steer_kernels.datasets.schema import (
    build_pair_or_labelled_schema,
    build_prompt_schema,
    collect_named_columns,
)
from steer_kernels.errors import InputError
from steer_kernels.storage.reading import StrPath
from steer_kernels.values.pairs import PairSet, Text


class DatasetSummary(NamedTuple):
    """The texts of a file, and the names of its columns that were not read."""

    texts: PairSet | Labelled | list[Text]
    unused_columns: list[str]


def inspect_dataset(
    path: StrPath, *, positive_label: str | None = None, sheet: str | None = None, **columns: str | None
) -> DatasetSummary:
    """Read pairs, labelled texts or prompts. The keywords are those of `load_pairs_or_labelled`."""
    named = collect_named_columns(**columns)
    schema = build_pair_or_labelled_schema(named, positive_label is not None)
    if len(schema.kinds) > 1:  # no argument has determined the kind
        schema = schema.add_layouts(build_prompt_schema(columns.get("prompt")))
    try:
        records = read_records(path, schema, sheet)
    except InputError:  # a .txt file without a header is a list of prompts
        if named or sheet or positive_label or not is_text_file(path):
            raise
        records = read_lines(path, schema)
    if schema.detect_kind(records.first) == "prompts":
        return DatasetSummary([text for _, text in records.parse(parse_prompt_record)], schema.unused_columns)
    return DatasetSummary(parse_pairs_or_labelled(records, positive_label, None), schema.unused_columns)
