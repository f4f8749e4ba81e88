"""A LoRA adapter in PEFT's directory format, in the layout that both PEFT and vLLM load."""

import copy
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from steer_kernels.baking.matrices import WeightMatrix
from steer_kernels.baking.parallel import run_on_first_rank
from steer_kernels.baking.source import build_declared_model
from steer_kernels.baking.updates import LowRankUpdate, attach_factors, build_factors
from steer_kernels.errors import InputError
from steer_kernels.evaluation.model_distance import ModelVariant
from steer_kernels.models import structure
from steer_kernels.models.identity import identify_model
from steer_kernels.models.sharding import is_sharded
from steer_kernels.models.types import Model

if TYPE_CHECKING:
    from peft import LoraConfig

_WEIGHTS_FILE = "adapter_model.safetensors"

# vLLM fixes one layout of expert factors per model type, and needs factors for all three projections. For
# the first group it reads PEFT's fused factors. For the second it reads one pair per expert, under the
# checkpoint's names for the parent module and the gate, up and down projections, and PEFT fuses those.
FUSED_EXPERT_TYPES = ("gpt_oss", "qwen3_5_moe")
PER_EXPERT_NAMES = {"mixtral": ("block_sparse_moe", "w1", "w3", "w2")} | dict.fromkeys(
    ("deepseek_v2", "deepseek_v3", "glm4_moe", "olmoe", "qwen2_moe", "qwen3_moe", "qwen3_next"),
    ("mlp", "gate_proj", "up_proj", "down_proj"),
)


