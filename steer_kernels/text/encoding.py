"""From texts to token ids, and the indices of the tokens that are read."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import batched, zip_longest
from typing import TYPE_CHECKING, NamedTuple

from steer_kernels.datasets.labelled import Labelled
from steer_kernels.errors import InputError
from steer_kernels.models import structure
from steer_kernels.models.types import Model, Tokenizer
from steer_kernels.report.progress import create_progress_bar
from steer_kernels.text.prefetch import CHUNK_SIZE, prefetch, split_into_chunks
from steer_kernels.text.rendering import RenderedText, Renderer
from steer_kernels.values.encoding import Encoding
from steer_kernels.values.pairs import Pair, PairSet, Text

if TYPE_CHECKING:
    from tokenizers import Encoding as TokenOffsets

type TextLabeler = Callable[[int], str]
"""Returns the name by which error messages refer to the text at an index."""


class Encoded(NamedTuple):
    """A text's token ids. Its activation is the mean over the indices `read`; `answer` starts its answer."""

    ids: list[int]
    read: range
    answer: int

    @property
    def answer_span(self) -> range:
        """The answer's token indices, without index 0, whose large activation would dominate a mean."""
        return range(min(max(self.answer, 1), len(self.ids) - 1), len(self.ids))

    def replace_prefix(self, length: int, prefix: list[int]) -> "Encoded":
        """Return the text with `prefix` in place of its first `length` tokens, which precede its answer."""
        shift = len(prefix) - length
        read = range(self.read.start + shift, self.read.stop + shift)
        return Encoded(prefix + self.ids[length:], read, self.answer + shift)


@dataclass(frozen=True)
class EncodedTexts:
    """Encoded texts, the positive ones first if they have sides. `encoding` is the one to record."""

    texts: list[Encoded]
    encoding: Encoding
    label: TextLabeler

    def validate_context(self, model: Model, reserved_tokens: int = 0) -> None:
        """Raise unless the texts fit the model's vocabulary and, with `reserved_tokens` more, context."""
        self.validate_lengths(structure.get_context_length(model), reserved_tokens)
        self.validate_vocabulary(model)

    def clamp_new_tokens(self, model: Model, max_new_tokens: int) -> int:
        """Return `max_new_tokens`, reduced to what fits after the longest text. Raise if no token fits."""
        self.validate_context(model, reserved_tokens=1)
        context_length = structure.get_context_length(model)
        longest = max(len(text.ids) for text in self.texts)
        return min(max_new_tokens, context_length - longest) if context_length else max_new_tokens

    def validate_lengths(self, context_length: int | None, reserved_tokens: int = 0) -> None:
        """Raise if a text is too long. Truncation would remove the token that is read."""
        if context_length is None:
            return
        for index, text in enumerate(self.texts):
            available = context_length - len(text.ids)
            if available < 0:
                raise InputError(
                    f"{self.label(index)} has {len(text.ids)} tokens, "
                    f"more than the model's context of {context_length}; shorten it"
                )
            if available < reserved_tokens:
                raise InputError(
                    f"{self.label(index)} has {len(text.ids)} tokens, so the model's context of "
                    f"{context_length} leaves room for {available} new ones, not {reserved_tokens}; "
                    "shorten it or generate fewer tokens"
                )

    def validate_vocabulary(self, model: Model) -> None:
        """Raise if a token id is outside the model's embedding table."""
        vocabulary_size = structure.get_vocabulary_size(model)
        for index, text in enumerate(self.texts):
            if max(text.ids) >= vocabulary_size:
                raise InputError(
                    f"{self.label(index)} has token id {max(text.ids)}, but the model has only "
                    f"{vocabulary_size} tokens: the tokenizer belongs to another model"
                )

    def validate_read_tokens(self) -> None:
        """Raise if a first token would be read: its norm is up to 130 times the others', whatever it is."""
        for index, text in enumerate(self.texts):
            if text.read.start == 0:
                raise InputError(
                    f"{self.label(index)} would be read at its first token, whose large activation hides its "
                    'meaning; put words before it, as in "The word is happy" for "happy"'
                )


def encode_pairs(
    tokenizer: Tokenizer, pairs: Sequence[Pair], encoding: Encoding, *, answers: bool = False
) -> EncodedTexts:
    """Encode the positive sides, then the negative ones. `answers` is as in `encode_texts`."""
    return encode_texts(tokenizer, PairSet(tuple(pairs)), encoding, answers=answers)


