"""`steer-kernels scan-layers`."""

from pathlib import Path
from typing import Annotated

import steer_kernels as sk
from steer_kernels.cli import output
from steer_kernels.cli.flags import flag
from steer_kernels.cli.inputs import load_vector
from steer_kernels.cli.options import AnyModel, Json, ModelOptions, PairOptions, Plot
from steer_kernels.scanning.options import ScanOptions


def scan_layers(
    *,
    model: ModelOptions,
    pairs: PairOptions,
    path: Annotated[Path, flag("--vector", "The vector to scan.", metavar="FILE")],
    any_model: AnyModel = False,
    options: ScanOptions,
    plot: Plot = None,
    as_json: Json = False,
) -> None:
    """Show how steering each layer changes the probability of the positive answers."""
    output.validate_plot_path(plot)
    model.require_name()
    data, vector = pairs.load(), load_vector(path, "all", any_model)
    vector.select(options.layers)  # raises before the weights load
    scan = sk.scan_layers(*model.load(), data, vector, **options.to_keywords())
    if as_json:
        output.print_json({"trait": data.trait, "effects": scan})
    else:
        output.print_table(scan, f"{data.trait}: the probability of the positive answer, on held-out pairs")
    if plot is not None:
        output.save_plot(scan.plot(), plot)
