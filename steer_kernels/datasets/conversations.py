"""From raw cells to texts: strings, messages, and prompts that span several columns."""

import ast
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from numbers import Real
from typing import Any

from steer_kernels.datasets.cells import is_blank, is_list, is_message, require_string
from steer_kernels.datasets.schema import PROMPT_COLUMNS, Fields, normalize_column_name
from steer_kernels.errors import InputError
from steer_kernels.storage.reading import truncate_repr
from steer_kernels.values.pairs import Messages, Text

_ROLES = {"system": "system", "user": "user", "human": "user", "assistant": "assistant", "gpt": "assistant"}
_SERIALIZED_START = re.compile(r"\s*(\[\s*)?\{")
_SERIALIZED_ROLE = re.compile(rf"""["'](role|from)["']\s*:\s*["']({"|".join(_ROLES)})["']""", re.IGNORECASE)
_LITERAL_ITEM = re.compile(r"""("(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|[}\]])(\s+(?=["'{\[]))?""")


def parse_text(value: Any, name: object) -> Text:
    """Return a string, or messages that each have a `role` and a string `content`. Errors use `name`."""
    if isinstance(value, str):
        if "{" not in value or not (_SERIALIZED_START.match(value) and _SERIALIZED_ROLE.search(value)):
            return require_string(value, name)
        value = parse_serialized_list(value, name)
    if is_message(value):
        value = [value]
    if not is_list(value):
        return require_string(value, name)
    messages = [_parse_message(item, f"message {number} of {name}") for number, item in enumerate(value, 1)]
    if all(is_blank(message["content"]) and len(message) == 2 for message in messages):
        raise InputError(f"{name} is empty")
    return messages


def parse_field(fields: Fields, role: str) -> Text:
    """Return the text in the column that has `role`."""
    return parse_text(fields.values[role], fields.columns[role])


def parse_group(fields: Fields) -> str | None:
    """Return the record's group as a string, or None if it has none."""
    if "group" not in fields.values or is_blank(group := fields.values["group"]):
        return None
    return str(group) if isinstance(group, Real) else require_string(group, fields.columns["group"])


def parse_serialized_list(text: str, name: object) -> Any:
    """Parse a cell that holds a list as JSON, as Python's `repr`, or as NumPy's, which has no commas."""
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    try:
        return ast.literal_eval(_LITERAL_ITEM.sub(lambda item: item[1] + "," * bool(item[2]), text.strip()))
    except (SyntaxError, ValueError, TypeError, MemoryError, RecursionError):
        raise InputError(f"{name} holds a truncated or malformed list: {truncate_repr(text)}") from None


def _parse_message(value: Any, name: str) -> dict[str, Any]:
    if not is_message(value):
        raise InputError(f'{name} needs a "role" and a "content", but is {truncate_repr(value)}')
    message = {key: item for key, item in value.items() if item is not None}  # Arrow pads with None
    role_key, content_key = ("role", "content") if "role" in message else ("from", "value")
    role = require_string(message.pop(role_key, None), f"the role of {name}")
    content = message.pop(content_key, "" if "tool_calls" in message else None)
    if is_list(content):
        content = "".join(_parse_content_part(part, name) for part in content)
    if not (isinstance(content, str) and is_blank(content)):  # an empty system message is meaningful
        content = require_string(content, f"the content of {name}")
    return {"role": _ROLES.get(role.casefold(), role), "content": content, **message}


def _parse_content_part(part: Any, name: str) -> str:
    part = part if isinstance(part, Mapping) else {"type": part, "text": part}
    if not isinstance(text := part.get("text"), str):
        raise InputError(f"{name} has a part that is not text: {truncate_repr(part.get('type', part))}")
    return text


def assemble_prompt(fields: Fields) -> Text | None:
    """Join the record's `PROMPT_COLUMNS`. A single user turn stays a string, and no content gives None."""
    parts = {}
    for role, value in fields.values.items():
        if role in PROMPT_COLUMNS and (part := _parse_prompt_part(role, value, fields.columns[role])):
            parts[role] = part
    if len(parts) < 2 and "system" not in parts:
        return parts.popitem()[1] if parts else None
    return _join_prompt_parts({role: parts[role] for role in PROMPT_COLUMNS if role in parts}, fields)


def require_prompt(fields: Fields) -> Text:
    """Return `assemble_prompt(fields)`, which must contain more than a system message."""
    prompt = assemble_prompt(fields)
    if prompt is None or (not isinstance(prompt, str) and all(turn["role"] == "system" for turn in prompt)):
        names = [str(fields.columns[r]) for r in PROMPT_COLUMNS if r in fields.columns and r != "system"]
        raise InputError(f"{'/'.join(names)} is empty")
    return prompt


def _parse_prompt_part(role: str, value: Any, column: object) -> Text | None:
    if role == "history" and isinstance(value, str) and value.startswith("["):
        value = parse_serialized_list(value, column)
    if isinstance(value, str) or not is_list(value):
        return None if is_blank(value) else parse_text(value, column)
    if not len(value):
        return None
    if role == "context" and all(isinstance(passage, str) for passage in value):
        return _parse_prompt_part(role, "\n".join(value), column)
    if all(is_list(exchange) and len(exchange) == 2 for exchange in value):  # Alpaca's [question, answer]
        roles = ("user", "assistant")
        value = [{"role": roles[i], "content": exchange[i]} for exchange in value for i in (0, 1)]
    return parse_text(value, column)


def _join_prompt_parts(parts: dict[str, Text], fields: Fields) -> Text:
    """Join the parts without repeating one that the `prompt` column or an earlier turn contains."""
    if isinstance(prompt := parts.get("prompt"), str):
        parts = {role: p for role, p in parts.items() if role == "prompt" or not _is_within(p, prompt)}
    system = parts.pop("system", None)
    user_text = "\n".join(part for part in parts.values() if isinstance(part, str))
    turns: list[Mapping[str, str]] = []
    for part in parts.values():
        turns += [] if isinstance(part, str) else drop_repeated_messages(part, turns)
    if not system and not turns:
        return user_text
    # A column named "history" ends before the question. Any other conversation may already contain it.
    question = convert_to_messages(user_text or None, "user")
    has_history_column = normalize_column_name(fields.columns.get("history")) == "history"
    turns += question if has_history_column else drop_repeated_messages(question, turns)
    return drop_repeated_messages(convert_to_messages(system, "system"), turns) + turns


def _is_within(part: Text, prompt: str) -> bool:
    return all(message["content"].strip() in prompt for message in convert_to_messages(part, "user"))


def drop_repeated_messages(messages: Messages, others: Messages) -> list[Mapping[str, str]]:
    """Return those of `messages` that are not among `others`."""
    keys = set(map(get_message_key, others))
    return [message for message in messages if get_message_key(message) not in keys]


def convert_to_messages(text: Text | None, role: str) -> list[Mapping[str, str]]:
    """Return `text` as a list of messages, where a string is one message with `role`."""
    return [{"role": role, "content": text}] if isinstance(text, str) else list(text or ())


def get_message_key(message: Mapping[str, str]) -> tuple[str, str]:
    """Return the key under which two copies of a message compare equal."""
    return message["role"], message["content"].strip()
