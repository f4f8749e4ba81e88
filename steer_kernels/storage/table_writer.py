"""CSV and TSV output in which spreadsheet programs never evaluate a string as a formula."""

import csv
import math
from collections.abc import Iterable, Sequence
from pathlib import Path

from steer_kernels.report.tables import escape_control_characters
from steer_kernels.storage.atomic import ANY_FILE, OutputKind, atomic_write

_ESCAPED_PREFIXES = tuple("=+-@＝＋－＠'")  # formula prefixes, and the escape character itself


def write_table(
    path: Path,
    header: Sequence[str],
    rows: Iterable[Iterable[object]],
    keep: str = "",
    kind: OutputKind = ANY_FILE,
) -> None:
    """Write CSV or TSV atomically, by the suffix. Control characters that are not in `keep` are escaped."""
    delimiter = "\t" if path.suffix.lower() == ".tsv" else ","
    with atomic_write(path, kind) as staged, staged.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, delimiter=delimiter, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(_escape_cell(name, keep) for name in header)
        writer.writerows((_escape_cell(value, keep) for value in row) for row in rows)


def _escape_cell(value: object, keep: str) -> object:
    if isinstance(value, float) and math.isnan(value):
        return None
    if not isinstance(value, str):
        return value
    text = escape_control_characters(value, keep)
    return f"'{text}" if text.lstrip().startswith(_ESCAPED_PREFIXES) else text
