"""The position of each token of a forward pass in its text: which come first, and which are selected.

The length of a pass does not tell: prefill can be chunked, prompt lookup feeds several new tokens, and
without a cache each step feeds the whole text. So `generate` is wrapped to record its prompt length.
"""

import reprlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from threading import get_ident
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from steer_kernels.errors import InputError
from steer_kernels.models.hooks import Hooks
from steer_kernels.models.types import Model
from steer_kernels.steering.changes import PerDeviceTensor
from steer_kernels.values.validation import convert_to_tuple, validate_integer

_EXPECTED_POSITIONS = '"all", "prompt", "answer" or a boolean mask [batch, tokens]'


class Positions:
    """The tokens to steer. `prompt_length` gives the end of the prompts where the passes do not show it.

    `mode` is "all", "prompt" or "answer", or else "mask", with a boolean `mask` [B or 1, T].
    """

    def __init__(self, positions: Any = "all", prompt_length: Any = None) -> None:
        if isinstance(positions, str) and positions not in ("all", "prompt", "answer"):
            raise InputError(f"positions must be {_EXPECTED_POSITIONS}, got {positions!r}")
        self.mask = None if isinstance(positions, str) else _convert_mask(positions)
        self.mode, self.prompt_length = positions if self.mask is None else "mask", prompt_length
        if prompt_length is not None:
            if self.mode not in ("prompt", "answer"):
                raise InputError('prompt_length applies only with positions="answer" or "prompt"')
            for length in convert_to_tuple(prompt_length) or [prompt_length]:
                validate_integer("prompt_length", length)


def _convert_mask(values: Any) -> Tensor:
    """Return a copy [B or 1, T]. Integers are rejected, because they could also be token indices."""
    try:
        mask = values if isinstance(values, Tensor) else torch.tensor(values, device="cpu")
    except (TypeError, ValueError, RuntimeError):
        raise InputError(f"positions must be {_EXPECTED_POSITIONS}, got {reprlib.repr(values)}") from None
    if mask.dtype != torch.bool or mask.ndim not in (1, 2) or not mask.numel():
        raise InputError(
            f"positions must be {_EXPECTED_POSITIONS}, got {mask.dtype} values of shape {list(mask.shape)}"
        )
    return torch.atleast_2d(mask).clone()


class PassInputs(NamedTuple):
    """The arguments of the decoder that determine the tokens' positions."""

    tokens: Tensor  # IDs [B, T] or embeddings [B, T, D]
    attention_mask: Tensor | None  # if it is two-dimensional
    position_ids: Tensor | None  # if they are two-dimensional
    cached_length: int | Tensor | None  # None without a cache


def parse_pass_inputs(args: tuple[Any, ...], kwargs: dict[str, Any]) -> PassInputs:
    tokens = _find_tokens(args, kwargs)
    if tokens is None:
        raise InputError("this steering needs a model that is called with input_ids or inputs_embeds")
    attention_mask, position_ids = (
        value.to(tokens.device) if isinstance(value, Tensor) and value.ndim == 2 else None
        for value in (kwargs.get("attention_mask"), kwargs.get("position_ids"))
    )
    return PassInputs(tokens, attention_mask, position_ids, _get_cached_length(kwargs))


@dataclass
class _GenerateCall:
    """A call of `model.generate` in progress."""

    row_count: int
    prompt_length: int
    fed_length: int | Tensor


@dataclass
class PassMasks:
    """The masks [B or 1, T, 1] of one forward pass, computed on first use."""

    inputs: PassInputs
    past_length: int | Tensor
    prompt_length: int | Tensor | None
    is_generating: bool
    mode: str
    token_mask: Tensor | None = None  # its last column is False, and stands for all later tokens

    @cached_property
    def after_first_token(self) -> Tensor:
        """All tokens but the first of each text."""
        mask, position_ids = self.inputs.attention_mask, self.inputs.position_ids
        if mask is None:
            return ((self._columns if position_ids is None else position_ids) > 0)[..., None]
        is_truncated = self._columns[:, -1:] >= mask.shape[1]  # recurrent models pass only the mask's end
        return ((self._select_columns(mask.cumsum(1)) > 1) | is_truncated)[..., None]

    @cached_property
    def selected(self) -> Tensor:
        """The tokens of `mode`. The last token of a prompt belongs to both "prompt" and "answer"."""
        mask, positions = self.inputs.attention_mask, self._columns
        if self.token_mask is not None:
            return self.token_mask[:, positions[0].clamp_max(self.token_mask.shape[1] - 1), None]
        if mask is None and self.inputs.position_ids is not None and not self.is_generating:
            positions = self.inputs.position_ids  # a row may pack several texts
        if self.prompt_length is not None:
            offsets = (positions + 1 - self.prompt_length)[..., None]
            return offsets <= 0 if self.mode == "prompt" else offsets >= 0
        # Outside `generate`, a pass is all prompt unless it continues a cache.
        if self.mode == "prompt":
            return torch.ones_like(positions, dtype=torch.bool)[..., None] & (self.past_length == 0)
        if mask is None:
            is_last = positions.roll(-1, 1) <= positions
        else:
            is_last = positions >= (self._select_columns(mask) * positions).amax(1, keepdim=True)
        return (is_last | (self.past_length != 0))[..., None]

    @cached_property
    def _columns(self) -> Tensor:
        """Each token's index in its row [1, T], counting left padding."""
        tokens = self.inputs.tokens
        return self.past_length + torch.arange(tokens.shape[1], device=tokens.device)[None]

    def _select_columns(self, values: Tensor) -> Tensor:
        """Return this pass's columns of a mask, which with a static cache extends beyond them."""
        excess = (self._columns[0, -1] + 1 - values.shape[1]).clamp_min(0)
        return values.index_select(1, self._columns[0] - excess)


