"""Compare with the results that Ster, an independent implementation, recorded for its toy model."""

import json

import pytest

import steer_kernels as sk
from steer_kernels.models.loading import load_model, load_tokenizer


def assert_recorded_results(directory, backend):
    model, tokenizer = load_model(directory / "model"), load_tokenizer(directory / "model")
    inputs = model, tokenizer, sk.load_pairs(directory / "pairs.json")
    expected = json.loads((directory / "expected.json").read_text())
    for row in expected["train"]:
        vector = sk.train(*inputs, method=row["method"], layers=row["layer"], backend=backend)
        (scored,) = sk.evaluate(*inputs, vector)
        assert vector.accuracies[row["layer"]] == scored.accuracy == row["accuracy"]
        assert [vector.margins[row["layer"]], scored.margin] == pytest.approx([row["margin"]] * 2, abs=1e-5)
    result, selected = sk.optimize(*inputs, backend=backend), expected["optimize"]
    assert (result.best.layer, result.best.method) == (selected["layer"], selected["method"])
    assert result.vector.accuracies == {selected["layer"]: selected["refit_accuracy"]}
    assert result.vector.margins == pytest.approx({selected["layer"]: selected["refit_margin"]}, abs=1e-5)
    assert result.vector.trait == "calm"
