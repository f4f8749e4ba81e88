"""Any container, on disk or in memory, as numbered records."""

import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Set, Sized
from functools import partial
from importlib.util import find_spec
from itertools import chain, islice, product, zip_longest
from pathlib import Path
from typing import Any

from steer_kernels.datasets import cells
from steer_kernels.datasets.cells import (
    ParseFailure,
    format_values,
    is_blank,
    is_list,
    is_message,
    require_string,
    validate_row_count,
    warn_skipped_rows,
)
from steer_kernels.datasets.containers import read_dataset_columns, read_frame_columns, read_parquet_columns
from steer_kernels.datasets.headers import NumberedRecords, read_delimited_records, read_workbook_records
from steer_kernels.datasets.schema import Schema, normalize_column_name
from steer_kernels.errors import InputError
from steer_kernels.storage.reading import MAX_DATA_BYTES, StrPath, parse_json_values, read_text, truncate_repr

_JSON_LINES = (".jsonl", ".ndjson")
_JSON = (".json", *_JSON_LINES)
_WORKBOOKS = (".xlsx", ".xlsm")
SUFFIXES = frozenset({".csv", ".tsv", ".txt", ".parquet", *_JSON, *_WORKBOOKS})
_REQUIRED_LIBRARIES = {".parquet": "pyarrow"} | dict.fromkeys(_WORKBOOKS, "openpyxl")
_UNSUPPORTED = (".xls", ".ods", ".numbers", ".gz", ".zip", ".pkl", ".pt", ".safetensors", ".gguf", ".arrow")
_SPLIT_NAME = re.compile(r"(train|training|val|valid|validation|dev|test|eval)([_-].*)?", re.IGNORECASE)


class Records:
    """A single-use stream of records, each with the number of its `unit` (row, line or item) in `origin`."""

    def __init__(self, origin: str, unit: str, rows: Iterable[tuple[object, Any]], schema: Schema) -> None:
        self.origin, self.unit, self.schema = origin, unit, schema
        remaining = iter(rows)
        head = list(islice(remaining, 1))
        self.first, self.rows = head[0][1] if head else None, chain(head, remaining)
        self.trait: str | None = None  # a document's `trait_name`, or else the file's stem
        self.is_ragged = False  # whether the sides were lists of different lengths, padded with None

    def parse[T](self, parse_record: Callable[[Any], T]) -> Iterator[tuple[object, T]]:
        """Yield each record's number and parsed value. `parse_record` gets `Fields` for named columns."""
        count = 0
        for count, (number, record) in enumerate(self.rows, 1):
            if count > cells.MAX_ROWS:
                validate_row_count(self.origin, count)
            try:
                if isinstance(record, ParseFailure):
                    raise InputError(record.cause)
                yield number, parse_record(self.schema.bind_record(record))
            except InputError as error:
                raise self.build_error(number, str(error)) from None
        if not count:
            raise self.schema.build_empty_error(self.origin)

    def build_error(self, number: object, cause: str) -> InputError:
        """Return an error that names the source and the record."""
        return InputError(f"{self.origin}, {self.unit} {number}: {cause}")


def read_records(source: Any, schema: Schema, sheet: str | None = None) -> Records:
    """Return the records of a file, whose suffix determines its container, or of data in memory."""
    if not isinstance(source, str | os.PathLike):
        return _read_object("the data", source, schema, sheet)
    records = _read_file(source, schema, sheet)
    records.trait = records.trait or Path(source).stem
    return records


def is_text_file(source: Any) -> bool:
    """Whether `source` is the path of a .txt file."""
    return isinstance(source, str | os.PathLike) and Path(source).suffix.lower() == ".txt"


def read_lines(path: StrPath, schema: Schema) -> Records:
    """Return each line that is not blank as a record."""
    lines = read_text(path, MAX_DATA_BYTES).replace("\r\n", "\n").replace("\r", "\n").split("\n")
    validate_row_count(str(path), len(lines) - lines.count(""))
    return Records(str(path), "line", (row for row in enumerate(lines, 1) if row[1].strip()), schema)


