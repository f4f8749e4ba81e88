"""Helpers for all readers: size limits, text decoding, strict JSON parsing and messages."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from steer_kernels.errors import InputError

StrPath = str | os.PathLike[str]

MAX_DATA_BYTES = 2**30  # pairs, prompts and words, after decompression
MAX_VECTOR_BYTES = 2**28  # 126 layers of width 16,384 take 8 MiB, or 44 MiB as JSON
MAX_ACTIVATION_BYTES = 2**40  # activations need not fit in memory

_NON_WHITESPACE = re.compile(r"\S")


@contextmanager
def require_file(path: StrPath, limit: int = MAX_ACTIVATION_BYTES) -> Iterator[Path]:
    """Yield the path of a file within the size limit. Convert an OSError to InputError."""
    file = Path(path).expanduser()
    try:
        if file.is_dir():
            raise InputError(f"cannot read {path}: it is a directory, not a file")
        validate_file_size(path, file.stat().st_size, limit)
        yield file
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from error


def validate_file_size(path: StrPath, size: int, limit: int) -> None:
    if size > limit:
        formatted = f"{limit >> 40} TiB" if limit >= 2**40 else f"{limit >> 20:,} MiB"
        raise InputError(f"{path} holds more than {formatted}, the limit for this kind of file")


def read_text(path: StrPath, limit: int) -> str:
    """Decode a file of at most `limit` bytes from UTF-8, UTF-16 with a byte-order mark, or Windows-1252."""
    from charset_normalizer import from_bytes

    with require_file(path, limit) as file, file.open("rb") as stream:
        data = stream.read(-1 if file.is_file() else limit + 1)  # a pipe has no size to check beforehand
    validate_file_size(path, len(data), limit)
    # With next to no sample to judge, the first encoding that decodes every byte wins. Left to judge the
    # look of the text, the library takes some short UTF-8 files for Windows-1252.
    match = from_bytes(
        data,
        cp_isolation=["utf_8", "utf_16", "cp1252"],
        steps=1,
        chunk_size=1,
        threshold=1e9,
        preemptive_behaviour=False,
    ).best()
    if match is None:
        raise InputError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252; save it as UTF-8")
    text = str(match)
    if (index := text.find("\0")) >= 0:
        line = text.count("\n", 0, index) + 1
        raise InputError(f"{path}, line {line}: a NUL byte is not text; save the file as UTF-8 without them")
    return text


def parse_json_values(path: StrPath, text: str) -> Iterator[tuple[int, Any]]:
    """Yield each top-level value with its first line number: one for JSON, many for JSON Lines."""
    decoder = json.JSONDecoder(object_pairs_hook=_reject_duplicate_keys)
    line, start_index, end = 1, 0, 0
    while found := _NON_WHITESPACE.search(text, end):
        line += text.count("\n", start_index, found.start())
        start_index = found.start()
        try:
            value, end = decoder.raw_decode(text, start_index)
        except json.JSONDecodeError as error:
            cause = error.msg.removesuffix(" at")
            context = f", in the value that starts on line {line}" if 1 < line < error.lineno else ""
            raise InputError(
                f"{path}, line {error.lineno}: invalid JSON ({cause} at column {error.colno}{context})"
            ) from error
        except RecursionError as error:
            raise InputError(f"{path}, line {line}: the JSON is nested too deeply") from error
        except ValueError as error:
            raise InputError(f"{path}, from line {line}: {error}") from error
        yield line, value


def read_json_object(path: StrPath) -> dict[str, Any]:
    """Return the JSON object in a file, or an empty dict if the file holds any other valid JSON."""
    values = [value for _, value in parse_json_values(path, read_text(path, MAX_VECTOR_BYTES))]
    if not values:
        raise InputError(f"{path} is empty")
    return values[0] if len(values) == 1 and isinstance(values[0], dict) else {}


def truncate_repr(value: object, length: int = 60) -> str:
    """Format a value for a message: truncated to `length` characters, with control characters escaped."""
    text = json.dumps(value[:length], ensure_ascii=False) if isinstance(value, str) else repr(value)
    text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text[: length + 1])
    return text if len(text) <= length else f"{text[:length]}..."


def _reject_duplicate_keys(items: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build a dict. By default, `json` silently keeps only the last value of a duplicate key."""
    fields = dict(items)
    if len(fields) < len(items):
        repeated = next(key for (key, _), kept in zip(items, [*fields, None], strict=False) if key != kept)
        raise ValueError(
            f"the key {truncate_repr(repeated)} appears twice in the object {truncate_repr(fields)}"
        )
    return fields
