"""Splitting a long text into segments about as long as a vector's training texts.

The last token's projection drifts with the length of the preceding text, by more than the gap between the
sides, and mostly reflects the last sentence. A mean over tokens does neither, so it needs no segments.
"""

import re
from typing import NamedTuple

from steer_kernels.text.rendering import Renderer
from steer_kernels.values.encoding import Encoding
from steer_kernels.values.pairs import Text

_SENTENCE_END = re.compile(r"[.!?…][\"'”’)\]*]*\s+|[。！？][」』”]*\s*|\n\s*")
_MIN_SEGMENT_LENGTH = 8
_STUB_LENGTH = 128


class SegmentedText(NamedTuple):
    """The `segments` of a text's last message, each to be read after `context`: all that precedes it."""

    context: Text
    message: dict[str, str]  # the last message, whose content each segment replaces
    segments: list[str]

    @property
    def context_length(self) -> int:
        """The number of characters in `context`."""
        context = self.context
        return len(context) if isinstance(context, str) else sum(len(m["content"]) for m in context)

    def build_text(self, segment: str) -> Text:
        """Return the text with `segment` in place of its last message."""
        if isinstance(self.context, str):
            return self.context + segment
        return [*self.context, {**self.message, "content": segment}]

    def build_stub(self, segment: str) -> Text:
        """Return a short text that is expected to end in the same tokens as `build_text(segment)`."""
        if isinstance(self.context, str):  # the template is recognised by the context's two ends
            return self.context[:_STUB_LENGTH] + self.context[_STUB_LENGTH:][-_STUB_LENGTH:] + segment
        question = [{"role": "user", "content": "?"}] if self.message["role"] == "assistant" else []
        return [*question, {**self.message, "content": segment}]


def get_segment_limit(encoding: Encoding | None) -> int | None:
    """Return the most characters that are read whole: a power of two, so that vectors share segments."""
    if not encoding or encoding.token == "mean" or not encoding.longest:
        return None
    return 1 << encoding.longest.bit_length()


def segment_text(text: Text, limit: int, renderer: Renderer) -> SegmentedText | None:
    """Split the last message at sentence ends. Return None if it is within `limit` or is one sentence."""
    message = {"role": "assistant", "content": text} if isinstance(text, str) else dict(text[-1])
    if len(message["content"]) <= limit:
        return None
    start = renderer.find_answer_start(text) if isinstance(text, str) else 0
    if start is None or len(answer := renderer.strip_end(message["content"])[start:].strip()) <= limit:
        return None
    starts = [0]
    for end in _SENTENCE_END.finditer(answer):  # short sentences are merged up to a quarter of the limit
        if min(end.start() - starts[-1], len(answer) - end.end()) >= max(limit // 4, _MIN_SEGMENT_LENGTH):
            starts.append(end.end())
    segments = [answer[a:b] for a, b in zip(starts, [*starts[1:], None], strict=True)]
    segments = list(filter(renderer.strip_end, segments))
    context = text[:start] if isinstance(text, str) else text[:-1]
    return SegmentedText(context, message, segments) if len(segments) > 1 else None
