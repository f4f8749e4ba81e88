"""Loading from the Hub, through the real client on a mock transport that opens no socket."""

import hashlib
import sys
import time

import huggingface_hub
import pytest
import torch
from huggingface_hub import constants
from huggingface_hub.utils._http import default_client_factory

from steer_kernels import InputError
from steer_kernels.models.identity import identify_model
from steer_kernels.models.loading import load_model, load_tokenizer
from tests.support.models import make_tiny_model, make_tiny_tokenizer

COMMIT = "c0" * 20
httpx = sys.modules[type(default_client_factory()).__module__.partition(".")[0]]  # httpx or httpx2


class MockHub:
    """Serves `directory` as every repository. Files that end in `rejected_suffix` get `rejection`."""

    def __init__(self, directory):
        self.directory, self.rejection, self.rejected_suffix, self.is_online = directory, None, "", True
        self.backoff_seconds = self.request_count = 0
        self.is_mirror = False  # a mirror reports an absent file without the error code

    def handle_request(self, request):
        self.request_count += 1
        if not self.is_online:
            raise httpx.ConnectError("no route to host")
        headers = {"X-Repo-Commit": COMMIT}
        if self.rejection and request.url.path.endswith(self.rejected_suffix):
            return httpx.Response(self.rejection[0], headers=self.rejection[1])
        if "/resolve/" not in request.url.path:
            files = [{"rfilename": path.name} for path in self.directory.iterdir()]
            body = [] if "/tree/" in request.url.path else {"id": "a/b", "sha": COMMIT, "siblings": files}
            return httpx.Response(200, json=body)
        path = self.directory / request.url.path.rpartition("/")[2]
        if not path.exists():
            return httpx.Response(
                404, headers={} if self.is_mirror else headers | {"X-Error-Code": "EntryNotFound"}
            )
        content = path.read_bytes()
        headers |= {"ETag": hashlib.sha1(content).hexdigest(), "Content-Length": str(len(content))}
        return httpx.Response(200, headers=headers, content=b"" if request.method == "HEAD" else content)

    def record_backoff(self, seconds):
        self.backoff_seconds += seconds


@pytest.fixture
def hub(tmp_path, monkeypatch):
    make_tiny_model().save_pretrained(tmp_path / "repository")
    make_tiny_tokenizer().save_pretrained(tmp_path / "repository")
    mock = MockHub(tmp_path / "repository")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(time, "sleep", mock.record_backoff)
    huggingface_hub.set_client_factory(
        lambda: httpx.Client(transport=httpx.MockTransport(mock.handle_request))
    )
    yield mock
    huggingface_hub.set_client_factory(default_client_factory)


GATED = {"X-Error-Code": "GatedRepo"}


@pytest.mark.parametrize(
    ("status", "headers", "message"),
    [
        (401, GATED, "gated: accept its terms.*hf auth login"),
        (403, GATED, "gated: accept its terms.*hf auth login"),
        (403, {"X-Error-Message": "Enable access to gated repositories"}, "token lacks permission.*403"),
        (
            401,
            {"X-Error-Message": "Invalid credentials in Authorization header"},
            "token as invalid.*HF_TOKEN",
        ),
        (401, {"X-Error-Code": "RepoNotFound"}, "no such repository that your token can read.*hf auth login"),
        (404, {"X-Error-Code": "RevisionNotFound"}, "no such revision"),
        (403, {"X-Error-Message": "Access to this resource is disabled."}, "403: Access .* is disabled"),
        (404, {}, "the Hub does not have it"),
        (429, {}, "HTTP 429: Too Many Requests"),
        (503, {}, "HTTP 503"),
    ],
)
def test_a_rejected_request_names_its_cause(hub, status, headers, message):
    hub.rejection = status, headers
    for load in (load_model, load_tokenizer):
        with pytest.raises(InputError, match=f'^cannot load .* "owner/name": .*{message}[^\\n]*$'):
            load("owner/name")


@pytest.mark.parametrize(("headers", "message"), [(GATED, "it is gated"), ({}, "token lacks permission")])
def test_rejected_weights_beside_a_public_configuration(hub, headers, message):
    hub.rejection, hub.rejected_suffix = (403, headers), ".safetensors"
    with pytest.raises(InputError, match=message):
        load_model("owner/name")


@pytest.mark.parametrize("is_mirror", [False, True])
def test_a_cached_model_loads_without_a_network(hub, is_mirror):
    hub.is_mirror = is_mirror
    online = load_model("owner/name"), load_tokenizer("owner/name")
    hub.is_online = False
    model, tokenizer = load_model("owner/name"), load_tokenizer("owner/name")
    assert torch.equal(model.lm_head.weight, online[0].lm_head.weight)
    assert identify_model(model).revision == COMMIT
    assert tokenizer("a").input_ids == online[1]("a").input_ids
    assert hub.backoff_seconds == 0


def test_an_uncached_model_without_a_network(hub):
    hub.is_online = False
    for load in (load_model, load_tokenizer):
        with pytest.raises(InputError, match=r"no such directory or cached model.*cannot be reached"):
            load("owner/name")


def test_a_directory_loads_without_a_request(hub):
    assert len(load_tokenizer(hub.directory)) == load_model(hub.directory).config.vocab_size
    assert hub.request_count == 0


def test_an_adapter_loads_from_the_hub_and_then_from_the_cache(hub, tmp_path):
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(target_modules=["q_proj"], init_lora_weights=False, use_dora=True)
    expected = get_peft_model(load_model(hub.directory), config)
    hub.directory = tmp_path / "adapter"
    expected.save_pretrained(hub.directory)
    for hub.is_online in (True, False):
        token_ids = torch.tensor([load_tokenizer("owner/adapter")("The sea").input_ids])
        torch.testing.assert_close(load_model("owner/adapter")(token_ids).logits, expected(token_ids).logits)
    assert hub.backoff_seconds == 0
