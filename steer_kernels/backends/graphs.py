"""Run a solver with one read from the device, and replay it from a CUDA graph when a call repeats.

A small fit is tens to hundreds of short kernels, and launching them from Python takes longer than they run.
A graph records its inputs' addresses, so a call repeats if its arguments are equal and its sides have the
same addresses and layout. The values in the sides may differ, and no graph keeps the sides alive.
"""

import threading
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from steer_kernels.backends.base import get_working_dtype
from steer_kernels.backends.precision import full_precision
from steer_kernels.errors import warn_user

type SolverFunction = Callable[..., tuple[Tensor | None, Sequence[Tensor]]]
"""Maps (positive, negative, *arguments) to a tensor that stays on the device and tensors for the host."""

type SolverOutput = tuple[Tensor | None, list[NDArray]]

_MAX_GRAPHS = 16
_MAX_SEEN_CALLS = 256
_MIN_FREE_BYTES = 2**32  # graphs retain their workspace, so none is captured on a nearly full device

_lock = threading.Lock()  # the graphs of a device share one memory pool, so only one may run at a time
_graphs: dict[Hashable, "_SolverGraph"] = {}
_seen_calls: dict[Hashable, bool] = {}  # False if the call must not be captured
_branch_path: ContextVar[tuple[int, ...] | None] = ContextVar("branch_path", default=None)


def run_solver(
    function: SolverFunction, positive: Tensor, negative: Tensor, *arguments: Hashable, capturable: bool
) -> SolverOutput:
    """Call `function(positive, negative, *arguments)`, and copy its host outputs in one transfer, as fp64.

    With `capturable`, the function must not read from the device, and every tensor that it uses must be
    one of the sides or belong to `arguments`.
    """
    if capturable and _supports_graphs(positive, negative):
        key = function, arguments, _describe_layout(positive), _describe_layout(negative)
        with _lock, torch.cuda.device(positive.get_device()):
            if graph := _graphs.get(key) or _capture_if_repeated(
                key, function, positive, negative, arguments
            ):
                return graph.replay()
    result, packed, shapes = _enqueue(function, positive, negative, arguments)
    return result, _unpack(packed.cpu().numpy(), shapes)


def is_capturing() -> bool:
    """Return whether the current work is being recorded in a graph, where launches cost no host time."""
    return _branch_path.get() is not None


def run_concurrently(*functions: Callable[[], Any]) -> list[Any]:
    """Return each function's result. In a graph they are parallel branches, so they must be independent."""
    path = _branch_path.get()
    if path is None:
        return [function() for function in functions]
    parent, results = torch.cuda.current_stream(), []
    paths = [(*path, index) for index in range(len(functions))]
    streams = [*(_get_stream(parent.device, branch) for branch in paths[:-1]), parent]
    for function, branch, stream in zip(functions, paths, streams, strict=True):
        if stream is not parent:
            stream.wait_stream(parent)
        results.append(_run_on_stream(function, stream, branch))
    for stream in streams[:-1]:
        parent.wait_stream(stream)
    return results


@dataclass(frozen=True)
class _SolverGraph:
    graph: torch.cuda.CUDAGraph
    device: torch.device
    result: Tensor | None
    host_buffer: NDArray  # pinned; the graph's last node writes it
    shapes: list[torch.Size]

    def replay(self) -> SolverOutput:
        self.graph.replay()
        result = None if self.result is None else self.result.clone()
        torch.cuda.current_stream(self.device).synchronize()
        return result, _unpack(self.host_buffer, self.shapes)


def _supports_graphs(positive: Tensor, negative: Tensor) -> bool:
    """A tensor subclass may redirect operations in Python, which a replay would skip."""
    return positive.is_cuda and type(positive) is type(negative) is Tensor


def _describe_layout(side: Tensor) -> Hashable:
    return side.data_ptr(), side.shape, side.stride(), side.dtype


def _enqueue(
    function: SolverFunction, positive: Tensor, negative: Tensor, arguments: Sequence[Hashable]
) -> tuple[Tensor | None, Tensor, list[torch.Size]]:
    """Return the device result, the host outputs in one flat tensor, and the shapes of those outputs."""
    dtype = get_working_dtype(positive, negative)
    with full_precision(positive.device):
        result, outputs = function(positive, negative, *arguments)
        packed = torch.cat([output.to(dtype).reshape(-1) for output in outputs])
    return result, packed, [output.shape for output in outputs]


def _unpack(packed: NDArray, shapes: Sequence[torch.Size]) -> list[NDArray]:
    values, arrays, end = packed.astype(np.float64), [], 0
    for shape in shapes:
        start, end = end, end + shape.numel()
        arrays.append(values[start:end].reshape(shape))
    return arrays


@cache
def _get_stream(device: torch.device, path: tuple[int, ...]) -> torch.cuda.Stream:
    """Return the stream of a branch. Streams are reused, because each has its own cached memory."""
    return torch.cuda.Stream(device)


def _run_on_stream[Result](
    function: Callable[[], Result], stream: torch.cuda.Stream, path: tuple[int, ...]
) -> Result:
    token = _branch_path.set(path)
    try:
        with torch.cuda.stream(stream):
            return function()
    finally:
        _branch_path.reset(token)


def _capture_if_repeated(
    key: Hashable, function: SolverFunction, positive: Tensor, negative: Tensor, arguments: Sequence[Hashable]
) -> _SolverGraph | None:
    if key not in _seen_calls:
        if len(_seen_calls) >= _MAX_SEEN_CALLS:
            _seen_calls.clear()
        _seen_calls[key] = True
        return None
    if not _seen_calls[key] or torch.cuda.mem_get_info()[0] < _MIN_FREE_BYTES:
        return None
    if len(_graphs) >= _MAX_GRAPHS:
        _graphs.clear()  # releases the pools, which would otherwise fragment without bound
        _seen_calls.clear()
    try:
        _graphs[key] = _capture(lambda: _enqueue(function, positive, negative, arguments), positive.device)
    except RuntimeError as error:
        _seen_calls[key] = False
        message = f"the solver could not be captured in a CUDA graph, so it runs eagerly: {error}"
        warn_user(message, RuntimeWarning)
    return _graphs.get(key)


def _capture(
    enqueue: Callable[[], tuple[Tensor | None, Tensor, list[torch.Size]]], device: torch.device
) -> _SolverGraph:
    """Record `enqueue`, and raise RuntimeError unless the first replay equals an eager run bit for bit."""
    stream, graph = _get_stream(device, ()), torch.cuda.CUDAGraph()
    pool = next((other.graph.pool() for other in _graphs.values() if other.device == device), None)
    stream.wait_stream(torch.cuda.current_stream())
    # This run also compiles the kernels and creates cuBLAS's handles, which a capture must not do.
    _, eager_output, shapes = _run_on_stream(enqueue, stream, ())
    stream.synchronize()
    expected = eager_output.cpu()
    host_buffer = torch.empty_like(expected, pin_memory=True)

    def record_graph() -> Tensor | None:
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            result, packed, _ = enqueue()
            host_buffer.copy_(packed, non_blocking=True)
        finally:
            graph.capture_end()
        return result

    captured = _SolverGraph(
        graph, device, _run_on_stream(record_graph, stream, ()), host_buffer.numpy(), shapes
    )
    captured.replay()
    if not np.array_equal(captured.host_buffer, expected.numpy(), equal_nan=True):
        raise RuntimeError("the first replay differs from the eager run")
    return captured
