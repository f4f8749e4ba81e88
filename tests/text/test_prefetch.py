from threading import Event

import pytest
from hypothesis import given
from hypothesis import strategies as st

import steer_kernels as sk
from steer_kernels.text import prefetch as prefetch_module
from steer_kernels.text.encoding import encode_texts, prefetch_encoded
from steer_kernels.text.prefetch import prefetch, split_into_chunks
from steer_kernels.values.encoding import Encoding
from tests.support.models import PAIRS, make_tiny_tokenizer

TOKENIZER = make_tiny_tokenizer(chat=True)
TIMEOUT = 60


@given(st.integers(0, 20_000))
def test_chunks_partition_the_texts(count):
    chunks = [range(count)[chunk] for chunk in split_into_chunks(count)]
    assert all(chunks)
    assert [index for chunk in chunks for index in chunk] == list(range(count))


def test_a_late_error_is_raised_before_earlier_chunks_are_consumed(monkeypatch):
    has_failed = Event()

    def encode_chunk(index):
        if index == 5:
            raise sk.InputError("chunk 5 is invalid")
        return index

    class Executor(prefetch_module.ThreadPoolExecutor):
        def submit(self, *arguments):
            future = super().submit(*arguments)
            future.add_done_callback(lambda done: done.exception() and has_failed.set())
            return future

    monkeypatch.setattr(prefetch_module, "ThreadPoolExecutor", Executor)
    with prefetch(encode_chunk, range(6)) as results:
        assert has_failed.wait(TIMEOUT)
        with pytest.raises(sk.InputError, match="chunk 5"):
            next(results)


@pytest.mark.parametrize(
    "texts",
    [sk.load_pairs(PAIRS), sk.Labelled(["b b", "a long a"], ["c c", "a b", "d d"]), ["c", "aaa", "b", "ab"]],
    ids=["pairs", "labelled", "prompts"],
)
def test_prefetched_chunks_match_one_encoding(texts, monkeypatch):
    monkeypatch.setattr(prefetch_module, "CHUNK_SIZE", 2)
    expected, actual = encode_texts(TOKENIZER, texts, Encoding()), {}
    with prefetch_encoded(TOKENIZER, texts, Encoding()) as chunks:
        for indices, chunk in chunks:
            assert [chunk.label(i) for i in range(len(indices))] == list(map(expected.label, indices))
            actual.update(zip(indices, chunk.texts, strict=True))
    assert actual == dict(enumerate(expected.texts))
    assert chunk.encoding.to_json() == expected.encoding.to_json()
