"""Reading many short sequences after one long prefix, which runs once into a key-value cache."""

from collections.abc import Sequence
from copy import deepcopy
from functools import partial
from itertools import batched
from typing import Any

import torch
from torch import Tensor

from steer_kernels.batching.passes import copy_indices_to_device, run_blocks
from steer_kernels.models import structure
from steer_kernels.models.hooks import Hooks, inference_context
from steer_kernels.models.types import Model
from steer_kernels.text.encoding import Encoded
from steer_kernels.values.sites import Site

_MAX_CACHED_TOKENS = 2**15  # per batch, in which every row has a copy of the prefix's cache


def read_continuations(
    model: Model,
    prefix: list[int],
    suffixes: Sequence[Encoded],
    layers: Sequence[int],
    site: Site = "residual",
) -> dict[int, Tensor] | None:
    """Return [N, D] by layer: the hidden state of each suffix's read token, as if `prefix` preceded it.

    The longest suffix also runs without a cache. Return None if the two results differ or the cached pass
    fails, as in models whose recurrent state can advance by only one token at a time.
    """
    from transformers import DynamicCache

    longest = max(range(len(suffixes)), key=lambda index: len(suffixes[index].ids))
    ids, read, _ = suffixes[longest]
    batch_size = max(_MAX_CACHED_TOKENS // (len(prefix) + len(ids)), 1)
    cache_name = structure.get_cache_keyword(model)
    read_rows = partial(_read_rows, model, layers, site)
    with inference_context(model):
        expected = read_rows([prefix + ids], [len(prefix) + read.start], {})
        try:
            cache, batches = DynamicCache(config=model.config), []
            read_rows([prefix], [0], {cache_name: cache})
            for batch in batched(suffixes, batch_size):
                copy = deepcopy(cache)
                copy.reorder_cache(torch.LongTensor([0] * len(batch)))  # repeats row 0
                rows, positions = [suffix.ids for suffix in batch], [suffix.read.start for suffix in batch]
                batches.append(read_rows(rows, positions, {cache_name: copy}))
        except Exception:  # whatever the model's own code raises for such a cache, or out of memory
            return None
    states = {layer: torch.cat([batch[layer] for batch in batches]) for layer in layers}
    for layer, (row,) in expected.items():
        tolerance = max(4 * torch.finfo(structure.get_compute_dtype(model)).eps, 1e-3)
        if not (states[layer][longest].float() - row).norm() <= tolerance * row.float().norm():
            return None
    return states


def _read_rows(
    model: Model,
    layers: Sequence[int],
    site: Site,
    rows: list[list[int]],
    positions: list[int],
    cache: dict[str, Any],
) -> dict[int, Tensor]:
    """Return each row's hidden state at its position. Padding is on the right, so it needs no mask."""
    device, width = structure.get_input_device(model), max(map(len, rows))
    input_ids = copy_indices_to_device([row + row[-1:] * (width - len(row)) for row in rows], device)
    indices = copy_indices_to_device([width * row + index for row, index in enumerate(positions)], device)
    states: dict[int, Tensor] = {}

    def store_states(layer: int, hidden: Tensor) -> None:
        states.setdefault(layer, hidden.flatten(0, 1)[indices.to(hidden.device)])

    with Hooks(model) as hooks:
        for layer in layers:
            hooks.add_hidden_hook(layer, store_states, site=site)
        run_blocks(
            model, {"input_ids": input_ids, "use_cache": bool(cache), **cache}, layers, lambda *_: None
        )
    return states
