"""The public `generate`: steered answers to many prompts at several strengths."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import cycle, product
from typing import Any, NamedTuple

import torch

from steer_kernels.datasets.prompts import resolve_prompts
from steer_kernels.detection.detect import detect
from steer_kernels.detection.scorer import ProjectionScorer, select_detection_layer
from steer_kernels.errors import InputError
from steer_kernels.generation.options import GenerateOptions
from steer_kernels.generation.requests import Request, Watch
from steer_kernels.generation.sampling import create_seeds
from steer_kernels.generation.tokens import generate_tokens
from steer_kernels.models.identity import validate_vector
from steer_kernels.models.types import Model, Tokenizer
from steer_kernels.options import accepts_options
from steer_kernels.report.tables import Table
from steer_kernels.steering.edits import Edit, Strength, count_strength_rows
from steer_kernels.steering.points import make_point
from steer_kernels.steering.steer import Steering, resolve_edits
from steer_kernels.text.decoding import AnswerDecoder, decode_each_token
from steer_kernels.text.encoding import encode_prompts
from steer_kernels.values.encoding import Encoding
from steer_kernels.values.pairs import Text
from steer_kernels.values.validation import validate_strengths
from steer_kernels.values.vector import HookPoint, SteeringVector


@dataclass(frozen=True)
class Generation:
    """The model's answer to one prompt at one strength.

    Attributes:
        prompt: The prompt, as it was given.
        strength: The strength that was applied, which is 0 for an unsteered answer.
        text: The new tokens, decoded. It includes any reasoning, with the model's markers.
        reasoning: The reasoning in `text`, or an empty string.
        final: The part of `text` after the reasoning.
        tokens: The text of each new token, if `watch` was given.
        token_scores: The score of each new token, if `watch` was given. For a list or a mapping of vectors,
            it is a list or a dict with the scores of each.
    """

    prompt: Text
    strength: float
    text: str
    reasoning: str = field(repr=False)
    final: str = field(repr=False)
    tokens: list[str] | None = field(default=None, repr=False)
    token_scores: Any = field(default=None, repr=False)


class _AnswerSpec(NamedTuple):
    prompt_index: int
    edits: Sequence[Edit]
    strength: float


@accepts_options(GenerateOptions)
def generate(
    model: Model,
    tokenizer: Tokenizer,
    prompts: Any,
    vector: Steering | Sequence[Steering | None] | None = None,
    strength: Strength = 1.0,
    *,
    per_prompt: bool = False,
    when: SteeringVector | None = None,
    watch: SteeringVector | Sequence[SteeringVector] | Mapping[str, SteeringVector] | None = None,
    stream: Callable[[str], object] | None = None,
    **keywords: Any,
) -> Table[Generation]:
    """Answer every prompt at every strength.

    Prompts are encoded as the vector's pairs were, unless `chat` or `template_options` is given.

    Args:
        model: A causal language model.
        tokenizer: The model's tokenizer.
        prompts: A string, a conversation, or anything that `load_prompts` reads.
        vector: Vectors or edits, as for `steer`. None runs the unsteered model.
        strength: One strength or several. Strength 0 is the unsteered model.
        per_prompt: Treat a list of vectors or of strengths as one for each prompt. A vector of None leaves
            its prompt unsteered.
        when: Steer only the prompts that this vector flags.
        watch: Score each new token on the scale of `detect`, with one vector, or a list or mapping of them.
        stream: Called with each new piece of text, for a single answer.

    Returns:
        A row for each prompt and strength, ordered by prompt.

    Raises:
        InputError: If an option is invalid or has no effect, a vector does not fit the model, or a prompt
            leaves no room for `max_new_tokens` in the model's context.

    Example:
        ```python
        for answer in sk.generate(model, tokenizer, "Describe the sea.", vector, strength=[0, 2]):
            print(answer.strength, answer.text)
        ```
    """
    options, texts = GenerateOptions(**keywords), resolve_prompts(prompts)
    strengths = validate_strengths(strength)
    if vector is None or vector == []:
        unused = {"strength": strengths not in ((0,), (1,)), "per_prompt": per_prompt, "when": when}
        unused |= {name: name in options.to_keywords() for name in ("absolute", "ablate", "positions")}
        if names := ", ".join(name for name, is_set in unused.items() if is_set):
            raise InputError(f"{names} has no effect without a vector; pass vector=")
        vector = None
    specs = _list_answer_specs(model, len(texts), vector, strengths, per_prompt, options)
    if stream and len(specs) > 1:
        raise InputError(f"stream needs a single answer, got {len(specs)}; pass one prompt and one strength")

    recorded = (v.encoding for spec in specs for edit in spec.edits for v in edit.vectors if v.encoding)
    encoding = Encoding.from_recorded(
        next(recorded, None), options.chat, template_options=options.template_options
    )
    encoded = encode_prompts(tokenizer, texts, encoding)
    encoded.validate_context(model, reserved_tokens=options.max_new_tokens)
    masks = _list_prompt_masks(options.positions, [len(text.ids) for text in encoded.texts])
    token_watch = None if watch is None else _build_watch(model, watch)
    flags = [True] * len(texts) if when is None else _detect_flags(model, tokenizer, texts, when)
    seeds = create_seeds(model, len(texts), options.seed) if options.temperature else [0] * len(texts)
    requests = [
        Request(encoded.texts[i].ids, edits, value if edits and flags[i] else 0.0, seeds[i], mask=masks[i])
        for i, edits, value in specs
    ]
    decoder = AnswerDecoder(tokenizer)
    with _stream_text(decoder, stream) as on_token:
        label = None if stream else "Generating"  # a progress bar would interleave with the stream
        completions = generate_tokens(
            model, tokenizer, requests, options, watch=token_watch, on_token=on_token, description=label
        )
    return Table(
        Generation(
            texts[spec.prompt_index],
            request.strength,
            *decoder.split_answer(request.ids, ids),
            tokens=decode_each_token(tokenizer, ids) if token_watch else None,
            token_scores=scores and _arrange_scores(watch, scores),
        )
        for spec, request, (ids, scores) in zip(specs, requests, completions, strict=True)
    )


def _list_answer_specs(
    model: Model,
    prompt_count: int,
    vector: Any,
    strengths: Sequence[float],
    per_prompt: bool,
    options: GenerateOptions,
) -> list[_AnswerSpec]:
    vectors = vector if per_prompt and isinstance(vector, Sequence) else [vector]
    edits_by_id = {
        key: [] if steering is None else resolve_edits(model, steering, options.absolute, options.ablate)
        for key, steering in {id(steering): steering for steering in vectors}.items()
    }
    if any(count_strength_rows(edits) > 1 for edits in edits_by_id.values()):
        raise InputError("an edit takes one strength here; pass several as strength=")
    edit_lists = [edits_by_id[id(steering)] for steering in vectors]
    if not per_prompt:
        return [_AnswerSpec(*values) for values in product(range(prompt_count), edit_lists, strengths)]
    for name, values in (("vectors", vectors), ("strengths", strengths)):
        if len(values) not in (1, prompt_count):
            raise InputError(
                f"{len(values)} {name} were given for {prompt_count} prompts; pass one, or one per prompt"
            )
    return [_AnswerSpec(*values) for values in zip(range(prompt_count), cycle(edit_lists), cycle(strengths))]


def _list_prompt_masks(positions: Any, token_counts: Sequence[int]) -> Sequence[Sequence[bool] | None]:
    """Return the row of the mask `positions` for each prompt. For a name, every row is None."""
    if isinstance(positions, str):
        return [None] * len(token_counts)
    if len(positions) not in (1, len(token_counts)):
        raise InputError(
            f"positions has {len(positions)} rows for {len(token_counts)} prompts; pass one, or one for each"
        )
    masks = positions * (len(token_counts) // len(positions))
    for number, (mask, token_count) in enumerate(zip(masks, token_counts, strict=True), 1):
        if len(mask) != token_count:
            raise InputError(
                f"positions has {len(mask)} values for prompt {number}, which has {token_count} tokens with "
                "its special tokens and chat template; pass a list with an unpadded mask for each prompt"
            )
    return masks


def _detect_flags(model: Model, tokenizer: Tokenizer, texts: list[Text], when: SteeringVector) -> list[bool]:
    if not isinstance(when, SteeringVector):
        raise InputError(f"when must be one SteeringVector, got {type(when).__name__}")
    validate_vector(model, when, when.site)
    if not (when.levels or when.thresholds):
        raise InputError("when needs a vector with a threshold; call set_threshold first")
    return [bool(row.flagged) for row in detect(model, tokenizer, texts, when, tokens=False)]


def _build_watch(model: Model, watch: Any) -> Watch:
    values = list(watch.values()) if isinstance(watch, Mapping) else watch
    vectors = values if isinstance(values, list | tuple) else [values]
    if not vectors or not all(isinstance(vector, SteeringVector) for vector in vectors):
        raise InputError("watch must be a SteeringVector, or a non-empty list or mapping of them")
    indices: dict[HookPoint, list[int]] = {}
    scorers = []
    for index, vector in enumerate(vectors):
        validate_vector(model, vector, vector.site)
        layer = select_detection_layer(vector)
        indices.setdefault(make_point(layer, vector.site), []).append(index)
        scorers.append(ProjectionScorer([vector], layer, per_token=True))
    order = [index for group in indices.values() for index in group]
    return Watch(
        {point: torch.cat([scorers[index].weight for index in group]) for point, group in indices.items()},
        sorted(range(len(order)), key=order.__getitem__),
        [scorer.bias.item() for scorer in scorers],
    )


def _arrange_scores(watch: Any, scores: list[list[float]]) -> Any:
    """Return the scores of each vector in the structure that `watch` has."""
    if isinstance(watch, Mapping):
        return dict(zip(watch, scores, strict=True))
    return scores[0] if isinstance(watch, SteeringVector) else scores


@contextmanager
def _stream_text(
    decoder: AnswerDecoder, stream: Callable[[str], object] | None
) -> Iterator[Callable[[int], object] | None]:
    """Yield a function that takes token IDs and passes complete words to `stream`, or None without one."""
    if stream is None:
        yield None
        return
    from transformers import TextStreamer

    streamer: Any = TextStreamer(decoder)  # type: ignore[arg-type]
    streamer.on_finalized_text = lambda text, stream_end=False: text and stream(text)
    yield lambda token: streamer.put(torch.tensor([token], device="cpu"))
    streamer.end()
