"""`steer-kernels serve`."""

import json
import os
import sys
from typing import Annotated

from typer import Argument

import steer_kernels as sk
from steer_kernels.cli.flags import flag
from steer_kernels.errors import InputError
from steer_kernels.serving.options import PLUGIN_NAME, WORKER_EXTENSION, ServingOptions, validate_vllm_version


def serve(
    *,
    model: Annotated[str, flag("--model", "A Hugging Face model id or a directory.", metavar="NAME")],
    options: ServingOptions,
    host: Annotated[str, flag("--host", "The address to listen on.", metavar="ADDRESS")] = "127.0.0.1",
    port: Annotated[int, flag("--port", "The port to listen on.", metavar="N")] = 8000,
    vllm_arguments: Annotated[
        list[str] | None, Argument(help="Options of `vllm serve`.", metavar="[-- VLLM_OPTIONS...]")
    ] = None,
) -> None:
    """Start vLLM's OpenAI-compatible server, in which each request chooses its own steering."""
    if not host:  # vLLM would listen on every interface
        raise InputError("--host is empty; pass an address, such as 0.0.0.0 for every interface")
    if any(word.replace("_", "-").startswith("--additional-config") for word in vllm_arguments or ()):
        raise InputError(
            "--additional-config would replace the vectors; "
            f'run `vllm serve` instead, with a "{PLUGIN_NAME}" entry in it'
        )
    validate_vllm_version()
    for path in options.find_vector_files().values():
        sk.load(path)  # vLLM would report an unreadable file later, and with a traceback
    environment = os.environ | {"VLLM_NO_USAGE_STATS": "1"}
    if "VLLM_PLUGINS" in environment:
        environment["VLLM_PLUGINS"] += f",{PLUGIN_NAME}"
    command = [
        *(sys.executable, "-P", "-m", "vllm.entrypoints.cli.main", "serve", model),
        *("--host", host, "--port", str(port), "--additional-config", json.dumps(options.to_config())),
        *("--worker-extension-cls", WORKER_EXTENSION),  # which raises if the plug-in is not installed
        *(vllm_arguments or ()),
    ]
    os.execve(sys.executable, command, environment)
