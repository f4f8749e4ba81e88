"""`steer-kernels select-heads`."""

import steer_kernels as sk
from steer_kernels.cli import output
from steer_kernels.cli.inputs import CommandInputs
from steer_kernels.cli.options import ActivationsFile, DataOptions, DryRun, ModelOptions
from steer_kernels.probing.options import HeadOptions
from steer_kernels.storage.outputs import validate_vector_output


def select_heads(
    *,
    model: ModelOptions,
    pairs: DataOptions,
    destination: output.ResultOutput,
    options: HeadOptions,
    activations: ActivationsFile = None,
    dry_run: DryRun = False,
) -> None:
    """Probe every attention head, and save a vector on those that detect a trait best."""
    destination.validate_paths(*pairs.paths, activations)
    if destination.path is not None:
        validate_vector_output(destination.path, site="heads")
    inputs = CommandInputs(model, pairs, options, activations)
    options.select_recipe(is_labelled=bool(inputs.labels))
    options.build_split_plan(inputs.data.groups).validate_counts(inputs.count, inputs.labels)
    if dry_run:
        inputs.print_preview(options.layers, destination.as_json)
        return
    inputs.model.validate_backend(options.backend)
    result = sk.select_heads(*inputs.load_arguments(options.layers), **options.to_keywords())

    def print_selection() -> None:
        selected, held_out = result.selected, f"{result.held_out} of {inputs.count} {inputs.unit}"
        title = f"The best {len(selected)} of {len(result.candidates)} heads, on {held_out} held out"
        output.print_table([row | {"selected": None} for row in selected.records()], title)
        if result.p_value is not None:
            output.print_line(
                f"p = {result.p_value:.3g} for the best effect, from {options.permutations} permutations."
            )

    json_fields = {name: getattr(result, name) for name in ("candidates", "p_value", "held_out")}
    destination.write_result(
        result.vector, print_selection, result.plot, {inputs.unit: inputs.count, **json_fields}
    )
