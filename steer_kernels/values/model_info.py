"""The identity of the model that produced a vector or activations."""

import math
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

FINGERPRINT_SIZE = 32  # weights sampled from the embeddings, followed by as many from the last block
_CAST_TOLERANCE = {"rel_tol": 2.0**-7, "abs_tol": 1e-7}  # the rounding error of a cast to bf16 or fp16


@dataclass(frozen=True)
class ModelInfo:
    """None means unknown. `fingerprint` is a sample of weights, which identifies a renamed model."""

    id: str | None = None
    revision: str | None = None
    model_type: str | None = None
    layer_count: int | None = None
    dtype: str | None = None
    fingerprint: Sequence[float] | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if self.fingerprint is not None:
            object.__setattr__(self, "fingerprint", tuple(self.fingerprint))

    def matches(self, other: "ModelInfo") -> bool:
        return self.describe_mismatch(other) is None

    def describe_mismatch(self, other: "ModelInfo") -> str | None:
        """Return the evidence that `other` is a different model, or None if no known field differs."""
        if self.layer_count and other.layer_count and self.layer_count != other.layer_count:
            return f"it has {self.layer_count} layers, not {other.layer_count}"
        if self.fingerprint and other.fingerprint:
            weights = zip(self.fingerprint, other.fingerprint, strict=False)
            is_close = [math.isclose(first, second, **_CAST_TOLERANCE) for first, second in weights]
            if all(is_close):
                return None
            if all(is_close[:FINGERPRINT_SIZE]):
                return "its last block has other weights, as after fine-tuning or merging an adapter"
            return "its embeddings have other weights, as in another checkpoint or after fine-tuning"
        # Files from other tools have no fingerprint, so only names can be compared.
        if not _are_similar(self.model_type, other.model_type) and _is_unambiguous_type(self.model_type):
            return f"its architecture is {self.model_type}, not {other.model_type}"
        if not _are_similar(_get_hub_name(self.id), _get_hub_name(other.id)):
            return f"it is named {self.id}, not {other.id}"
        return None

    def merge_with(self, other: "ModelInfo") -> "ModelInfo":
        """Return this record with its unknown fields taken from `other`."""
        return replace(other, **{name: value for name, value in asdict(self).items() if value is not None})


def _get_hub_name(model_id: str | None) -> str | None:
    """Return a Hub id without its owner, or None for a local directory, whose name is arbitrary."""
    if model_id and re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", model_id) and not Path(model_id).exists():
        return model_id.rpartition("/")[2]
    return None


def _is_unambiguous_type(model_type: str | None) -> bool:
    """llama.cpp has its own type names, and uses "llama" and "olmo2" for several architectures each."""
    from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

    return model_type in CONFIG_MAPPING_NAMES and model_type not in ("llama", "olmo2")


def _are_similar(*names: str | None) -> bool:
    shorter, longer = sorted(map(normalize_model_name, names), key=len)
    return shorter in longer


def normalize_model_name(name: str | None) -> str:
    """Return a model id or type in lower case and without separators."""
    return re.sub(r"[\W_]", "", name or "").lower()