class PeftAdapter:
    """Writes and reloads a PEFT adapter that fits both the loaded class and the checkpoint's declared one."""

    size, notes = 0, ()

    def __init__(self, model: Model, updates: Sequence[LowRankUpdate]) -> None:
        from peft import inject_adapter_in_model

        declared = build_declared_model(model)
        self._model, self._model_type = model, declared.config.model_type
        self._base = identify_model(model)  # a collective, which every rank must call
        self._loaded_prefix, self._declared_prefix = map(_get_decoder_name, (model, declared))
        has_experts = any(update.matrix.is_fused for update in updates)
        if has_experts and self._model_type not in (*FUSED_EXPERT_TYPES, *PER_EXPERT_NAMES):
            raise InputError(
                f"no adapter layout for the experts of {self._model_type} is known to load in both PEFT and "
                "vLLM; use merge=True"
            )
        if not is_sharded(model):  # a dry run, which raises if PEFT rejects a module
            self._wrap_model(partial(inject_adapter_in_model, self._build_config(updates)))

    def write_files(self, path: Path, updates: Sequence[LowRankUpdate], provenance: dict[str, Any]) -> None:
        def write_adapter() -> None:
            self._build_config(updates).save_pretrained(str(path))
            save_file(self._build_tensors(updates), path / _WEIGHTS_FILE, metadata={"format": "pt"})

        run_on_first_rank(self._model, write_adapter)

    def load_files(self, path: Path, updates: Sequence[LowRankUpdate]) -> ModelVariant:
        """Load the adapter with PEFT. A sharded model cannot be copied for PEFT, so hooks apply it there."""
        from peft import PeftModel

        if not is_sharded(self._model):
            load_adapter = partial(
                PeftModel.from_pretrained, model_id=path, torch_device="cpu", strict_adapter_check="ignore"
            )
            return ModelVariant(self._wrap_model(load_adapter))
        stored, expected = load_file(path / _WEIGHTS_FILE), self._build_tensors(updates)
        if stored.keys() != expected.keys() or not all(stored[key].equal(expected[key]) for key in expected):
            raise InputError(f"nothing was written: {_WEIGHTS_FILE} differs from the fitted factors")
        return ModelVariant(self._model, partial(attach_factors, self._model, build_factors(updates)[1]))

    def _build_config(self, updates: Sequence[LowRankUpdate]) -> "LoraConfig":
        from peft import LoraConfig

        modules, parameters = [], []
        for matrix in (update.matrix for update in updates):
            for name in self._get_module_names(matrix):
                if not matrix.is_fused:
                    modules.append(name)
                elif self._model_type in FUSED_EXPERT_TYPES:
                    parameters += [f"{name}.gate_up_proj", f"{name}.down_proj"]
                else:
                    modules += [
                        f"{name}.{projection}" for projection in PER_EXPERT_NAMES[self._model_type][1:]
                    ]
        rank, factors = build_factors(updates)
        return LoraConfig(
            task_type="CAUSAL_LM",
            base_model_name_or_path=self._base.id,
            revision=self._base.revision,
            inference_mode=True,
            r=rank,
            lora_alpha=rank,
            target_modules=modules,
            target_parameters=sorted(parameters) or None,
            fan_in_fan_out=any(matrix.is_transposed and not matrix.is_fused for matrix in factors),
        )

    def _build_tensors(self, updates: Sequence[LowRankUpdate]) -> dict[str, Tensor]:
        return {
            f"base_model.model.{name}.lora_{part}.weight": factor.clone(memory_format=torch.contiguous_format)
            for matrix, factors in build_factors(updates)[1].items()
            for module_name in self._get_module_names(matrix)
            for name, *pair in self._arrange_factors(matrix, module_name, *factors)
            for part, factor in zip("AB", pair, strict=True)
        }

    def _arrange_factors(
        self, matrix: WeightMatrix, name: str, lora_a: Tensor, lora_b: Tensor
    ) -> Iterator[tuple[str, Tensor, Tensor]]:
        """Yield module names with their A and B. The experts' gate and up projections get zeros."""
        if not matrix.is_fused:
            yield name, lora_a, lora_b
            return
        (expert_count, width, inner_width), rank = matrix.shape, lora_a.shape[1]
        if self._model_type in FUSED_EXPERT_TYPES:  # A's rows are ordered by expert, and B's columns by rank
            yield name, lora_a.flatten(0, 1), lora_b.permute(1, 2, 0).flatten(1)
            rank *= expert_count
            yield f"{name}.base_layer", torch.zeros(rank, width), torch.zeros(2 * inner_width, rank)
            return
        parent, gate, up, down = PER_EXPERT_NAMES[self._model_type]
        name = name.replace(".mlp.experts", f".{parent}.experts")
        for index in range(expert_count):
            yield f"{name}.{index}.{down}", lora_a[index], lora_b[index]
            for projection in (gate, up):
                yield f"{name}.{index}.{projection}", torch.zeros(rank, width), torch.zeros(inner_width, rank)

    def _get_module_names(self, matrix: WeightMatrix) -> list[str]:
        """Return the module's names in the loaded and the declared class. Each loader skips the other."""
        return sorted({matrix.name, self._declared_prefix + matrix.name.removeprefix(self._loaded_prefix)})

    def _wrap_model(self, wrap: Callable[[Model], Any]) -> Any:
        """Call PEFT's `wrap` on a copy of the model that shares its tensor storage."""
        memo: dict[int, Any] = {id(buffer): buffer for buffer in self._model.buffers()}
        for weight in self._model.parameters():  # a quantised one has its own type, and takes no gradient
            memo[id(weight)] = (
                nn.Parameter(weight.detach(), False) if type(weight) is nn.Parameter else weight
            )
        clone = copy.deepcopy(self._model, memo)
        vars(clone).pop("hf_device_map", None)  # PEFT would dispatch the weights again
        try:
            with torch.random.fork_rng(devices=[]):  # PEFT initialises the factors randomly
                return wrap(clone)
        except ValueError as error:
            reason = str(error).partition(". ")[0]
            raise InputError(f"PEFT rejects an adapter for this model ({reason}); use merge=True") from error


def _get_decoder_name(model: Model) -> str:
    decoder = structure.get_decoder(model)
    return next(name for name, module in model.named_modules() if module is decoder)
