"""Tiny models that expose errors in `bake`, and a loader for its output that does not use steer_kernels."""

import copy

import torch

from steer_kernels.models import structure
from tests.support.files import make_random_vector
from tests.support.models import WIDTH, make_tiny_model, make_tiny_tokenizer

TOKENIZER = make_tiny_tokenizer(chat=True)
IDS = torch.tensor([TOKENIZER("Nobody fitted anything to this line, 42 times over.")["input_ids"]])

_EXPERTS = {"num_experts": 4, "num_local_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_SETTINGS = {
    "mixtral": _EXPERTS,
    "gpt_oss": _EXPERTS,
    "phimoe": _EXPERTS,
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2},
    "qwen2_moe": _EXPERTS | {"shared_expert_intermediate_size": 32},
    "qwen3_moe": {"norm_topk_prob": True},
    "ministral3": {
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e4,
            "llama_4_scaling_beta": 0.0,
            "original_max_position_embeddings": 64,
        }
    },
    "granite": {"residual_multiplier": 0.3, "embedding_multiplier": 2.0},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "lfm2": {"layer_types": ["full_attention", "conv"]},
}


_VISION = {"hidden_size": 16, "intermediate_size": 16, "patch_size": 8}
_QWEN_VISION = _VISION | {"depth": 1, "num_heads": 2, "out_hidden_size": WIDTH}
_QWEN_TEXT = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 4,
    "linear_value_head_dim": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_MULTIMODAL = {  # the text model's type and settings, and the vision tower's settings
    "mistral3": ("mistral", {}, _VISION | {"num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 8}),
    "qwen3_5": ("qwen3_5_text", _QWEN_TEXT, _QWEN_VISION),
    "qwen3_5_moe": ("qwen3_5_moe_text", _QWEN_TEXT | _SETTINGS["qwen2_moe"], _QWEN_VISION),
}


def _make_multimodal_model(family, config):
    from transformers import AutoConfig, AutoModelForImageTextToText

    text_type, text_settings, vision_settings = _MULTIMODAL[family]
    text_config = make_tiny_model(text_type, **text_settings | config).config.to_dict()
    config = AutoConfig.for_model(
        family, text_config=text_config, vision_config=dict(vision_settings), tie_word_embeddings=False
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return AutoModelForImageTextToText.from_config(config).eval()


def make_perturbed_model(family="llama", dtype=torch.float32, **config):
    """Return a two-block model with random gains and biases, since ones and zeros would hide errors.

    Its embeddings share an offset, as a trained model's hidden states do, so a constant is predictable.
    """
    sizes = {"num_hidden_layers": 2} | ({} if family == "bloom" else {"max_position_embeddings": 64})
    if family in _MULTIMODAL:
        model = _make_multimodal_model(family, sizes | config)
    else:
        model = make_tiny_model(family, **sizes | _SETTINGS.get(family, {}) | config)
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.ndim == 1 or name.endswith("bias"):
                weight += 0.2 * torch.randn(weight.shape, generator=generator)
        model.get_input_embeddings().weight += 0.3 * torch.randn(
            structure.get_hidden_size(model), generator=generator
        )
    return model.to(dtype)


def make_small_vector(layers=(0, 1), seed=0, width=WIDTH):
    return 0.05 * make_random_vector(layers, width, seed)


def reload_model(model, directory):
    from peft import PeftModel

    if (directory / "adapter_config.json").exists():
        return PeftModel.from_pretrained(copy.deepcopy(model), directory)
    return type(model).from_pretrained(directory)


@torch.no_grad()
def compute_logits(model, ids=IDS):
    return model(input_ids=ids).logits[0].float()


def compute_kl(reference, other):
    """Return the mean KL per token between two tensors of logits."""
    p, q = reference.double().log_softmax(-1), other.double().log_softmax(-1)
    return (p.exp() * (p - q)).sum(-1).mean().item()
