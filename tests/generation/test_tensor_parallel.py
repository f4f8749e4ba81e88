"""Generation under tensor parallelism on two gloo ranks."""

import json

import pytest
import torch

import steer_kernels as sk
from tests.support.generation import EDITS, TOKENIZER, make_model
from tests.support.processes import run_on_two_ranks

pytestmark = pytest.mark.slow


def generate_texts(model, **options):
    return [
        row.text
        for row in sk.generate(model, TOKENIZER, ["The sea", "A"], EDITS, max_new_tokens=6, **options)
    ]


def run_rank(directory, rank):
    from transformers import AutoModelForCausalLM
    from transformers.distributed import DistributedConfig

    model = AutoModelForCausalLM.from_pretrained(
        directory, distributed_config=DistributedConfig(tp_plan="auto")
    )
    torch.manual_seed(rank)
    texts = [generate_texts(model), generate_texts(model, temperature=1.0)]
    (directory / f"{rank}.json").write_text(json.dumps(texts))


def test_all_ranks_return_the_first_ranks_text_without_a_seed(tmp_path):
    model = make_model()
    model.save_pretrained(tmp_path)
    run_on_two_ranks(run_rank, tmp_path)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        expected = [generate_texts(model), generate_texts(model, temperature=1.0)]
    assert [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1)] == [expected] * 2
