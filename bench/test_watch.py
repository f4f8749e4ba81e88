"""`generate(watch=)` against `model.generate` with plain hooks, for 32 new tokens of SmolLM2-135M-Instruct.

Each vector is read at a layer of its own. Timing drift exceeds the cost of `watch`, so the note gives the
median ratio of consecutive runs.
"""

from contextlib import ExitStack
from functools import partial
from statistics import median

import pytest
import torch

import steer_kernels as sk
from bench import capture_models
from bench.measure import measure_seconds, record_benchmark
from steer_kernels.models.structure import get_blocks
from tests.support.steering import make_random_vector

TOKEN_COUNT = 32


def score_last_token(direction, scores, _, __, output):
    scores.append(output[:, -1].float() @ direction)


def watch_with_plain_hooks(model, tokenizer, texts, vectors):
    """Return the scores [prompts, vectors, tokens]. The last token is scored only once it is fed back."""
    inputs, scores = tokenizer(texts, return_tensors="pt").to(model.device), [[] for _ in vectors]
    with ExitStack() as stack:
        for vector, own_scores in zip(vectors, scores, strict=True):
            ((layer, direction),) = vector.directions.items()
            hook = partial(score_last_token, direction.to(model.device), own_scores)
            stack.enter_context(get_blocks(model)[layer].register_forward_hook(hook))
        model.generate(**inputs, max_new_tokens=TOKEN_COUNT + 1, do_sample=False)
    return torch.stack([torch.stack(steps[1:], 1) for steps in scores], 1).cpu()


@pytest.mark.parametrize("contender", ["steer_kernels", "plain hooks"])
@pytest.mark.parametrize(("prompt_count", "vector_count"), [(1, 1), (1, 16), (8, 16)])
def test_watch(benchmark, prompt_count, vector_count, contender):
    model, tokenizer = capture_models.load_benchmark_model("smollm2")
    model.generation_config.eos_token_id = tokenizer.eos_token = None
    vectors = [make_random_vector([8 + k], width=model.config.hidden_size) for k in range(vector_count)]
    texts = [f"Describe a walk of {number + 2} hours." for number in range(prompt_count)]

    def run_ours(watch=vectors):
        return sk.generate(model, tokenizer, texts, watch=watch, chat=False, max_new_tokens=TOKEN_COUNT)

    def run_peer():
        return watch_with_plain_hooks(model, tokenizer, texts, vectors)

    group = f"generate, batch of {prompt_count}, watching {vector_count}"
    if contender == "plain hooks":
        record_benchmark(benchmark, run_peer, group, contender, rounds=3)
        return
    rows = run_ours()
    assert [row.text for row in rows] == [row.text for row in run_ours(None)]
    if model.dtype == torch.float32:  # in 16 bits, greedy answers drift apart
        torch.testing.assert_close(
            torch.tensor([r.token_scores for r in rows]), run_peer(), rtol=0, atol=0.01
        )
    ratio = median(measure_seconds(run_ours) / measure_seconds(lambda: run_ours(None)) for _ in range(3))
    note = f"{ratio:.2f}× the time without `watch`"
    record_benchmark(benchmark, run_ours, group, contender, rounds=3, note=note)
