"""The layers at which `calibrate` tries to steer, and the direction that it adds against repetition."""

import re
from dataclasses import replace
from typing import NamedTuple

from steer_kernels.datasets.examples import load_varied_exchanges
from steer_kernels.evaluation.answer_scoring import capture_pair_states
from steer_kernels.models import structure
from steer_kernels.models.types import Model, Tokenizer
from steer_kernels.text.encoding import Encoded, encode_prompts
from steer_kernels.values.encoding import Encoding
from steer_kernels.values.vector import HookPoint, SteeringVector

_BANDS = ((0.3, 0.55), (0.4, 0.7))  # fractions of the depth; later layers promote single words, which repeat
_TWO_SENTENCES = re.compile(r"([^.!?\n]+[.!?])( [^.!?\n]+[.!?])(?=\s|$)")
_GUARD_TEXT_COUNT = 12


class LayerSelection(NamedTuple):
    """Layers that are steered together, along directions read at `token`, with or without the guard."""

    layers: tuple[HookPoint, ...]
    token: str | int | None
    guard: bool = False


def split_vector(vector: SteeringVector, depth: int, explicit: bool) -> dict[LayerSelection, SteeringVector]:
    """Return the vector's bands and three single layers or, if `explicit`, each layer and all together."""
    layers, token = vector.layers, vector.encoding.token if vector.encoding else None
    if len(layers) == 1:
        return {LayerSelection(layers, token): vector}
    bands = [tuple(k for k in layers if low * depth <= k < high * depth) for low, high in _BANDS]
    singles = layers if explicit else [layers[len(layers) * quarter // 4] for quarter in (1, 2, 3)]
    subsets = [*((layer,) for layer in singles), *filter(None, bands), *([layers] if explicit else [])]
    return {LayerSelection(subset, token): vector.select(subset) for subset in subsets}


def add_repetition_guard(
    model: Model, tokenizer: Tokenizer, vector: SteeringVector, strength: float
) -> SteeringVector:
    """Return `vector` plus a direction against repetition, which is one gap long at `strength`.

    The direction is the hidden state at the end of a sentence written once, minus that of the sentence
    written twice. Means over the sentence also reduced repetition, but moved answers off topic. The levels
    of the result are stale until `set_threshold` measures them.
    """
    matches = [(q, match) for q, answer in load_varied_exchanges() if (match := _TWO_SENTENCES.match(answer))]
    questions, answers = zip(*matches[:_GUARD_TEXT_COUNT], strict=True)
    prompts = encode_prompts(tokenizer, questions, vector.encoding or Encoding()).texts
    firsts, seconds = (
        tokenizer([answer[group] for answer in answers], add_special_tokens=False).input_ids
        for group in (1, 2)
    )
    texts, context = [], structure.get_context_length(model) or 0
    for count in (1, 2):
        for prompt, first, second in zip(prompts, firsts, seconds, strict=True):
            ids = (prompt.ids + first + second * count)[-context:]
            texts.append(Encoded(ids, range(len(ids) - 1, len(ids)), 0))
    layers = vector.layers
    once, twice = capture_pair_states(model, texts, layers).mean(2).float() / (len(layers) * strength)
    total = vector + SteeringVector.from_offsets(dict(zip(layers, once - twice, strict=True)))
    return replace(vector, directions=total.directions, lengths=total.lengths, margins={})
