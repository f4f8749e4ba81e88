"""Labelled texts, repeated pairs and running sums stay on the device."""

import pytest
import torch

import steer_kernels as sk
from steer_kernels.probing import source
from tests.support.models import PAIRS, make_tiny_model, make_tiny_tokenizer

pytestmark = pytest.mark.gpu
TEXTS = sk.Labelled([calm for calm, _ in PAIRS], [wild for _, wild in PAIRS[:5]])


@pytest.mark.parametrize(
    "texts", [TEXTS, [*PAIRS, PAIRS[0], (PAIRS[1][0],) * 2]], ids=["labelled", "repeated"]
)
def test_the_gpu_matches_the_cpu(monkeypatch, texts):
    model, tokenizer, options = (
        make_tiny_model(),
        make_tiny_tokenizer(),
        {"layers": [1, 2], "backend": "torch"},
    )

    def compute_results():
        best = sk.optimize(
            model, tokenizer, texts, folds=2, permutations=3, steps=3, standardize=True, **options
        ).best
        vector = sk.train(model, tokenizer, texts, **options)
        assert vector.directions[1].device == model.device
        return [best.margin, *vector.levels[1], sk.evaluate(model, tokenizer, texts, vector)[0].effect]

    expected = compute_results()
    model.to(torch.device("cuda"))
    assert compute_results() == pytest.approx(expected, rel=1e-3, abs=1e-5)
    monkeypatch.setattr(source, "_is_too_large", lambda corpus: True)
    assert compute_results() == pytest.approx(expected, rel=1e-3, abs=1e-5)
