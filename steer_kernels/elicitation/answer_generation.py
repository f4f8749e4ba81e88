"""Greedy answers to a fixed list of prompts, for elicitation, evaluation and tuning."""

from collections.abc import Sequence
from itertools import cycle

from steer_kernels.elicitation.reasoning import encode_answer_prompts
from steer_kernels.errors import InputError
from steer_kernels.generation.requests import Request
from steer_kernels.generation.tokens import generate_tokens
from steer_kernels.models.types import Model, Tokenizer
from steer_kernels.steering.edits import Add
from steer_kernels.text.decoding import AnswerDecoder
from steer_kernels.text.encoding import Encoded
from steer_kernels.values.encoding import Encoding
from steer_kernels.values.pairs import Text
from steer_kernels.values.vector import SteeringVector


class AnswerGenerator:
    """Encodes `prompts` once, with reasoning off. `max_new_tokens` is clamped to the model's context."""

    def __init__(
        self,
        model: Model,
        tokenizer: Tokenizer,
        prompts: Sequence[Text],
        encoding: Encoding,
        max_new_tokens: int,
    ) -> None:
        self._model, self._tokenizer, self._decoder = model, tokenizer, AnswerDecoder(tokenizer)
        encoded = encode_answer_prompts(tokenizer, prompts, encoding)
        self.prompt_ids = [text.ids for text in encoded.texts]
        self.max_new_tokens = encoded.clamp_new_tokens(model, max_new_tokens)

    def build_requests(self, vector: SteeringVector, strength: float) -> list[Request]:
        """Return a steered request for each prompt."""
        edits = [Add(vector)]
        return [Request(ids, edits, strength) for ids in self.prompt_ids]

    def generate_answers(self, requests: Sequence[Request], require_final: bool = True) -> list[str]:
        """Return each final answer. `require_final` raises if unsteered reasoning leaves no room for one."""
        completions = generate_tokens(self._model, self._tokenizer, requests, self.max_new_tokens)
        answers = [
            self._decoder.split_answer(r.ids, c.ids) for r, c in zip(requests, completions, strict=True)
        ]
        unsteered = (answer for request, answer in zip(requests, answers, strict=True) if not request.edits)
        if require_final and any(answer.reasoning and not answer.final for answer in unsteered):
            raise InputError(
                f"the model is still reasoning after max_new_tokens={self.max_new_tokens}; turn reasoning "
                "off with template_options or a system prompt, or raise max_new_tokens"
            )
        return [answer.final for answer in answers]

    def encode_answers(self, answers: Sequence[str], prompt_count: int | None = None) -> list[Encoded]:
        """Append each answer to its prompt, cycling through the first `prompt_count` prompts.

        An empty answer is read at the last token of its prompt.
        """
        answer_ids = self._tokenizer(list(answers), add_special_tokens=False).input_ids
        texts = []
        for prompt, answer in zip(cycle(self.prompt_ids[:prompt_count]), answer_ids):
            ids = prompt + answer[: self.max_new_tokens]
            texts.append(Encoded(ids, range(min(len(prompt), len(ids) - 1), len(ids)), len(prompt)))
        return texts
