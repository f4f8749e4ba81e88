"""`tune` with every default, on a pretrained model. It takes minutes: `make test-defaults` runs it."""

from statistics import fmean, median

import pytest

import steer_kernels as sk
from bench.quality.judges import is_repetitive
from bench.quality.run import TRAITS
from bench.quality.traits import DEVELOPMENT_PROMPTS
from steer_kernels.models.loading import load_model, load_tokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TRAIT, PROMPTS = TRAITS["grateful"], DEVELOPMENT_PROMPTS[:8]


@pytest.mark.hub
@pytest.mark.timeout(900)
def test_default_tuning_adds_the_trait_and_retains_length_and_facts():
    model, tokenizer = load_model(MODEL, device="cpu").float(), load_tokenizer(MODEL)
    tuned = sk.tune(model, tokenizer, TRAIT.pairs)
    print(tuned)
    assert tuned.steers
    assert tuned.best.length >= 0.75
    assert tuned.best.facts >= 0.85

    rows = sk.generate(model, tokenizer, PROMPTS, tuned.vector, [-1, 0, 1], max_new_tokens=192)
    negative, plain, steered = ([row.text for row in rows[start::3]] for start in range(3))
    assert fmean(map(TRAIT.judge, steered)) >= fmean(map(TRAIT.judge, plain)) + 0.25
    for answers in (negative, steered):
        assert median(map(len, answers)) >= 0.6 * median(map(len, plain))
        assert sum(map(is_repetitive, answers)) <= sum(map(is_repetitive, plain)) + 2
