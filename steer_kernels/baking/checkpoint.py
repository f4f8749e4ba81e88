"""A copy of the source checkpoint, with the updates merged into its tensors and everything else unchanged."""

import copy
import shutil
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from steer_kernels.baking import source
from steer_kernels.baking.parallel import run_on_first_rank
from steer_kernels.baking.updates import LowRankUpdate
from steer_kernels.evaluation.model_distance import ModelVariant
from steer_kernels.models import structure
from steer_kernels.models.hub_kernels import exclude_hub_kernels
from steer_kernels.models.sharding import is_sharded
from steer_kernels.models.types import Model, Tokenizer


class MergedCheckpoint:
    """Writes and reloads a merged checkpoint. `size` estimates its bytes, and `notes` name any omission.

    If no source checkpoint can store the updates, transformers exports the model, and that export is edited.
    """

    def __init__(self, model: Model, tokenizer: Tokenizer, updates: Sequence[LowRankUpdate]) -> None:
        self._model, self._tokenizer = model, tokenizer
        source_state = run_on_first_rank(model, partial(self._inspect_source, updates))
        self._directory, self._index, self._files, self.notes = source_state
        self.size = sum((self._directory / file).stat().st_size for file in self._files)
        if not self._index:
            self.size += sum(weight.numel() * weight.itemsize for weight in model.parameters())

    def _inspect_source(
        self, updates: Sequence[LowRankUpdate]
    ) -> tuple[Path, source.TensorIndex, set[str], list[str]]:
        """Return the source directory, its tensors if they can be edited, the files to copy, and notes."""
        if not (directory := source.find_source_directory(self._model)):
            return Path(), {}, set(), []
        name, notes = str(self._model.config.name_or_path), []
        if not Path(name).is_dir() and not source.download_side_files(name, directory):
            notes.append(f"Only the cached files of {name} are copied, because the others cannot be fetched.")
        files, index = set(source.list_files(directory)), source.index_tensors(directory)
        shards = {tensor.file_name for tensor in index.values()}
        if "model.safetensors" in shards:
            files.discard("model.safetensors.index.json")  # left by an earlier, sharded save
        parameters = dict(self._model.named_parameters())
        if not source.is_quantized(directory):
            required = list(parameters)
        elif all(not u.lora_a.any() and not u.is_relative and u.matrix.bias is not None for u in updates):
            required = [update.matrix.bias_name for update in updates]  # biases are stored unquantised
        else:
            required = []
        shapes = {key: torch.empty(parameters[key].shape, device="meta") for key in required}
        stored = self._convert_to_stored(shapes, index).items()
        if stored and all(key in index and index[key].shape == list(t.shape) for key, t in stored):
            return directory, index, files | shards, notes
        notes.append(
            f"The tensors and config are transformers' export of the loaded model, because {name} stores "
            "the weights quantised, in other shapes, or not as safetensors."
        )
        return directory, {}, files - {*shards, "model.safetensors.index.json", "config.json"}, notes

    def write_files(self, path: Path, updates: Sequence[LowRankUpdate], provenance: dict[str, Any]) -> None:
        model, directory, index = self._model, self._directory, self._index
        if not index:
            # save_pretrained modifies the config, and transformers 5.17 would also revert a dequantisation.
            self._model = model = copy.copy(model)
            vars(model).update(config=copy.deepcopy(model.config), _weight_conversions=None)
            model.save_pretrained(path)
            directory, index = path, run_on_first_rank(model, partial(source.index_tensors, path))
        changed: dict[str, Tensor] = {}

        def read_tensor(name: str) -> Tensor:
            with safe_open(directory / index[name].file_name, "pt") as file:
                return changed[name] if name in changed else file.get_tensor(name)

        def keep_modified_weights(weights: dict[str, Tensor]) -> None:
            """Keep what was modified since loading, as by PEFT's merge_and_unload."""
            for name, weight in self._convert_to_stored(
                {k: w.cpu() for k, w in weights.items()}, index
            ).items():
                if not torch.equal((stored := read_tensor(name)).to(weight.dtype), weight):
                    changed[name] = weight.to(stored.dtype).contiguous()

        def write_tensors() -> None:
            generator = torch.Generator().manual_seed(0)
            for update in updates:
                for name, delta in self._convert_to_stored(_compute_deltas(update), index).items():
                    changed[name] = add_delta(read_tensor(name), delta, generator)
            for file_name in {index[name].file_name for name in changed}:
                _rewrite_shard(directory / file_name, path / file_name, changed)
            self._copy_files(path)

        if self._index and not source.is_quantized(directory):
            for weights in _gather_blocks(model):
                run_on_first_rank(model, partial(keep_modified_weights, weights))
        run_on_first_rank(model, write_tensors)

    def load_files(self, path: Path, updates: Sequence[LowRankUpdate]) -> ModelVariant:
        """Load the checkpoint beside the model. Weights that do not fit on the accelerator are offloaded."""
        model, placement = self._model, dict[str, Any]()
        if is_sharded(model):
            placement["distributed_config"] = model.config.distributed_config
        elif structure.get_input_device(model).type != "cpu":
            placement["device_map"] = "auto"
        config = type(model.config).from_pretrained(path)
        with exclude_hub_kernels(config) as keywords:
            if model.config._attn_implementation == "eager":  # only it applies Gemma 2's attention soft cap
                keywords["attn_implementation"] = "eager"
            dtype = structure.get_compute_dtype(model)
            return ModelVariant(
                type(model).from_pretrained(path, config=config, dtype=dtype, **keywords, **placement)
            )

    def _convert_to_stored(self, tensors: dict[str, Tensor], index: source.TensorIndex) -> dict[str, Tensor]:
        """Return `tensors` under the checkpoint's names and layouts, by reverting transformers' loading."""
        from transformers.core_model_loading import revert_weight_conversion

        prefix, stored = f"{self._model.base_model_prefix}.", {}
        for name, tensor in revert_weight_conversion(self._model, tensors).items():
            candidates = (name, name.removeprefix(prefix), prefix + name)
            stored[next((candidate for candidate in candidates if candidate in index), name)] = tensor
        return stored

    def _copy_files(self, path: Path) -> None:
        for relative_path in self._files:
            if not (target := path / relative_path).exists():
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(self._directory / relative_path, target)
        if not any(name.startswith("tokenizer") for name in self._files):
            self._tokenizer.save_pretrained(path)


