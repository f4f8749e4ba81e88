"""When a solver is captured, replayed or left eager. tests/gpu checks real graphs' results."""

import weakref
from contextlib import nullcontext
from unittest import mock

import pytest
import torch

from steer_kernels.backends import graphs


@pytest.fixture
def graph_class(monkeypatch):
    """A mock of CUDAGraph. A replay leaves the outputs as the capture computed them."""
    monkeypatch.setattr(graphs, "_supports_graphs", lambda *_: True)
    monkeypatch.setattr(graphs, "_graphs", {})
    monkeypatch.setattr(graphs, "_seen_calls", {})
    monkeypatch.setattr(graphs, "_get_stream", mock.Mock())
    monkeypatch.setattr(torch, "empty_like", lambda tensor, pin_memory: torch.zeros_like(tensor))
    replacements = {
        "CUDAGraph": mock.Mock(),
        "current_stream": mock.Mock(),
        "device": lambda _: nullcontext(),
        "stream": lambda _: nullcontext(),
        "mem_get_info": lambda: (2**36, 2**36),
    }
    with mock.patch.multiple(torch.cuda, **replacements):
        yield replacements["CUDAGraph"]


def subtract_sides(positive, negative, scale):
    return scale * (positive - negative), [positive.sum(1), negative.sum()]


def run_subtraction(*sides, scale=1, capturable=True):
    return graphs.run_solver(subtract_sides, *sides, scale, capturable=capturable)


def test_the_second_equal_call_is_captured_and_later_ones_replay(graph_class):
    sides, captures, results = torch.arange(12.0).view(2, 2, 3), [], []
    for _ in range(4):
        result, (row_sums, total) = run_subtraction(*sides)
        assert (result.unique().tolist(), row_sums.tolist(), total) == ([-6], [3, 12], 51)
        captures.append(graph_class.call_count)
        results.append(result)
    assert captures == [0, 1, 1, 1]
    assert len({result.data_ptr() for result in results}) == 4


def test_another_address_layout_or_argument_is_not_replayed(graph_class):
    positive, negative = torch.arange(8.0).view(2, 2, 2)
    for _ in range(2):
        run_subtraction(positive, negative)
    for sides, scale in [
        ((positive + 1, negative), 1),
        ((positive.T, negative), 1),
        ((positive, negative), 2),
    ]:
        assert torch.equal(run_subtraction(*sides, scale=scale)[0], scale * (sides[0] - sides[1]))


def test_a_graph_does_not_keep_the_sides_alive(graph_class):
    side = torch.ones(2, 2)
    for _ in range(2):
        run_subtraction(side, side)
    reference = weakref.ref(side)
    del side
    assert graph_class.call_count == 1
    assert reference() is None


def test_no_capture_when_not_capturable_or_low_on_memory(graph_class):
    side = torch.ones(2, 2)
    for _ in range(3):
        run_subtraction(side, side, capturable=False)
        with mock.patch.object(torch.cuda, "mem_get_info", lambda: (2**30, 2**36)):
            run_subtraction(side, side)
    assert graph_class.call_count == 0


@pytest.mark.parametrize("fault", ["capture", "replay"])
def test_a_failed_capture_warns_once_and_stays_eager(graph_class, fault):
    side, host_buffer = torch.ones(2, 2), torch.empty(3)
    if fault == "capture":
        graph_class.return_value.capture_end.side_effect = RuntimeError("unsupported operation")
    else:
        graph_class.return_value.replay.side_effect = host_buffer.zero_
    with (
        mock.patch.object(torch, "empty_like", lambda *_, **__: host_buffer),
        pytest.warns(RuntimeWarning, match="runs eagerly") as recorded,
    ):
        totals = [run_subtraction(side, side)[1][1] for _ in range(4)]
    assert (totals, len(recorded)) == ([4] * 4, 1)


def test_the_number_of_graphs_is_bounded(graph_class):
    side = torch.ones(2, 2)
    for scale in range(3 * graphs._MAX_GRAPHS):
        for _ in range(2):
            run_subtraction(side, side, scale=scale)
        assert 0 < len(graphs._graphs) <= graphs._MAX_GRAPHS
