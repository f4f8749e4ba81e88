"""The layers of a loaded model that text passes through."""

from weakref import WeakKeyDictionary

import torch
from torch import nn

from steer_kernels.errors import InputError
from steer_kernels.models import structure
from steer_kernels.models.hooks import Hooks, inference_context
from steer_kernels.models.sites import find_site_layers, get_site_width
from steer_kernels.models.types import Model
from steer_kernels.values.layers import Layers, parse_layers, resolve_layers
from steer_kernels.values.sites import Site

_TEXT_LAYERS: WeakKeyDictionary[nn.Module, list[int]] = WeakKeyDictionary()


def find_text_layers(model: Model) -> list[int]:
    """Return the layers whose blocks run on text alone. Mllama's cross-attention blocks, for one, do not.

    A model whose blocks are of several classes is run once on two tokens to find out.
    """
    blocks = structure.get_blocks(model)
    if len(set(map(type, blocks))) == 1:
        return list(range(len(blocks)))
    if blocks not in _TEXT_LAYERS:
        called: set[int] = set()
        token_ids = torch.zeros(1, 2, dtype=torch.long, device=structure.get_input_device(model))
        with inference_context(model), Hooks(model) as hooks:
            for layer in range(len(blocks)):
                hooks.add_hidden_hook(layer, lambda hook_point, _: called.add(int(hook_point)))
            model(input_ids=token_ids, use_cache=False)
        _TEXT_LAYERS[blocks] = sorted(called)
    return _TEXT_LAYERS[blocks]


def resolve_model_layers(model: Model, layers: Layers, site: Site = "residual") -> list[int]:
    """Return the sorted layers that `layers` names.

    "all" and ranges omit blocks that text never reaches, and blocks that lack `site`.

    Raises:
        InputError: A layer is out of range, or such a block is named on its own.
    """
    parts = [] if isinstance(layers, range) else parse_layers(layers) or []
    block_count = len(structure.get_blocks(model))
    resolved = resolve_layers(layers if isinstance(layers, str | range) else parts, block_count)  # type: ignore[arg-type]
    named = {part % block_count for part in parts if isinstance(part, int)}
    skipped = set(resolved).difference(find_text_layers(model))
    if rejected := skipped if len(skipped) == len(resolved) else skipped & named:
        raise InputError(
            f"the model does not call the block of layer {min(rejected)} for text, as with cross-attention "
            "blocks; leave it out of `layers`"
        )
    resolved = [layer for layer in resolved if layer not in skipped]
    if site != "residual":
        resolved = sorted(named.union(find_site_layers(model, site)).intersection(resolved)) or resolved
        get_site_width(model, site, resolved)  # raises for a remaining layer that lacks the site
    return resolved
