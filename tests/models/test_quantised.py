"""Models in bitsandbytes' 4 and 8 bits, which run on a CPU too."""

import pytest
import torch

import steer_kernels as sk
from steer_kernels.models.loading import load_model
from tests.support.models import PAIRS, compute_block_outputs, make_tiny_model, make_tiny_tokenizer

pytest.importorskip("bitsandbytes")

TOKENIZER = make_tiny_tokenizer()


def make_unquantised_model(seed=0):
    return make_tiny_model(
        seed=seed, hidden_size=64, head_dim=16, intermediate_size=128, initializer_range=0.05
    )


@pytest.fixture(scope="module", params=["load_in_4bit", "load_in_8bit"])
def quantised(request, tmp_path_factory):
    """Quantised by transformers, saved, and loaded again as the command would."""
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    full, packed = tmp_path_factory.mktemp("full"), tmp_path_factory.mktemp("quantised")
    make_unquantised_model().save_pretrained(full)
    config = BitsAndBytesConfig(**{request.param: True}, bnb_4bit_quant_type="nf4")
    model = AutoModelForCausalLM.from_pretrained(full, quantization_config=config, device_map="cpu")
    model.save_pretrained(packed)
    model = load_model(packed, device="cpu")
    assert not model.model.layers[0].mlp.up_proj.weight.is_floating_point()
    return model


def test_capture_agrees_with_single_runs(quantised):
    captured = sk.capture(quantised, TOKENIZER, PAIRS).positive
    expected = torch.stack(
        [compute_block_outputs(quantised, TOKENIZER.encode(text))[:, -1] for text, _ in PAIRS], 1
    )
    assert ((captured - expected).norm(dim=-1) / expected.norm(dim=-1)).max() < 0.04  # as for bf16


def test_steering_adds_the_vector(quantised):
    vector, ids = sk.train(quantised, TOKENIZER, PAIRS, layers=1), TOKENIZER.encode("The sea")
    baseline = compute_block_outputs(quantised, ids)[1]
    with sk.steer(quantised, vector, 2):
        steered = compute_block_outputs(quantised, ids)[1]
    torch.testing.assert_close(steered, baseline + 2 * vector.offsets[1])
    rows = sk.generate(quantised, TOKENIZER, "The sea", vector, [0, 30], max_new_tokens=6)
    assert rows[0].text != rows[1].text


def test_a_quantised_model_matches_its_source_model(quantised):
    full = make_unquantised_model()
    from_quantised, from_full = (sk.train(model, TOKENIZER, PAIRS, layers=1) for model in (quantised, full))
    assert from_quantised.directions[1] @ from_full.directions[1] > 0.9
    for model, vector in ((full, from_quantised), (quantised, from_full)):
        assert sk.evaluate(model, TOKENIZER, PAIRS, vector)[0].margin > 0
    with pytest.raises(sk.InputError, match="another model"):
        sk.evaluate(make_unquantised_model(seed=1), TOKENIZER, PAIRS, from_quantised)
