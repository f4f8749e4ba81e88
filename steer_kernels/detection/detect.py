"""Scoring texts for the traits of steering vectors."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from steer_kernels.datasets.prompts import resolve_prompts
from steer_kernels.detection.options import DetectOptions, PoolingOptions
from steer_kernels.detection.planning import TaskPlanner
from steer_kernels.detection.pooling import Pooling, pool_window_maxima
from steer_kernels.detection.reading import SequenceScorer, TokenScoreChunk
from steer_kernels.detection.results import Detections, ScoreColumn
from steer_kernels.detection.scorer import get_levels, select_detection_layer
from steer_kernels.errors import InputError, warn_user
from steer_kernels.models import structure
from steer_kernels.models.identity import identify_model, validate_vector, validate_vector_source
from steer_kernels.models.types import Model, Tokenizer
from steer_kernels.options import accepts_options
from steer_kernels.report.progress import create_progress_bar
from steer_kernels.text.prefetch import prefetch, split_into_chunks
from steer_kernels.values.layers import parse_layers
from steer_kernels.values.pairs import Text
from steer_kernels.values.vector import SteeringVector


@accepts_options(DetectOptions)
def detect(
    model: Model,
    tokenizer: Tokenizer,
    prompts: Any,
    vector: SteeringVector | Sequence[SteeringVector] | Mapping[str, SteeringVector],
    **keywords: Any,
) -> Detections:
    """Score texts, and each of their tokens, for the traits of one or more vectors.

    A score is 0 at the mean of a vector's negative texts and 1 at that of its positive ones, or without
    levels a raw projection. A text is flagged above the score that `set_threshold` selected, or else above
    0.5. Max pooling needs a threshold of its own. By default, texts are encoded and pooled as for each
    vector's threshold.

    Args:
        model: A causal language model.
        tokenizer: The model's tokenizer.
        prompts: A text, a conversation, or a source of `load_prompts`. Give a file as a `Path`.
        vector: One vector, a list of vectors, or a mapping from names to vectors.

    Returns:
        A row for each text and vector, text by text.

    Raises:
        InputError: A text is empty or too long, a vector belongs to another model, or an option is invalid.

    Example:
        >>> rows = sk.detect(model, tokenizer, ["A lovely week.", "The room was filthy."], vector)
        >>> rows[0].score, rows[0].flagged, rows[0].token_scores
    """
    options = DetectOptions(**keywords)
    values = vector.values() if isinstance(vector, Mapping) else vector
    vectors: list[Any] = list(values) if isinstance(values, Iterable) else [values]
    if not vectors or not all(isinstance(one, SteeringVector) for one in vectors):
        raise InputError("vector needs a SteeringVector, or a list or mapping of them; sk.load reads a file")
    names = list(vector) if isinstance(vector, Mapping) else [one.trait for one in vectors]
    if parse_layers(options.layers) is not None:
        vectors = [one.select(options.layers) for one in vectors]
    layers, model_info = list(map(select_detection_layer, vectors)), identify_model(model)
    for one in vectors:
        if one.site == "residual":  # the model is identified once for all of these
            validate_vector_source(model_info, structure.get_hidden_size(model), one)
        else:
            validate_vector(model, one, one.site)
    texts = resolve_prompts(prompts)
    scores, token_scores = score_texts(model, tokenizer, texts, vectors, options, options.tokens)
    columns = []
    for name, one, layer, (chunks, column) in zip(names, vectors, layers, token_scores, strict=True):
        pooling = Pooling.from_options(one, options)
        threshold = pooling.get_threshold(one, layer)
        if threshold is None and (one.levels or one.thresholds):
            warn_user(
                f"{name or 'the vector'} has no threshold for this pooling and encoding, so flagged is None; "
                "call set_threshold with the same options"
            )
        levels = (get_levels(one, layer, per_token) for per_token in (pooling.uses_token_levels, True))
        columns.append(
            ScoreColumn(name, layer, layer in one.levels, threshold, tokenizer, chunks, column, *levels)
        )
    return Detections(texts, scores, columns)


def score_texts(
    model: Model,
    tokenizer: Tokenizer,
    texts: list[Text],
    vectors: list[SteeringVector],
    options: PoolingOptions,
    tokens: bool,
) -> tuple[Tensor, list[tuple[list[TokenScoreChunk], int]]]:
    """Return the scores [texts, vectors], and for each vector the token scores and its column in them."""
    poolings = [Pooling.from_options(one, options) for one in vectors]
    uses_template = any(p.encoding.chat for p in poolings) or not all(isinstance(text, str) for text in texts)
    if options.template_options and not uses_template:
        raise InputError("template_options has no effect on plain strings; pass chat=True, or conversations")
    # Vectors with equal keys share one pass. An encoding's `longest` is not part of the comparison.
    keys = [(p.encoding, p.window, one.site) for p, one in zip(poolings, vectors, strict=True)]
    scores = torch.empty(len(texts), len(vectors), dtype=torch.float32, device="cpu")
    token_scores: dict[int, tuple[list[TokenScoreChunk], int]] = {}
    for first, key in enumerate(keys):
        if first not in token_scores:
            indices = [index for index, other in enumerate(keys) if other == key]
            group = [vectors[index] for index in indices], [poolings[index] for index in indices]
            scores[:, indices], chunks = _score_group(model, tokenizer, texts, *group, options, tokens)
            token_scores |= {index: (chunks, column) for column, index in enumerate(indices)}
    return scores, [token_scores[index] for index in range(len(vectors))]


def _score_group(
    model: Model,
    tokenizer: Tokenizer,
    texts: list[Text],
    vectors: list[SteeringVector],
    poolings: list[Pooling],
    options: PoolingOptions,
    tokens: bool,
) -> tuple[Tensor, list[TokenScoreChunk]]:
    """Return [texts, vectors] and the token scores. Later chunks are tokenised while earlier ones run."""
    (encoding, window, _), limits = poolings[0], [pooling.segment_limit for pooling in poolings]
    planner = TaskPlanner(model, tokenizer, encoding, limits, tokens or bool(window))
    scores, token_chunks = torch.zeros(len(texts), len(vectors), dtype=torch.float32, device="cpu"), []
    chunks = split_into_chunks(len(texts))
    with (
        create_progress_bar(len(texts), "Scoring", unit=" texts") as bar,
        prefetch(partial(planner.plan_tasks, texts), chunks) as planned,
    ):
        scorer = SequenceScorer(model, vectors, options, poolings[0].uses_token_levels, bar.update)
        for chunk, tasks in zip(chunks, planned, strict=True):
            bar.total += sum(len(task.text_indices) for task in tasks) - (chunk.stop - chunk.start)
            for task in tasks:
                if task.has_token_scores:
                    rows, token_scores, offsets = scorer.score_tokens(task.sequences, planner.separator_id)
                    if window:
                        rows = pool_window_maxima(token_scores, offsets[: len(rows) + 1], window)
                    if tokens:
                        token_chunks.append(
                            TokenScoreChunk(chunk.start, task.sequences, token_scores, offsets)
                        )
                elif task.prefix:
                    rows = scorer.score_continuations(task.prefix, task.sequences.unpack())
                else:
                    rows = scorer.score_sequences(task.sequences.unpack())
                indices = torch.tensor(task.text_indices, device="cpu")
                scores.index_add_(0, indices, rows * torch.from_numpy(task.weights).float())
    return scores, token_chunks
