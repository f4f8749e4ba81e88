"""The server's routes, headers and files."""

import json
import os
import threading
import time
from concurrent.futures import CancelledError
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

import pytest

import steer_kernels as sk
from tests.support.models import make_tiny_model, make_tiny_tokenizer
from tests.support.playground import create_worker, serve_worker

pytest.importorskip("gradio")

TIMEOUT = 60  # seconds


@pytest.fixture(scope="module")
def address():
    with serve_worker(create_worker(make_tiny_model(), make_tiny_tokenizer(), {})) as url:
        upload_directory = Path(os.environ["GRADIO_TEMP_DIR"])
        yield url.removeprefix("http://")
    assert not upload_directory.exists()


def send_request(address, path, body=None, **headers):
    connection = HTTPConnection(address, timeout=TIMEOUT)
    connection.request("GET" if body is None else "POST", path, body, headers)
    with connection.getresponse() as response:
        content = response.read()
    connection.close()
    return response, content


def upload_file(address, content, **headers):
    disposition = b'Content-Disposition: form-data; name="files"; filename="pairs.csv"'
    body = b"--b\r\n" + disposition + b"\r\n\r\n" + content + b"\r\n--b--\r\n"
    headers["Content-Type"] = "multipart/form-data; boundary=b"
    return send_request(address, "/gradio_api/upload", body, **headers)


def test_the_page_disables_analytics_and_other_hosts(address):
    response, content = send_request(address, "/config")
    config = json.loads(content)
    assert (config["analytics_enabled"], config["stylesheets"]) == (False, [])
    assert response.getheader("Content-Security-Policy").startswith("default-src 'self' ")


def test_an_upload_is_private_and_never_served(address):
    (path,) = json.loads(upload_file(address, b"positive,negative\na,b\n")[1])
    assert Path(path).read_text() == "positive,negative\na,b\n"
    assert Path(path).parents[1].stat().st_mode & 0o077 == 0
    for route in (f"file={path}", f"file/{path}", f"file={__file__}", "deep_link?session_hash=a"):
        assert send_request(address, f"/gradio_api/{route}")[0].status == 404


def test_only_the_pages_own_origin_is_accepted(address):
    port = address.partition(":")[2]
    assert send_request(address, "/config", Host=f"localhost:{port}")[0].status == 200
    assert send_request(address, "/config", Host=f"other.invalid:{port}")[0].status == 400
    assert upload_file(address, b"a", Origin=f"http://{address}")[0].status == 200
    assert upload_file(address, b"a", Origin="http://other.invalid")[0].status == 403


def test_a_closed_tab_cancels_its_job(address, monkeypatch):
    is_cancelled = threading.Event()

    def stream_until_cancelled(*arguments, stream, **keywords):
        for _ in range(20 * TIMEOUT):
            time.sleep(0.05)
            try:
                stream("word ")
            except CancelledError:
                is_cancelled.set()
                raise

    monkeypatch.setattr(sk, "generate", stream_until_cancelled)
    config = json.loads(send_request(address, "/config")[1])
    properties = {component["id"]: component["props"] for component in config["components"]}
    (event,) = (event for event in config["dependencies"] if "submit" in dict(event["targets"]).values())
    inputs = [properties[index] for index in event["inputs"]]
    data = ["Why?" if item.get("label") == "Message" else item.get("value") for item in inputs]
    body = json.dumps({"data": data, "fn_index": event["id"], "session_hash": "tab"})
    send_request(address, "/gradio_api/queue/join", body, **{"Content-Type": "application/json"})
    connection = HTTPConnection(address, timeout=TIMEOUT)
    connection.request("GET", "/gradio_api/queue/data?session_hash=tab")
    with closing(connection), connection.getresponse() as events:
        assert any(b"word" in line for line in events)
        assert not is_cancelled.is_set()
    assert is_cancelled.wait(TIMEOUT)
