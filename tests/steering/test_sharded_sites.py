"""Every edit at every site gives the unsharded model's results under tensor parallelism."""

import pytest
from torch.testing import assert_close

import steer_kernels as sk
from steer_kernels.values.sites import SITES
from tests.support.models import make_tiny_model, make_tiny_tokenizer
from tests.support.processes import run_on_two_ranks
from tests.support.steering import compute_logits, make_random_ids, make_random_vector

pytestmark = pytest.mark.slow


def compute_results(model):
    vectors = [make_random_vector([0, 1], seed, site=site) for seed, site in enumerate(SITES)]
    edits = [sk.Ablate(vectors), sk.Cap(vectors[3], 0.0), sk.Add(vectors, preserve_norm=True)]
    transforms = [sk.Transform(lambda hidden, _: hidden.roll(5, -1), 1, site) for site in SITES]
    ids = make_random_ids()
    with sk.steer(model, edits + transforms, [0.5, -0.5], positions=ids > 100):
        logits = compute_logits(model, ids)
    call = (model, make_tiny_tokenizer(), ["The sea", "A"])
    rows = sk.generate(*call, edits, -0.5, positions="prompt", watch=vectors, max_new_tokens=3)
    rows += sk.generate(*call, transforms, watch=vectors, max_new_tokens=3)
    return logits, [row.token_scores for row in rows]


def compare_on_rank(directory, rank):
    from transformers import AutoModelForCausalLM
    from transformers.distributed import DistributedConfig

    model = make_tiny_model(num_hidden_layers=2)
    model.save_pretrained(directory / str(rank))
    sharded = AutoModelForCausalLM.from_pretrained(
        directory / str(rank), distributed_config=DistributedConfig(tp_plan="auto")
    )
    assert sharded._device_mesh.size() == 2
    assert_close(compute_results(sharded), compute_results(model), atol=1e-4, rtol=0)


def test_sharded_results_match_the_unsharded_model(tmp_path):
    run_on_two_ranks(compare_on_rank, tmp_path)