class PassTracker:
    """Tracks a model's forward passes in each thread. Strengths were given for `row_count` rows."""

    def __init__(self, model: Model, hooks: Hooks, positions: Positions, row_count: int) -> None:
        self._row_counts, self._mode = {"strengths": row_count}, positions.mode
        self._prompt_lengths: PerDeviceTensor | None = None
        self._token_mask: PerDeviceTensor | None = None
        if positions.mask is not None:
            self._token_mask = PerDeviceTensor(nn.functional.pad(positions.mask, (0, 1)))
            self._row_counts["mask rows"] = len(positions.mask)
        if positions.prompt_length is not None:
            lengths = torch.tensor(convert_to_tuple(positions.prompt_length), device="cpu")
            self._prompt_lengths = PerDeviceTensor(lengths[:, None])
            self._row_counts["prompt lengths"] = len(lengths)
        adapters = getattr(model, "peft_config", {}).values()
        if positions.mode in ("prompt", "mask") and any(adapter.is_prompt_learning for adapter in adapters):
            raise InputError(
                'positions="prompt" and masks cannot count the virtual tokens of a prompt-tuned model; '
                'use positions="all"'
            )
        # Prompt lookup discards rejected tokens from the cache, which matters only to a mask.
        self._follows_cache = positions.mask is not None and not getattr(model, "_is_stateful", False)
        self._calls: dict[int, _GenerateCall | None] = {}
        self._masks: dict[int, PassMasks] = {}
        self.has_generated: bool | Tensor = False  # whether `generate` was called or a cache was continued
        hooks.needs_whole_rows = positions.mode != "all"
        hooks.needs_row_order = max(self._row_counts.values()) > 1 or positions.mask is not None
        if owner := _find_generate_owner(model):
            hooks.wrap_method(owner, "generate", self._track_generate)
            if hooks.needs_whole_rows or hooks.needs_row_order:
                hooks.wrap_method(owner, "init_continuous_batching", _reject_continuous_batching)

    @property
    def masks(self) -> PassMasks:
        """The current pass. Gradient checkpointing reruns blocks in a thread that has started no pass."""
        return self._masks.get(get_ident()) or next(reversed(self._masks.values()))

    def start_pass(self, inputs: PassInputs) -> None:
        (row_count, length), call = inputs.tokens.shape[:2], self._calls.get(get_ident())
        for name, count in self._row_counts.items():
            if count not in (1, row_count, call and call.row_count):  # only `generate` may repeat a row
                raise InputError(
                    f"{count} {name} were given for a batch of {row_count}; pass one, or one per row"
                )
        past_length = 0 if inputs.cached_length is None else inputs.cached_length
        if call and not (self._follows_cache and inputs.cached_length is not None):
            past_length = 0 if inputs.cached_length is None and length > call.fed_length else call.fed_length
            call.fed_length = past_length + length
        self.has_generated = call is not None or self.has_generated | (past_length != 0)
        masks = PassMasks(inputs, past_length, call.prompt_length if call else None, bool(call), self._mode)
        if self._prompt_lengths is not None:
            masks.prompt_length = self._prompt_lengths.broadcast_to_batch(inputs.tokens)
        if self._token_mask is not None:
            if not call:
                self._validate_mask_width(length)
            masks.token_mask = self._token_mask.broadcast_to_batch(inputs.tokens)
        self._masks[get_ident()] = masks

    def _validate_mask_width(self, input_length: int) -> None:
        if self._token_mask is not None and (width := self._token_mask.source.shape[1] - 1) < input_length:
            raise InputError(
                f"positions is a mask of {width} tokens, but the input has {input_length}; "
                "give it a column for each token, including padding"
            )

    def _track_generate(self, generate: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # With a filled cache the caller may pass only the new tokens, but the mask always covers all.
        mask = kwargs.get("attention_mask")
        prompt = mask if isinstance(mask, Tensor) else _find_tokens(args, kwargs)
        row_count, length = (1, 1) if prompt is None else prompt.shape[:2]
        outer_call, cached_length = self._calls.get(get_ident()), _get_cached_length(kwargs)
        if outer_call is None:  # a nested call drafts tokens, and its input includes new ones
            self._validate_mask_width(length)
        self._calls[get_ident()] = _GenerateCall(
            row_count, length, 0 if cached_length is None else cached_length
        )
        try:
            return generate(*args, **kwargs)
        finally:
            self._calls[get_ident()] = outer_call


def _reject_continuous_batching(*_: Any, **__: Any) -> None:
    raise InputError(
        'continuous batching packs texts into one row, so it supports only positions="all" and a '
        "single strength; use model.generate or steer_kernels.generate"
    )


def _find_generate_owner(model: Model) -> nn.Module | None:
    """Return the transformers model whose `generate` the PEFT and `torch.compile` wrappers call."""
    from transformers import GenerationMixin

    return next((module for module in model.modules() if isinstance(module, GenerationMixin)), None)


def _find_tokens(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    for value in (kwargs.get("inputs_embeds"), kwargs.get("input_ids"), kwargs.get("inputs"), *args[:1]):
        if isinstance(value, Tensor):
            return value
    return None


def _get_cached_length(kwargs: dict[str, Any]) -> int | Tensor | None:
    """The cache is found by type, because its keyword differs between families and releases."""
    from transformers.cache_utils import Cache  # the compiler cannot trace the lazy top-level module

    for cache in kwargs.values():
        if isinstance(cache, Cache):
            if cache.layers and all(cache.is_linear):  # it may know only whether it has seen a token
                return int(cache.has_previous_state())
            return cache.get_seq_length() + 0  # a copy, because static caches count in place
    return None
