"""Delimited text, workbooks, Parquet files and in-memory tables, as rows or columns of raw cells."""

import io
import json
import re
import warnings
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping
from importlib.util import find_spec, module_from_spec
from typing import Any
from zipfile import ZipFile

from steer_kernels.datasets import cells as limits
from steer_kernels.datasets.cells import ParseFailure, format_values, is_blank, validate_row_count
from steer_kernels.errors import InputError
from steer_kernels.storage.reading import (
    MAX_DATA_BYTES,
    StrPath,
    require_file,
    truncate_repr,
    validate_file_size,
)

type Row = tuple[int, list[Any] | ParseFailure]
"""A row's number, as a spreadsheet shows it, and its cells."""

type Columns = dict[Any, list[Any]]

type ColumnSelector = Callable[[Iterable[Any]], list[Any]]
"""Returns the column names to load. The other columns may hold anything, such as images."""

_UNCALCULATED = ParseFailure("holds a formula with no saved result; save the file from a spreadsheet program")
_UNCLOSED_QUOTE = ParseFailure('a cell starts with a quote but does not end in one; write "a" b as """a"" b"')

# `csv.field_size_limit` is process-wide, so long cells are parsed by a private instance of the module.
_spec: Any = find_spec("_csv")
_csv = module_from_spec(_spec)
_spec.loader.exec_module(_csv)
_csv.field_size_limit(MAX_DATA_BYTES)


def drop_blank_cells(cells: list[Any] | ParseFailure) -> list[Any]:
    """Return the cells that are not blank; none for a row that could not be parsed."""
    return [] if isinstance(cells, ParseFailure) else [cell for cell in cells if not is_blank(cell)]


def estimate_row_count(utf8: bytes, delimiter: str) -> int:
    """Return the line count as an upper bound, or the exact row count if that bound exceeds the limit."""
    line_count = max(utf8.count(b"\n"), utf8.count(b"\r")) + 1
    return line_count if line_count <= limits.MAX_ROWS else sum(map(any, _create_reader(utf8, delimiter)))


def _create_reader(utf8: bytes, delimiter: str, strict: bool = False) -> Iterator[list[str]]:
    """Return a CSV reader with universal newlines. `str.splitlines` would also split at U+2028 and others."""
    return _csv.reader(io.TextIOWrapper(io.BytesIO(utf8), "utf-8"), delimiter=delimiter, strict=strict)


def read_delimited_rows(utf8: bytes, delimiter: str) -> Iterator[Row]:
    """Yield the rows that are not blank, and a `ParseFailure` for each malformed one."""
    reader, number = _create_reader(utf8, delimiter, strict=True), 0
    while True:
        try:
            for cells in reader:
                number += 1
                if cells and not (is_blank(cells[0]) and is_blank("".join(cells))):
                    yield number, cells
            return
        except _csv.Error:
            number += 1
            yield number, _UNCLOSED_QUOTE


def read_workbook_rows(path: StrPath, sheet: str | None) -> dict[str, list[Row]]:
    """Return the rows that are not blank by sheet title, for `sheet` or else every visible sheet."""
    from openpyxl import load_workbook

    with require_file(path, MAX_DATA_BYTES) as file, file.open("rb") as stream, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # about styles and validations, unused here
        try:
            unpacked_size = sum(member.file_size for member in ZipFile(stream).infolist())
            validate_file_size(path, unpacked_size, MAX_DATA_BYTES)
            worksheets = {one.title: one for one in load_workbook(stream, read_only=True).worksheets}
            if sheet is not None and sheet not in worksheets:
                titles = format_values(worksheets)
                raise InputError(f"{path} has no sheet {truncate_repr(sheet)}; its sheets are {titles}")
            visible = [title for title, one in worksheets.items() if one.sheet_state == "visible"]
            return {title: _read_worksheet(worksheets[title]) for title in ([sheet] if sheet else visible)}
        except InputError:
            raise
        except Exception as error:  # openpyxl propagates the exceptions of its zip and XML parsers
            raise InputError(f"{path} is damaged, or is not an xlsx workbook ({error})") from error


