"""The result of `bake`, and the record of it that is stored with the weights."""

import json
import textwrap
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from steer_kernels import __version__
from steer_kernels.baking.options import BakeFormat
from steer_kernels.baking.plans import BakePlan
from steer_kernels.steering.edits import Edit
from steer_kernels.values.model_info import ModelInfo
from steer_kernels.values.validation import validate_strengths

_MODEL_CARD = """# Steered weights

This is {kind}, written by steer-kernels, which is not needed to load it.
It {effect} the model's hidden states. The record below is also in `steering.json`.

{record}
"""


@dataclass(frozen=True)
class Baked:
    """The output of `bake`, and the measurements from its verification. KL is in nats per token.

    Attributes:
        path: The file or directory that was written.
        format: "peft", "gguf" or "checkpoint".
        edit: "add" or "remove".
        exact: Whether the edit was written without a fitted approximation.
        kl: The KL from the hooked model to the baked model.
        plain_kl: The KL from the hooked model to the unedited model.
        share_left: `kl / plain_kl`.
        steer_kl: The KL from the model under `steer` to the baked model. For an addition it is `kl`. For a
            removal the hooks of `kl` project each matrix's output, while `steer` projects the residual sum.
        steer_share_left: `steer_kl` divided by the KL from the model under `steer` to the unedited model.
        perplexity: The baked model's perplexity on the held-out text.
        plain_perplexity: The unedited model's perplexity on it.
        tokens: The number of held-out tokens.
        matrices: The names of the edited modules.
        notes: The parts of the model that were left unchanged, with the reason.
    """

    path: Path
    format: BakeFormat
    edit: Literal["add", "remove"]
    exact: bool
    kl: float
    plain_kl: float
    share_left: float
    steer_kl: float
    steer_share_left: float
    perplexity: float
    plain_perplexity: float
    tokens: int
    matrices: tuple[str, ...] = field(repr=False)
    notes: tuple[str, ...]

    def __str__(self) -> str:
        steer_distance = (
            f"From steer(ablate=True) it is {self.steer_kl:.2g}, or {self.steer_share_left:.1%}. "
        )
        return (
            f"Matrices edited: {len(self.matrices)}. The KL from the hooked model is {self.kl:.2g}, "
            f"which is {self.share_left:.1%} of the plain model's {self.plain_kl:.2g}. "
            f"{steer_distance if self.edit == 'remove' else ''}"
            f"Perplexity goes from {self.plain_perplexity:.1f} to {self.perplexity:.1f}."
            + "".join(f" {note}" for note in self.notes)
        )


def write_model_card(directory: Path, result: Baked, provenance: dict[str, Any]) -> None:
    """Write steering.json, and append to README.md. A checkpoint keeps its source's card and record."""
    card_path, record_path = directory / "README.md", directory / "steering.json"
    record = provenance | {name: value for name, value in asdict(result).items() if name != "path"}
    card = _MODEL_CARD.format(
        kind="a full checkpoint" if result.format == "checkpoint" else "a LoRA adapter for PEFT",
        effect="adds a steering vector to" if result.edit == "add" else "removes a direction from",
        record=textwrap.indent(
            json.dumps(record, indent=2), "    "
        ),  # as code, so no trait is read as markup
    )
    card_path.write_bytes((card_path.read_bytes() + b"\n\n" if card_path.exists() else b"") + card.encode())
    with suppress(FileNotFoundError, ValueError):  # the source may have no record of an earlier merge
        record["previous"] = json.loads(record_path.read_bytes())
    record_path.write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")


def describe_provenance(
    base: ModelInfo, edits: Sequence[Edit], strength: float, plan: BakePlan
) -> dict[str, Any]:
    """Return a JSON-serialisable description of the base model and the edits."""
    vectors = [
        {
            "trait": vector.trait,
            "method": vector.method,
            "layers": list(edit.get_layers(vector)),
            "strength": strength * validate_strengths(edit.strength)[0],
        }
        for edit in edits
        for vector in edit.vectors
    ]
    return {
        "written_by": f"steer-kernels {__version__}",
        "model": {name: value for name, value in asdict(base).items() if name != "fingerprint"},
        "edit": plan.edit,
        "vectors": vectors,
        "notes": plan.notes,
    }
