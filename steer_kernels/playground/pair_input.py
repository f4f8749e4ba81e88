"""The pairs that a visitor types or uploads."""

from itertools import zip_longest
from pathlib import Path

import steer_kernels as sk

COLUMN_LABELS = {
    "prompt": "Prompts (optional)",
    "positive": "With the trait",
    "negative": "Without the trait",
}


def parse_typed_pairs(prompts: str, positives: str, negatives: str) -> sk.PairSet:
    """Return a pair for each line number. A line that is blank in all three texts is skipped."""
    columns = [text.rstrip().split("\n") for text in (prompts, positives, negatives)]
    required = ["positive", "negative"] + ["prompt"] * bool(prompts.strip())
    rows = []
    for number, lines in enumerate(zip_longest(*columns, fillvalue=""), 1):
        row = {name: line.strip() for name, line in zip(COLUMN_LABELS, lines, strict=True) if line.strip()}
        if row and (missing := [name for name in required if name not in row]):
            raise sk.InputError(
                f'line {number} of "{COLUMN_LABELS[missing[0]]}" is empty; a pair takes that line of each box'
            )
        rows += [row] * bool(row)
    if not rows:
        raise sk.InputError("there are no pairs; type one text per line in each box, or select an example")
    return sk.load_pairs(rows)


def load_uploaded_pairs(path: str | None) -> sk.PairSet:
    """Return the pairs in a file. An error names the file as the visitor did."""
    if path is None:
        raise sk.InputError("no file was uploaded; upload a file of pairs first")
    try:
        return sk.load_pairs(path)
    except sk.InputError as error:
        raise sk.InputError(remove_upload_directory(error, path)) from None


def remove_upload_directory(message: object, path: str | None) -> str:
    return str(message).replace(path, Path(path).name) if path else str(message)


def format_example_pairs(trait: str) -> list[str]:
    """Return the arguments of `parse_typed_pairs` for a bundled example."""
    pairs = sk.example_pairs(trait)
    return ["\n".join(getattr(pair, name) for pair in pairs) for name in COLUMN_LABELS]
