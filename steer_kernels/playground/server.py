"""The HTTP server. It listens on loopback, and exposes only the routes that the page uses."""

import logging
import os
import re
import socket
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Thread
from typing import Any

import gradio as gr
import uvicorn
from fastapi import FastAPI
from fastapi.datastructures import Headers
from fastapi.middleware.trustedhost import TrustedHostMiddleware
from fastapi.responses import PlainTextResponse

from steer_kernels.playground.page import PlaygroundPage

_MAX_UPLOAD_SIZE = "20mb"
_SHUTDOWN_TIMEOUT = 1  # seconds
# Gradio's other routes serve the files in its cache, proxy other hosts and store sessions.
_ALLOWED_PATHS = re.compile(
    r"/(config|theme\.css|favicon\.ico|manifest\.json|(assets|static|svelte)/.+)?"
    r"|/gradio_api/(info|app_id|upload|upload_progress|queue/(join|data)|run/\w+|heartbeat/\w+)"
)
# Gradio needs inline scripts and `eval`. The policy keeps the browser from contacting any other host.
_CONTENT_SECURITY_POLICY = (
    "default-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob:; form-action 'self'; frame-ancestors 'none'"
)


class _RouteFilter:
    """ASGI middleware that rejects unused routes and other sites' requests, and sets the security policy."""

    def __init__(self, app: Callable[..., Any]) -> None:
        self._app = app

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        async def send_with_policy(message: Any) -> None:
            if message["type"] == "http.response.start":
                policy = (b"content-security-policy", _CONTENT_SECURITY_POLICY.encode())
                message["headers"] = [*message.get("headers", ()), policy]
            await send(message)

        app = self._app
        if scope["type"] != "lifespan":
            headers = Headers(scope=scope)
            if not _ALLOWED_PATHS.fullmatch(scope["path"]):
                app = PlainTextResponse("Not found", 404)
            elif "origin" in headers and headers["origin"].partition("://")[2] != headers["host"]:
                app = PlainTextResponse("Cross-origin requests are not allowed", 403)
        await app(scope, receive, send_with_policy)


@contextmanager
def serve_page(listener: socket.socket, create_page: Callable[[], PlaygroundPage]) -> Iterator[Thread]:
    """Serve the page from a thread, which is yielded, until the block ends. Uploads are then deleted."""
    with ExitStack() as stack:
        # Gradio's default is one directory for all users of the machine, and only this variable changes it.
        os.environ["GRADIO_TEMP_DIR"] = stack.enter_context(TemporaryDirectory(prefix="steer-kernels-"))
        stack.callback(os.environ.pop, "GRADIO_TEMP_DIR")
        page = create_page()
        app = FastAPI(openapi_url=None)
        app.add_middleware(_RouteFilter)
        app.add_middleware(TrustedHostMiddleware, allowed_hosts=["127.0.0.1", "localhost"])  # DNS rebinding
        font = gr.themes.LocalFont("IBM Plex Sans", weights=(400, 700))  # Gradio's file for 600 is a subset
        theme = gr.themes.Default(primary_hue="indigo", font=[font, "sans-serif"])
        theme.set(body_text_color_subdued="*neutral_500", body_text_color_subdued_dark="*neutral_400")
        gr.mount_gradio_app(
            app,
            page.blocks,
            "/",
            theme=theme,
            css_paths=Path(__file__).with_name("page.css"),
            max_file_size=_MAX_UPLOAD_SIZE,
            footer_links=[],
            run_history=False,
            ssr_mode=False,
            mcp_server=False,
        )
        config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT)
        server = uvicorn.Server(config)
        thread = Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield thread
        finally:
            page.worker.close()
            # Open tabs hold streams that never end, and uvicorn logs a traceback when it cancels each one.
            logging.getLogger("uvicorn.error").setLevel(logging.CRITICAL)
            server.should_exit = True
            thread.join()