def add_delta(stored: Tensor, delta: Tensor, generator: torch.Generator) -> Tensor:
    """Return `stored + delta` in the dtype of `stored`. A 16-bit matrix is rounded stochastically.

    A rank-1 update can be below half an ulp of most weights, where rounding to nearest would discard
    it. Stochastic rounding is unbiased, and its noise averages out over the matrix's inputs.
    """
    exact = (stored + delta).contiguous()
    nearest = exact.to(stored.dtype)
    if stored.itemsize > 2 or stored.ndim == 1:
        return nearest
    error = exact.sub_(nearest)
    neighbor = torch.nextafter(nearest, torch.full_like(nearest, torch.inf).copysign(error).to(nearest.dtype))
    thresholds = torch.rand(error.shape, generator=generator).mul_((neighbor - nearest).abs())
    return torch.where(thresholds < error.abs_(), neighbor, nearest)


def _compute_deltas(update: LowRankUpdate) -> dict[str, Tensor]:
    """Return the fp32 changes of the weight and the bias, by parameter name and in the parameter's layout."""
    matrix, deltas = update.matrix, {}
    if update.lora_a.any():
        deltas[matrix.weight_name] = matrix.orient_tensor(update.lora_b @ update.lora_a)
    if update.constant is not None:
        deltas[matrix.bias_name] = (update.constant @ update.lora_b.T).expand(matrix.shape[:-1])
    return deltas


def _gather_blocks(model: Model) -> Iterator[dict[str, Tensor]]:
    """Yield the full parameters, one block at a time: a stored tensor can hold several of one block."""
    blocks = {p: index for index, block in enumerate(structure.get_blocks(model)) for p in block.parameters()}
    for _, parameters in groupby(model.named_parameters(), lambda item: blocks.get(item[1])):
        yield {name: structure.gather_shards(parameter.detach()) for name, parameter in parameters}


def _rewrite_shard(source_path: Path, target_path: Path, changed: Mapping[str, Tensor]) -> None:
    """Write the safetensors file with its `changed` tensors replaced. The two paths may be the same."""
    with safe_open(source_path, "pt") as file:
        metadata = file.metadata()
    temporary_path = target_path.with_suffix(".tmp")
    target_path.parent.mkdir(parents=True, exist_ok=True)
    save_file(
        {name: changed.get(name, t) for name, t in load_file(source_path).items()}, temporary_path, metadata
    )
    temporary_path.replace(target_path)
