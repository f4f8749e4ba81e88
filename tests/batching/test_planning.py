import pytest

from steer_kernels.batching.planning import plan_batches
from steer_kernels.models.hooks import inference_context
from tests.support.capturing import record_passes
from tests.support.models import make_tiny_model

SEQUENCES = [[1, *[token] * length] for token, length in enumerate((100, 20, 3, 2))]


@pytest.mark.parametrize(("family", "shape"), [("llama", (1, 126)), ("bloom", (4, 101))])
def test_minimize_passes_plans_one_batch_and_checks_the_model_once(family, shape):
    model = make_tiny_model(family)
    with inference_context(model):
        batches = plan_batches(model, SEQUENCES, minimize_passes=True)
        with record_passes(model) as passes:
            plan_batches(model, [*SEQUENCES, [7] * 110], minimize_passes=True)
    assert [batch.shape for batch in batches] == [shape]
    assert passes == []
