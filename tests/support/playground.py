"""A playground on a tiny model, served on a free loopback port."""

import socket
from contextlib import contextmanager
from functools import partial

import steer_kernels as sk
from steer_kernels.playground.options import PlaygroundOptions
from steer_kernels.playground.session import NamedVector
from steer_kernels.playground.worker import ModelWorker
from tests.support.models import PAIRS

MARKUP = '<img src=x onerror="window.injected=1"> **b** ${1+1} {{x}} `q` &amp;'
CHAT_PAIRS = [sk.Pair(*sides, prompt=f"Q{index}?") for index, sides in enumerate(PAIRS)]


def create_worker(model, tokenizer, vectors, **options):
    named = [NamedVector(name, vector, f"{name}.safetensors") for name, vector in vectors.items()]
    return ModelWorker(model, tokenizer, named, PlaygroundOptions(**options))


@contextmanager
def serve_worker(worker):
    """Yield the page's URL."""
    from steer_kernels.playground.page import PlaygroundPage
    from steer_kernels.playground.server import serve_page

    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        serve_page(listener, partial(PlaygroundPage, worker, "tiny", {}, 50)),
    ):
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