def encode_texts(
    tokenizer: Tokenizer,
    texts: PairSet | Labelled | Sequence[Text],
    encoding: Encoding,
    *,
    answers: bool = False,
    label: TextLabeler | None = None,
) -> EncodedTexts:
    """Encode pairs, labelled texts or single texts. With `answers`, also locate each one's last message."""
    encoder = _Encoder(tokenizer, texts, encoding, answers, label)
    encoded: dict[int, Encoded] = {}
    with create_progress_bar(len(encoder.inputs), "Encoding", unit=" texts") as bar:
        # In chunks, because the tokenizer's own record of a text is many times the size of its ids.
        for units in batched(range(len(texts)), CHUNK_SIZE):
            indices, chunk = encoder.encode_chunk(units)
            encoded.update(zip(indices, chunk.texts, strict=True))
            bar.update(len(indices))
    return EncodedTexts([encoded[index] for index in range(len(encoded))], chunk.encoding, encoder.label)


def prefetch_encoded(
    tokenizer: Tokenizer,
    texts: PairSet | Labelled | Sequence[Text],
    encoding: Encoding,
    *,
    answers: bool = False,
    validate: Callable[[EncodedTexts], object] | None = None,
) -> AbstractContextManager[Iterator[tuple[list[int], EncodedTexts]]]:
    """Return a `prefetch` of chunks, each with the indices that its texts have in `encode_texts`'s result.

    Texts are sorted first, so that those with a common prefix share a chunk, as do a pair's sides. A chunk's
    `encoding` covers all chunks so far. `validate` is called with each chunk, on the worker thread.
    """
    encoder = _Encoder(tokenizer, texts, encoding, answers, None)
    order = sorted(range(len(texts)), key=lambda index: str(encoder.inputs[index][::-1]))

    def encode_chunk(chunk: slice) -> tuple[list[int], EncodedTexts]:
        indices, encoded = encoder.encode_chunk(order[chunk])
        if validate:
            validate(encoded)
        return indices, encoded

    return prefetch(encode_chunk, split_into_chunks(len(order)))


def encode_prompts(tokenizer: Tokenizer, prompts: Sequence[Text], encoding: Encoding) -> EncodedTexts:
    """Encode texts for the model to continue, without trimming their ends.

    A string becomes a user turn if the recorded texts were templated or, without a record, if there is a
    chat template.
    """
    chat = encoding.chat
    if encoding.templated is not None:
        chat = encoding.templated or None
    elif chat is None:
        options = encoding.template_options or {}
        chat = bool(getattr(tokenizer, "chat_template", None) or options.get("chat_template")) or None
    return encode_texts(tokenizer, prompts, Encoding(chat, -1, encoding.template_options))