def _read_worksheet(worksheet: Any) -> list[Row]:
    """Read through openpyxl's parser, because `iter_rows` gives formulas or their results, never both."""
    from openpyxl.cell.read_only import ReadOnlyCell
    from openpyxl.worksheet._reader import FORMULA_TAG, WorkSheetParser

    class CellParser(WorkSheetParser):
        def parse_cell(self, element: Any) -> tuple[int, str | ParseFailure]:
            cell = ReadOnlyCell(worksheet, **super().parse_cell(element))
            is_uncalculated = cell.value is None and cell.data_type != "str" and element.findall(FORMULA_TAG)
            return cell.column, _UNCALCULATED if is_uncalculated else _format_cell(cell)

    with worksheet._get_source() as source:
        date_formats = worksheet.parent._date_formats
        parser = CellParser(source, worksheet._shared_strings, data_only=True, date_formats=date_formats)
        rows = [(n, dict(cells)) for n, cells in parser.parse() if not all(is_blank(c) for _, c in cells)]
    numbers = [number for number, _ in rows]
    for merged in parser.merged_cells.mergeCell if parser.merged_cells else ():  # copy the text downwards
        start, stop = bisect_right(numbers, merged.min_row), bisect_right(numbers, merged.max_row)
        if start and numbers[start - 1] == merged.min_row:
            for _, cells in rows[start:stop]:
                cells[merged.min_col] = rows[start - 1][1].get(merged.min_col, "")
    columns = sorted({column for _, cells in rows for column, cell in cells.items() if cell})
    return [(number, [cells.get(column, "") for column in columns]) for number, cells in rows]


def _format_cell(cell: Any) -> str | ParseFailure:
    """Return the text that a spreadsheet displays for `cell`, if it is independent of the locale."""
    value = cell.value
    if value is None:
        return ""
    if cell.data_type == "e":
        return ParseFailure(f"holds the spreadsheet error {truncate_repr(value)}")
    if isinstance(value, str):
        return re.sub(r"_x(00[01][0-9A-F])_", lambda m: chr(int(m[1], 16)), value).replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float) and cell.number_format in ("General", "@"):
        return f"{value:.15g}"
    if isinstance(value, int) and value >= 0 and not cell.number_format.strip("0"):
        return str(value).zfill(len(cell.number_format))
    return ParseFailure(f"was stored as the date or number {value}; format the cell as Text and retype it")


def read_parquet_columns(path: StrPath, select_columns: ColumnSelector) -> Columns:
    """Return the selected columns, with the class names that `datasets` stores in the file's metadata."""
    from pyarrow import ArrowException, parquet

    with require_file(path, MAX_DATA_BYTES) as file:
        try:
            with parquet.ParquetFile(file) as table:
                validate_row_count(str(path), table.metadata.num_rows)
                columns: Columns = {name: [] for name in select_columns(table.schema_arrow.names)}
                unpacked_size = 0  # the file's own size fields count a repeated value once
                for batch in table.iter_batches(1024, columns=list(columns)):
                    unpacked_size += batch.nbytes
                    validate_file_size(path, unpacked_size, MAX_DATA_BYTES)
                    for name, values in batch.to_pydict().items():
                        columns[name] += values
                metadata = json.loads((table.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
        except (ArrowException, UnicodeError, json.JSONDecodeError) as error:
            raise InputError(f"{path} is damaged, or is not a Parquet file") from error
    return _decode_class_labels(columns, metadata.get("info", {}).get("features") or {})


def read_frame_columns(frame: Any, select_columns: ColumnSelector) -> Columns:
    """Return the selected columns of a pandas frame, its named index included, with None for NaN."""
    if index_names := [name for name in frame.index.names if name is not None and name not in frame.columns]:
        frame = frame.reset_index(index_names)
    frame = frame[select_columns(frame.columns)].astype(object)
    return frame.where(frame.notna(), None).to_dict("list")


def read_dataset_columns(dataset: Any, select_columns: ColumnSelector) -> Columns:
    """Return the selected columns of a Hugging Face `Dataset` or `IterableDataset`, with class names."""
    dataset = dataset.select_columns(select_columns(dataset.column_names)).with_format(None)
    columns: Columns = {name: [] for name in dataset.column_names}
    for batch in dataset.iter(4096):
        for name, values in batch.items():
            columns[name] += values
            validate_row_count("the data", len(columns[name]))
    return _decode_class_labels(columns, dataset.features.to_dict())


def _decode_class_labels(columns: Columns, features: Mapping[str, Any]) -> Columns:
    """Replace `ClassLabel` indices by names, because index 1 need not be the positive class.

    The index -1 marks an unlabelled row, and becomes None.
    """
    for name, values in columns.items():
        feature = features.get(name)
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel":
            class_names = dict(enumerate(feature.get("names") or ()))
            columns[name] = [class_names.get(v) if isinstance(v, int) and class_names else v for v in values]
    return columns
