"""A mock of the Hugging Face Hub on loopback: repositories, branches, commits, Git LFS and downloads."""

import base64
import hashlib
import json
import re
import socket
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants

TOKEN = "hf_mock"
_FIRST_COMMIT = "0" * 40
_PATH = re.compile(r"/(?:api/models/)?(?P<id>[^/]+/[^/]+?)(?:\.git)?(?:/(?P<action>\w+)(?:/(?P<rest>.*))?)?")


@dataclass
class MockRepository:
    private: bool = False
    commits: dict = field(default_factory=lambda: {_FIRST_COMMIT: {}})
    branches: dict = field(default_factory=lambda: {"main": _FIRST_COMMIT})

    def get_files(self, revision="main"):
        return self.commits.get(self.branches.get(revision, revision))

    def commit_files(self, files, branch="main"):
        commit = f"{len(self.commits):040x}"
        self.commits[commit], self.branches[branch] = self.get_files(branch) | files, commit
        return commit


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _RequestHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories, self.lfs_objects, self.requests = {}, {}, []

    def add_repository(self, repo_id, files, private=False):
        self.repositories[repo_id] = MockRepository(private)
        self.repositories[repo_id].commit_files(files)

    def handle_api_call(self, method, path, body, is_authorized):
        """Return the status, the body and the headers of the response."""
        self.requests.append((method, path, body))
        if method == "PUT":
            self.lfs_objects[hashlib.sha256(body).hexdigest()] = body
            return 200, {}, {}
        if method == "POST" and not is_authorized:
            return 401, {"error": "Invalid username or password."}, {}
        if path == "/api/validate-yaml":
            return 200, {}, {}
        if path == "/api/repos/create":
            request = json.loads(body)
            repo_id = f"{request['organization']}/{request['name']}"
            status = 409 if repo_id in self.repositories else 200
            private = request.get("private") or request.get("visibility") == "private"
            self.repositories.setdefault(repo_id, MockRepository(private))
            return status, {"url": f"{self.url}/{repo_id}"}, {}
        match = _PATH.fullmatch(path)
        repository = match and self.repositories.get(match["id"])
        if not repository or (repository.private and not is_authorized):
            return 404, {}, {"X-Error-Code": "RepoNotFound"}
        revision, _, name = map(unquote, (match["rest"] or "main").partition("/"))
        if method == "POST":
            return 200, self._handle_write(match["id"], match["action"], revision, body), {}
        if (files := repository.get_files(revision)) is None:
            return 404, {}, {"X-Error-Code": "RevisionNotFound"}
        commit = repository.branches.get(revision, revision)
        if match["action"] == "tree":
            return 200, [{"type": "file", "path": name, "size": 1, "oid": "0"} for name in files], {}
        if match["action"] != "resolve":
            siblings = [{"rfilename": name} for name in files]
            return (
                200,
                {"id": match["id"], "sha": commit, "private": repository.private, "siblings": siblings},
                {},
            )
        if name not in files:
            return 404, {}, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}
        return 200, files[name], {"X-Repo-Commit": commit, "ETag": hashlib.sha256(files[name]).hexdigest()}

    def _handle_write(self, repo_id, action, branch, body):
        repository = self.repositories[repo_id]
        if action == "branch":
            return {"commit": repository.branches.setdefault(branch, repository.branches["main"])}
        if action == "preupload":
            modes = {True: "lfs", False: "regular"}
            paths = [file["path"] for file in json.loads(body)["files"]]
            return {
                "files": [
                    {"path": p, "uploadMode": modes[p != "README.md"], "shouldIgnore": False} for p in paths
                ]
            }
        if action == "info":  # the batch API of Git LFS
            actions = {"actions": {"upload": {"href": f"{self.url}/lfs"}}}
            return {"objects": [item | actions for item in json.loads(body)["objects"]]}
        header, *entries = (json.loads(line)["value"] for line in body.splitlines())
        assert header.get("parentCommit") in (None, repository.branches[branch])
        files = {
            e["path"]: self.lfs_objects[e["oid"]] if "oid" in e else base64.b64decode(e["content"])
            for e in entries
        }
        commit = repository.commit_files(files, branch)
        return {"commitOid": commit, "commitUrl": f"{self.url}/{repo_id}/commit/{commit}"}


class _RequestHandler(BaseHTTPRequestHandler):
    def send_mock_response(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        is_authorized = self.headers.get("Authorization") == f"Bearer {TOKEN}"
        status, content, headers = self.server.handle_api_call(
            self.command, urlsplit(self.path).path, body, is_authorized
        )
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else content)

    do_GET = do_HEAD = do_POST = do_PUT = send_mock_response

    def log_message(self, *arguments):
        pass


@contextmanager
def start_mock_hub(cache_directory):
    """Point the client at a new mock and an empty cache. Resolving any other address fails the test."""
    resolve_address = socket.getaddrinfo

    def resolve_only_the_mock(host, port, *arguments, **keywords):
        if (host, port) != hub.server_address:
            pytest.fail(f"a request was addressed to {host}:{port}")
        return resolve_address(host, port, *arguments, **keywords)

    with MockHub() as hub, pytest.MonkeyPatch.context() as patch:
        settings = {
            "ENDPOINT": hub.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(cache_directory),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_XET": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            patch.setattr(constants, name, value)
        patch.setenv("HF_TOKEN", TOKEN)
        patch.setattr(socket, "getaddrinfo", resolve_only_the_mock)
        Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