class _Encoder:
    """Encodes texts chunk by chunk, and accumulates what a result records of them."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        texts: PairSet | Labelled | Sequence[Text],
        encoding: Encoding,
        answers: bool,
        label: TextLabeler | None,
    ) -> None:
        if not hasattr(tokenizer, "apply_chat_template") or not callable(tokenizer):
            raise InputError(f"expected a Hugging Face tokenizer, not {type(tokenizer).__name__}")
        if not len(texts):
            raise InputError("there are no prompts to encode")
        self.inputs, default_label = _flatten_texts(texts)
        self.label, self._pair_count = label or default_label, len(self.inputs) - len(texts)
        self._tokenizer, self._encoding, self._renderer = tokenizer, encoding, Renderer(tokenizer, encoding)
        self._has_sides = isinstance(texts, PairSet | Labelled)
        # Sides can be captured without character offsets; their answer is then the whole text.
        self._locates_answers = answers and (not self._has_sides or getattr(tokenizer, "is_fast", False))
        self._first_indices: dict[bool, int] = {}  # of a templated text and of a plain one
        self._longest, self._all_await_answers = 0, True

    def encode_chunk(self, units: Sequence[int]) -> tuple[list[int], EncodedTexts]:
        """Encode the pairs or texts at `units`. Adjacent sides render their prompt once."""
        offsets = (0, self._pair_count) if self._pair_count else (0,)
        indices, encoding = [unit + offset for unit in units for offset in offsets], self._encoding
        rendered, texts, index = [], [], 0
        try:
            for index in indices:
                rendered.append(self._renderer.render_text(*self.inputs[index]))
                self._first_indices.setdefault(rendered[-1].is_templated, index)
            tokenized = _tokenize(self._tokenizer, rendered)
            for index, text, tokens in zip(indices, rendered, tokenized, strict=True):  # noqa: B007
                texts.append(_locate_tokens(tokens, text, encoding.token, self._locates_answers))
        except InputError as error:
            raise InputError(f"{self.label(index)} {error}") from error.__cause__
        if self._has_sides and len(self._first_indices) > 1 and encoding.chat is not False:
            chat_text, plain_text = (self.label(self._first_indices[key]) for key in (True, False))
            raise InputError(
                f"{chat_text} is a chat and {plain_text} is plain text, which a model reads very "
                "differently; give every text a prompt or messages, or none"
            )
        self._longest = max(self._longest, *(len(text.text) - text.answer_start for text in rendered))
        self._all_await_answers &= all(text.awaits_answer for text in rendered)
        templated = True in self._first_indices and encoding.chat is not False
        chat = (templated and self._all_await_answers) or encoding.chat  # later strings are user turns too
        options = encoding.template_options if templated else None
        recorded = Encoding(chat, encoding.token, options, templated, self._longest)
        return indices, EncodedTexts(texts, recorded, lambda position: self.label(indices[position]))


def _flatten_texts(texts: PairSet | Labelled | Sequence[Text]) -> tuple[list[tuple[Text, Text]], TextLabeler]:
    """Return each text with its prompt, positives first, and their names for error messages."""
    if isinstance(texts, PairSet):
        sides, count = ("positive", "negative"), len(texts)
        inputs = [(getattr(pair, side), pair.prompt or "") for side in sides for pair in texts]
        return inputs, lambda i: f"the {sides[i // count]} text of pair {i % count + 1}"
    if isinstance(texts, Labelled):
        inputs, count = [(text, "") for text in texts.texts], len(texts.positive)
        return inputs, lambda i: f"positive text {i + 1}" if i < count else f"negative text {i - count + 1}"
    return [(text, "") for text in texts], lambda i: f"prompt {i + 1}"


class _TokenizedText(NamedTuple):
    """The special tokens before a text, the text's own ids, and their character offsets if known."""

    leading_ids: list[int]
    text_ids: list[int]
    offsets: "TokenOffsets | None"

    def find_token(self, character_index: int) -> int:
        """Return the index of the first token that contains or follows a character."""
        if self.offsets is None:
            raise InputError("needs a tokenizer that reports character offsets, to find its answer")
        index = self.offsets.char_to_token(character_index)
        if index is None:
            later = (i for i, (_, end) in enumerate(self.offsets.offsets) if end > character_index)
            index = next(later, len(self.text_ids) - 1)
        return len(self.leading_ids) + index


def _tokenize(tokenizer: Tokenizer, rendered: list[RenderedText]) -> list[_TokenizedText]:
    """Give each text the tokenizer's BOS exactly once, and never its EOS, which would be the token read."""
    sample = tokenizer(rendered[0].text, return_special_tokens_mask=True, verbose=False)
    prefix = sample["input_ids"][: [*sample["special_tokens_mask"], 0].index(0)]
    strings = [text.text for text in rendered]
    # The call above has reset the backend's padding and truncation. A direct call saves a dict per text.
    if getattr(tokenizer, "is_fast", False):
        offsets = tokenizer.backend_tokenizer.encode_batch(strings, add_special_tokens=False)
        text_ids = [one.ids for one in offsets]
    else:
        offsets, text_ids = [], tokenizer(strings, add_special_tokens=False, verbose=False)["input_ids"]
    return [
        _TokenizedText([] if text.is_complete or ids[: len(prefix)] == prefix else prefix, ids, one)
        for text, ids, one in zip_longest(rendered, text_ids, offsets)
    ]


def _locate_tokens(tokens: _TokenizedText, text: RenderedText, token: str | int, answers: bool) -> Encoded:
    """Find the tokens that `token` selects and, with `answers` or the mean, the start of the answer."""
    if not tokens.text_ids:
        raise InputError("encodes to no tokens")
    ids, answer = tokens.leading_ids + tokens.text_ids, len(tokens.leading_ids)
    if text.answer_start and (answers or token == "mean"):
        answer = tokens.find_token(text.answer_start)
    if token == "mean":
        return Encoded(ids, Encoded(ids, range(0), answer).answer_span, answer)
    if isinstance(token, int):
        if (index := len(ids) + token) < 0:
            raise InputError(f"has {len(ids)} tokens, too few to read token {token}")
    else:
        letter_index = text.find_choice_letter()
        index = len(ids) - 1 if letter_index is None else tokens.find_token(letter_index)
    return Encoded(ids, range(index, index + 1), answer)
