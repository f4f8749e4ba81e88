"""`steer-kernels serve`, through HTTP on loopback."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress

import httpx
import psutil
import pytest

from tests.serving.engine.engines import ENGINE_OPTIONS, TOKENS, TOLERANCE, Checkpoint
from tests.support.serving import DOCUMENTS

PRINTABLE_TOKEN_COUNT = 94
MESSAGES = [{"role": "user", "content": "Hello"}]
BODIES = {
    "/v1/completions": {"prompt": "Hello", "max_tokens": 3},
    "/v1/chat/completions": {"messages": MESSAGES, "max_tokens": 3},
    "/v1/responses": {"input": "Hello", "max_output_tokens": 3},
}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """Greedy answers are printable ASCII, so that their text identifies their tokens."""
    checkpoint = Checkpoint.create(tmp_path_factory.mktemp("server"), "qwen3")
    checkpoint.model.lm_head.weight.data[PRINTABLE_TOKEN_COUNT:] = 0
    checkpoint.model.save_pretrained(checkpoint.directory / "model")
    return checkpoint


@pytest.fixture(scope="module")
def server(checkpoint):
    """Yield the process and its port."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    arguments = f"serve --model model --vector vectors --removal-layers all --port {port} --".split()
    arguments += [
        f"--{key}" if value is True else f"--{key}={value}" for key, value in ENGINE_OPTIONS.items()
    ]
    command = [sys.executable, "-m", "steer_kernels", *arguments]
    environment = os.environ | {"VLLM_WORKER_MULTIPROC_METHOD": "spawn"}  # the default of `vllm serve`
    with subprocess.Popen(
        command, cwd=checkpoint.directory, env=environment, start_new_session=True
    ) as process:
        try:
            yield process, port
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@pytest.fixture(scope="module")
def client(server):
    process, port = server
    with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=300, trust_env=False) as client:
        while process.poll() is None:
            with suppress(httpx.TransportError):
                if client.get("/health").is_success:
                    break
            time.sleep(0.5)
        assert process.returncode is None
        yield client


def test_listens_on_loopback_only(server, client):
    parent = psutil.Process(server[0].pid)
    connections = [c for process in (parent, *parent.children(True)) for c in process.net_connections("tcp")]
    assert {c.laddr.ip for c in connections if c.status == psutil.CONN_LISTEN} == {"127.0.0.1"}


@pytest.mark.parametrize("document", DOCUMENTS)
def test_completions_match_steer(checkpoint, client, document):
    body = {"prompt": TOKENS[:40], "max_tokens": 2, "n": 2, "seed": 0, "logprobs": 1, "ignore_eos": True}
    response = client.post("/v1/completions", json=body | {"steering": document, "return_token_ids": True})
    assert response.status_code == 200, response.text
    for choice in response.json()["choices"]:
        answer, values = choice["token_ids"], choice["logprobs"]["token_logprobs"]
        logprobs = [{token_id: value} for token_id, value in zip(answer, values, strict=True)]
        assert checkpoint.compute_error(document, TOKENS[:40], answer, logprobs) < TOLERANCE


def test_responses_match_steer(checkpoint, client):
    options = {
        "include": ["message.output_text.logprobs"],
        "top_logprobs": 1,
        "enable_response_messages": True,
    }
    body = BODIES["/v1/responses"] | options | {"temperature": 0, "steering": DOCUMENTS[2]}
    response = client.post("/v1/responses", json=body).json()
    prompt, answer = (response[key][0]["tokens"] for key in ("input_messages", "output_messages"))
    entries = response["output"][0]["content"][0]["logprobs"]
    logprobs = [{token_id: entry["logprob"]} for token_id, entry in zip(answer, entries, strict=True)]
    assert checkpoint.compute_error(DOCUMENTS[2], prompt, answer, logprobs) < TOLERANCE


def test_each_form_of_a_chat_request_gives_the_same_answer(client):
    def post_request(path, **body):
        response = client.post(path, json={"model": "model", "temperature": 0, **body})
        assert response.status_code == 200, response.text
        return response

    def generate_text(**body):
        response = post_request("/v1/chat/completions", **BODIES["/v1/chat/completions"], **body)
        if not body.get("stream"):
            return response.json()["choices"][0]["message"]["content"]
        chunks = [json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {")]
        return "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks)

    document = {"edits": [{"add": "tuned", "strength": -8}], "positions": "answer"}
    expected, xargs = generate_text(steering=document), {"steering": json.dumps(document)}
    assert len(expected) == 3
    assert expected != generate_text()
    assert generate_text(vllm_xargs=xargs) == generate_text(steering=document, stream=True) == expected
    response = post_request("/v1/messages", messages=MESSAGES, max_tokens=3, vllm_xargs=xargs)
    assert response.json()["content"][0]["text"] == expected


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", BODIES)
def test_invalid_steering_gets_status_400(client, path, stream):
    for fields, message in [
        ({"steering": {"edits": [{"add": "vectors/calm.safetensors"}]}}, "expected one of ['calm', 'tuned']"),
        ({"steering": {"edits": [{"add": "calm", "strength": 1e9}]}}, "use a smaller strength"),
        ({"steering": {"edits": [{"add": "calm"}] * 9}}, "max_edits is 8"),
        ({"steering": "\ud800"}, "steering"),
        ({"vllm_xargs": {"steering": "{"}}, "Invalid JSON"),
        ({"vllm_xargs": {"steering": "{}"}, "steering": DOCUMENTS[0]}, "give it once"),
    ]:
        content = json.dumps(BODIES[path] | fields | {"stream": stream})
        response = client.post(path, content=content, headers={"Content-Type": "application/json"})
        assert response.status_code == 400, response.text
        assert message in response.json()["error"]["message"]
    assert client.post(path, json=BODIES[path] | {"steering": DOCUMENTS[0]}).status_code == 200


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("/v1/completions", {"prompt": "Hello", "use_beam_search": True}, "use_beam_search"),
        ("/v1/chat/completions/batch", {"messages": [MESSAGES]}, "cannot be steered"),
        ("/v1/completions", {"prompt": "Hello", "cache_salt": "steer_kernels@all@0"}, "cache_salt"),
    ],
)
def test_requests_that_would_lose_their_steering_get_status_400(client, path, body, message):
    response = client.post(path, json=body | {"steering": DOCUMENTS[0]})
    assert response.status_code == 400
    assert message in response.text
