"""Tokenization options, which are recorded with a result and reused by later calls."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from steer_kernels.errors import InputError
from steer_kernels.values.frozen import FrozenDict
from steer_kernels.values.validation import validate_integer

# Arguments of `apply_chat_template` that are not template variables.
_RENDERING_ARGUMENTS = {"conversation", "add_generation_prompt", "continue_final_message", "tokenize"}
_TOKENIZER_ARGUMENTS = {"max_length", "padding", "return_tensors", "truncation"}


@dataclass(frozen=True)
class Encoding:
    """How texts are converted to tokens, and which token is read.

    Attributes:
        chat: Whether to apply the chat template; None applies it to conversations only.
        token: "last", "mean" or a negative offset from the end.
        template_options: Variables for the chat template.
        templated: Whether the template was applied; None until texts have been encoded.
        longest: The character count of the longest encoded text, without its prompt.
    """

    chat: bool | None = None
    token: str | int = "last"
    template_options: Mapping[str, Any] | None = None
    templated: bool | None = None
    longest: int | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        if re.fullmatch(r"-[1-9]\d{0,8}", str(self.token)):
            object.__setattr__(self, "token", int(self.token))
        elif self.token not in ("last", "mean"):
            raise InputError(
                f'token must be "last", "mean" or a negative offset such as -2, not {self.token!r}'
            )
        for value in (self.chat, self.templated):
            if value not in (None, True, False):
                raise InputError(f"chat must be True, False or None, not {value!r}")
        if self.longest is not None:
            object.__setattr__(self, "longest", validate_integer("longest", self.longest))
        try:
            options = json.loads(json.dumps(dict(self.template_options or {})))
        except (TypeError, ValueError) as error:
            raise InputError(f"template_options must map names to JSON values: {error}") from error
        if reserved := (_RENDERING_ARGUMENTS | _TOKENIZER_ARGUMENTS) & options.keys():
            raise InputError(
                f'"{min(reserved)}" is reserved and cannot be set in template_options; remove it'
            )
        object.__setattr__(self, "template_options", FrozenDict(options))

    @classmethod
    def from_recorded(
        cls,
        recorded: "Encoding | None",
        chat: bool | None = None,
        token: str | int | None = None,
        template_options: Mapping[str, Any] | None = None,
    ) -> "Encoding":
        """Return `recorded` with the arguments that are not None as overrides."""
        base = recorded or cls()
        return replace(
            base if chat is None else replace(base, chat=chat, templated=None),
            token=base.token if token is None else token,
            template_options=base.template_options if template_options is None else template_options,
        )

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Encoding | None":
        """Parse the result of `to_json`. An empty mapping gives None, and missing keys give defaults."""
        if not stored:
            return None
        chat = stored.get("chat_option", stored.get("chat") or None)
        token, template_options = stored.get("token", "last"), stored.get("template_options")
        return cls(chat, token, template_options, stored.get("chat"), stored.get("longest"))

    def to_json(self) -> dict[str, Any]:
        """Return the fields under the keys of the file header."""
        return {
            "chat": self.templated,
            "chat_option": self.chat,
            "token": self.token,
            "template_options": self.template_options,
        } | ({"longest": self.longest} if self.longest else {})
