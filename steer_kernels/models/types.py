"""Aliases of transformers' types. They are evaluated lazily, so this module imports no library."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

type Model = PreTrainedModel
"""A transformers model. A PEFT or `torch.compile` wrapper that forwards attributes to one also works."""

type Tokenizer = PreTrainedTokenizerBase
