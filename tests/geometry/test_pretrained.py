"""The published figures, on pretrained models."""

from functools import cache

import pytest
import torch

import steer_kernels as sk
from steer_kernels.models.loading import load_model, load_tokenizer

pytestmark = pytest.mark.hub

GPT2, SMOL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def load_pretrained():
    @cache
    def load_cached(name):
        model, tokenizer = load_model(name, device="cpu"), load_tokenizer(name)
        return model, tokenizer, sk.CausalGeometry.from_model(model, tokenizer)

    return load_cached


@pytest.mark.parametrize(
    ("name", "kept", "euclidean", "causal"), [(GPT2, 1003, 0.065, 0.034), (SMOL, 993, 0.207, 0.028)]
)
def test_the_papers_concepts_are_closer_to_orthogonal(
    load_pretrained, outside_data, name, kept, euclidean, causal
):
    *_, geometry = load_pretrained(name)
    files = sorted((outside_data / "word_pairs").glob("*.txt"))
    concepts = {path.stem: geometry.concept(sk.load_word_pairs(path)) for path in files}
    assert (len(concepts), sum(concept.kept for concept in concepts.values())) == (27, kept)
    (result,) = sk.compare(geometry, concepts)
    assert (result.median_euclidean, result.median_causal) == pytest.approx((euclidean, causal), abs=0.003)


def test_gpt2_is_whitened_to_1e_9(load_pretrained):
    *_, geometry = load_pretrained(GPT2)
    residual = geometry.inverse_sqrt @ geometry.covariance @ geometry.inverse_sqrt - torch.eye(768)
    assert torch.linalg.matrix_norm(residual, 2) < 1e-9


@torch.no_grad()
def test_male_to_female_turns_king_into_queen_without_changing_case(load_pretrained, outside_data):
    model, tokenizer, geometry = load_pretrained(GPT2)
    pairs = sk.load_word_pairs(outside_data / "word_pairs" / "[male - female].txt")
    concept = geometry.concept(
        pair for pair in pairs if not {"king", "queen"} & {word.lower() for word in pair}
    )
    prompt = tokenizer("Long live the", return_tensors="pt")
    baseline = model(**prompt).logits[0, -1]
    with sk.steer(model, concept.vector):
        logit_change = model(**prompt).logits[0, -1] - baseline
    king, queen, capital = logit_change[tokenizer(" king queen King").input_ids].tolist()
    print(f"against ' king': ' queen' moves {queen - king:+.3f}, ' King' {capital - king:+.3f}")
    assert queen - king >= 5 * abs(capital - king) > 0
