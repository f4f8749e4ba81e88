"""Content digests that tell whether a sweep's inputs, or the files that it wrote, have changed."""

import hashlib
import json
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, is_dataclass
from pathlib import Path
from typing import Any, Self

import torch

from steer_kernels import __version__
from steer_kernels.capturing.capture import capture_prompts
from steer_kernels.geometry.checksums import Checksums
from steer_kernels.models import structure
from steer_kernels.models.types import Model, Tokenizer
from steer_kernels.storage.reading import MAX_DATA_BYTES, require_file

# Stored checksums were computed with this text in their position, so it must not change.
CHECKSUM_PLACEHOLDER = "the digest of this file goes here".ljust(64, "-")

_IGNORED_CONFIG_KEYS = ("_name_or_path", "distributed_config", "transformers_version", "use_cache")
_ADAPTER_ATTRIBUTES = ("active_adapters", "disable_adapters", "merged_adapters", "scaling")
_PROBE_TEXT = "On Monday, 12 boats left the quiet harbour."
_PROBE_SIZE = 32


@dataclass(frozen=True)
class SweepFingerprint:
    """Identifies the inputs that all concepts share: the options, the tokenizer and the model.

    `digest` covers what can be read exactly. Hooks, buffers and patched methods change a model too, so
    `probe` summarises its hidden state for one text. Devices round that differently, hence `tolerance`.
    """

    digest: str
    probe: list[float]
    tolerance: float  # 3% in bf16; eager attention or fp32 moved SmolLM2-135M's probe by 0.8%

    @classmethod
    def from_model(cls, model: Model, tokenizer: Tokenizer, probe_layer: int, options: Sequence[Any]) -> Self:
        (state,) = capture_prompts(model, tokenizer, [_PROBE_TEXT], probe_layer, chat=False).rows[0]
        probe = [chunk.sum().item() for chunk in state.cpu().double().tensor_split(_PROBE_SIZE)]
        tolerance = max(1e-4, 4 * torch.finfo(state.dtype).eps)
        return cls(_compute_digest(model, tokenizer, options), probe, tolerance)

    def matches_probe(self, probe: Sequence[float]) -> bool:
        """Return whether the model that produced `probe` behaves like this one."""
        return math.dist(probe, self.probe) <= self.tolerance * math.hypot(*self.probe)

    def compute_input_digest(self, path: Path) -> str:
        """Return the digest of every input of the concept whose texts are at `path`."""
        with require_file(path, MAX_DATA_BYTES) as file, file.open("rb") as stream:
            return hashlib.file_digest(stream, lambda: hashlib.sha256(self.digest.encode())).hexdigest()


def embed_checksum(data: bytes, concept: str) -> bytes:
    """Replace CHECKSUM_PLACEHOLDER in `data` by the checksum of `concept` and `data`."""
    checksum = hashlib.sha256(os.fsencode(concept) + data).hexdigest()
    return data.replace(CHECKSUM_PLACEHOLDER.encode(), checksum.encode())


def verify_checksum(data: bytes, concept: str, checksum: str) -> bool:
    """Return whether `data` is exactly what `embed_checksum` returned for `concept`."""
    original = data.replace(checksum.encode(), CHECKSUM_PLACEHOLDER.encode())
    return original != data and embed_checksum(original, concept) == data


def _compute_digest(model: Model, tokenizer: Tokenizer, options: Sequence[Any]) -> str:
    """Cover every weight, since fine-tuning can change only a few."""
    config = {
        name: value for name, value in model.config.to_dict().items() if name not in _IGNORED_CONFIG_KEYS
    }
    tokens = (tokenizer.get_vocab(), tokenizer.special_tokens_map, tokenizer(_PROBE_TEXT)["input_ids"])
    adapted = (module for module in model.modules() if hasattr(module, "adapter_layer_names"))
    adapters = [[getattr(module, name, None) for name in _ADAPTER_ATTRIBUTES] for module in adapted]
    metadata = [__version__, options, config, tokens, tokenizer.chat_template, adapters]
    digest = hashlib.sha256(json.dumps(metadata, sort_keys=True, default=_convert_to_json).encode())
    for module in model.modules():
        if next(module.parameters(recurse=False), None) is not None:
            with structure.materialize_weights(module):
                for weight in module.parameters(recurse=False):
                    digest.update(_summarize_weight(structure.gather_shards(weight.data)))
    return digest.hexdigest()


def _convert_to_json(value: Any) -> Any:
    if is_dataclass(value):
        return vars(value)
    return value.tolist() if hasattr(value, "tolist") else repr(value)  # an array's repr is truncated


def _summarize_weight(weight: torch.Tensor) -> bytes:
    header = f"{weight.dtype} {list(weight.shape)}".encode()
    if type(weight) is not torch.Tensor or not weight.numel():  # a quantised subclass exposes no raw data
        return header
    return header + Checksums.from_rows(torch.atleast_2d(weight).flatten(0, -2)).to_bytes()
