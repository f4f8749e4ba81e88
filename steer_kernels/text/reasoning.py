"""The markers that delimit a model's reasoning from its answer."""

from typing import NamedTuple

from steer_kernels.models.types import Tokenizer


class ReasoningMarkers(NamedTuple):
    """A model writes `opening`, its reasoning, `ending` and `closing`, and then its answer."""

    opening: str
    ending: str
    closing: str

    def leaves_open(self, text: str) -> bool:
        """Whether `text` ends by opening a reasoning block, as R1's prompt does."""
        return text.rstrip().endswith(self.opening.strip())

    def starts_with_marker(self, answer: str) -> bool:
        """Whether `answer` starts with the opening or the closing marker."""
        return answer.lstrip().startswith((self.opening.strip(), self.closing.strip()))

    def remove_empty_block(self, text: str) -> str:
        """Return `text` without its reasoning block, if that is empty or was only opened."""
        before, opening, block = text.partition(self.opening.strip())
        reasoning, _, after = block.partition(self.closing.strip())
        return before + after.lstrip() if opening and not reasoning.strip() else text


_DEFAULT_MARKERS = ReasoningMarkers("<think>\n", "\n", "</think>\n\n")  # Qwen, DeepSeek, GLM and most others
_MARKERS_BY_TOKEN = {
    "<|channel|>": ReasoningMarkers(  # gpt-oss
        "<|channel|>analysis<|message|>", "<|end|><|start|>assistant", "<|channel|>final<|message|>"
    ),
    "<|channel>": ReasoningMarkers("<|channel>thought\n", "\n", "<channel|>"),  # Gemma 4
    "[THINK]": ReasoningMarkers("[THINK]", "", "[/THINK]"),  # Mistral
    "<seed:think>": ReasoningMarkers("<seed:think>", "", "</seed:think>"),  # Seed-OSS
}


def find_reasoning_markers(tokenizer: Tokenizer) -> ReasoningMarkers:
    """Return the markers that occur in the tokenizer's added tokens or chat template."""
    known = "".join(map(str, [*tokenizer.added_tokens_decoder.values(), tokenizer.chat_template]))
    return next((m for token, m in _MARKERS_BY_TOKEN.items() if token in known), _DEFAULT_MARKERS)