def _read_file(path: StrPath, schema: Schema, sheet: str | None) -> Records:
    origin, suffix = str(path), Path(path).suffix.lower()
    if suffix in _UNSUPPORTED:
        raise InputError(f"{origin}: {schema.kinds[0]} are read from JSON, JSONL, CSV, TSV, Parquet or xlsx")
    if (library := _REQUIRED_LIBRARIES.get(suffix)) and not find_spec(library):
        raise InputError(f"reading {origin} needs {library}: pip install 'steer-kernels[tables]'")
    if suffix in _WORKBOOKS:
        return Records(origin, "row", read_workbook_records(path, schema, sheet), schema)
    if suffix != ".json":
        _reject_sheet(origin, sheet)
    if suffix == ".parquet":
        columns = read_parquet_columns(path, partial(schema.select_columns, origin))
        return Records(origin, "row", _transpose_columns(origin, columns), schema)
    text = read_text(path, MAX_DATA_BYTES)
    if suffix not in _JSON and (suffix in SUFFIXES or not text.lstrip().startswith(("{", "["))):
        return Records(origin, "row", read_delimited_records(origin, text, schema), schema)
    if suffix in _JSON_LINES:
        validate_row_count(origin, 1 + sum(text.count(f"\n{opener}") for opener in '{["'))
    values = parse_json_values(origin, text)
    head = list(islice(values, 2))
    if len(head) == 1 and not (suffix in _JSON_LINES and _is_single_record(head[0][1], schema)):
        return _read_object(origin, head[0][1], schema, sheet)
    _reject_sheet(origin, sheet)
    return Records(origin, "line", chain(head, values), schema)


def _reject_sheet(origin: str, sheet: str | None) -> None:
    if sheet is not None:
        raise InputError(
            f"sheet={truncate_repr(sheet)} does not apply to {origin}; it selects an xlsx sheet, "
            "or a split such as train or test"
        )


def _is_single_record(value: Any, schema: Schema) -> bool:
    """Whether the only line of a JSON Lines file is a record, as opposed to a whole document."""
    if isinstance(value, list):
        return all(isinstance(item, str) or is_message(item) for item in value)
    return not (isinstance(value, dict) and (value.keys() & schema.kinds or _find_splits(value, schema)))


def _read_object(origin: str, data: Any, schema: Schema, sheet: str | None = None) -> Records:
    if isinstance(data, Mapping) and (splits := _find_splits(data, schema)):
        return Records(origin, "item", _concatenate_splits(origin, splits, schema, sheet), schema)
    _reject_sheet(origin, sheet)
    if isinstance(data, Sized):
        validate_row_count(origin, len(data))
    is_frame = hasattr(data, "itertuples")
    if is_frame and list(data.columns) == [0, 1]:  # a frame that was built from tuples
        return Records(origin, "row", enumerate(data.itertuples(index=False, name=None), 1), schema)
    if is_frame or (hasattr(data, "select_columns") and getattr(data, "features", None)):
        read_columns = read_frame_columns if is_frame else read_dataset_columns
        columns = read_columns(data, partial(schema.select_columns, origin))
        return Records(origin, "row", _transpose_columns(origin, columns), schema)
    if isinstance(data, Mapping):
        return _read_document(origin, data, schema)
    if not isinstance(data, Iterable) or isinstance(data, str | bytes | Set):
        raise InputError(f"{origin}: expected a list of {schema.kinds[0]}, not {truncate_repr(data)}")
    if isinstance(data, list | tuple) and data and is_message(data[0]) and not schema.find_layouts(data[0]):
        data = [data]  # one conversation
    return Records(origin, "item", enumerate(data, 1), schema)


def _read_document(origin: str, document: Mapping[Any, Any], schema: Schema) -> Records:
    """Read a list under a key such as "pairs", a trait file, a list for each column, or one record."""
    entries = {normalize_column_name(key): value for key, value in document.items()}
    if kind := next((kind for kind in schema.kinds if kind in entries), None):
        if shared := [key for key in ("system", "systemprompt", "prompt") if entries.get(key)]:
            raise InputError(f'{origin}: "{shared[0]}" is outside the {kind}; put it in each of them')
        if isinstance(entries[kind], Mapping):
            raise InputError(f"{origin}: expected a list of {kind}, not {truncate_repr(entries[kind])}")
        records = _read_object(origin, entries[kind], schema)
    elif is_list(entries.get("instruction")) and is_list(entries.get("questions")):
        rows = _expand_trait_file(origin, entries["instruction"], entries["questions"], schema)
        records = Records(origin, "question", rows, schema)
    else:
        records = _read_columns(origin, document, schema)
    if trait := entries.get("traitname"):
        records.trait = require_string(trait, f"{origin}: trait_name")
    return records


