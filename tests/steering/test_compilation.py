"""Compiled code is steered correctly inside `steer`, stays compiled, and is unsteered afterwards."""

import threading

import pytest
import torch
from torch.testing import assert_close

import steer_kernels as sk
from steer_kernels.models.structure import get_blocks
from tests.support.models import make_tiny_model
from tests.support.steering import compute_logits, make_random_ids, make_random_vector

IDS, VECTOR = make_random_ids(), make_random_vector([0, 1])


class CountingBackend:
    """Runs each graph as it was traced."""

    def __init__(self):
        self.compile_count = self.run_count = 0

    def __call__(self, graph, example_inputs):
        self.compile_count += 1

        def run_graph(*inputs):
            self.run_count += 1
            return graph(*inputs)

        return run_graph


@pytest.fixture
def backend():
    torch.compiler.reset()
    return CountingBackend()


def make_models():
    return make_tiny_model(num_hidden_layers=2), make_tiny_model(num_hidden_layers=2)


def test_other_compiled_functions_stay_compiled(backend):
    function = torch.compile(lambda x: x + 1, backend=backend)
    with sk.steer(make_tiny_model(), VECTOR):
        function(IDS)
    assert backend.run_count == 1


def test_one_recompilation_serves_every_later_block_and_thread(backend):
    model, reference = make_models()
    model.forward = torch.compile(model.forward, backend=backend, fullgraph=True)
    baseline, results = compute_logits(model, IDS), []
    start = threading.Event()
    older_thread = threading.Thread(target=lambda: (start.wait(), results.append(compute_logits(model, IDS))))
    older_thread.start()
    try:
        for steering in [
            (VECTOR, 2),
            (make_random_vector([1], seed=3), [1, -1]),
            ([sk.Ablate(VECTOR), sk.Cap(VECTOR, 0.1)],),
        ]:
            with sk.steer(model, *steering), sk.steer(reference, *steering):
                assert_close(compute_logits(model, IDS), compute_logits(reference, IDS))
                start.set()
                older_thread.join()
    finally:
        start.set()
    assert torch.equal(compute_logits(model, IDS), baseline)
    assert torch.equal(results[0], baseline)
    assert (backend.compile_count, backend.run_count) == (2, 6)


def test_a_compiled_static_cache_is_steered_from_the_last_prompt_token(backend):
    model, reference = make_models()
    model.forward = torch.compile(model.forward, backend=backend, fullgraph=True)
    mask = (torch.arange(7) >= torch.tensor([[3], [0]])).long()
    options = {"attention_mask": mask, "max_new_tokens": 3, "output_logits": True}
    options |= {"return_dict_in_generate": True}
    edits = [sk.Ablate(make_random_vector([0], seed=2)), VECTOR]
    with sk.steer(model, edits, positions="answer"), sk.steer(reference, edits, positions="answer"):
        actual = model.generate(IDS, cache_implementation="static", **options).logits
        assert_close(actual, reference.generate(IDS, **options).logits)
    assert backend.run_count == 3


def test_blocks_that_are_compiled_one_by_one_are_steered(backend):
    model, reference = make_models()
    for block in get_blocks(model):
        block.compile(backend=backend)
    compute_logits(model, IDS)
    backend.run_count = 0
    with sk.steer(model, VECTOR, ablate=True), sk.steer(reference, VECTOR, ablate=True):
        assert_close(compute_logits(model, IDS), compute_logits(reference, IDS))
    assert backend.run_count >= 2


@pytest.mark.parametrize("ablate", [False, True])
def test_gradients_pass_through_a_compiled_model(backend, ablate):
    gradients = []
    for model, is_compiled in zip(make_models(), [True, False], strict=True):
        call = torch.compile(model, backend=backend, fullgraph=not ablate) if is_compiled else model
        with sk.steer(call, VECTOR, ablate=ablate):
            call(IDS, use_cache=False).logits.square().mean().backward()
        gradients.append(model.get_input_embeddings().weight.grad)
    assert_close(*gradients)
    assert backend.run_count


@pytest.mark.slow
def test_sites_masks_and_transforms_stay_in_one_graph(backend):
    model, reference = make_models()
    model.forward = torch.compile(model.forward, backend=backend, fullgraph=True)
    baseline = compute_logits(model, IDS)
    for layer, mask in [(0, IDS > 100), (1, IDS < 100)]:
        edits = [
            sk.Add(make_random_vector([layer], site="heads"), preserve_norm=True),
            sk.Ablate(make_random_vector([layer], site="attention")),
            sk.Transform(lambda hidden, _: hidden.flip(-1), layer, "mlp"),
        ]
        with sk.steer(model, edits, positions=mask), sk.steer(reference, edits, positions=mask):
            assert_close(compute_logits(model, IDS), compute_logits(reference, IDS))
    assert torch.equal(compute_logits(model, IDS), baseline)
    assert (backend.compile_count, backend.run_count) == (2, 4)
