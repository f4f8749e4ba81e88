"""Attention over the decode loop's key-value cache, through transformers' attention interface.

The model's modules compute queries, keys and values as usual. They then call `_attend`, which stores the
keys and values in the row's slot and attends to the filled columns of that slot. No mask is built.
"""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, GenerationMixin, PreTrainedConfig

from steer_kernels.backends.registry import load_native_loops
from steer_kernels.generation.cache import LayerCache, SlotCache
from steer_kernels.models.types import Model
from steer_kernels.steering.changes import PerDeviceTensor
from steer_kernels.steering.kernels import load_checked_kernel, validate_outputs

_IMPLEMENTATION = "steer_kernels"
_KNOWN_TENSORS = {"position_ids", "cache_position", "s_aux"}


class AttentionParameters(NamedTuple):
    scale: float
    window: int | None = None
    softcap: float | None = None
    sinks: Tensor | None = None  # a logit per query head that takes part in the softmax


class AttentionPass:
    """The attention of one forward pass. Layers are identified by the order of their calls."""

    def __init__(self, slot_cache: SlotCache) -> None:
        self._slot_cache = slot_cache
        self.calls: list[tuple[nn.Module, AttentionParameters]] = []

    @contextmanager
    def activate(self) -> Iterator[None]:
        token = _ACTIVE_PASS.set(self)
        try:
            yield
        finally:
            _ACTIVE_PASS.reset(token)

    def __call__(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, parameters: AttentionParameters
    ) -> Tensor:
        key = key.to(value.dtype)  # under autocast, the rotary embedding widens queries and keys
        layer = self._slot_cache.get_layer(len(self.calls), key, value)
        self.calls.append((module, parameters))
        return self.attend(query.to(value.dtype), key, value, layer, parameters)

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, layer: LayerCache, parameters: AttentionParameters
    ) -> Tensor:
        """Map [B, heads, T, head size] to [B, T, heads, value size], and update `layer`."""
        raise NotImplementedError


_ACTIVE_PASS: ContextVar[AttentionPass | None] = ContextVar("attention_pass", default=None)


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **kwargs: Any
) -> tuple[Tensor, None]:
    active_pass = _ACTIVE_PASS.get()
    unknown = {name for name, argument in kwargs.items() if isinstance(argument, Tensor)} - _KNOWN_TENSORS
    if active_pass is None or attention_mask is not None or unknown or kwargs.get("is_causal") is False:
        raise NotImplementedError(f"{type(module).__name__} needs its own attention mask or bias")
    scale = kwargs.get("scaling") or query.shape[-1] ** -0.5
    softcap = kwargs.get("softcap")
    if softcap and module.config._attn_implementation_internal == "sdpa":
        softcap = None  # as transformers' SDPA integration does
    parameters = AttentionParameters(
        scale, kwargs.get("sliding_window") or None, softcap, kwargs.get("s_aux")
    )
    return active_pass(module, query, key, value, parameters), None


AttentionInterface.register(_IMPLEMENTATION, _attend)


class _ConfigView:
    """A module's config, except that it names our attention while this thread runs an `AttentionPass`."""

    def __init__(self, config: PreTrainedConfig) -> None:
        vars(self)["_config"] = config

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._config)

    @property
    def _attn_implementation(self) -> str | None:
        return _IMPLEMENTATION if _ACTIVE_PASS.get() else self._config._attn_implementation

    def get_text_config(self, *args: Any, **kwargs: Any) -> Any:
        config = self._config.get_text_config(*args, **kwargs)
        return _ConfigView(config) if _ACTIVE_PASS.get() else config

    def __getattr__(self, name: str) -> Any:
        return getattr(self._config, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._config, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._config, name)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self._config, memo)


@contextmanager
def redirect_attention(model: Model) -> Iterator[None]:
    """Inside, an active `AttentionPass` replaces the model's attention. Other threads are not affected."""
    originals = [
        (own, own["config"])
        for module in model.modules()
        if "config" in (own := vars(module))
        and isinstance(own["config"], PreTrainedConfig)
        and not isinstance(module, GenerationMixin)
    ]
    try:
        for own, config in originals:
            own["config"] = _ConfigView(config)
        yield
    finally:
        for own, config in originals:
            own["config"] = config


def build_mask(query_positions: Tensor, key_count: int, window: int | None, dtype: torch.dtype) -> Tensor:
    """Return the additive causal mask [B, 1, T, key_count] for positions [B, T]."""
    key_positions = torch.arange(key_count, device=query_positions.device)
    query_positions = query_positions[:, None, :, None]
    is_hidden = key_positions > query_positions
    if window:
        is_hidden |= key_positions <= query_positions - window
    return torch.zeros_like(is_hidden, dtype=dtype).masked_fill_(is_hidden, -math.inf)


