"""The Python program that reproduces the steered answer. Every value is written as a literal, by `repr`."""

from collections.abc import Mapping
from typing import Any

from steer_kernels.playground.session import ChatSettings
from steer_kernels.values.pairs import Text


def format_snippet(
    model_name: str,
    model_keywords: Mapping[str, Any],
    settings: ChatSettings,
    prompt: Text,
    generate_keywords: Mapping[str, Any],
) -> str:
    """Return the program. `model_keywords` are those of the model's `from_pretrained`."""
    tokenizer_keywords = {k: v for k, v in model_keywords.items() if k in ("revision", "trust_remote_code")}
    edits = [
        f"sk.{named.edit_type.__name__}(sk.load({named.path!r})"
        f"{'.for_any_model()' * named.vector.any_model}, strength={strength!r})"
        for named, strength in settings.strengths
    ]
    return f"""\
import steer_kernels as sk
from transformers import AutoModelForCausalLM, AutoTokenizer

name = {model_name!r}
model = AutoModelForCausalLM.from_pretrained(name{_format_keywords(model_keywords)})
tokenizer = AutoTokenizer.from_pretrained(name{_format_keywords(tokenizer_keywords)})
edits = {_format_list(edits)}
prompt = {repr(prompt) if isinstance(prompt, str) else _format_list(list(map(repr, prompt)))}
(answer,) = sk.generate(model, tokenizer, [prompt], edits{_format_keywords(generate_keywords)})
print(answer.text)
"""


def _format_keywords(keywords: Mapping[str, Any]) -> str:
    return "".join(f", {name}={value!r}" for name, value in keywords.items())


def _format_list(items: list[str]) -> str:
    return "[\n" + "".join(f"    {item},\n" for item in items) + "]" if items else "[]"
