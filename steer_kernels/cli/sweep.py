"""`steer-kernels sweep`."""

from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Exit

from steer_kernels.cli import output
from steer_kernels.cli.flags import flag
from steer_kernels.cli.options import ColumnOptions, Json, ModelOptions, Plot
from steer_kernels.report.tables import Table
from steer_kernels.sweeps.options import ConceptSweepOptions


def sweep(
    *,
    model: ModelOptions,
    input_directory: Annotated[
        Path, flag("--pairs", "One file of pairs or labelled texts per concept.", metavar="DIRECTORY")
    ],
    columns: ColumnOptions,
    output_directory: Annotated[
        Path, flag("--output", "For the vectors and candidates.csv.", metavar="DIRECTORY")
    ],
    options: ConceptSweepOptions,
    plot: Plot = None,
    as_json: Json = False,
) -> None:
    """Optimize or tune every concept in a directory. Rerun it to resume; use torchrun for many GPUs."""
    model.require_name()
    from steer_kernels.sweeps.concepts import ConceptSweep, open_sweep
    from steer_kernels.sweeps.tasks import build_task

    # Before the model loads, so a second sweep fails at once, and a rank that cannot load it stops all.
    with open_sweep(input_directory, output_directory, options.tune) as (ranks, directories):
        output.validate_plot_path(plot if directories else None)
        if not model.tensor_parallel:
            model = replace(model, device=ranks.select_local_device(model.device))
        model.validate_backend(options.backend)
        task = build_task(*model.load(options.layers or "all"), options)
        job = ConceptSweep(task, input_directory.expanduser(), columns.to_keywords())
        results = job.run(ranks, directories, lambda row: output.print_note(f"error: {row.error}"))
    if directories is None:
        return
    counts = Counter(row.status for row in results)
    output.print_note(f"Wrote {directories.csv_path}")
    if as_json:
        output.print_json({"concepts": results, "csv": directories.csv_path, "output": output_directory})
    else:
        output.print_table(Table(replace(row, error=None) for row in results))
        output.print_line(f"\n{counts['done']} done, {counts['reused']} reused, {counts['failed']} failed.")
    if plot is not None and counts["failed"] < len(results):
        from steer_kernels.sweeps.plot import plot_concepts, plot_tuned_concepts

        build_figure = plot_tuned_concepts if options.tune else plot_concepts
        output.save_plot(build_figure(job.read_candidates(directories, results), model.name), plot)
    if counts["failed"]:
        raise Exit(1)
