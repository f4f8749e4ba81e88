"""Attention under a mask that hides most keys, as that of a large prefix tree does.

torch's CPU kernel computes every pair of query and key. Here each tile of queries gets only its visible keys.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from steer_kernels.models.structure import get_input_device
from steer_kernels.models.types import Model

_QUERY_TILE = 64
_MAX_DENSITY = 0.5  # above this fraction of the pairs, gathering the keys costs what it saves


class _TilePlan(NamedTuple):
    key_indices: Tensor  # of all tiles, concatenated
    masks: list[Tensor]  # [B, 1, tile's queries, tile's keys]


class SparseAttention(TorchFunctionMode):
    """Inside, this thread's `scaled_dot_product_attention` on a CPU skips the keys that a tile cannot see.

    Results and gradients differ only by rounding. Calls without a sparse additive mask are unchanged.
    """

    def __init__(self) -> None:
        super().__init__()
        self._plans: dict[Tensor, _TilePlan | None] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        mask = kwargs.get("attn_mask") if func is scaled_dot_product_attention else None
        if mask is None or len(args) != 3 or kwargs.get("is_causal") or mask.shape[-2] != args[0].shape[-2]:
            return func(*args, **kwargs)
        if mask not in self._plans:
            self._plans[mask] = _plan_tiles(mask)
        if (plan := self._plans[mask]) is None:
            return func(*args, **kwargs)
        # One gather for all tiles, because the gradient of each gather has the size of all keys.
        key_counts = [tile.shape[-1] for tile in plan.masks]
        keys, values = (x.index_select(-2, plan.key_indices).split(key_counts, -2) for x in args[1:])
        tiles = zip(args[0].split(_QUERY_TILE, -2), keys, values, plan.masks, strict=True)
        return torch.cat([func(*tile[:3], **kwargs | {"attn_mask": tile[3]}) for tile in tiles], -2)


def skip_masked_keys(model: Model) -> AbstractContextManager[object]:
    """Return `SparseAttention` for a model on a CPU, and a context without effect for any other."""
    return SparseAttention() if get_input_device(model).type == "cpu" else nullcontext()


def _plan_tiles(mask: Tensor) -> _TilePlan | None:
    """Return None unless `mask` is sparse, and leaves each query a key. The dtype's minimum hides a key."""
    if not (mask.is_cpu and mask.is_floating_point()) or mask.requires_grad:
        return None
    visible = [tile.numpy() for tile in (mask > torch.finfo(mask.dtype).min).split(_QUERY_TILE, -2)]
    indices = [torch.from_numpy(np.flatnonzero(tile.reshape(-1, mask.shape[-1]).any(0))) for tile in visible]
    is_sparse = sum(map(len, indices)) <= _MAX_DENSITY * len(indices) * mask.shape[-1]
    if not (is_sparse and all(tile.any(-1).all() for tile in visible)):
        return None
    tiles = zip(mask.split(_QUERY_TILE, -2), indices, strict=True)
    return _TilePlan(torch.cat(indices), [tile[..., columns] for tile, columns in tiles])
