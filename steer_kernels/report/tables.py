"""Rows of results, rendered as aligned text in a terminal and as a table in a notebook."""

import html
import math
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any, SupportsIndex, overload

type Records = Sequence[Mapping[str, object]]

# Control characters, lone surrogates, line and paragraph separators, and bidirectional overrides.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff\u2028-\u202e\u2066-\u2069]")


def escape_control_characters(text: object, keep: str = "") -> str:
    """Escape control characters other than `keep`, which could control a terminal or reorder a line."""
    return _UNPRINTABLE.sub(lambda match: match[0] if match[0] in keep else ascii(match[0])[1:-1], str(text))


def format_cell(value: object) -> str:
    """Format a table cell. None and False are empty, and NaN is a dash."""
    if value is None or value is False:
        return ""
    if value is True:
        return "yes"
    if not isinstance(value, float):
        return escape_control_characters(value)
    if math.isnan(value):
        return "-"
    return f"{value:.3f}" if value == 0 or 0.001 <= abs(value) < 1e6 else f"{value:.2e}"


def format_text_table(records: Records) -> str:
    """Format one line per record, never wrapped. Numbers are right-aligned and text is left-aligned."""
    import rich.console
    import rich.table

    names, table = _list_columns(records), rich.table.Table(box=None, pad_edge=False)
    for name in names:
        values = (record.get(name) for record in records)
        numeric = any(isinstance(value, int | float) and not isinstance(value, bool) for value in values)
        table.add_column(format_cell(name), justify="right" if numeric else "left", no_wrap=True)
    # Each column is one cell of many lines, which rich lays out three times faster.
    table.add_row(*("\n".join(format_cell(record.get(name)) for record in records) for name in names))
    console = rich.console.Console(markup=False, emoji=False)
    lines = console.render_lines(table, console.options.update_width(sys.maxsize), pad=False)
    return "\n".join("".join(segment.text for segment in line).rstrip() for line in lines)


def format_html_table(records: Records) -> str:
    def format_row(tag: str, values: Sequence[object]) -> str:
        return "<tr>" + "".join(f"<{tag}>{html.escape(format_cell(v))}</{tag}>" for v in values) + "</tr>"

    names = _list_columns(records)
    head = format_row("th", names)
    body = "".join(format_row("td", [record.get(name) for name in names]) for record in records)
    # The classes keep MathJax from reading a name with two dollar signs as a formula.
    return f'<table class="tex2jax_ignore mathjax_ignore"><thead>{head}</thead><tbody>{body}</tbody></table>'


def _list_columns(records: Records) -> list[str]:
    """Return the keys of `records`, except those whose cells would all be empty."""
    names = dict.fromkeys(name for record in records for name in record)
    return [name for name in names if any(format_cell(record.get(name)) for record in records)]


class Table[Row](tuple[Row, ...]):
    """A tuple of result rows, which prints as a table in a terminal and in a notebook."""

    __slots__ = ()

    def records(self) -> list[dict[str, Any]]:
        """Convert the rows to dictionaries.

        Returns:
            One dictionary per row, from field name to value.

        Example:
            ```python
            frame = pandas.DataFrame(result.candidates.records())
            ```
        """
        rows: tuple[Any, ...] = self
        return [{field.name: getattr(row, field.name) for field in fields(row)} for row in rows]

    @overload
    def __getitem__(self, index: SupportsIndex) -> Row: ...
    @overload
    def __getitem__(self, index: slice) -> "Table[Row]": ...
    def __getitem__(self, index: SupportsIndex | slice) -> "Row | Table[Row]":
        if isinstance(index, slice):
            return Table(super().__getitem__(index))
        return super().__getitem__(index)

    def __repr__(self) -> str:
        return format_text_table(self._get_visible_records()) if self else "(no rows)"

    def _repr_html_(self) -> str:
        return format_html_table(self._get_visible_records())

    def _get_visible_records(self) -> Records:
        rows: tuple[Any, ...] = self
        return [{field.name: getattr(row, field.name) for field in fields(row) if field.repr} for row in rows]
