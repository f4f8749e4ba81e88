"""A LoRA adapter in llama.cpp's format: `<tensor>.lora_a` and `.lora_b`, under its own tensor names."""

import json
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import torch

from steer_kernels.baking.parallel import run_on_first_rank
from steer_kernels.baking.updates import LowRankUpdate, attach_factors, build_factors
from steer_kernels.errors import InputError
from steer_kernels.evaluation.model_distance import ModelVariant
from steer_kernels.models.types import Model

# llama.cpp's architecture for each model type whose adapters have been run in it. For other types, our
# verification cannot detect that its converter rescales or reorders a matrix (Falcon-H1, Qwen3.5), or that
# it aborts (GLM-4).
ARCHITECTURES = {
    "bloom": "bloom",
    "cohere": "command-r",
    "cohere2": "cohere2",
    "deepseek_v3": "deepseek2",
    "falcon": "falcon",
    "gemma": "gemma",
    "gemma2": "gemma2",
    "gemma3_text": "gemma3",
    "gpt2": "gpt2",
    "gpt_neox": "gptneox",
    "gpt_oss": "gpt-oss",
    "granite": "granite",
    "lfm2": "lfm2",
    "llama": "llama",
    "mamba": "mamba",
    "ministral3": "mistral3",
    "mistral": "llama",
    "mixtral": "llama",
    "olmo": "olmo",
    "olmo2": "olmo2",
    "olmo3": "olmo2",
    "olmoe": "olmoe",
    "phi": "phi2",
    "phi3": "phi3",
    "qwen2": "qwen2",
    "qwen2_moe": "qwen2moe",
    "qwen3": "qwen3",
    "qwen3_moe": "qwen3moe",
    "seed_oss": "seed_oss",
    "smollm3": "smollm3",
    "stablelm": "stablelm",
    "starcoder2": "starcoder2",
}
RECORD_KEY = "steer_kernels.bake"
_REMEDY = "use merge=True, and convert the checkpoint with convert_hf_to_gguf.py"


def get_gguf_architecture(config: Any) -> str:
    """Return the architecture that llama.cpp's converter gives a model, which its adapter must declare."""
    model_type = config.get_text_config().model_type
    if model_type not in ARCHITECTURES:
        raise InputError(f"adapters for {model_type} are not known to work in llama.cpp; {_REMEDY}")
    # The converter selects by the outer class, so a Mistral text model inside Mistral 3 is not "llama".
    return "mistral3" if config.model_type == "mistral3" else ARCHITECTURES[model_type]


class GgufAdapter:
    """Writes a GGUF adapter, and reads it back."""

    size, notes = 0, ()

    def __init__(self, model: Model, updates: Sequence[LowRankUpdate]) -> None:
        import gguf

        self._model, self._architecture = model, get_gguf_architecture(model.config)
        identifier = {name: key for key, name in gguf.MODEL_ARCH_NAMES.items()}[self._architecture]
        # The prefix before the block index varies between checkpoints, so only suffixes are compared.
        suffixes = {
            source_name.partition(".0.")[2]: gguf_name.partition(".0.")[2]
            for source_name, (_, gguf_name) in gguf.get_tensor_name_map(identifier, 1).mapping.items()
        }
        self._names = {update.matrix: _get_tensor_name(update, suffixes) for update in updates}

    def write_files(self, path: Path, updates: Sequence[LowRankUpdate], provenance: dict[str, Any]) -> None:
        run_on_first_rank(self._model, partial(self._write_adapter, path, updates, provenance))

    def _write_adapter(
        self, path: Path, updates: Sequence[LowRankUpdate], provenance: dict[str, Any]
    ) -> None:
        import gguf

        rank, factors = build_factors(updates)
        with closing(gguf.GGUFWriter(path, self._architecture)) as writer:
            writer.add_type(gguf.GGUFType.ADAPTER)
            writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
            writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, rank)
            writer.add_string(RECORD_KEY, json.dumps(provenance))
            for matrix, (lora_a, lora_b) in factors.items():
                stored_a = lora_a.T if matrix.is_embedding else lora_a  # llama.cpp indexes its rows
                writer.add_tensor(f"{self._names[matrix]}.lora_a", stored_a.contiguous().numpy())
                writer.add_tensor(f"{self._names[matrix]}.lora_b", lora_b.contiguous().numpy())
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()

    def load_files(self, path: Path, updates: Sequence[LowRankUpdate]) -> ModelVariant:
        """Read the factors back and apply them to the model through hooks. llama.cpp is not run."""
        from gguf import GGUFReader

        try:
            tensors = {tensor.name: torch.tensor(tensor.data) for tensor in GGUFReader(path).tensors}
        except (ValueError, IndexError) as error:  # GGUFWriter does not report a full disk
            raise OSError("the file is incomplete; the disk may be full") from error
        factors = {}
        for matrix, name in self._names.items():
            lora_a, lora_b = tensors[f"{name}.lora_a"], tensors[f"{name}.lora_b"]
            factors[matrix] = (lora_a.T if matrix.is_embedding else lora_a, lora_b)
        return ModelVariant(self._model, partial(attach_factors, self._model, factors))


def _get_tensor_name(update: LowRankUpdate, suffixes: dict[str, str]) -> str:
    if update.matrix.is_embedding:
        return "token_embd.weight"
    suffix = update.matrix.weight_name.removesuffix(".weight").partition(f".{update.layer}.")[2]
    if suffix not in suffixes:
        raise InputError(f"llama.cpp has no tensor name for {update.matrix.weight_name}; {_REMEDY}")
    return f"blk.{update.layer}.{suffixes[suffix]}.weight"
