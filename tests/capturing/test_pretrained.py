import pytest

import steer_kernels as sk
from steer_kernels.models.loading import load_model, load_tokenizer
from steer_kernels.text.preview import preview_texts
from steer_kernels.values.encoding import Encoding
from tests.support.capturing import assert_rows_match, capture_individually, is_tree, record_passes

pytestmark = pytest.mark.hub


@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_trees_equal_single_runs(name):
    model, tokenizer = load_model(name, device="cpu"), load_tokenizer(name)
    question = "Is the sea calm today?\n(A) Yes\n(B) No\n\n"
    pairs = [sk.Pair("(A)", "(B)", prompt=question), sk.Pair("It is calm.", "It is wild.", prompt="And now?")]
    assert [text.read for text in preview_texts(tokenizer, sk.load_pairs(pairs), Encoding())] == [
        "A",
        "B",
        ".",
        ".",
    ]
    pairs[0] = sk.Pair("Yes", "No", prompt=question)
    with record_passes(model) as passes:
        activations = sk.capture(model, tokenizer, pairs)
    assert is_tree(passes[-1])
    assert_rows_match(activations, capture_individually(model, tokenizer, pairs))
    assert len(activations.model.revision) == 40
