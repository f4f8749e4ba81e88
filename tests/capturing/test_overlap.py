"""Capture with tokenisation on a worker thread, as on an accelerator, gives the results of one chunk."""

import random
import threading
from functools import partial

import pytest
import torch

import steer_kernels as sk
from steer_kernels.capturing import corpus
from steer_kernels.capturing.options import CaptureOptions
from steer_kernels.text import encoding, prefetch
from tests.support.capturing import record_passes
from tests.support.models import CONTEXT, LAYERS, WIDTH, make_tiny_model, make_tiny_tokenizer

MODEL, TOKENIZER = make_tiny_model(), make_tiny_tokenizer(chat=True)
STEMS = [f"{letter} long shared stem " * 3 for letter in "ABCD"]
PAIRS = [(f"{stem}{number} up", f"{stem}{number} down") for stem in STEMS for number in (1, 2, 3, 3)]
random.Random(0).shuffle(PAIRS)
POSITIVES, NEGATIVES = map(list, zip(*PAIRS, strict=True))
assert_close = partial(torch.testing.assert_close, atol=1e-4, rtol=1e-4)


@pytest.fixture
def enable_overlap(monkeypatch):
    def enable():
        monkeypatch.setattr(corpus, "_OVERLAP_DEVICE_TYPES", ("cpu",))
        monkeypatch.setattr(prefetch, "FIRST_CHUNK_SIZE", 4)
        monkeypatch.setattr(prefetch, "CHUNK_SIZE", 4)

    return enable


def run_every_pass(texts):
    create_corpus = partial(corpus.Corpus.from_texts, MODEL, TOKENIZER, texts, "all", CaptureOptions())
    activations, means = create_corpus().capture_activations(), create_corpus().compute_means()
    streamed = create_corpus()
    projections = torch.from_numpy(streamed.compute_projections(torch.eye(LAYERS, WIDTH)))
    tensors = create_corpus().capture_rows(), streamed.sample_texts(3).capture_rows(), projections
    return (*tensors, activations.token_means, means.positive, means.negative), activations.encoding.to_json()


@pytest.mark.parametrize(
    "texts", [sk.load_pairs(PAIRS), sk.Labelled(POSITIVES, NEGATIVES[:5])], ids=["pairs", "labelled"]
)
def test_every_pass_gives_the_same_result(enable_overlap, texts):
    expected, expected_encoding = run_every_pass(texts)
    enable_overlap()
    actual, actual_encoding = run_every_pass(texts)
    assert_close(actual, expected)
    assert actual_encoding == expected_encoding


def test_prompts_keep_their_order(enable_overlap):
    expected = sk.capture_prompts(MODEL, TOKENIZER, POSITIVES).rows
    enable_overlap()
    assert_close(sk.capture_prompts(MODEL, TOKENIZER, POSITIVES).rows, expected)


def test_each_shared_stem_still_runs_once(enable_overlap):
    enable_overlap()
    sk.capture(MODEL, TOKENIZER, PAIRS)
    with record_passes(MODEL) as passes:
        sk.capture(MODEL, TOKENIZER, PAIRS)
    node_count = 1 + len(STEMS[0]) + 3 * len("1 updown")
    assert [inputs["input_ids"].shape for inputs in passes] == [(1, node_count)] * len(STEMS)


def test_later_chunks_are_tokenised_while_the_model_runs(enable_overlap, monkeypatch):
    enable_overlap()
    model_started, tokenize, waits = threading.Event(), encoding._tokenize, []

    def tokenize_after_start(*args):
        waits.append(not waits or model_started.wait(300))
        return tokenize(*args)

    monkeypatch.setattr(encoding, "_tokenize", tokenize_after_start)
    with MODEL.register_forward_pre_hook(lambda *_: model_started.set()):
        sk.capture(MODEL, TOKENIZER, PAIRS)
    assert waits == [True] * len(STEMS)


@pytest.mark.parametrize(
    ("pairs", "options", "message"),
    [
        ([("zz", "z" * CONTEXT), *PAIRS], {}, "negative text of pair 1 has 257 tokens"),
        (
            sk.Labelled([*POSITIVES, [{"role": "user", "content": "Hi"}]], NEGATIVES),
            {},
            "text 17 is a chat and .* is plain text",
        ),
        (PAIRS, {"template_options": {"note": "Hi"}}, "has no effect"),
    ],
)
def test_errors_name_a_text_by_its_original_index(enable_overlap, pairs, options, message):
    enable_overlap()
    with pytest.raises(sk.InputError, match=message):
        sk.capture(MODEL, TOKENIZER, pairs, **options)
