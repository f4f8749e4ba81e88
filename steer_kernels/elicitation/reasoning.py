"""Turn a model's reasoning off, so that the tokens generated for a prompt are its answer."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from steer_kernels.errors import InputError
from steer_kernels.models.types import Tokenizer
from steer_kernels.text.decoding import AnswerDecoder
from steer_kernels.text.encoding import EncodedTexts, encode_prompts
from steer_kernels.text.reasoning import find_reasoning_markers
from steer_kernels.values.encoding import Encoding
from steer_kernels.values.pairs import Text

_TEMPLATE_SWITCHES = {"enable_thinking": False, "thinking_budget": 0}
_MARKER_TOKENS = 16  # enough to hold any marker


def encode_without_reasoning[T](
    encode: Callable[[Tokenizer, T, Encoding], EncodedTexts],
    tokenizer: Tokenizer,
    texts: T,
    encoding: Encoding,
) -> EncodedTexts:
    """Call `encode` with the chat template's reasoning switch off, unless `encoding` sets that switch."""
    encoded, options = encode(tokenizer, texts, encoding), dict(encoding.template_options or {})
    if options and not encoded.encoding.templated:
        raise InputError("template_options has no effect: these texts are encoded without a chat template")
    template = str(options.get("chat_template") or tokenizer.chat_template)
    switches = {k: value for k, value in _TEMPLATE_SWITCHES.items() if k in template and k not in options}
    if switches and encoded.encoding.templated:
        return encode(tokenizer, texts, replace(encoding, template_options=options | switches))
    return encoded


def encode_answer_prompts(tokenizer: Tokenizer, prompts: Sequence[Text], encoding: Encoding) -> EncodedTexts:
    """Encode `prompts` for generation. Reasoning that the template has no switch for is closed unused."""
    encoded = encode_without_reasoning(encode_prompts, tokenizer, prompts, encoding)
    markers, decoder = find_reasoning_markers(tokenizer), AnswerDecoder(tokenizer)
    closing_ids = tokenizer(markers.closing, add_special_tokens=False).input_ids
    # Where reasoning is a message of its own, as in gpt-oss, the model would choose to start it.
    is_separate = encoded.encoding.templated and markers.ending.strip()
    texts = [
        text._replace(ids=text.ids + closing_ids)
        if is_separate or markers.leaves_open(decoder.decode(text.ids[-_MARKER_TOKENS:]))
        else text
        for text in encoded.texts
    ]
    return replace(encoded, texts=texts)


def can_start_reasoning(tokenizer: Tokenizer, prompt_ids: Sequence[int]) -> bool:
    """Return whether the model has a reasoning marker, and the prompt does not end in the closing one."""
    markers = find_reasoning_markers(tokenizer)
    vocabulary = "".join(map(str, [*tokenizer.added_tokens_decoder.values(), tokenizer.chat_template]))
    tail = AnswerDecoder(tokenizer).decode(prompt_ids[-2 * _MARKER_TOKENS :])
    return markers.closing.strip() in vocabulary and not tail.rstrip().endswith(markers.closing.strip())
