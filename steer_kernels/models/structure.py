"""The parts of a Hugging Face causal language model, found by structure and not by name."""

import inspect
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from steer_kernels.errors import InputError
from steer_kernels.models.types import Model

ALORA_REASON = (
    "it has an activated LoRA adapter (alora_invocation_tokens), which applies only after those tokens and "
    "would be misapplied in padded, prefix-shared or cached batches; use its base model"
)


def get_text_config(model: Model) -> Any:
    """Return the configuration of the text model, also in a multimodal one. Accepts a configuration too."""
    config: Any = getattr(model, "config", model)
    return config.get_text_config()


def validate_causal_model(config: Any) -> None:
    """Raise for encoders and encoder-decoders, whose last token does not represent the text."""
    from transformers.models.auto import modeling_auto as auto

    name, has_encoder = config.model_type, getattr(config, "is_encoder_decoder", False)
    is_decoder = name in auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and getattr(config, "is_decoder", False)
    if has_encoder or (name in auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES and not is_decoder):
        kind = "an encoder-decoder" if has_encoder else "an encoder"
        raise InputError(f"{name} is {kind}; steering needs a decoder-only causal language model")


def get_decoder(model: Model) -> nn.Module:
    """Return the module that holds the blocks and the final norm."""
    return _find_blocks(model)[0]


def get_cache_keyword(model: Model) -> str:
    """Return the name of the decoder's parameter for a cache. Some recurrent families have their own."""
    parameters = inspect.signature(get_decoder(model).forward).parameters
    return next((name for name in ("cache", "cache_params") if name in parameters), "past_key_values")


def get_blocks(model: Model) -> nn.ModuleList:
    """Return the decoder blocks, in order. Layer k is the output of block k."""
    return _find_blocks(model)[1]


def _find_blocks(model: Model) -> tuple[nn.Module, nn.ModuleList]:
    if not isinstance(model, nn.Module) or not hasattr(model, "get_decoder"):
        raise InputError(f"expected a loaded Hugging Face causal language model, not {type(model).__name__}")
    validate_causal_model(model.config)
    config = get_text_config(model)
    if getattr(config, "hc_mult", 1) > 1:
        raise InputError(
            f"{config.model_type} keeps several residual streams, so a layer has no single output"
        )
    counts = [getattr(config, name, None) for name in ("num_hidden_layers", "decoder_layers", "num_layers")]
    # The decoder comes first: a search of the whole model would also find vision towers.
    for root in (model.get_decoder(), model):
        for parent in root.modules():
            lists = [m for m in parent.children() if isinstance(m, nn.ModuleList) and len(m) in counts]
            if lists:
                return parent, lists[0] if len(lists) == 1 else max(lists, key=_count_parameters)
    raise InputError(f"cannot find the decoder blocks of {type(model).__name__}")


def _count_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def get_final_norm(model: Model) -> nn.Module | None:
    """Return the norm between the last block and the output head, if there is one."""
    norms = [
        module
        for name, module in get_decoder(model).named_children()
        if "norm" in type(module).__name__.lower() and not any(word in name for word in ("emb", "per_layer"))
    ]
    if not norms:  # LFM2 calls its final norm `embedding_norm`
        return getattr(get_decoder(model), "embedding_norm", None)
    return norms[-1]


def get_output_head(model: Model) -> nn.Module:
    """Return the module that maps hidden states to logits."""
    get_blocks(model)  # raises unless it is a causal language model
    head = model.get_output_embeddings()
    if head is None:
        raise InputError(f"{type(model).__name__} has no output head; load it with AutoModelForCausalLM")
    return head


def get_hidden_size(model: Model) -> int:
    """Return the width of a block's output. In Qwen4 that is several concatenated streams."""
    config = get_text_config(model)
    return config.hidden_size * getattr(config, "hc_count", 1)


def get_context_length(model: Model) -> int | None:
    """Return the maximum number of tokens, or None if there is no limit. Accepts a configuration too."""
    config = get_text_config(model)
    limit = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
    return limit if limit and limit > 0 else None


def has_causal_attention(model: Model) -> bool:
    """Return whether no token attends to a later one, in which case right padding needs no mask."""
    config = get_text_config(model)
    flags = {part.is_causal for part in get_blocks(model).modules() if hasattr(part, "is_causal")}
    is_bidirectional = getattr(config, "use_bidirectional_attention", False)
    return flags == {True} and getattr(config, "is_causal", True) and not is_bidirectional


def get_rope_switch_length(model: Model) -> int | None:
    """Return the length past which, under longrope, one row changes the frequencies of its whole batch."""
    config, name = get_text_config(model), "original_max_position_embeddings"
    rope = getattr(config, "rope_parameters", None) or {}
    for part in (rope, *rope.values()):  # some models have one set of parameters per kind of layer
        if isinstance(part, dict) and part.get("rope_type") == "longrope":
            return part.get(name) or getattr(config, name, None)
    return None


def get_vocabulary_size(model: Model) -> int:
    """Return the number of rows in the input embedding."""
    return getattr(model.get_input_embeddings(), "num_embeddings", None) or get_text_config(model).vocab_size


def get_input_device(model: Model) -> torch.device:
    """Return the device for token ids. Offloaded weights are on `meta`, so accelerate's comes first."""
    embedding = model.get_input_embeddings()
    device = getattr(getattr(embedding, "_hf_hook", None), "execution_device", None)
    return next(embedding.parameters()).device if device is None else torch.device(device)


def get_compute_dtype(model: Model) -> torch.dtype:
    """Return the dtype of the residual stream. Embeddings keep it when other weights are quantised."""
    return next(p.dtype for p in model.get_input_embeddings().parameters() if p.is_floating_point())


def get_hidden_states(output: Any) -> Tensor:
    """Return the residual stream [B, T, D] in a block's output, as a view."""
    hidden = output if isinstance(output, Tensor) else output[0]
    return hidden[0] if hidden.ndim == 4 else hidden  # Gemma 3n stacks streams; the first is the active one


def replace_hidden_states(output: Any, hidden: Tensor) -> Any:
    """Return a block's output with its residual stream replaced."""
    if not isinstance(output, Tensor):
        return type(output)([replace_hidden_states(output[0], hidden), *output[1:]])
    return torch.cat([hidden[None], output[1:]]) if output.ndim == 4 else hidden


def materialize_weights(module: nn.Module) -> AbstractContextManager[None]:
    """Load the module's own weights for the duration of a `with` block, if accelerate has offloaded them."""
    from accelerate.utils import align_module_device

    return align_module_device(module)


def gather_shards(tensor: Tensor) -> Tensor:
    """Return the whole tensor. Under tensor parallelism this is a collective, which every rank must call."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def read_weight(module: nn.Module, name: str = "weight") -> Tensor:
    """Return a detached parameter of `module`, loaded if it is offloaded and gathered if it is sharded."""
    with materialize_weights(module):
        return gather_shards(getattr(module, name).detach())


@contextmanager
def evaluation_mode(module: nn.Module) -> Iterator[None]:
    """Disable dropout and gradients. On exit, each submodule returns to its own previous mode."""
    training = [submodule for submodule in module.modules() if submodule.training]
    try:
        for submodule in training:
            submodule.training = False
        with torch.no_grad():
            yield
    finally:
        for submodule in training:
            submodule.training = True
