"""The submodules of a decoder block at which a site other than the residual stream is read and edited."""

import inspect
import re
from collections.abc import Callable, Iterable

from torch import Tensor, nn

from steer_kernels.errors import InputError
from steer_kernels.models import structure
from steer_kernels.models.types import Model
from steer_kernels.values.layers import format_layers
from steer_kernels.values.sites import Site

# Shapes cannot identify these modules: a query, a value and an output projection are often all [D, D].
_ATTENTION_CLASS = re.compile(r"attention|attn", re.IGNORECASE)
_CROSS_ATTENTION = re.compile(r"cross|encoder", re.IGNORECASE)
_MLP_NAME = re.compile(r"(\w+_)?(mlps?|moe|ffn|feed_forward)(_block)?")
_ATTENTION_PROJECTIONS = ("o_proj", "out_proj", "c_proj", "dense", "wo", "Wo")
_MLP_PROJECTIONS = ("down_proj", "dense_4h_to_h", "fc2")
_HEAD_WIDTH_NAMES = ("v_head_dim", "head_dim", "head_size")  # latent attention has narrower values than keys


def find_site_module(block: nn.Module, site: Site) -> nn.Module | None:
    """Return the module of `block` whose output, or for "heads" whose input, is `site`, if there is one."""
    if site == "residual":
        return block
    projections: tuple[str, ...]
    if site == "mlp":
        children = [
            child
            for name, child in block.named_children()
            if _MLP_NAME.fullmatch(name) or type(child).__name__.endswith(("MLP", "MoE"))
        ]
        if not children:  # OPT's two matrices are children of the block
            return _get_child(block, _MLP_PROJECTIONS)
        module, projections = children[0] if len(children) == 1 else None, _MLP_PROJECTIONS
    else:
        module, projections = _find_attention(block), _ATTENTION_PROJECTIONS
    # Bloom's and MPT's modules add the residual stream themselves, after their last projection.
    if module is not None and (site == "heads" or "residual" in inspect.signature(module.forward).parameters):
        return _get_child(module, projections)
    return module


def get_site_module(model: Model, layer: int, site: Site) -> nn.Module:
    """Like `find_site_module`, but raise if the block of `layer` lacks the site."""
    if (module := find_site_module(structure.get_blocks(model)[layer], site)) is None:
        layers = find_site_layers(model, site)
        raise InputError(f"layer {layer} has no site {site!r}; choose `layers` among {format_layers(layers)}")
    return module


def find_site_layers(model: Model, site: Site) -> list[int]:
    """Return the layers that have `site`, or raise if none does. A hybrid has attention in some only."""
    blocks = structure.get_blocks(model)
    if layers := [k for k, block in enumerate(blocks) if find_site_module(block, site) is not None]:
        return layers
    raise InputError(
        f"cannot find site={site!r} in the blocks of {structure.get_text_config(model).model_type}; "
        "use site='residual'"
    )


def get_site_width(model: Model, site: Site, layers: Iterable[int]) -> int:
    """Return the width of `site`. Raise if one of `layers` lacks the site, or if their widths differ."""
    if site == "residual":
        return structure.get_hidden_size(model)
    modules = {layer: get_site_module(model, layer, site) for layer in layers}
    if site != "heads":
        return structure.get_text_config(model).hidden_size
    return _get_common_width({layer: _get_input_width(module) for layer, module in modules.items()})


def get_attention_head_width(model: Model, layers: Iterable[int]) -> int:
    """Return the width of one head's output in `layers`, which must have the site "heads"."""

    def get_layer_width(layer: int) -> int:
        attention = _find_attention(structure.get_blocks(model)[layer])
        width = next(filter(None, (getattr(attention, name, None) for name in _HEAD_WIDTH_NAMES)), None)
        config = structure.get_text_config(model)
        return width or get_site_width(model, "heads", [layer]) // config.num_attention_heads

    return _get_common_width({layer: get_layer_width(layer) for layer in layers})


def edit_sharded_heads(
    projection: nn.Module, edit: Callable[[Tensor], Tensor | None], hidden: Tensor
) -> Tensor | None:
    """Call `edit` on all heads. Under tensor parallelism `hidden` [B, T, W] can hold only this rank's."""
    if hidden.shape[2] == _get_input_width(projection):
        return edit(hidden)
    from torch.distributed.tensor import DTensor, Replicate, Shard

    mesh = getattr(projection.weight, "device_mesh", None)
    if mesh is None or mesh.ndim > 1 or hidden.shape[2] * mesh.size() != _get_input_width(projection):
        raise InputError("site='heads' needs attention's output projection split evenly over the ranks")
    if (edited := edit(DTensor.from_local(hidden, mesh, [Shard(2)]).full_tensor())) is None:
        return None
    return DTensor.from_local(edited, mesh, [Replicate()]).redistribute(mesh, [Shard(2)]).to_local()


def _get_common_width(widths: dict[int, int]) -> int:
    """Gemma 4, for one, has wider heads in its global layers than in the others."""
    first, *others = dict.fromkeys(widths.values())
    if others:
        groups = (f"{w} in {format_layers(k for k in widths if widths[k] == w)}" for w in (first, *others))
        raise InputError(f"the heads have the widths {' and '.join(groups)}; choose `layers` of one width")
    return first


def _find_attention(block: nn.Module) -> nn.Module | None:
    """Return the block's only self-attention module that holds an output projection."""
    modules = [
        module
        for path, module in block.named_modules()
        if _ATTENTION_CLASS.search(type(module).__name__)
        and not _CROSS_ATTENTION.search(path)
        and _get_child(module, _ATTENTION_PROJECTIONS) is not None
    ]
    return modules[0] if len(modules) == 1 else None


def _get_child(module: nn.Module, names: Iterable[str]) -> nn.Module | None:
    """Return the first child with one of `names`, or the `linear` that it wraps, as Moshi's does."""
    child = next((child for name, child in module.named_children() if name in names), None)
    return getattr(child, "linear", child)


def _get_input_width(projection: nn.Module) -> int:
    """GPT-2's Conv1D has no `in_features`."""
    return getattr(projection, "in_features", None) or len(projection.get_parameter("weight"))
