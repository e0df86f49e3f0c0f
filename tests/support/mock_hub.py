"""A mock of the Hugging Face Hub on the loopback interface."""

import hashlib
import json
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from types import SimpleNamespace
from urllib.parse import urlsplit

from huggingface_hub import constants

COMMIT = "1" * 40


class HubRequestHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        path = urlsplit(self.path).path.removeprefix("/api/models").strip("/")
        organization, name, *endpoint = path.split("/")
        directory = self.server.root / organization / name
        if not directory.is_dir():
            self.send_response(404)
            self.send_header("X-Error-Code", "RepoNotFound")
            self.end_headers()
            return

        match endpoint:
            case ["resolve", _, file_name]:
                body = (directory / file_name).read_bytes()
            case ["tree", *_]:
                body = json.dumps([describe_file(file) for file in directory.iterdir()]).encode()
            case _:
                body = json.dumps({"id": f"{organization}/{name}", "sha": COMMIT}).encode()
        self.send_response(200)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("Content-Length", len(body))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


def describe_file(path):
    return {"type": "file", "path": path.name, "size": path.stat().st_size, "oid": ""}


@contextmanager
def serve_mock_hub(directory, monkeypatch):
    """Serve each `directory`/hub/ORG/REPO as a repository. Yield the recorded `requests` and the client's `cache`."""
    cache = directory / "hub-cache"
    with ThreadingHTTPServer(("127.0.0.1", 0), HubRequestHandler) as server:
        server.root = directory / "hub"
        server.requests = []
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}).start()
        try:
            yield SimpleNamespace(requests=server.requests, cache=cache)
        finally:
            server.shutdown()
