"""The model card of an uploaded vector. Every string from a user is in a code span, so it stays text."""

import re

from steer_kernels.report.tables import escape_control_characters, format_cell
from steer_kernels.values.layers import format_layers
from steer_kernels.values.vector import SteeringVector

_LIBRARY_NAME = "steer-kernels"
_START, _END = f"<!-- {_LIBRARY_NAME}: start of generated section -->", f"<!-- {_LIBRARY_NAME}: end -->"
_SECTION = re.compile(f"^{_START}$.*?^{_END}$", re.MULTILINE | re.DOTALL)


def build_model_card(vector: SteeringVector, path: str, previous_card: str) -> str:
    """Return `previous_card` with the generated section replaced or appended. The rest is preserved."""
    from huggingface_hub import ModelCard

    card = ModelCard(previous_card or f"---\nlibrary_name: {_LIBRARY_NAME}\ntags: [steering-vector]\n---\n")
    if card.data.get("library_name") == _LIBRARY_NAME:
        card.data["base_model"] = vector.model.id
        card.data["base_model_relation"] = (
            "adapter" if vector.model.id else None
        )  # the Hub infers a fine-tune
    section = f"{_START}\n\n{_describe_vector(vector, path)}\n\n{_END}"
    text, count = _SECTION.subn(lambda _: section, card.text, count=1)
    card.text = text if count else f"{text}\n{section}\n"
    return str(card)


def _describe_vector(vector: SteeringVector, path: str) -> str:
    is_residual = vector.space == "residual"
    facts = {
        "Trait": vector.trait,
        "Model": vector.model.id,
        "Model revision": vector.model.revision,
        "Architecture": vector.model.model_type,
        "Method": vector.method,
        "Layers, counted from 0": format_layers(vector.layers) if is_residual else None,
        "Site" if is_residual else "Space": vector.site if is_residual else vector.space,
        "Width": vector.width,
        "False-positive rate of the threshold": vector.false_positive_rate,
    }
    rows = (
        f"| {layer} | {format_cell(length)} | {format_cell(vector.accuracies.get(layer))} |"
        for layer, length in vector.lengths.items()
    )
    edit = "sk.Ablate(vector)" if vector.removal_only else "vector"
    if vector.space == "unembedding":
        edit = "sk.CausalGeometry.from_model(model, tokenizer).to_steering(vector)"
    return "\n".join(
        [
            "# Steering vector\n",
            *(f"- {name}: {_format_code(value)}" for name, value in facts.items() if value is not None),
            "\n```python\nimport steer_kernels as sk\n",
            f"vector = sk.load({path!a})",
            f'print(sk.generate(model, tokenizer, "Tell me about your day.", {edit})[0].text)\n```\n',
            "| Layer | Norm added at strength 1 | Training accuracy |\n|---|---|---|",
            *rows,
        ]
    )


def _format_code(value: object) -> str:
    """Return a Markdown code span of one line, whose delimiter does not occur in it."""
    text = escape_control_characters(value)
    delimiter = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{delimiter} {text} {delimiter}" if "`" in text or not text else f"`{text}`"
