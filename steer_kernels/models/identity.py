"""Checks that a vector belongs to a model. It compares weights, because one model has many names."""

from torch import Tensor, nn

from steer_kernels.errors import InputError
from steer_kernels.models import structure
from steer_kernels.models.head import get_head_width
from steer_kernels.models.sites import get_site_width
from steer_kernels.models.types import Model
from steer_kernels.values.layers import resolve_layers
from steer_kernels.values.model_info import FINGERPRINT_SIZE, ModelInfo
from steer_kernels.values.sites import Site
from steer_kernels.values.vector import SteeringVector


def identify_model(model: Model) -> ModelInfo:
    """Return the model's name, size and fingerprint."""
    blocks, embeddings = structure.get_blocks(model), _sample_weights(model.get_input_embeddings())
    return ModelInfo(
        id=model.config.name_or_path or None,
        revision=getattr(model, "hub_revision", None) or getattr(model.config, "_commit_hash", None),
        model_type=model.config.model_type,
        layer_count=len(blocks),
        dtype=str(structure.get_compute_dtype(model)).removeprefix("torch."),
        fingerprint=(*embeddings, *_sample_weights(blocks[-1])) if embeddings else None,
    )


def validate_vector(model: Model, vector: SteeringVector, site: Site = "residual") -> None:
    """Raise if `vector` has another width, was made on another model, or is not for `site`.

    `site` is where the caller applies the vector. A caller that supports every site passes `vector.site`.
    """
    info = identify_model(model)
    if site != "residual":
        validate_vector_source(info, vector.width, vector, site)  # the layers must exist to have a width
    is_final = vector.space != "residual"
    width = get_head_width(model) if is_final else get_site_width(model, site, vector.layers)
    validate_vector_source(info, width, vector, site)


def validate_vector_source(
    info: ModelInfo, width: int, vector: SteeringVector, site: Site = "residual"
) -> None:
    """Like `validate_vector`, against the model description that is saved with activations."""
    if vector.site != site:
        raise InputError(
            f"the vector has site={vector.site!r}, but this call acts at site={site!r}; "
            f"train one with site={site!r}"
        )
    if vector.width != width:
        raise InputError(f"the vector has width {vector.width}, but the model has width {width}")
    if not vector.any_model and (difference := vector.model.describe_mismatch(info)):
        name = f" ({vector.model.id})" if vector.model.id not in (None, info.id) else ""
        raise InputError(
            f"the vector comes from another model{name}: {difference}; "
            "to use it anyway, pass vector.for_any_model(), or --any-model to the command"
        )
    if vector.space == "residual" and info.layer_count:
        resolve_layers(vector.layers, info.layer_count)  # raises for a layer that the model lacks


def _sample_weights(module: nn.Module) -> list[float]:
    """Return the start of the diagonal of the first matrix in `module`, or nothing if that is quantised."""
    path, weight = next(((name, p) for name, p in module.named_parameters() if p.ndim == 2), ("", None))
    if weight is None or not weight.is_floating_point() or weight.itemsize < 2:
        return []
    if type(weight) not in (nn.Parameter, Tensor) and not hasattr(weight, "full_tensor"):
        return []
    parent, _, name = path.rpartition(".")
    matrix = structure.read_weight(module.get_submodule(parent), name)
    return matrix.diagonal()[:FINGERPRINT_SIZE].nan_to_num().tolist()
