"""`steer-kernels calibrate`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import steer_kernels as sk
from steer_kernels.calibration.options import CalibrationOptions
from steer_kernels.calibration.plot import plot_settings
from steer_kernels.calibration.results import Calibration
from steer_kernels.cli import output
from steer_kernels.cli.flags import flag
from steer_kernels.cli.inputs import load_vector, print_text_preview
from steer_kernels.cli.options import AnyModel, DryRun, ModelOptions, PairOptions
from steer_kernels.errors import InputError
from steer_kernels.report.tables import format_cell
from steer_kernels.storage.outputs import validate_vector_output


def calibrate(
    *,
    model: ModelOptions,
    pairs: PairOptions,
    path: Annotated[
        Path | None, flag("--vector", "The directions to try. Default: train them first.", metavar="FILE")
    ] = None,
    any_model: AnyModel = False,
    options: CalibrationOptions,
    destination: output.ResultOutput,
    dry_run: DryRun = False,
) -> None:
    """Find the layers and strength that steer best within a KL budget, with no gradients."""
    options.get_training_keywords(has_vector=path is not None)
    if any_model and path is None:
        raise InputError("--any-model has no effect without --vector")
    destination.validate_paths(pairs.path, path)
    model.require_name()
    data, layers = pairs.load(), str(options.layers or "all")
    options.split_pairs(data, has_vector=path is not None)
    vector = None if path is None else load_vector(path, "all", any_model)
    if vector and pairs.trait:
        vector = replace(vector, trait=pairs.trait)
    if dry_run:
        encoding = options.resolve_encoding(vector.encoding if vector else None)
        print_text_preview(model, data, layers, encoding, destination.as_json)
        return
    if destination.path is not None:
        validate_vector_output(
            destination.path,
            model_type=model.load_config().get_text_config().model_type,
            space=vector.space if vector else "residual",
        )
    result = sk.calibrate(*model.load(layers), data, vector, **options.to_keywords())
    destination.write_result(
        result.vector,
        lambda: _print_result(result),
        lambda: plot_settings(result.candidates, result.kl_budget, result.vector.trait),
        {name: getattr(result, name) for name in ("objective", "kl_budget", "candidates", "best", "steers")},
    )


def _print_result(result: Calibration) -> None:
    title = (
        f"The {result.objective} score on held-out pairs, KL on neutral text, and fractions of the answers"
    )
    output.print_table(result.candidates, title)
    score, kl = format_cell(result.best.score), format_cell(result.best.kl)
    output.print_line(f"\nSelected: {result.best}, which is now the vector's strength 1.")
    output.print_line(f"Score {score}, at KL {kl} of a budget of {result.kl_budget:g}.")
    if not result.steers:
        output.print_line("That setting does not steer the model. Try `steer-kernels tune`.")