def compute_attention(
    query: Tensor, keys: Tensor, values: Tensor, mask: Tensor, parameters: AttentionParameters
) -> Tensor:
    """Return attention's output for tensors [B, heads, tokens, head size] with equal head counts."""
    scale, _, softcap, sinks = parameters
    if not softcap and sinks is None:
        return scaled_dot_product_attention(query, keys, values, attn_mask=mask, scale=scale)
    logits = (query @ keys.mT).float() * scale
    if softcap:
        logits = (logits / softcap).tanh() * softcap
    logits = logits + mask
    if sinks is not None:
        logits = torch.cat([logits, sinks.view(query.shape[1], -1, 1).expand(*logits.shape[:-1], 1)], -1)
    return logits.softmax(-1)[..., : keys.shape[2]].to(values.dtype) @ values


class StepAttention(AttentionPass):
    """One token for each of the first slots, at `positions` [B], all of which are below `key_count`."""

    def __init__(
        self,
        slot_cache: SlotCache,
        positions: Tensor,
        key_count: int,
        use_kernel: bool,
    ) -> None:
        super().__init__(slot_cache)
        self._positions, self._key_count, self._use_kernel = PerDeviceTensor(positions), key_count, use_kernel
        self._masks: dict[tuple[torch.device, int | None], Tensor] = {}

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, layer: LayerCache, parameters: AttentionParameters
    ) -> Tensor:
        positions = self._positions.get_copy(query.device)
        (row_count, head_count, _, key_size), key_head_count = query.shape, key.shape[1]
        if self._use_kernel and query.is_cuda:
            shape = (head_count, key_head_count, key_size, value.shape[-1])
            variant = (bool(parameters.softcap), parameters.sinks is not None)
            if kernel := load_attention_kernel(query.device, query.dtype, shape, *variant):
                return kernel(query, key, value, *layer, positions, *parameters)
        columns = positions.view(-1, 1, 1, 1)
        for states, stored in zip((key, value), layer, strict=True):
            stored.scatter_(2, columns.expand(states.shape), states)
        # The query heads of one key-value head take the place of tokens, so no key is repeated.
        grouped = query.reshape(row_count, key_head_count, -1, key_size)
        return self._attend_groups(grouped, layer, positions, parameters).reshape(
            row_count, 1, head_count, -1
        )

    def _attend_groups(
        self, queries: Tensor, layer: LayerCache, positions: Tensor, parameters: AttentionParameters
    ) -> Tensor:
        scale, window, softcap, sinks = parameters
        loops = load_native_loops() if self._use_kernel and not softcap and sinks is None else None
        if loops and all(loops.is_supported(x) and x.shape[-1] % 16 == 0 for x in (queries, *layer)):
            return loops.attend_step(queries, *layer, positions, scale, window)
        if (mask := self._masks.get((queries.device, window))) is None:
            mask = build_mask(positions[:, None], self._key_count, window, queries.dtype)
            self._masks[queries.device, window] = mask
        keys, values = (stored[: len(queries), :, : self._key_count] for stored in layer)
        return compute_attention(queries, keys, values, mask, parameters)


type AttentionShape = tuple[int, int, int, int]
"""Query heads, key-value heads, key size and value size."""


@cache
def load_attention_kernel(
    device: torch.device, dtype: torch.dtype, shape: AttentionShape, has_softcap: bool, has_sinks: bool
) -> Callable[..., Tensor] | None:
    """Return the Triton kernel for a decoding step of this variant, or None."""
    if max(shape[2:]) > 256 or shape[0] > 64 * shape[1]:  # the tiles would exceed shared memory
        return None
    return load_checked_kernel(
        "attention:attend_step",
        device,
        dtype,
        lambda kernel: check_attention_kernel(kernel, device, dtype, shape, has_softcap, has_sinks),
    )


def check_attention_kernel(
    kernel: Callable[..., Tensor],
    device: torch.device,
    dtype: torch.dtype,
    shape: AttentionShape,
    has_softcap: bool,
    has_sinks: bool,
) -> None:
    """Raise unless `kernel` agrees with torch in fp64, with and without a window and a split."""
    generator, (head_count, key_head_count, key_size, value_size) = torch.Generator().manual_seed(0), shape

    def draw_normal(*size: int) -> Tensor:
        return torch.randn(size, generator=generator, device="cpu", dtype=torch.float32).to(dtype)

    for capacity, positions, window in [(128, [0, 70], None), (640, [530], 40)]:
        rows, sinks = len(positions), draw_normal(head_count) if has_sinks else None
        tensors = [draw_normal(rows, head_count, 1, key_size)] + [
            draw_normal(rows, key_head_count, length, size)
            for length in (1, capacity)
            for size in (key_size, value_size)
        ]
        options = (key_size**-0.5, window, 2.0 if has_softcap else None)
        actual, expected = [x.to(device) for x in tensors], [x.double() for x in tensors]
        indices = torch.tensor(positions, device="cpu")
        output = kernel(*actual, indices.to(device), *options, None if sinks is None else sinks.to(device))
        query, key, value, *layer = expected
        reference = StepAttention(SlotCache(0, 0), indices, capacity, use_kernel=False).attend(
            query, key, value, LayerCache(*layer), AttentionParameters(*options, sinks)
        )
        validate_outputs([output.cpu()], [reference], max(2 * torch.finfo(dtype).eps, 2e-5))
        validate_outputs([x.cpu() for x in actual[3:]], expected[3:], 0)
