"""Models for the capture benchmarks: pretrained on a CPU; on a GPU, random weights that need no network.

`time_calls.py` also imports this with an earlier release of the package.
"""

import torch

from bench import capture_pairs
from steer_kernels.models.loading import load_model, load_tokenizer

_HUB = {"smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct", "gpt2": "openai-community/gpt2"}
_LLAMA = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)
_CONFIGS = {
    "smollm2": ("llama", dict(zip(_LLAMA, (576, 1536, 30, 9, 3), strict=True), vocab_size=49152)),
    "gpt2": ("gpt2", {}),
    "llama-8b": ("llama", dict(zip(_LLAMA, (4096, 14336, 32, 32, 8), strict=True), vocab_size=128256)),
}
_TEMPLATE = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"


def load_benchmark_model(name):
    if torch.cuda.is_available():
        return _build_random_model(name)
    return load_model(_HUB[name], device="cpu"), _configure_for_peers(load_tokenizer(_HUB[name]))


def _build_random_model(name):
    from transformers import AutoConfig, AutoModelForCausalLM

    family, sizes = _CONFIGS[name]
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **sizes), dtype=torch.bfloat16)
    return model.eval(), _configure_for_peers(_train_word_tokenizer())


def _train_word_tokenizer():
    """A token for each common word and a few for a rare one, as real tokenizers give."""
    from tokenizers import ByteLevelBPETokenizer
    from transformers import PreTrainedTokenizerFast

    pairs = [
        *capture_pairs.build_city_pairs(256),
        *capture_pairs.build_question_pairs(64),
        *capture_pairs.build_unrelated_pairs(64),
    ]
    texts = [text for pair in pairs for text in (pair.positive, pair.negative)]
    for pair in capture_pairs.build_persona_pairs(256):
        texts += [f"{turn['role']}: {turn['content']}" for turn in (*pair.positive, *pair.negative)]
    trained = ByteLevelBPETokenizer()
    trained.train_from_iterator(texts, min_frequency=5, special_tokens=["</s>"], show_progress=False)
    return PreTrainedTokenizerFast(tokenizer_object=trained._tokenizer, eos_token="</s>")


def _configure_for_peers(tokenizer):
    """The peers need a pad token. GPT-2 has no chat template, so it gets a short one."""
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer.chat_template = tokenizer.chat_template or _TEMPLATE
    return tokenizer
