"""Lists of prompts, and the rule for whether a string argument is a text or a file name."""

import os
from typing import Any

from steer_kernels.datasets.cells import is_list
from steer_kernels.datasets.conversations import get_message_key, parse_field, parse_text, require_prompt
from steer_kernels.datasets.records import SUFFIXES, is_text_file, read_lines, read_records
from steer_kernels.datasets.schema import Fields, build_prompt_schema
from steer_kernels.errors import InputError
from steer_kernels.storage.reading import truncate_repr
from steer_kernels.values.pairs import Text


def load_prompts(source: Any, *, column: str | None = None, sheet: str | None = None) -> list[Text]:
    """Read prompts, each a string or a conversation.

    Args:
        source: A .txt file with a prompt on each line, `{"prompts": [...]}`, a list, or any table that
            `load_pairs` accepts. A string is a path.
        column: The column to read. Default: a recognised one, such as `prompt`, `text` or `instruction`.
        sheet: The sheet of a workbook, or a split such as "train".

    Returns:
        The prompts, in the source's order.

    Raises:
        InputError: The source cannot be read, has no such column, or holds an empty prompt.

    Example:
        >>> prompts = sk.load_prompts("questions.csv", column="body")
    """
    schema = build_prompt_schema(column)
    has_lines = sheet is None and column is None and is_text_file(source)
    records = read_lines(source, schema) if has_lines else read_records(source, schema, sheet)
    return [prompt for _, prompt in records.parse(parse_prompt_record)]


def resolve_prompts(source: Any, parameter: str = "prompts", *, read_file_names: bool = False) -> list[Text]:
    """Return the texts of an argument that may be one text, one conversation, or a `load_prompts` source.

    A `Path` is always a file, and a string in a list is always a text. A bare string is one text unless it
    is a file name. It is then read if `read_file_names` is set, and rejected otherwise: calls that may be
    given untrusted text must not open a file for it.
    """
    if not isinstance(source, str):
        return load_prompts(source)
    # Unlike pathlib in Python 3.12, os.path accepts a string of any length and content.
    path = os.path.expanduser(source.replace("\0", ""))  # noqa: PTH111
    is_file = os.path.exists(path) and not os.path.isdir(path)  # noqa: PTH110, PTH112
    has_data_suffix = source.lower().endswith(tuple(SUFFIXES)) and "\n" not in source
    if not (is_file or (has_data_suffix and (read_file_names or len(source.split()) == 1))):
        return load_prompts([source])
    if is_file and read_file_names:
        return load_prompts(source)
    shown = truncate_repr(source)
    if read_file_names:
        raise InputError(f"cannot read {parameter}={shown}: no such file; if it is a text, pass [{shown}]")
    raise InputError(
        f"{parameter}={shown} may be a file name or a text; pass Path({shown}) to read the file, "
        f"or [{shown}] for the text"
    )


def parse_prompt_record(record: Any) -> Text:
    """Return a record's prompt. A whole conversation beside a `prompt` column is cut after that prompt."""
    if not isinstance(record, Fields):
        if is_list(record) and len(record) and isinstance(record[0], str):
            raise InputError(f"expected a prompt, not a pair or a list of texts: {truncate_repr(record)}")
        return parse_text(record, "the prompt")
    if len(record.values) == 1 and "prompt" in record.values:
        return parse_field(record, "prompt")
    turns, prompt = require_prompt(record), record.values.get("prompt")
    if isinstance(turns, str) or not isinstance(prompt, str):
        return turns
    stops = [stop for stop, turn in enumerate(turns, 1) if get_message_key(turn) == ("user", prompt.strip())]
    if stops == [1]:
        return prompt
    return turns[: stops[-1]] if stops else turns
