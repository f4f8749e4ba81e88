"""From token ids back to text."""

from collections.abc import Sequence
from typing import NamedTuple

from steer_kernels.models.types import Tokenizer
from steer_kernels.text.reasoning import find_reasoning_markers

_MAX_MARKER_TOKENS = 16
_MAX_CHARACTER_TOKENS = 8


class DecodedAnswer(NamedTuple):
    """`text` is the whole output: `reasoning` between the model's markers, and then `final`."""

    text: str
    reasoning: str
    final: str


class AnswerDecoder:
    """Decodes without special tokens, except those that delimit reasoning."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._markers = tokenizer, find_reasoning_markers(tokenizer)
        added = tokenizer.added_tokens_decoder
        special = {index for index, token in added.items() if token.special} | set(tokenizer.all_special_ids)
        self._skipped_ids = {i for i in special if str(added.get(i)) not in "".join(self._markers)}

    def decode(self, ids: Sequence[int]) -> str:
        """Return the text of `ids`. The name lets a `TextStreamer` use this class as its tokenizer."""
        return decode_verbatim(self._tokenizer, [token for token in ids if token not in self._skipped_ids])

    def split_answer(self, prompt_ids: Sequence[int], new_ids: Sequence[int]) -> DecodedAnswer:
        """Decode `new_ids` and split off the reasoning, which some templates open in the prompt."""
        text, prompt_end = self.decode(new_ids), self.decode(prompt_ids[-_MAX_MARKER_TOKENS:])
        if not self._markers.starts_with_marker(text) and not self._markers.leaves_open(prompt_end):
            return DecodedAnswer(text, "", text)
        opening, ending, closing = (marker.strip() for marker in self._markers)
        reasoning, _, final = text.partition(closing)
        reasoning = reasoning.strip().removeprefix(opening).removesuffix(ending)
        return DecodedAnswer(text, reasoning.strip(), final.lstrip())


def decode_verbatim(tokenizer: Tokenizer, ids: Sequence[int]) -> str:
    """Decode without the tokenizer's clean-up of spaces."""
    return str(tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))


def decode_each_token(tokenizer: Tokenizer, ids: Sequence[int]) -> list[str]:
    """Return the text that each token adds. A character that spans several tokens goes to the last."""
    # A token is decoded after those before it: alone, it can lose its leading space or half a character.
    texts: list[str] = []
    start = decoded_stop = 0
    for stop in range(1, len(ids) + 1):
        before, through = (decode_verbatim(tokenizer, ids[start:end]) for end in (decoded_stop, stop))
        if through.endswith("\ufffd") and stop < min(len(ids), decoded_stop + _MAX_CHARACTER_TOKENS):
            texts.append("")
        else:
            texts.append(through[len(before) :])
            start, decoded_stop = decoded_stop, stop
    return texts
