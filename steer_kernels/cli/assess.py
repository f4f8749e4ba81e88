"""`steer-kernels assess`."""

from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Annotated

import steer_kernels as sk
from steer_kernels.cli import output
from steer_kernels.cli.flags import flag
from steer_kernels.cli.inputs import load_vector
from steer_kernels.cli.options import AnyModel, Json, ModelOptions, PairOptions, Plot
from steer_kernels.errors import InputError
from steer_kernels.evaluation.answer_metrics import TRAIT_THRESHOLD, Answer
from steer_kernels.evaluation.options import AssessOptions
from steer_kernels.report.tables import escape_control_characters
from steer_kernels.values.pairs import Text
from steer_kernels.values.validation import validate_integer


def assess(
    *,
    model: ModelOptions,
    pairs: PairOptions,
    path: Annotated[Path, flag("--vector", "The vector to assess.", metavar="FILE")],
    any_model: AnyModel = False,
    options: AssessOptions,
    shown_count: Annotated[
        int | None, flag("--show", "Print the answers to N prompts. Default: 2.", "Judging", "N")
    ] = None,
    plot: Plot = None,
    as_json: Json = False,
) -> None:
    """Show what a vector does at each strength: to answers, held-out pairs and neutral text."""
    if as_json and shown_count is not None:
        raise InputError("--show has no effect with --json, which prints every answer")
    shown_count = validate_integer("--show", 2 if shown_count is None else shown_count, least=0)
    output.validate_plot_path(plot)
    model.require_name()
    data, vector = pairs.load(), load_vector(path, "all", any_model)
    report = sk.assess(*model.load(), data, vector, **options.to_keywords())
    if as_json:
        output.print_json({"trait": report.trait, "effects": report.effects, "answers": report.answers})
    else:
        output.print_table(report.effects, "Fractions of the answers, then held-out pairs, then neutral text")
        if report.effects[0].probability is None:
            output.print_note(
                "The vector was trained on all these pairs, so none is scored; other --pairs would be."
            )
        print_answers(report.answers[: shown_count * len(report.effects)])
    if plot is not None:
        output.save_plot(report.plot(), plot)


def format_prompt(prompt: Text) -> str:
    """Quote a prompt, or the last message of a conversation, on one line."""
    return f"> {escape_control_characters(prompt if isinstance(prompt, str) else prompt[-1]['content'])}"


def print_answers(answers: Sequence[Answer]) -> None:
    for prompt, group in groupby(answers, key=lambda answer: answer.prompt):
        output.print_line(f"\n{format_prompt(prompt)}")
        for answer in group:
            verdicts = {
                "shows the trait": answer.trait >= TRAIT_THRESHOLD,
                "repetitive": answer.loops,
                "off topic": not answer.on_topic,
            }
            labels = "".join(f", {label}" for label, holds in verdicts.items() if holds)
            output.print_line(f"[strength {answer.strength:g}{labels}]\n{answer.text}")
