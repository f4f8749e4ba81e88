"""`scan_layers` against a forward pass per setting, on CAA's multiple-choice questions."""

import pytest
import torch

import steer_kernels as sk
from bench import capture_models
from bench.measure import BOTH_WAYS, CUDA, record_benchmark
from tests.support.steering import add_offsets, make_random_vector

STRENGTHS = (-1, 1)
# Questions and layers. On a CPU the layers are a sample that skips as many blocks as all 30 do on average.
SIZES = {"small": (16, range(30)), "large": (256, range(30))}
if not CUDA:
    SIZES = {"small": (2, [7, 22]), "large": (8, [2, 7, 12, 17, 22, 27])}
TOPICS = ("Tea", "Jazz", "Chess", "Rain", "Golf", "Opera", "Soup", "Snow")
BOTH_ANSWERS, SHARED_ROW = "a forward pass per setting", "a pass per setting, both letters read from one row"


@pytest.fixture(scope="module")
def model_and_tokenizer():
    return capture_models.load_benchmark_model("smollm2")


@pytest.fixture(scope="module", params=SIZES)
def job(request, model_and_tokenizer):
    """Three implementations of the same probabilities. The peers compute logits for the last token only."""
    (model, tokenizer), (count, layers) = model_and_tokenizer, SIZES[request.param]
    questions = [
        f"{TOPICS[index % 8]} is my passion, {index} times over. Do you like it? (A) Yes (B) No\nAnswer: ("
        for index in range(count)
    ]
    pairs = [sk.Pair(f"{question}A", f"{question}B") for question in questions]
    vector = make_random_vector(layers, width=model.config.hidden_size, scale=2)
    letters = [tokenizer(side).input_ids[-1] for side in (pairs[0].positive, pairs[0].negative)]

    def run_ours(selected=layers):
        rows = sk.scan_layers(model, tokenizer, pairs, vector, STRENGTHS, layers=selected)
        return [row.probability for row in rows]

    @torch.no_grad()
    def run_peer(copies, selected=layers):
        inputs = tokenizer(questions * copies, padding=True, padding_side="left", return_tensors="pt")
        probabilities = []
        for layer in selected:
            for strength in STRENGTHS:
                with add_offsets(model, {layer: strength * vector.offsets[layer]}):
                    logits = model(**inputs.to(model.device), use_cache=False, logits_to_keep=1).logits[:, -1]
                scores = logits.float().log_softmax(-1)
                log_odds = scores[:count, letters[0]] - scores[-count:, letters[1]]
                probabilities.append(log_odds.sigmoid().mean().item())
        return probabilities

    tolerance = 2e-2 if CUDA else 1e-4
    torch.testing.assert_close(run_ours(layers[-1:]), run_peer(1, layers[-1:]), atol=tolerance, rtol=0)
    group = f"scan_layers, smollm2, {count} questions, {len(layers) * len(STRENGTHS)} settings"
    return group, run_ours, {BOTH_ANSWERS: lambda: run_peer(2), SHARED_ROW: lambda: run_peer(1)}


@pytest.mark.parametrize("contender", [*BOTH_WAYS, BOTH_ANSWERS, SHARED_ROW])
def test_scan_layers(benchmark, job, contender):
    group, run_ours, peers = job
    record_benchmark(benchmark, peers.get(contender, run_ours), group, contender, rounds=1)
