"""`steer-kernels generate`."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

import steer_kernels as sk
from steer_kernels.cli import output
from steer_kernels.cli.flags import flag
from steer_kernels.cli.inputs import load_vector
from steer_kernels.cli.options import AnyModel, Json, LayersFlag, ModelOptions, PromptOptions
from steer_kernels.errors import InputError
from steer_kernels.generation.options import GenerateOptions
from steer_kernels.options import Options, option
from steer_kernels.report.tables import escape_control_characters


class SteeringOptions(Options, panel="Steering"):
    paths: Sequence[Path] | None = option(None, "A vector to steer with.", flag="--vector")
    strengths: Sequence[float] = option((1.0,), "Answer at each of these strengths.", flag="--strength")
    weights: Sequence[float] | None = option(None, "A factor for each vector, in order.", flag="--weight")
    when: Path | None = option(None, "Steer only the prompts that this vector flags.")
    cap: float | None = option(None, "Limit the trait to this score, such as 0.5.", metavar="LEVEL")
    preserve_norm: bool = option(False, "Rescale each token to its former norm after the addition.")

    def load_edits(
        self, layers: str, any_model: bool, options: GenerateOptions
    ) -> "Sequence[sk.SteeringVector | sk.Edit]":
        """Load the vectors, apply the weights, and wrap them in edits if --cap or --preserve-norm is set."""
        if self.preserve_norm and (options.ablate or self.cap is not None):
            raise InputError("--preserve-norm applies to an addition; omit --ablate and --cap")
        paths = self.paths or ()
        if not paths and (self.to_keywords() or layers != "all"):
            raise InputError("options for steering need a vector: give one with --vector")
        if self.weights and len(self.weights) != len(paths):
            raise InputError(f"give one --weight for each --vector, not {len(self.weights)} for {len(paths)}")
        vectors = [load_vector(path, layers, any_model) for path in paths]
        if self.weights:
            vectors = [weight * vector for weight, vector in zip(self.weights, vectors, strict=True)]
        if self.preserve_norm:
            return [sk.Add(vectors, absolute=options.absolute, preserve_norm=True)]
        return [vector if self.cap is None else sk.Cap(vector, self.cap) for vector in vectors]


def generate(
    *,
    model: ModelOptions,
    prompts: PromptOptions,
    column: Annotated[str | None, flag("--prompt-column", "The column of --prompts.", metavar="NAME")] = None,
    sheet: Annotated[str | None, flag("--sheet", "The sheet of an xlsx file.", metavar="NAME")] = None,
    steering: SteeringOptions,
    layers: LayersFlag = "all",
    watch: Annotated[
        list[Path] | None,
        flag("--watch", "Score each new token with this vector. Repeatable.", metavar="FILE"),
    ] = None,
    any_model: AnyModel = False,
    options: GenerateOptions,
    as_json: Json = False,
) -> None:
    """Answer prompts, with or without steering. A single answer is streamed."""
    model.require_name()
    texts, edits = prompts.load(column, sheet), steering.load_edits(layers, any_model, options)
    if not edits and options.to_keywords().keys() & {"absolute", "ablate", "positions"}:
        raise InputError("options for steering need a vector: give one with --vector")
    if steering.preserve_norm:
        options = replace(options, absolute=False)  # the edit holds it
    gate = load_vector(steering.when, "all", any_model) if steering.when else None
    watched = {str(path): load_vector(path, "all", any_model) for path in watch or ()}
    is_streamed = not as_json and not watch and len(texts) * len(steering.strengths) == 1
    answers = sk.generate(
        *model.load(),
        texts,
        edits,
        steering.strengths,
        when=gate,
        watch=watched if len(watched) > 1 else next(iter(watched.values()), None),
        stream=partial(output.print_line, end="") if is_streamed else None,
        **options.to_keywords(),
    )
    if as_json:
        output.print_json({"generations": answers})
    elif is_streamed:
        output.print_line()
    else:
        _print_answers(answers, len(steering.strengths), is_steered=bool(edits))


def _print_answers(answers: "Sequence[sk.Generation]", strength_count: int, is_steered: bool) -> None:
    from steer_kernels.detection.highlighting import print_scored_tokens

    for index, answer in enumerate(answers):
        if index % strength_count == 0:
            prompt = answer.prompt if isinstance(answer.prompt, str) else answer.prompt[-1]["content"]
            output.print_line(("\n" if index else "") + f"> {escape_control_characters(prompt)}")
        if is_steered:
            output.print_line(f"[strength {answer.strength:g}]")
        if answer.tokens is None or answer.token_scores is None:
            output.print_line(answer.text)
            continue
        by_name = answer.token_scores if isinstance(answer.token_scores, dict) else {"": answer.token_scores}
        for name, scores in by_name.items():
            title = f"highest score {max(scores, default=math.nan):.2f}"
            print_scored_tokens(f"{name}: {title}" if name else title, answer.tokens, scores)
