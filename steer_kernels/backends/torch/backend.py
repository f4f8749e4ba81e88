"""The torch backend: its primitives, and the cost model that selects the Gram matrix."""

from steer_kernels.backends.base import Workload
from steer_kernels.backends.torch.products import CACHE_ELEMENTS
from steer_kernels.backends.torch.single_pass import (
    combine_rows,
    compute_gram,
    compute_mean,
    compute_norms,
    multiply_scatter,
    project_rows,
)
from steer_kernels.backends.torch.solvers import iterate_power, run_descent, run_row_descent

__all__ = [
    "combine_rows", "compute_gram", "compute_mean", "compute_norms", "iterate_power", "multiply_scatter",
    "project_rows", "run_descent", "run_row_descent",
]  # fmt: skip


def prefers_gram(workload: Workload) -> bool:
    """Return whether the Gram matrix is cheaper. Costs are nanoseconds per layer on two AVX2 cores."""
    row_count = workload.parts * workload.pair_count
    if workload.device.type != "cpu":
        return row_count <= max(workload.width * workload.split_count, 1024)
    if workload.split_count > 1 or workload.parts == 1:
        element_cost = max(0.55, 0.028 * workload.split_count)
    else:
        element_cost = 0.085 if row_count * workload.width <= CACHE_ELEMENTS else 0.25
    gram_cost = row_count**2 * (
        0.0068 * workload.width + workload.steps * max(0.1, 0.013 * workload.split_count)
    )
    row_cost = (
        row_count * workload.width * (workload.read_count * element_cost + 1.5)
        + workload.steps * 30_000 / workload.layer_count
    )
    return gram_cost < row_cost
