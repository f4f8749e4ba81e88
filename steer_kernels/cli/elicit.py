"""`steer-kernels elicit`."""

import json
from pathlib import Path
from typing import Annotated

import steer_kernels as sk
from steer_kernels.cli import output
from steer_kernels.cli.assess import format_prompt
from steer_kernels.cli.flags import flag
from steer_kernels.cli.options import Json, ModelOptions
from steer_kernels.elicitation.options import ElicitOptions
from steer_kernels.report.tables import escape_control_characters
from steer_kernels.storage.atomic import OutputKind, atomic_write, validate_output

_PAIRS_FILE = OutputKind("pairs", (".json",))  # never replaced, since users edit pairs


def elicit(
    *,
    model: ModelOptions,
    options: ElicitOptions,
    path: Annotated[Path | None, flag("--output", "A new .json file of pairs.", metavar="FILE")] = None,
    as_json: Json = False,
) -> None:
    """Generate pairs from an instruction and the model's own answers."""
    if path is not None:
        validate_output(path, _PAIRS_FILE)
    pairs = sk.elicit(*model.load(), **options.to_keywords())
    rows = [{"prompt": pair.prompt, "positive": pair.positive, "negative": pair.negative} for pair in pairs]
    document = {"trait_name": pairs.trait, "pairs": rows}
    if path is not None and output.is_writer():
        with atomic_write(path, _PAIRS_FILE) as staged:
            staged.write_text(json.dumps(document, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
    output.print_note(f"Wrote {path}" if path else "The pairs are not saved: --output FILE keeps them.")
    if as_json:
        output.print_json(document)
        return
    for pair in pairs:
        positive, negative = (escape_control_characters(str(s)) for s in (pair.positive, pair.negative))
        output.print_line(f"{format_prompt(pair.prompt or '')}\n+ {positive}\n- {negative}\n")
