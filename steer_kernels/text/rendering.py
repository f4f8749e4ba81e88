"""The exact characters that a model receives: plain text, or messages through its chat template."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from steer_kernels.datasets.conversations import convert_to_messages, parse_text
from steer_kernels.errors import InputError
from steer_kernels.models.types import Tokenizer
from steer_kernels.text.template import ChatTemplate
from steer_kernels.values.encoding import Encoding
from steer_kernels.values.pairs import Messages, Text

_WHITESPACE = "".join(filter(str.isspace, map(chr, range(0x3001)))) + "\u200b\u2060\ufeff"
_END_OR_PADDING = re.compile(r"<\W?(end_?of_?text|eos|pad)\W?>")  # a chat model's EOS is often another token
_CHOICE_ANSWER = re.compile(r"(?:[(\[*]+([A-Za-z\d])|([A-Z]))[)\]*.:]+")
_TRAILING_CHOICE = re.compile(r"(?<!\w)\(([A-Za-z])\)\.?$")


class RenderedText(NamedTuple):
    """`answer_start` is the character index of the last message, or of the text after a plain prompt."""

    text: str
    answer_start: int
    is_templated: bool = False
    is_complete: bool = False  # the template has just rendered it, with all special tokens
    awaits_answer: bool = False  # it ends with the generation prompt

    def find_choice_letter(self) -> int | None:
        """Return the character index of the letter, if the text ends in a choice such as "(A)"."""
        match = _CHOICE_ANSWER.fullmatch(self.text, self.answer_start)
        match = match or _TRAILING_CHOICE.search(self.text, max(self.answer_start, len(self.text) - 4))
        return match.start(match.lastindex or 0) if match else None


class Renderer:
    """Renders texts under one encoding. Error messages are predicates; the caller prepends the subject."""

    def __init__(self, tokenizer: Tokenizer, encoding: Encoding) -> None:
        self._template = ChatTemplate(tokenizer, encoding.template_options or {})
        self._chat, self._keeps_end = encoding.chat, isinstance(encoding.token, int)
        special = (str(token) for token in tokenizer.added_tokens_decoder.values() if token.special)
        ends = {tokenizer.eos_token, *self._template.end_markers, *filter(_END_OR_PADDING.fullmatch, special)}
        self._end_markers = tuple(filter(None, ends))
        self._cached_prompt: tuple[Messages | None, tuple[str, int]] = (None, ("", 0))  # shared by two sides

    def render_text(self, text: Text, prompt: Text = "") -> RenderedText:
        """Render `text`, as the answer to `prompt` if that is not empty."""
        if isinstance(text, str) and self._template.is_templated(text):
            return self._render_pretemplated(text, prompt)
        if prompt and isinstance(prompt, str) and self._template.is_templated(prompt):
            *earlier, answer = _parse_messages(text, "assistant")
            if earlier or answer["role"] != "assistant":
                raise InputError("is a conversation, which cannot follow a prompt that is already templated")
            prompt = self._template.complete_prompt(prompt)
            return self._render_answer(prompt, answer)._replace(is_complete=False)
        uses_template = self._chat or (self._chat is None and prompt and self._template.exists)
        if isinstance(text, str) and isinstance(prompt, str) and not uses_template:
            text = self._trim_answer(text)
            joined = _join_plain_texts(prompt, text) if prompt else text
            return RenderedText(joined, len(joined) - len(text.lstrip()) if prompt else 0)
        if self._chat is False:
            raise InputError("is a list of messages, which cannot be encoded with chat turned off")
        history = _parse_messages(prompt, "user") if prompt else []
        *earlier, last = history + _parse_messages(text, "assistant" if prompt else "user")
        if last["role"] == "assistant":
            return self._render_answer(self._render_prompt(earlier)[0], last)
        if not last["content"].strip(_WHITESPACE):
            raise InputError("is empty")
        if not earlier and self._template.is_templated(last["content"]):
            return self._render_pretemplated(last["content"], "")
        rendered = self._render_prompt([*earlier, last])
        return RenderedText(*rendered, is_templated=True, is_complete=True, awaits_answer=True)

    def strip_end(self, text: str) -> str:
        """Return `text` without trailing whitespace and end markers."""
        text = text.rstrip(_WHITESPACE)
        while text.endswith(self._end_markers):
            text = text.removesuffix(next(filter(text.endswith, self._end_markers))).rstrip(_WHITESPACE)
        return text

    def find_answer_start(self, text: str) -> int | None:
        """Return the answer's character index: 0 in plain text, None in templated text without an answer."""
        return self._template.find_answer_start(text) or None if self._template.is_templated(text) else 0

    def _render_pretemplated(self, text: str, prompt: Text) -> RenderedText:
        if not isinstance(prompt, str) or prompt.strip() not in text:
            raise InputError("is already templated, so its prompt cannot be put before it")
        text = self._template.complete_prompt(text)
        if self._template.awaits_answer(text):
            return RenderedText(text, 0, is_templated=True, awaits_answer=True)
        text = self._trim_answer(text)
        return RenderedText(text, self._template.find_answer_start(text), is_templated=True)

    def _render_prompt(self, messages: Messages) -> tuple[str, int]:
        if messages != self._cached_prompt[0]:
            stripped = [{**m, "content": m["content"].rstrip(_WHITESPACE)} for m in messages]
            self._cached_prompt = messages, self._template.render_prompt(stripped)
        return self._cached_prompt[1]

    def _render_answer(self, prompt: str, message: Mapping[str, str]) -> RenderedText:
        text, start = self._template.append_answer(prompt, message)
        text = text[:start] + self._trim_answer(text[start:])
        return RenderedText(text, start, is_templated=True, is_complete=True)

    def _trim_answer(self, text: str) -> str:
        """Strip what follows the last word, unless `token` is an offset, which counts from the actual end."""
        trimmed = text if self._keeps_end else self.strip_end(text)
        if not trimmed.strip(_WHITESPACE):
            raise InputError("is empty")
        return trimmed


def _join_plain_texts(prompt: str, answer: str) -> str:
    """Join with one space, unless either side has other whitespace at the boundary."""
    stripped = prompt.rstrip(" ")
    if stripped[-1:].isspace():
        return prompt + answer
    return stripped + answer if answer[0].isspace() else f"{stripped} {answer}"


def _parse_messages(text: Text, role: str) -> list[Mapping[str, str]]:
    try:
        return convert_to_messages(text if isinstance(text, str) else parse_text(text, "it"), role)
    except InputError as error:
        raise InputError(f"cannot be read: {error}") from None
