"""Tiny random models and a tokenizer, built from configurations."""

import torch

from steer_kernels.models.structure import get_blocks, get_hidden_states

LAYERS, WIDTH, VOCABULARY, CONTEXT = 4, 32, 260, 256

# Large weights: with the default 0.02, attention hardly matters and a wrong mask goes undetected.
_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "num_hidden_layers": LAYERS,
    "initializer_range": 0.1,
    "bos_token_id": 256,
    "eos_token_id": 257,
    "pad_token_id": None,
}
_HEADS = {"num_attention_heads": 4}
_ATTENTION = _HEADS | {"max_position_embeddings": CONTEXT}
_LLAMA = _ATTENTION | {"intermediate_size": 64, "num_key_value_heads": 2, "head_dim": 8}
_FAMILIES = {
    "llama": _LLAMA,
    "qwen3": _LLAMA,
    "qwen3_moe": _LLAMA | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "mistral": _LLAMA,
    "gemma2": _LLAMA,
    "gemma3_text": _LLAMA,
    "gemma3": _LLAMA,
    "phi3": _ATTENTION | {"intermediate_size": 64, "original_max_position_embeddings": CONTEXT},
    "gpt2": _ATTENTION,
    "gpt_neox": _ATTENTION | {"intermediate_size": 64},
    "opt": _ATTENTION | {"ffn_dim": 64, "word_embed_proj_dim": WIDTH, "init_std": 0.1},
    "bloom": _HEADS,
    "falcon": _ATTENTION,
    "lfm2": _LLAMA | {"layer_types": ["full_attention", "conv"] * 2, "block_auto_adjust_ff_dim": False},
    "mamba": {"state_size": 4},
}
FAMILIES = tuple(_FAMILIES)  # gemma3 is multimodal; lfm2 is a hybrid of attention and convolutions

PAIRS = [
    (f"The {thing} is {calm}.", f"The {thing} is {wild}.")
    for thing, calm, wild in [
        ("sea", "calm", "wild"),
        ("lake", "still", "rough"),
        ("wind", "soft", "fierce"),
        ("night", "quiet", "loud"),
        ("river", "slow", "raging"),
        ("sky", "clear", "stormy"),
        ("crowd", "patient", "furious"),
        ("dog", "asleep", "barking"),
    ]
]

CHAT_TEMPLATE = (
    "{{ bos_token }}{% if note %}{{ note }}\n{% endif %}"
    "{% for message in messages %}<turn>{{ message.role }}\n{{ message.content }}</turn>\n{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)


def make_tiny_model(family="llama", dtype=torch.float32, seed=0, **config):
    """Return a new model in eval mode. A family outside FAMILIES gets Llama's sizes."""
    from transformers import AutoConfig, AutoModelForCausalLM

    settings = _COMMON | _FAMILIES.get(family, _LLAMA) | config
    if family == "gemma3":
        vision = {"hidden_size": 16, "intermediate_size": 16, "image_size": 16, "patch_size": 8}
        settings = {
            "text_config": settings,
            "vision_config": vision | _HEADS | {"num_hidden_layers": LAYERS},
            "mm_tokens_per_image": 4,
            "initializer_range": 0.1,
        }
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **settings))
    return model.to(dtype).eval()


def make_tiny_tokenizer(chat=False, bos=True):
    """Return a tokenizer with one token per byte and no pad token. Its chat template takes `note`."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<s>", "</s>", "<turn>", "</turn>"])
    if bos:
        backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 256)])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<s>",
        eos_token="</s>",
        chat_template=CHAT_TEMPLATE if chat else None,
    )


def save_tiny_model(directory, family="llama", chat=False, **options):
    """Save a model and a tokenizer in `directory`, for the command's --model."""
    make_tiny_model(family, **options).save_pretrained(directory)
    make_tiny_tokenizer(chat).save_pretrained(directory)
    return directory


def compute_block_outputs(model, ids):
    """Return [L, T, D] for one text from the unmodified forward pass: a reference for tests."""
    outputs = []
    hooks = [
        block.register_forward_hook(
            lambda module, args, output: outputs.append(get_hidden_states(output)[0].clone())
        )
        for block in get_blocks(model)
    ]
    try:
        with torch.no_grad():
            model(torch.tensor([ids], device=model.device), use_cache=False)
    finally:
        for hook in hooks:
            hook.remove()
    return torch.stack(outputs)
