"""Replay of a decoding step from a CUDA graph, after checks that the replay is faithful."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from steer_kernels.errors import warn_user
from steer_kernels.models.types import Model
from steer_kernels.steering.kernels import validate_outputs

type Step = Callable[[], tuple[Tensor, ...]]
"""Reads its inputs from tensors at fixed addresses."""

_MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))
_SETTING_TYPES = (bool, int, float, str, tuple, list, dict, set, type(None))


class OperationLog(TorchDispatchMode):
    """Records each operation with its shapes and scalar arguments, on any device."""

    # They read a result on the host, copy a constant from it, or both.
    _HOST_OPERATIONS = frozenset(
        ["_local_scalar_dense", "item", "is_nonzero", "equal", "nonzero", "masked_select", "bincount"]
    ) | {"lift_fresh", "_unique2", "unique_dim", "unique_consecutive"}

    def __init__(self) -> None:
        super().__init__()
        self.entries: list[tuple[Any, ...]] = []
        self.host_operations: set[str] = set()

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        arguments, name = tree_leaves((args, kwargs)), function.overloadpacket.__name__
        self.entries.append((function, *(x.shape if isinstance(x, Tensor) else x for x in arguments)))
        result = function(*args, **kwargs or {})
        tensors = [x for x in (*arguments, result) if isinstance(x, Tensor)]
        has_mask_index = name in ("index", "index_put", "index_put_") and any(
            index is not None and index.dtype == torch.bool for index in args[1]
        )
        if (
            name in self._HOST_OPERATIONS
            or has_mask_index
            or (name in ("_to_copy", "copy_") and len({x.device for x in tensors}) > 1)
        ):
            self.host_operations.add(name)
        return result


class Graph(Protocol):
    def capture(self, step: Step) -> tuple[Tensor, ...]:
        """Run `step` once and return its outputs. Then record it, which executes nothing."""

    def replay(self) -> tuple[Tensor, ...]:
        """Run the recorded operations. Each replay overwrites the outputs of the one before."""


class CudaGraph:
    def __init__(self, device: torch.device) -> None:
        self._device, self._graph = device, torch.cuda.CUDAGraph()

    def capture(self, step: Step) -> tuple[Tensor, ...]:
        # The eager run initialises what libraries keep for each stream. `torch.cuda.graph` would also empty
        # the allocator's cache and collect garbage, which takes longer than the capture.
        with _use_capture_stream(self._device):
            outputs = step()
            self._graph.capture_begin(capture_error_mode="thread_local")
            try:
                self._outputs = step()
            finally:
                self._graph.capture_end()
        return outputs

    def replay(self) -> tuple[Tensor, ...]:
        with torch.cuda.device(self._device):
            self._graph.replay()
        return self._outputs


@cache
def _get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextmanager
def _use_capture_stream(device: torch.device) -> Iterator[None]:
    stream, outer_stream = _get_capture_stream(device), torch.cuda.current_stream(device)
    stream.wait_stream(outer_stream)
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        outer_stream.wait_stream(stream)


def select_graph_type(model: Model) -> Callable[[torch.device], Graph] | None:
    """Return `CudaGraph` if every weight is a plain tensor on one CUDA device, else None."""
    device = model.device
    if device.type != "cuda" or getattr(model, "_device_mesh", None) is not None:
        return None
    is_plain = all(type(weight) is nn.Parameter and weight.device == device for weight in model.parameters())
    return CudaGraph if is_plain else None


def describe_model_state(model: Model) -> list[Any]:
    """Return what a graph freezes: the addresses of weights, and settings such as a LoRA adapter's scale."""
    matmul = torch.backends.cuda.matmul
    state: list[Any] = [
        torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
        matmul.fp32_precision,
        matmul.allow_bf16_reduced_precision_reduction,
        matmul.allow_fp16_reduced_precision_reduction,
    ]
    configs = {}
    for module in model.modules():
        own = vars(module)
        forward = inspect.unwrap(module.forward)
        state.append(id(getattr(forward, "__func__", forward)))
        tensors = [*module._parameters.values(), *module._buffers.values()]
        for name in sorted(own.keys() - _MODULE_ATTRIBUTES):
            if name == "config":
                configs[id(own[name])] = own[name]
            elif isinstance(own[name], Tensor):
                tensors.append(own[name])
            elif isinstance(own[name], _SETTING_TYPES):
                state.append(repr(own[name]))
        state += [(x.data_ptr(), x.dtype, x.shape) for x in tensors if x is not None]
    return state + [repr(getattr(config, "__dict__", None)) for config in configs.values()]


class StepReplayer:
    """Runs steps eagerly until they are verified, and from a graph afterwards. Every call is one real step.

    Once per model, two consecutive steps must log the same operations with no host access. That is checked
    before any capture, because a failed capture can leave CUDA unusable. Then the first replay of each graph
    must agree with an eager run of the same step. After any failure, all steps run eagerly.
    """

    def __init__(self, create_graph: Callable[[], Graph]) -> None:
        self._create_graph, self.has_failed, self._is_replayable = create_graph, False, False
        self._logs: dict[Any, list[OperationLog]] = {}
        self._unverified: dict[Any, Graph] = {}
        self.graphs: dict[Any, Graph] = {}

    def clear_graphs(self) -> None:
        """Forget the graphs, whose buffers are about to be replaced."""
        self._logs, self._unverified, self.graphs = {}, {}, {}

    def run_step(self, key: Any, step: Step, states: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """Run `step`, whose operations `key` identifies. Only its updates of `states` are not idempotent."""
        if key in self.graphs:
            return self.graphs[key].replay()
        if self.has_failed:
            return step()
        if not self._is_replayable:
            return self._run_logged(key, step)
        initial_states = [state.clone() for state in states]

        def restore_states() -> None:
            for state, initial_state in zip(states, initial_states, strict=True):
                state.copy_(initial_state)

        try:
            if key not in self._unverified:
                self._unverified[key] = self._create_graph()
                return self._unverified[key].capture(step)
            expected = step()
            restore_states()
            actual = self._unverified[key].replay()
            if expected[0].isnan().any():  # an overflow is not the graph's fault
                return actual
            validate_outputs(
                [x.nan_to_num(neginf=0) for x in actual],
                [x.nan_to_num(neginf=0) for x in expected],
                1e-4 if expected[0].dtype == torch.float32 else 3e-2,  # atomic additions vary between runs
            )
            self.graphs[key] = self._unverified.pop(key)
            return actual
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, ArithmeticError) as error:
            self._disable_graphs(f"{type(error).__name__}: {error}")
        restore_states()
        return step()

    def _run_logged(self, key: Any, step: Step) -> tuple[Tensor, ...]:
        if key not in self._logs:  # the first step compiles and checks kernels
            self._logs = {key: []}
            return step()
        with OperationLog() as log:
            outputs = step()
        logs = self._logs[key] = [*self._logs[key], log]
        if log.host_operations:
            self._disable_graphs(f"it accesses the host in {', '.join(sorted(log.host_operations))}")
        elif len(logs) == 2:
            self._is_replayable, self._logs = logs[0].entries == log.entries, {}
            if not self._is_replayable:
                self._disable_graphs("its operations differ between two consecutive steps")
        return outputs

    def _disable_graphs(self, reason: str) -> None:
        self.has_failed = True
        self.clear_graphs()
        warn_user(
            f"this model's decoding step cannot be replayed from a CUDA graph ({reason}); "
            "it runs eagerly, which gives the same text more slowly",
            RuntimeWarning,
        )
