"""`steer-kernels train`, `optimize`, `evaluate` and `set-threshold`."""

from pathlib import Path
from typing import Annotated, Any

import steer_kernels as sk
from steer_kernels.cli import output
from steer_kernels.cli.flags import flag
from steer_kernels.cli.inputs import CommandInputs, load_vector
from steer_kernels.cli.options import (
    ActivationsFile,
    AnyModel,
    DataOptions,
    DryRun,
    Json,
    LayersFlag,
    ModelOptions,
    Plot,
    VectorOutput,
)
from steer_kernels.detection.options import PoolingOptions, ThresholdOptions
from steer_kernels.errors import InputError
from steer_kernels.probing.options import OptimizeOptions, SiteTrainOptions
from steer_kernels.probing.plot import plot_candidates, plot_scores
from steer_kernels.report.tables import format_cell
from steer_kernels.storage.outputs import validate_vector_output


def train(
    *,
    model: ModelOptions,
    pairs: DataOptions,
    output_path: VectorOutput = None,
    options: SiteTrainOptions,
    activations: ActivationsFile = None,
    dry_run: DryRun = False,
    as_json: Json = False,
) -> None:
    """Fit a direction at each layer, and save them as one vector."""
    if output_path is not None:
        validate_vector_output(output_path, inputs=[*pairs.paths, activations])
    inputs = CommandInputs(model, pairs, options, activations)
    options.select_recipe(is_labelled=bool(inputs.labels))
    if dry_run:
        inputs.print_preview(options.layers, as_json)
        return
    if output_path is None:
        raise InputError("--output is required: pass a file for the vector, such as vector.safetensors")
    vector = sk.train(*_validate_and_load(inputs, options, output_path), **options.to_keywords())
    output.save_result(vector, output_path)
    if as_json:
        output.print_json(
            output.summarize_vector(vector) | {inputs.unit: inputs.count, "output": output_path}
        )
    else:
        output.print_table(
            output.build_layer_rows(vector), f"{options.method} on all {inputs.count} {inputs.unit}"
        )
        if sample_size := vector.options.get("accuracy_sample"):
            output.print_line(
                f"The accuracy is that of {sample_size} evenly spaced texts; evaluate scores them all."
            )


def optimize(
    *,
    model: ModelOptions,
    pairs: DataOptions,
    destination: output.ResultOutput,
    options: OptimizeOptions,
    activations: ActivationsFile = None,
    dry_run: DryRun = False,
) -> None:
    """Find the layer and method that detect a trait best on held-out pairs or texts."""
    destination.validate_paths(*pairs.paths, activations)
    inputs = CommandInputs(model, pairs, options, activations)
    options.select_recipes(is_labelled=bool(inputs.labels))
    options.build_split_plan(inputs.data.groups).validate_counts(inputs.count, inputs.labels)
    if dry_run:
        inputs.print_preview(options.layers, destination.as_json)
        return
    result = sk.optimize(*_validate_and_load(inputs, options, destination.path), **options.to_keywords())
    json_fields = {
        name: getattr(result, name) for name in ("candidates", "best", "ties", "p_value", "held_out")
    }
    destination.write_result(
        result.vector,
        lambda: _print_selection(result, f"{inputs.count} {inputs.unit}", options),
        lambda: plot_candidates(result.candidates, result.held_out, result.vector.trait),
        {inputs.unit: inputs.count, **json_fields},
    )


def _validate_and_load(
    inputs: CommandInputs, options: SiteTrainOptions | OptimizeOptions, output_path: Path | None
) -> tuple[Any, ...]:
    """Run the validations that need torch or the model's configuration, and then load the weights."""
    if output_path is not None:
        validate_vector_output(output_path, site=options.site or getattr(inputs.data, "site", None))
    inputs.model.validate_backend(options.backend)
    if inputs.model.name:
        inputs.model.validate_vector_output(output_path, options.layers)
    return inputs.load_arguments(options.layers)


def _print_selection(result: "sk.OptimizeResult", total: str, options: OptimizeOptions) -> None:
    best, vector = result.best, result.vector
    split = f"in {options.folds} folds" if options.folds else "in one split"
    output.print_table(result.candidates, f"Scores on {result.held_out} of {total}, held out {split}")
    output.print_line(f"\nSelected by {options.rank}: layer {best.layer}, {best.method}.")
    output.print_line(
        f"Other candidates tied with it at accuracy {format_cell(best.accuracy)}: {result.ties}."
    )
    accuracy, margin = format_cell(vector.accuracies[best.layer]), format_cell(vector.margins[best.layer])
    output.print_line(f"Refitted on all {total}: accuracy {accuracy}, margin {margin}.")
    if result.p_value is not None:
        output.print_line(
            f"p = {result.p_value:.3g} for the best effect, from {options.permutations} permutations."
        )


