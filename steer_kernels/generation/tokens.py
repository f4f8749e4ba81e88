"""The one entry point for generation: token IDs in, token IDs out."""

from collections.abc import Callable, Sequence
from contextlib import closing

import torch

from steer_kernels.batching.passes import is_out_of_memory
from steer_kernels.errors import InputError
from steer_kernels.generation.options import DecodingOptions
from steer_kernels.generation.requests import Completion, DecodingJob, Request, Watch
from steer_kernels.models.hooks import inference_context
from steer_kernels.models.types import Model, Tokenizer
from steer_kernels.report.progress import create_progress_bar
from steer_kernels.values.validation import convert_to_tuple


def get_stop_ids(model: Model, tokenizer: Tokenizer) -> frozenset[int]:
    """Return the IDs of the tokens that end an answer."""
    ids = [*convert_to_tuple(model.generation_config.eos_token_id), tokenizer.eos_token_id]
    return frozenset(token for token in ids if token is not None)


def generate_tokens(
    model: Model,
    tokenizer: Tokenizer,
    requests: Sequence[Request],
    options: DecodingOptions | int,
    *,
    watch: Watch | None = None,
    on_token: Callable[[int], object] | None = None,
    description: str | None = "Generating",
) -> list[Completion]:
    """Return the completion of each request. The caller checks the edits and the model's context length.

    Args:
        model: The model. Of its generation config, only the stop tokens are used.
        tokenizer: Its end-of-sequence token also stops an answer.
        requests: All requests at once. They are batched here.
        options: The decoding options, or `max_new_tokens` alone for greedy decoding.
        watch: Scores each new token.
        on_token: Receives each new token ID of a single request.
        description: The label of the progress bar, or None for no bar.
    """
    from steer_kernels.generation.dispatch import Dispatcher  # imports transformers

    options = options if isinstance(options, DecodingOptions) else DecodingOptions(max_new_tokens=options)
    job, pending = (
        DecodingJob(options, get_stop_ids(model, tokenizer), watch, on_token),
        dict(enumerate(requests)),
    )
    completions: dict[int, Completion] = {}
    dispatcher = Dispatcher(model, job)
    # Buffers outlive the call, and an inference tensor could not be updated outside inference mode.
    with (
        torch.inference_mode(False),
        inference_context(model),
        create_progress_bar(len(requests), description, " texts") as bar,
    ):
        while pending:
            try:
                with closing(dispatcher.decode_requests(dict(pending))) as results:
                    for index, completion in results:
                        completions[index] = completion
                        del pending[index]
                        bar.update()
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                if not dispatcher.halve_batch():
                    raise InputError(
                        "the device runs out of memory on a single text; lower max_new_tokens, shorten the "
                        "prompt, or load the model in fewer bits"
                    ) from None
    return [completions[index] for index in range(len(requests))]
