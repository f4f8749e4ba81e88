"""From rows of cells to records: choosing the delimiter or sheet, and locating the header."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

from steer_kernels.datasets import containers
from steer_kernels.datasets.cells import (
    ParseFailure,
    format_values,
    is_blank,
    validate_row_count,
    warn_skipped_rows,
)
from steer_kernels.datasets.containers import Row, drop_blank_cells
from steer_kernels.datasets.schema import Schema
from steer_kernels.errors import InputError
from steer_kernels.storage.reading import StrPath, truncate_repr

DELIMITERS = "\t,;|"  # the tab is first, so that a single column keeps its unquoted commas
MAX_TITLE_ROWS = 50

type NumberedRecords = Iterator[tuple[object, Any]]


class _Grid:
    """The rows of one sheet, or of a text file under one delimiter. `header` is empty if none was found."""

    def __init__(self, origin: str, rows: Iterable[Row], schema: Schema) -> None:
        self.origin, self._schema, self._remaining_rows = origin, schema, iter(rows)
        self.first_rows = list(islice(self._remaining_rows, MAX_TITLE_ROWS + 1))
        filled = [drop_blank_cells(cells) for _, cells in self.first_rows]
        self.header_index = next((i for i, cells in enumerate(filled) if schema.is_header(cells, i)), -1)
        self.header: Any = self.first_rows[self.header_index][1] if self.header_index >= 0 else []
        # A majority of two-cell rows settles the delimiter. The other rows are then reported by number.
        pair_count = sum(
            isinstance(cells, list) and 2 in (len(cells), len(values))
            for (_, cells), values in zip(self.first_rows, filled, strict=True)
        )
        self.is_headerless = schema.is_header_optional and 2 * pair_count >= len(filled) > 0

    def iterate_records(self) -> NumberedRecords:
        """Yield each row below the header as a dict of the needed columns, or as a list if headerless."""
        header, width = self.header, len(self.header)
        rows = chain(self.first_rows[self.header_index + 1 :], self._remaining_rows)
        if not header:
            yield from ((number, drop_blank_cells(cells) or cells) for number, cells in rows)
            return
        location = f"{self.origin}, row {self.first_rows[self.header_index][0]}"
        indices = {name: header.index(name) for name in self._schema.select_columns(location, header)}
        self._warn_about_titles(list(indices.values()))
        for number, cells in rows:
            if isinstance(cells, ParseFailure):
                yield number, cells
            elif len(cells) > width and not all(map(is_blank, cells[width:])):
                remedy = "quote any text that holds the separator"
                yield number, ParseFailure(f"{len(cells)} cells under a header of {width}; {remedy}")
            elif cells == header:
                yield number, ParseFailure("the header appears again; delete this row")
            else:
                cells += [""] * (width - len(cells))
                yield number, {name: cells[index] for name, index in indices.items()}

    def validate_unpadded(self) -> None:
        """Reject the row "a, b" under the header "x, y", where it is unclear whether the space is text."""
        if [name.startswith(" ") for name in self.header] != [False] + [True] * (len(self.header) - 1):
            return
        for number, cells in self.first_rows[self.header_index + 1 :]:
            if any(cell.startswith(" ") for cell in drop_blank_cells(cells)[1:]):
                raise InputError(
                    f"{self.origin}, row {number}: a space follows the separators; remove those spaces, "
                    "or only the header's if the texts are meant to start with one"
                )

    def _warn_about_titles(self, indices: list[int]) -> None:
        """Report skipped rows that could be data, since sorting a sheet can move its header down."""
        numbers: list[object] = [
            number
            for number, cells in self.first_rows[: self.header_index]
            if isinstance(cells, list)
            and sum(i < len(cells) and not is_blank(cells[i]) for i in indices) >= min(2, len(indices))
        ]
        warn_skipped_rows(self.origin, "row", numbers, "as a title above the header")


def read_delimited_records(origin: str, text: str, schema: Schema) -> NumberedRecords:
    """Parse `text` with the delimiter under which a header appears, so the texts never decide it."""
    utf8 = text.encode()
    grids = {d: _Grid(origin, containers.read_delimited_rows(utf8, d), schema) for d in DELIMITERS}
    delimiter, grid = max(grids.items(), key=lambda item: (len(item[1].header), item[1].is_headerless))
    if not (grid.header or grid.is_headerless):
        raise _build_missing_header_error(origin, grids.values(), schema)
    validate_row_count(origin, containers.estimate_row_count(utf8, delimiter) - grid.header_index - 1)
    grid.validate_unpadded()
    return grid.iterate_records()


def read_workbook_records(path: StrPath, schema: Schema, sheet: str | None) -> NumberedRecords:
    """Read `sheet`, or the only sheet that matches `schema`."""
    grids = {
        title: _Grid(f"{path}, sheet {truncate_repr(title)}", rows, schema)
        for title, rows in containers.read_workbook_rows(path, sheet).items()
    }
    titles = [t for t in grids if grids[t].header] or [t for t in grids if grids[t].is_headerless]
    if not titles:
        raise _build_missing_header_error(str(path), grids.values(), schema)
    if len(titles) > 1:
        raise InputError(
            f"{path} has {schema.kinds[0]} on the sheets {format_values(titles)}; "
            "choose one with --sheet (sheet=)"
        )
    return grids[titles[0]].iterate_records()


def _build_missing_header_error(origin: str, grids: Iterable[_Grid], schema: Schema) -> InputError:
    """Name the likeliest header: the first row that splits into several cells."""
    rows = sorted((row for grid in grids for row in grid.first_rows[:3]), key=lambda row: row[0])
    if not rows:
        return schema.build_empty_error(origin)
    number, cells = next((row for row in rows if len(drop_blank_cells(row[1])) > 1), rows[0])
    return InputError(f"{origin}, row {number}: {schema.describe_mismatch(drop_blank_cells(cells))}")
