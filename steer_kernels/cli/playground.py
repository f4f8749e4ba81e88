"""`steer-kernels playground`."""

import socket
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from steer_kernels.cli import output
from steer_kernels.cli.flags import flag
from steer_kernels.cli.inputs import load_vector
from steer_kernels.cli.options import AnyModel, ModelOptions
from steer_kernels.errors import InputError
from steer_kernels.options import option
from steer_kernels.playground.options import PlaygroundOptions
from steer_kernels.storage.directories import find_named_files
from steer_kernels.storage.formats import VECTOR_SUFFIXES

if TYPE_CHECKING:
    from steer_kernels.models.types import Model

_HOST = "127.0.0.1"
_VECTOR_HELP = "A vector, or a directory of them. Each gets a slider. Repeatable."


class SingleProcessModelOptions(ModelOptions):
    tensor_parallel: bool = option(False, "Not supported: only one rank would get the requests.", flag=False)


def playground(
    *,
    model: SingleProcessModelOptions,
    paths: Annotated[list[Path] | None, flag("--vector", _VECTOR_HELP, metavar="PATH")] = None,
    any_model: AnyModel = False,
    options: PlaygroundOptions,
) -> None:
    """Chat with the plain and the steered model side by side, in a browser."""
    name = model.require_name()
    if any_model and not paths:
        raise InputError("--any-model needs a vector: give one with --vector")
    if not find_spec("gradio"):
        raise InputError("playground needs gradio: pip install 'steer-kernels[playground]'")
    files = find_named_files(paths or (), VECTOR_SUFFIXES, "vector")
    with _open_listener(options.port) as listener:
        from steer_kernels.playground.page import PlaygroundPage
        from steer_kernels.playground.server import serve_page
        from steer_kernels.playground.session import NamedVector
        from steer_kernels.playground.worker import ModelWorker

        vectors = [
            NamedVector(label, load_vector(path, any_model=any_model), str(path))
            for label, path in files.items()
        ]
        worker = ModelWorker(*model.load(), vectors, options)
        keywords = _build_loading_keywords(model, worker.model)
        create_page = partial(PlaygroundPage, worker, name, keywords, options.max_strength)
        with suppress(KeyboardInterrupt), serve_page(listener, create_page) as server_thread:
            output.print_line(
                f"Open http://{_HOST}:{listener.getsockname()[1]} in a browser. Ctrl+C stops it."
            )
            server_thread.join()


def _open_listener(port: int) -> socket.socket:
    try:
        return socket.create_server((_HOST, port))
    except OSError as error:
        raise InputError(f"cannot listen on --port {port}: {error.strerror}; select another port") from None


def _build_loading_keywords(options: ModelOptions, model: "Model") -> dict[str, Any]:
    """Return the keywords with which `from_pretrained` loads the model as the command did."""
    keywords = {
        "dtype": str(model.dtype).removeprefix("torch."),
        "device_map": options.device if options.device == "auto" else str(model.device),
        "revision": options.revision,
        "trust_remote_code": options.trust_remote_code,
    }
    return {name: value for name, value in keywords.items() if value}
