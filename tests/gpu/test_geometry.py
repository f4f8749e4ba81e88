"""The geometry on a GPU equals the CPU's, and stays on the device."""

import pytest
import torch
from torch.testing import assert_close

import steer_kernels as sk
from tests.support.geometry import make_word_pairs, make_word_tokenizer, sample_normal
from tests.support.models import WIDTH, make_tiny_model

pytestmark = pytest.mark.gpu

DEVICE = "cuda"


def test_a_singular_covariance_has_its_rank():
    weight = sample_normal(300, 5) @ sample_normal(5, 32, seed=1)
    assert sk.CausalGeometry.from_unembedding(weight.to(DEVICE, torch.bfloat16)).rank == 5


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_model_gives_the_same_results_as_on_the_cpu(family):
    def compute_results(geometry, rows):
        concepts = [geometry.concept(make_word_pairs(start)) for start in (10, 14)]
        return [
            geometry.similarity(rows, space="residual"),
            geometry.orthogonalize(rows, space="unembedding"),
            geometry.project_out(rows[0], list(rows[1:]), space="embedding"),
            *concepts[0].vector.offsets.values(),
            geometry.cosine(*concepts),
        ]

    model, tokenizer, rows = (
        make_tiny_model(family, torch.bfloat16),
        make_word_tokenizer(),
        sample_normal(3, WIDTH).float(),
    )
    expected = compute_results(sk.CausalGeometry.from_model(model, tokenizer), rows)
    geometry = sk.CausalGeometry.from_model(model.to(DEVICE), tokenizer)
    assert_close(compute_results(geometry, rows.to(DEVICE)), [result.to(DEVICE) for result in expected])
    assert_close(geometry.similarity(rows, space="residual"), expected[0])  # CPU input gives a CPU result
    assert geometry.covariance.device.type == DEVICE
    assert sk.CausalGeometry.from_model(model, tokenizer).covariance is geometry.covariance


def test_an_offloaded_head_is_computed_on_the_gpu():
    from accelerate import cpu_offload

    tokenizer = make_word_tokenizer()
    expected = sk.CausalGeometry.from_model(make_tiny_model("gpt2"), tokenizer)
    geometry = sk.CausalGeometry.from_model(
        cpu_offload(make_tiny_model("gpt2"), torch.device(DEVICE)), tokenizer
    )
    assert_close(geometry.covariance, expected.covariance.to(DEVICE))
    assert_close(
        geometry.concept(make_word_pairs(10)).direction, expected.concept(make_word_pairs(10)).direction
    )
