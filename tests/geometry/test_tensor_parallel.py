"""`CausalGeometry.from_model` under tensor parallelism on two gloo ranks."""

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import steer_kernels as sk
from tests.support.geometry import make_random_vector, make_word_pairs, make_word_tokenizer, sample_normal
from tests.support.models import WIDTH, make_tiny_model
from tests.support.processes import run_on_two_ranks

pytestmark = pytest.mark.slow

CHECKPOINTS = {"tied": True, "untied": False}


def compute_results(model):
    geometry = sk.CausalGeometry.from_model(model, make_word_tokenizer())
    vectors = [make_random_vector(WIDTH, [1], seed) for seed in range(3)]
    concept = geometry.concept(make_word_pairs(126))  # its rows lie on both shards
    return [
        geometry.covariance,
        geometry.similarity(vectors),
        concept.direction,
        dict(concept.vector.offsets),
    ]


def run_rank(directory, rank):
    from transformers.distributed import DistributedConfig

    for name in CHECKPOINTS:
        config = DistributedConfig(tp_plan="auto")
        model = AutoModelForCausalLM.from_pretrained(directory / name, distributed_config=config)
        assert hasattr(model.lm_head.weight, "placements")
        torch.save(compute_results(model), directory / f"{name}-{rank}.pt")


def test_every_rank_gets_the_geometry_of_the_unsharded_model(tmp_path):
    expected = {}
    for name, is_tied in CHECKPOINTS.items():
        model = make_tiny_model(tie_word_embeddings=is_tied)
        model.model.norm.weight.data.copy_(sample_normal(WIDTH))
        model.save_pretrained(tmp_path / name)
        expected[name] = compute_results(model)
    run_on_two_ranks(run_rank, tmp_path)
    for name in CHECKPOINTS:
        for rank in (0, 1):
            assert_close(torch.load(tmp_path / f"{name}-{rank}.pt"), expected[name])
