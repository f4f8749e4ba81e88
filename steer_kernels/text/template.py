"""A chat template, characterised by rendering probe conversations and checked on every use.

Error messages are predicates, such as "is empty"; the caller prepends the subject.
"""

import re
from collections.abc import Container, Mapping
from functools import cached_property
from typing import Any, NamedTuple

from steer_kernels.errors import InputError
from steer_kernels.models.types import Tokenizer
from steer_kernels.text.reasoning import find_reasoning_markers
from steer_kernels.values.pairs import Messages

_SENTINEL = "\ue000"  # a private-use character, which no template writes
_TAG = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")
_WORD = re.compile(r"(?<![/\w])\w+")  # excludes switches such as /no_think, which a template may consume
_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")


class _Affixes(NamedTuple):
    """The text that the template writes around a question and its answer, in order."""

    question_prefix: str = ""
    question_suffix: str = ""
    generation_prompt: str = ""
    answer_prefix: str = ""  # such as a space, or gpt-oss's channel
    answer_suffix: str = ""


class _MessageFormat(NamedTuple):
    """How the template takes conversations with one sequence of roles."""

    multipart_indices: Container[int]  # the messages whose content must be a list of parts
    suffix_length: int  # the number of characters after the last message


class ChatTemplate:
    """A tokenizer's chat template under fixed `options`."""

    def __init__(self, tokenizer: Tokenizer, options: Mapping[str, Any]) -> None:
        self.exists = bool(tokenizer.chat_template or options.get("chat_template"))
        self._tokenizer, self._options, self._markers = tokenizer, options, find_reasoning_markers(tokenizer)
        self._formats: dict[tuple[Any, ...], _MessageFormat] = {}

    def render_prompt(self, messages: Messages) -> tuple[str, int]:
        """Return the conversation with its generation prompt, and its last message's character index."""
        if not messages:
            text = self._render_probe([{"role": "assistant", "content": _SENTINEL}], as_prompt=False)
            return text.partition(self._affixes.answer_prefix + _SENTINEL)[0].partition(_SENTINEL)[0], 0
        multipart_indices, suffix_length = self._get_format(messages)
        text = self._apply_template(messages, multipart_indices, as_prompt=True)
        for number, message in enumerate(messages, 1):
            if message["content"] not in text and any(w not in text for w in self._list_words(message)):
                raise _build_dropped_message_error(number, message)
        return text, max(text.rfind(messages[-1]["content"].strip(), 0, len(text) - suffix_length), 0)

    def append_answer(self, prompt: str, message: Mapping[str, Any]) -> tuple[str, int]:
        """Return `prompt` followed by the answer as the model would generate it, and the answer's index.

        The template is not applied to the answer: it renders history, where reasoning is removed or added.
        """
        if message.get("tool_calls"):
            raise InputError("ends in a tool call, which has no last word to read")
        markers, prefix, answer = self._markers, self._affixes.answer_prefix, message["content"].lstrip()
        opening, closing = markers.opening.strip(), markers.closing.strip()
        if reasoning := next(filter(None, map(message.get, _REASONING_FIELDS)), None):
            after_reasoning = answer and markers.ending + markers.closing + answer
            answer = markers.opening + reasoning.strip() + after_reasoning
        if markers.leaves_open(prompt):
            if not answer.startswith(opening) and closing not in answer:
                prompt += markers.closing
            answer = answer.removeprefix(opening).lstrip()
        elif answer.startswith(opening) and prompt.rstrip().endswith(closing):
            raise InputError("holds reasoning, but template_options is set not to reason")
        elif not markers.starts_with_marker(answer) or closing not in prefix:
            prompt = prompt.removesuffix(prefix) + prefix
        return prompt + answer, len(prompt)

    def is_templated(self, text: str) -> bool:
        """Whether this template has already been applied to `text`."""
        if not any(header and header in text for header in self._turn_headers):
            return False
        if self._markers.starts_with_marker(text):  # an answer alone: gpt-oss opens a turn after reasoning
            return False
        prefix = self._affixes.question_prefix.removeprefix(self._tokenizer.bos_token or "")
        starts_as_template = _TAG.match(text.lstrip()) or (prefix and text.startswith(prefix))
        return bool(starts_as_template) or self.awaits_answer(text)

    def awaits_answer(self, text: str) -> bool:
        """Whether `text` ends with the generation prompt."""
        header = self._turn_headers[1]
        if not header or header not in text:
            return False
        rest = text.rpartition(header)[2]
        is_empty = not self._markers.remove_empty_block(rest).strip()
        return is_empty or (header + rest).strip() == self._affixes.generation_prompt.strip()

    def complete_prompt(self, text: str) -> str:
        """Give templated text that ends before an answer the exact generation prompt, whitespace included."""
        question_prefix, question_suffix, generation_prompt, _, _ = self._affixes
        text = text if question_prefix[:1].isspace() else text.lstrip()
        stripped, (user_header, assistant_header) = text.rstrip(), self._turn_headers
        if generation_prompt.strip() and stripped.endswith(generation_prompt.rstrip()):
            return stripped.removesuffix(generation_prompt.rstrip()) + generation_prompt
        ends_turn = question_suffix.strip() and stripped.endswith(question_suffix.rstrip())
        if assistant_header and ends_turn and user_header in text.rpartition(assistant_header)[2]:
            return stripped.removesuffix(question_suffix.rstrip()) + question_suffix + generation_prompt
        return text

    def find_answer_start(self, text: str) -> int:
        """Return the character index of the last answer in templated text, or 0 if it has none."""
        _, header, rest = text.rpartition(self._turn_headers[1] or _SENTINEL)
        answer = rest.lstrip().removeprefix(self._affixes.answer_prefix.strip()).lstrip()
        return len(text) - len(answer) if header and not self.awaits_answer(text) else 0

    @property
    def end_markers(self) -> list[str]:
        """The special tokens that end an answer."""
        return _TAG.findall(self._affixes.answer_suffix)

    @cached_property
    def _turn_headers(self) -> tuple[str, str]:
        """The text that introduces a user turn, and that of an assistant turn."""
        prefix, generation_prompt = self._affixes.question_prefix, self._affixes.generation_prompt
        last_tag_index = max((tag.start() for tag in _TAG.finditer(prefix)), default=0)
        return prefix[last_tag_index:], generation_prompt.partition(self._markers.opening.strip())[0].strip()

    @cached_property
    def _affixes(self) -> _Affixes:
        question, answer = ({"role": role, "content": _SENTINEL} for role in ("user", "assistant"))
        try:
            question_prefix, _, tail = self._render_probe([question], as_prompt=True).partition(_SENTINEL)
            suffix = self._render_probe([question], as_prompt=False).partition(_SENTINEL)[2]
            exchange = self._render_probe([question, answer], as_prompt=False)
        except InputError:  # there is no template, or it rejects this conversation
            return _Affixes()
        between, _, answer_suffix = exchange.partition(_SENTINEL)[2].partition(_SENTINEL)
        if tail == suffix or not tail.startswith(suffix):
            suffix = ""
        prefix = self._markers.remove_empty_block(between[len(tail) :]) if between.startswith(tail) else ""
        return _Affixes(question_prefix, suffix, tail[len(suffix) :], prefix, answer_suffix)

    def _get_format(self, messages: Messages) -> _MessageFormat:
        key = tuple((message["role"], bool(message["content"]), *message) for message in messages)
        if key not in self._formats:
            self._formats[key] = self._probe_format(messages)
        return self._formats[key]

    def _probe_format(self, messages: Messages) -> _MessageFormat:
        """Render sentinels as strings, then the dropped ones as parts. Real words could match by chance."""
        sentinels = {i: f"{_SENTINEL}{i}{_SENTINEL}" for i, m in enumerate(messages) if m["content"]}
        probe = [{**message, "content": sentinels.get(i, "")} for i, message in enumerate(messages)]
        multipart_indices: list[int] = []
        errors = []
        for _ in range(2):
            try:
                text = self._apply_template(probe, multipart_indices, as_prompt=True)
            except InputError as error:
                errors.append(error)
                multipart_indices = list(sentinels)
                continue
            if not (dropped := [i for i, sentinel in sentinels.items() if sentinel not in text]):
                return _MessageFormat(multipart_indices, len(text.rpartition(_SENTINEL)[2]))
            errors.append(_build_dropped_message_error(dropped[0] + 1, messages[dropped[0]]))
            multipart_indices = dropped
        raise errors[0]

    def _render_probe(self, messages: Messages, as_prompt: bool) -> str:
        return self._apply_template(messages, self._get_format(messages).multipart_indices, as_prompt)

    def _apply_template(self, messages: Messages, multipart_indices: Container[int], as_prompt: bool) -> str:
        if not self.exists:
            raise InputError("needs a chat template, and this tokenizer has none")
        from jinja2 import TemplateError

        conversation: Any = [
            {**m, "content": [{"type": "text", "text": m["content"]}]} if i in multipart_indices else m
            for i, m in enumerate(messages)
        ]
        apply = self._tokenizer.apply_chat_template
        try:
            return str(apply(conversation, tokenize=False, add_generation_prompt=as_prompt, **self._options))
        except (TemplateError, ValueError, TypeError) as error:
            reason = str(error).strip().partition("\n")[0]
            raise InputError(f"does not fit the chat template: {reason}") from error

    def _list_words(self, message: Mapping[str, str]) -> list[str]:
        """Return the words that must be rendered. A template may trim or quote, and drop past reasoning."""
        content = message["content"]
        if message["role"] == "assistant":
            content = content.rpartition(self._markers.closing.strip())[2]
        return _WORD.findall(content)


def _build_dropped_message_error(number: int, message: Mapping[str, str]) -> InputError:
    return InputError(
        f"would lose message {number} ({message['role']}), which the chat template drops in whole or "
        "in part; move its content into a message that the template keeps"
    )
