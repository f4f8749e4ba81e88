"""Generate contrastive pairs from an instruction."""

from typing import Any

from steer_kernels.elicitation.guided_answers import (
    InstructedPrompt,
    generate_answer_pairs,
    load_elicitation_prompts,
)
from steer_kernels.elicitation.options import ElicitOptions
from steer_kernels.models.types import Model, Tokenizer
from steer_kernels.options import accepts_options
from steer_kernels.values.encoding import Encoding
from steer_kernels.values.pairs import PairSet, Text


@accepts_options(ElicitOptions)
def elicit(
    model: Model,
    tokenizer: Tokenizer,
    positive: str,
    negative: str | None = None,
    prompts: Any = None,
    **keywords: Any,
) -> PairSet:
    """Answer each prompt under both instructions, and return the answers as pairs.

    An instruction is appended to the prompt, where small models follow it better than in a system prompt.

    Args:
        model: A causal language model that follows instructions.
        tokenizer: Its tokenizer.

    Returns:
        A pair for each prompt whose two answers differ. The pairs' prompts contain no instruction.

    Raises:
        InputError: An option is invalid, a prompt exceeds the context, or no two answers differ.

    Example:
        ```python
        pairs = sk.elicit(model, tokenizer, "Be gloomy.")
        ```
    """
    options = ElicitOptions(positive=positive, negative=negative, prompts=prompts, **keywords)
    encoding = Encoding(options.chat, template_options=options.template_options)
    instructed = [
        InstructedPrompt(_append_instruction(prompt, positive), _append_instruction(prompt, negative), prompt)
        for prompt in options.prompts or load_elicitation_prompts()
    ]
    pairs = generate_answer_pairs(
        model, tokenizer, instructed, encoding, options.max_new_tokens, options.guidance
    )
    return PairSet(tuple(pairs), positive.strip())


def _append_instruction(prompt: Text, instruction: str | None) -> Text:
    if isinstance(prompt, str):
        return f"{prompt} {instruction}" if instruction else prompt
    *earlier, last = prompt
    return [*earlier, {**last, "content": str(_append_instruction(last["content"], instruction))}]