def evaluate(
    *,
    model: ModelOptions,
    pairs: DataOptions,
    vector_path: Annotated[Path, flag("--vector", "The vector to score.", metavar="FILE")],
    layers: LayersFlag = "all",
    any_model: AnyModel = False,
    activations: ActivationsFile = None,
    options: PoolingOptions,
    plot: Plot = None,
    dry_run: DryRun = False,
    as_json: Json = False,
) -> None:
    """Score a vector on pairs or labelled texts, layer by layer."""
    output.validate_plot_path(plot)
    inputs = CommandInputs(model, pairs, options, activations)
    vector = load_vector(vector_path, layers, any_model)
    if dry_run:
        inputs.print_preview(_format_layers(vector), as_json, vector.detection_encoding)
        return
    scores = sk.evaluate(
        *inputs.load_arguments(_format_layers(vector)), vector=vector, **options.to_keywords()
    )
    is_paired = not inputs.labels
    if as_json:
        output.print_json({inputs.unit: inputs.count, "layers": scores})
    else:
        rows = scores if is_paired else [row | {"accuracy": None} for row in scores.records()]
        output.print_table(rows, f"Scores on {inputs.count} {inputs.unit}")
        if all(row.threshold_accuracy is None for row in scores):
            output.print_note("This vector has no threshold for these options: set-threshold gives it one.")
    if plot is not None:
        output.save_plot(plot_scores(scores, vector.trait, inputs.trait, is_paired), plot)


def set_threshold(
    *,
    model: ModelOptions,
    pairs: DataOptions,
    vector_path: Annotated[Path, flag("--vector", "The vector to give a threshold.", metavar="FILE")],
    output_path: Annotated[Path, flag("--output", "A .safetensors or .gguf file.", metavar="FILE")],
    any_model: AnyModel = False,
    activations: ActivationsFile = None,
    options: ThresholdOptions,
    as_json: Json = False,
) -> None:
    """Set a vector's threshold from labelled texts or pairs, or for a false-positive rate from --negative."""
    if output_path.suffix.lower() == ".json":
        raise InputError(f"Ster's JSON cannot store a threshold; use --output {output_path.stem}.safetensors")
    if pairs.trait is not None:
        raise InputError("--trait does not apply to set-threshold, which keeps the vector's own")
    inputs = CommandInputs(model, pairs, options, activations, allow_unlabelled=True)
    options.compute_rank(inputs.labels or [True, False] * inputs.count)  # raises before the weights load
    vector = load_vector(vector_path, "all", any_model)
    validate_vector_output(
        output_path,
        inputs=[*pairs.paths, activations],
        layers=vector.layers,
        model_type=vector.model.model_type,
        site=vector.site,
    )
    vector = sk.set_threshold(
        *inputs.load_arguments(_format_layers(vector)), vector=vector, **options.to_keywords()
    )
    output.save_result(vector, output_path)
    rows = _build_threshold_rows(vector)
    if as_json:
        settings = {"false_positive_rate": vector.false_positive_rate, "window": vector.threshold_window}
        output.print_json({inputs.unit: inputs.count, **settings, "layers": rows, "output": output_path})
    else:
        output.print_table(rows, f"Levels of {inputs.count} {inputs.unit}")


def _build_threshold_rows(vector: "sk.SteeringVector") -> list[dict[str, Any]]:
    """Return a row per layer. "threshold" is a projection, and "threshold_score" is on detect's scale."""
    from steer_kernels.detection.pooling import Pooling
    from steer_kernels.detection.scorer import get_levels

    pooling, rows = Pooling.from_options(vector, PoolingOptions()), []
    for layer in vector.layers:
        if (score := pooling.get_threshold(vector, layer)) is not None:
            levels = get_levels(vector, layer, pooling.uses_token_levels)
            rows.append(
                {"layer": layer, **(levels._asdict() if layer in vector.levels else {})}
                | {"threshold": levels.at(score), "threshold_score": score}
                | {"accuracy": None if vector.thresholds else vector.accuracies[layer]}
            )
    return rows


def _format_layers(vector: "sk.SteeringVector") -> str:
    """Return the layers of `vector` in the syntax of --layers. A vector without any is rejected later."""
    return ",".join(map(str, vector.layers)) if vector.space == "residual" else "all"
