"""The sites within a decoder block. No torch import, so that the command validates them at once."""

from typing import Literal, get_args

from steer_kernels.errors import InputError

Site = Literal["residual", "attention", "mlp", "heads"]
"""The output of a block, of its attention or of its MLP, or the input of attention's output projection."""

SITES: tuple[Site, ...] = get_args(Site)


def validate_site(site: object) -> None:
    """Raise unless `site` is the name of a site."""
    if not isinstance(site, str) or site not in SITES:
        raise InputError(f"site must be one of {', '.join(map(repr, SITES))}, got {site!r}")


def require_residual_site(site: str, consumer: str) -> None:
    """Raise if `consumer`, which acts on block outputs only, is given a vector of another `site`."""
    if site != "residual":
        raise InputError(
            f"{consumer} supports only the residual stream, but the vector has site={site!r}; "
            "train one with site='residual'"
        )
