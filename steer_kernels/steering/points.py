"""Hook points that include a site: a layer index or FINAL as everywhere, or the pair (layer, site)."""

from steer_kernels.models.hooks import HiddenStateHook, Hooks
from steer_kernels.values.sites import Site
from steer_kernels.values.vector import HookPoint


def make_point(layer: HookPoint, site: Site) -> HookPoint:
    return layer if site == "residual" else (layer, site)


def split_point(point: HookPoint) -> tuple[HookPoint, Site]:
    """Return the arguments of `make_point`."""
    return point if isinstance(point, tuple) else (point, "residual")


def is_block_output(point: HookPoint) -> bool:
    """Return whether `point` is in the residual stream, the only one that later points continue."""
    return isinstance(point, int)


def add_point_hook(hooks: Hooks, point: HookPoint, hook: HiddenStateHook, first: bool = False) -> None:
    """As `Hooks.add_hidden_hook`, but `hook` receives `point` with its site."""
    layer, site = split_point(point)
    hooks.add_hidden_hook(layer, lambda _, hidden: hook(point, hidden), first, site)