def _expand_trait_file(origin: str, instructions: Any, questions: Any, schema: Schema) -> NumberedRecords:
    """Yield a persona_vectors file's questions as prompts, or each under each pair of system prompts.

    The instruction rotates from one question to the next, so that any prefix of the pairs covers both.
    """
    if schema.kinds == ["prompts"]:
        yield from enumerate(questions, 1)
        return
    validate_row_count(origin, len(instructions) * len(questions))
    if not all(isinstance(instruction, Mapping) for instruction in instructions):
        raise InputError(f'{origin}: each instruction needs "pos" and "neg": {truncate_repr(instructions)}')
    for offset, (index, question) in product(range(len(instructions)), enumerate(questions)):
        user = {"role": "user", "content": require_string(question, f"{origin}: question {index + 1}")}
        instruction = instructions[position := (index + offset) % len(instructions)]
        record: dict[str, Any] = {"group": index + 1}
        for side, key in (("positive", "pos"), ("negative", "neg")):
            system = require_string(instruction.get(key), f'{origin}: "{key}" in instruction {position + 1}')
            record[side] = [{"role": "system", "content": system}, user]
        yield index + 1, record


def _read_columns(origin: str, document: Mapping[Any, Any], schema: Schema) -> Records:
    """Read a list for each column, where a single value applies to every row, or else one record."""
    columns = {name: document[name] for name in schema.select_columns(origin, document)}
    _, roles = schema.bind_columns(tuple(document))
    if not all(_is_column(document[roles[role]]) for role in schema.find_layouts(document)[0].required):
        return Records(origin, "item", [(1, document)], schema)
    count = max(len(column) for column in columns.values() if _is_column(column))
    has_short_column = any(is_list(column) and len(column) < count for column in columns.values())
    if has_short_column and roles.keys() == {"positive", "negative"}:
        rows = (dict(zip(columns, row, strict=True)) for row in zip_longest(*columns.values()))
        records = Records(origin, "item", enumerate(rows, 1), schema)
        records.is_ragged = True
        return records
    columns = {name: column if _is_column(column) else [column] * count for name, column in columns.items()}
    return Records(origin, "item", _transpose_columns(origin, columns), schema)


def _is_column(value: Any) -> bool:
    is_collection = isinstance(value, Collection) and not isinstance(value, str) and not is_message(value)
    return is_collection and not any(map(is_message, value))


def _find_splits(data: Mapping[Any, Any], schema: Schema) -> dict[Any, Any]:
    """Return the splits of a data set whose collections are all named train, test and the like."""
    splits = {key: v for key, v in data.items() if isinstance(v, Iterable) and not isinstance(v, str)}
    has_split_names = all(_SPLIT_NAME.fullmatch(str(key)) for key in splits)
    return splits if has_split_names and not schema.find_layouts(data) else {}


def _concatenate_splits(
    origin: str, splits: Mapping[Any, Any], schema: Schema, sheet: str | None
) -> NumberedRecords:
    if sheet is not None and sheet not in splits:
        raise InputError(f"{origin} has no split {truncate_repr(sheet)}; it has {format_values(splits)}")
    for split in splits if sheet is None else [sheet]:
        for number, record in _read_object(f"{origin}, {split}", splits[split], schema).rows:
            yield f"{number} of {split}", record


def _transpose_columns(origin: str, columns: Mapping[Any, Any]) -> NumberedRecords:
    """Yield rows from a list per column, or from a mapping of index to value per column, as pandas writes."""
    index = list({key: None for column in columns.values() if isinstance(column, Mapping) for key in column})
    lists = {name: list(map(c.get, index) if isinstance(c, Mapping) else c) for name, c in columns.items()}
    if len(lengths := set(map(len, lists.values()))) > 1:
        sizes = ", ".join(f"{truncate_repr(name)} has {len(column)}" for name, column in lists.items())
        raise InputError(f"{origin}: the columns differ in length: {sizes}")
    validate_row_count(origin, lengths.pop())
    blank_numbers: list[object] = []
    for number, row in enumerate(zip(*lists.values(), strict=True), 1):
        if all(map(is_blank, row)):
            blank_numbers.append(number)
        else:
            yield number, dict(zip(columns, row, strict=True))
    # Such a row may have values in unused columns, or a text "NA" that pandas replaced with NaN.
    warn_skipped_rows(origin, "row", blank_numbers, "as empty")
