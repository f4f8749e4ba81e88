"""The input and the output of `generate_tokens`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor
from torch.nn.functional import linear

from steer_kernels.backends.precision import full_precision
from steer_kernels.generation.options import DecodingOptions
from steer_kernels.steering.edits import Edit, Transform
from steer_kernels.values.vector import HookPoint


@dataclass(frozen=True)
class Request:
    """One prompt to continue.

    Attributes:
        ids: The prompt's token IDs.
        edits: Applied to this request only. Requests with the same edits should share the `Edit` objects.
        strength: Multiplies the strength of each edit.
        seed: Seeds this request's random numbers. Greedy decoding does not use it.
        contrast_ids: A second prompt, for guided decoding. It is continued with the same tokens.
        guidance: The log probabilities move away from those after `contrast_ids`, by this multiple of
            their difference.
        mask: Whether each token of `ids` is steered, in place of the `positions` of the options. New tokens
            then are not. Either all requests of a call have a mask or none does, and none has `contrast_ids`.
        is_sufficient: Receives the new token IDs, and returns whether the caller needs no more of them. It
            only saves work: the answer can still be longer.
    """

    ids: Sequence[int]
    edits: Sequence[Edit] = ()
    strength: float = 1.0
    seed: int = 0
    contrast_ids: Sequence[int] | None = None
    guidance: float = 0.0
    mask: Sequence[bool] | None = None
    is_sufficient: Callable[[list[int]], bool] | None = None

    @property
    def has_transform(self) -> bool:
        """Whether an edit runs the user's code, which an `EditTable` cannot express."""
        return any(isinstance(edit, Transform) for edit in self.edits)

    def select_tokens(self, prompt_length: int, positions: str) -> list[bool]:
        """Return whether each token of a prompt is steered, followed by whether the new tokens are."""
        if self.mask is not None:
            return [*self.mask, False]
        return [positions != "answer"] * (prompt_length - 1) + [True, positions != "prompt"]

    @property
    def prompts(self) -> list[Sequence[int]]:
        """The prompt of each batch row that this request occupies."""
        return [self.ids] if self.contrast_ids is None else [self.ids, self.contrast_ids]

    @property
    def prompt_length(self) -> int:
        """The length of the longer prompt."""
        return max(map(len, self.prompts))


class Completion(NamedTuple):
    """The new token IDs, without the stop token. With a `Watch`, `scores` is [vectors, tokens]."""

    ids: list[int]
    scores: list[list[float]] | None = None


class Watch(NamedTuple):
    """Scores each new token for several vectors, after the edits.

    The projections on all `weights` [K, D] are concatenated, in order. The score of vector i is the
    projection `columns[i]` plus `biases[i]`.
    """

    weights: Mapping[HookPoint, Tensor]
    columns: Sequence[int]
    biases: Sequence[float]


def project_last_tokens(hidden: Tensor, weights: Tensor) -> Tensor:
    """Return the projections [B, K] of the last tokens of `hidden` [B, T, D] on `weights` [K, D], in fp32."""
    with full_precision(hidden.device):
        return linear(hidden[:, -1].float(), weights.to(hidden.device))


class DecodingJob(NamedTuple):
    """What all requests of one call share. `on_token` receives each new token ID of a single request."""

    options: DecodingOptions
    stop_ids: frozenset[int]
    watch: Watch | None = None
    on_token: Callable[[int], object] | None = None

    @property
    def step_count(self) -> int:
        """The passes per request. A token has hidden states only once it is fed back, so a watch adds one."""
        return self.options.max_new_tokens + (self.watch is not None)

    def build_completion(self, ids: list[int], projections: list[float]) -> Completion:
        """Truncate the selected tokens at the first stop token or at `max_new_tokens`.

        `projections` is the flattened table [tokens, vectors] of a watch.
        """
        stops = (index for index, token in enumerate(ids) if token in self.stop_ids)
        length = min(next(stops, len(ids)), self.options.max_new_tokens)
        if self.watch is None:
            return Completion(ids[:length])
        _, columns, biases = self.watch
        scores = [
            [value + bias for value in projections[column :: len(columns)][:length]]
            for column, bias in zip(columns, biases, strict=True)
        ]
        return Completion(ids[:length], scores)

    def emit_token(self, ids: list[int]) -> None:
        """Pass the last of `ids` to `on_token`, if it belongs to the answer."""
        if self.on_token and len(ids) <= self.options.max_new_tokens and self.stop_ids.isdisjoint(ids):
            self.on_token(ids[-1])
