import math
from dataclasses import replace

import pytest
import torch

import steer_kernels as sk
from steer_kernels.values.sites import SITES
from steer_kernels.values.vector import FINAL
from tests.gpu.test_capture import forbid_synchronisation
from tests.support.calibration import get_candidate_scores, score_candidates_naively
from tests.support.models import PAIRS, compute_block_outputs, make_tiny_model, make_tiny_tokenizer
from tests.support.steering import (
    add_offsets,
    compute_logits,
    make_identity_model,
    make_random_ids,
    make_random_vector,
)

pytestmark = pytest.mark.gpu

DEVICE = "cuda"
DTYPES = [torch.float32, torch.bfloat16]
VECTOR = make_random_vector()


@pytest.mark.parametrize("dtype", DTYPES)
def test_steered_logits_match_plain_addition(dtype):
    model, ids = make_tiny_model(dtype=dtype).to(DEVICE), make_random_ids().to(DEVICE)
    baseline = compute_logits(model, ids)
    with add_offsets(model, VECTOR.offsets):
        expected = compute_logits(model, ids)
    with sk.steer(model, VECTOR, [0, 1]):
        steered = compute_logits(model, ids)
    assert torch.equal(steered[0], baseline[0])
    error, shift = (steered - expected)[1].norm(), (baseline - expected)[1].norm()
    assert error < (1e-5 if dtype == torch.float32 else 0.2) * shift


def test_bf16_gets_a_shift_that_is_spread_over_80_layers():
    model, ids = make_identity_model(80, torch.bfloat16).to(DEVICE), [1, 2, 3]
    total = make_random_vector([0], width=256, scale=0.01).offsets[0].to(DEVICE)
    baseline = compute_block_outputs(model, ids)[-1].float()
    with sk.steer(model, sk.SteeringVector.from_offsets(dict.fromkeys(range(80), total / 80))):
        applied = compute_block_outputs(model, ids)[-1] - baseline
    assert (applied - total).norm(dim=-1).max() < 0.1 * total.norm()


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float16])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"ablate": True},
        {"positions": "answer"},
        {"positions": "answer", "prompt_length": [2, 5]},
        {"positions": "prompt"},
        {"positions": [False, True, True, False, True, True, True]},
    ],
    ids=str,
)
def test_the_hooks_never_synchronise(dtype, options):
    model, ids = make_tiny_model(dtype=dtype).to(DEVICE), make_random_ids().to(DEVICE)
    # Given any other mask, transformers itself synchronises.
    mask = torch.full((2, 1, 7, 7), torch.finfo(dtype).min, dtype=dtype, device=DEVICE).triu(1)
    baseline = compute_logits(model, ids, attention_mask=mask)
    vectors = [VECTOR, make_random_vector([FINAL], space="embedding")]
    with sk.steer(model, vectors, [1, -1], **options), forbid_synchronisation():
        steered = compute_logits(model, ids, attention_mask=mask, logits_to_keep=1)
    assert (steered - baseline[:, -1:]).abs().max() > 0.05


@pytest.mark.parametrize(
    "options", [{}, {"temperature": 0.8, "top_p": 0.9, "seed": 0, "positions": "answer"}]
)
def test_generated_text_matches_the_cpu(options):
    def generate_texts(device):
        model, prompts = make_tiny_model().to(device), ["The sea", "A"]
        return sk.generate(model, make_tiny_tokenizer(), prompts, VECTOR, [0, 1], max_new_tokens=5, **options)

    assert generate_texts(DEVICE) == generate_texts("cpu")


@pytest.mark.parametrize("head_dim", [8, 12], ids=["heads-in-the-kernel", "heads-in-torch"])
def test_sites_preserved_norms_masks_and_watches_match_the_cpu(head_dim):
    vectors = [
        make_random_vector([0, 1], seed, 4 * head_dim if site == "heads" else 32, site=site)
        for seed, site in enumerate(SITES)
    ]
    edits, mask = [sk.Ablate(vectors[::2]), sk.Add(vectors, preserve_norm=True)], [False, True, True]
    options = {"positions": mask, "watch": [*vectors, -vectors[0]], "max_new_tokens": 2}

    def compute_results(device):
        model = make_tiny_model(num_hidden_layers=2, head_dim=head_dim).to(device)
        with sk.steer(model, edits, -0.5, positions=mask):
            logits = compute_logits(model, make_random_ids(1, 3).to(device)).cpu()
        (row,) = sk.generate(model, make_tiny_tokenizer(), "Hi", edits, -0.5, **options)
        return logits, row.token_scores

    torch.testing.assert_close(compute_results(DEVICE), compute_results("cpu"), atol=1e-4, rtol=0)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("objective", ["answer", "instruction"])
def test_calibration_scores_match_a_pass_per_candidate(dtype, objective):
    model, tokenizer = make_tiny_model(dtype=dtype).to(DEVICE), make_tiny_tokenizer()
    instructed = [(f"Be calm. {text}", f"Be furious! {text}") for text, _ in PAIRS]
    pairs = [sk.Pair(*pair) for pair in (PAIRS if objective == "answer" else instructed)]
    vector, neutral = sk.train(model, tokenizer, pairs), ["Water boils when it is hot.", "Water is wet."]
    vector = replace(vector, training_pairs=frozenset())  # scores on training pairs are not reported
    options = {"strengths": [1, 3], "holdout": 1, "kl_budget": math.inf, "max_new_tokens": 0}
    tuned = sk.calibrate(model, tokenizer, pairs, vector, neutral=neutral, **options)
    expected = score_candidates_naively(model, tokenizer, pairs, vector, [1, 3], neutral, objective)
    error = (get_candidate_scores(tuned) - expected).norm(dim=0) / expected.norm(dim=0)
    assert error.max() < (1e-3 if dtype == torch.float32 else 0.1)
