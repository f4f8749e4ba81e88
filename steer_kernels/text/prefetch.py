"""Tokenisation on a worker thread, so that it overlaps with the device's work."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

from steer_kernels.report.progress import suppress_progress

FIRST_CHUNK_SIZE = 512  # the device is idle until the first chunk is encoded
CHUNK_SIZE = 4096


def split_into_chunks(count: int) -> list[slice]:
    """Return consecutive slices that cover `count` texts: a short one first, then those of `CHUNK_SIZE`."""
    stops = [*range(min(FIRST_CHUNK_SIZE, CHUNK_SIZE), count, CHUNK_SIZE), count] if count else []
    return list(map(slice, [0, *stops], stops))


@contextmanager
def prefetch[T, R](encode: Callable[[T], R], chunks: Iterable[T]) -> Iterator[Iterator[R]]:
    """Yield an iterator of `encode(chunk)` for each chunk, in order, computed ahead on one worker thread.

    The worker never waits for the consumer, and its first exception is raised at the consumer's next
    iteration, whichever chunk it came from. An invalid last text is therefore rejected without running the
    model on all texts before it. The consumer must not use the tokenizer inside the `with` block.
    """
    errors: list[Exception] = []

    def encode_chunk(chunk: T) -> R:
        if errors:
            raise errors[0]
        try:
            with suppress_progress():
                return encode(chunk)
        except Exception as error:
            errors.append(error)
            raise

    def iterate_results(pending: list[Future[R]]) -> Iterator[R]:
        while pending:
            if errors:
                raise errors[0]
            yield pending.pop().result()

    executor = ThreadPoolExecutor(1, "steer_kernels_encoding")
    try:
        yield iterate_results([executor.submit(encode_chunk, chunk) for chunk in chunks][::-1])
    finally:
        executor.shutdown(cancel_futures=True)
