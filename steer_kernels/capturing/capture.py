"""The public functions that capture activations."""

from typing import Any

from steer_kernels.capturing.corpus import Corpus
from steer_kernels.capturing.options import SiteCaptureOptions, TokenCaptureOptions
from steer_kernels.datasets.labelled import load_pairs_or_labelled
from steer_kernels.datasets.prompts import resolve_prompts
from steer_kernels.models.identity import identify_model
from steer_kernels.models.types import Model, Tokenizer
from steer_kernels.options import accepts_options
from steer_kernels.values.activations import (
    Activations,
    LabelledActivations,
    PromptActivations,
    TokenActivations,
)
from steer_kernels.values.layers import Layers


@accepts_options(SiteCaptureOptions)
def capture(
    model: Model, tokenizer: Tokenizer, pairs: Any, layers: Layers = "all", **keywords: Any
) -> Activations | LabelledActivations:
    """Capture the hidden states of a model for contrastive pairs or labelled texts.

    Args:
        model: A Hugging Face causal language model.
        tokenizer: Its tokenizer.
        pairs: Pairs or labelled texts, or any source that `load_pairs` or `load_labelled` reads.
        layers: An integer, a sequence of integers, or text such as `"3,8..16"`.

    Returns:
        `Activations` for pairs and `LabelledActivations` for labelled texts, on the model's device and in
        the dtype of its blocks' outputs.

    Raises:
        InputError: An option or layer is invalid, the model lacks the site, a text is empty or exceeds the
            model's context, or the activations are not finite or do not fit in memory.

    Example:
        ```python
        activations = sk.capture(model, tokenizer, [("The sea is calm.", "The sea is wild.")], layers="2..4")
        activations.positive.shape  # [2 layers, 1 pair, width]
        ```
    """
    options = SiteCaptureOptions(**keywords)
    texts = load_pairs_or_labelled(pairs)
    return Corpus.from_texts(
        model, tokenizer, texts, layers, options, site=options.site
    ).capture_activations()


@accepts_options(SiteCaptureOptions)
def capture_prompts(
    model: Model, tokenizer: Tokenizer, prompts: Any, layers: Layers = "all", **keywords: Any
) -> PromptActivations:
    """Capture the hidden states of a model for unlabelled texts.

    Args:
        model: A Hugging Face causal language model.
        tokenizer: Its tokenizer.
        prompts: A text, a sequence of texts or conversations, or a file that `load_prompts` reads.
        layers: An integer, a sequence of integers, or text such as `"3,8..16"`.

    Returns:
        `PromptActivations`, whose `rows` has the shape [layers, prompts, width].

    Raises:
        InputError: In the same cases as `capture`.

    Example:
        ```python
        rows = sk.capture_prompts(model, tokenizer, ["The sea is calm.", "It rains."], layers=-1).rows
        ```
    """
    options = SiteCaptureOptions(**keywords)
    corpus = Corpus.from_texts(
        model, tokenizer, resolve_prompts(prompts, read_file_names=True), layers, options, site=options.site
    )
    (rows,) = corpus.capture_rows()
    return PromptActivations(rows, corpus.layers, identify_model(model), corpus.encoding, corpus.site)


@accepts_options(TokenCaptureOptions)
def capture_tokens(
    model: Model, tokenizer: Tokenizer, prompts: Any, layers: Layers = "all", **keywords: Any
) -> TokenActivations:
    """Capture the hidden state of every token of each prompt, without trimming its end.

    Args:
        model: A Hugging Face causal language model.
        tokenizer: Its tokenizer.
        prompts: A text, a sequence of texts or conversations, or a file that `load_prompts` reads.
        layers: An integer, a sequence of integers, or text such as `"3,8..16"`.

    Returns:
        `TokenActivations`, whose `rows[i]` has the shape [layers, tokens, width] and `tokens[i]` the text of
        each token. A first token's norm is often far larger than the others'; leave it out of means.

    Raises:
        InputError: In the same cases as `capture`. If the states do not fit in memory, it names the bytes
            that they need, before the model runs.

    Example:
        ```python
        activations = sk.capture_tokens(model, tokenizer, ["The sea is calm.", "It rains."], layers=2)
        activations.rows[1].shape, activations.tokens[1]
        ```
    """
    options = SiteCaptureOptions(token=-1, **TokenCaptureOptions(**keywords).to_keywords())
    texts = resolve_prompts(prompts, read_file_names=True)
    return Corpus.from_texts(model, tokenizer, texts, layers, options, site=options.site).capture_tokens()
