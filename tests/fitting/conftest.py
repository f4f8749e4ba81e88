import pytest

import steer_kernels as sk
from tests.support.activations import force_regime

FAST_BACKENDS = [("torch", "gram"), ("torch", "rows"), ("native", "gram"), ("native", "rows")]


@pytest.fixture(params=FAST_BACKENDS, ids="-".join)
def fast_backend(request):
    """Each fast CPU backend, in each regime in which it has code of its own."""
    backend, regime = request.param
    with force_regime(regime):
        yield backend


@pytest.fixture(params=[("reference", "gram"), *FAST_BACKENDS], ids="-".join)
def backend(request):
    backend, regime = request.param
    with force_regime(regime):
        yield backend


@pytest.fixture(scope="session")
def gpt2_activations():
    """[12, 24, 768]: happy and sad sentences, at the last token."""
    from steer_kernels.models.loading import load_model, load_tokenizer

    name = "openai-community/gpt2"
    moods = [("happy", "sad"), ("cheerful", "gloomy"), ("delighted", "miserable"), ("hopeful", "hopeless")]
    stems = ["I feel", "She seemed", "The news made him", "We were all", "Today they are", "My dog looks"]
    pairs = [
        (f"{stem} {positive} now.", f"{stem} {negative} now.")
        for stem in stems
        for positive, negative in moods
    ]
    activations = sk.capture(load_model(name, device="cpu"), load_tokenizer(name), pairs)
    return activations.positive, activations.negative
