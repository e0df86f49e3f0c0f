"""A mock OpenAI-compatible server. Its answers are derived from hashes of the class names.

Run as a script, it replaces `vllm serve`.
"""

import json
import os
import sys
import threading
import time
import zlib
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

MODEL = "mock-model"


def get_subject(request):
    return json.loads(request["messages"][-1]["content"].rpartition("\nClass: ")[2])


def get_candidates(request):
    return request["response_format"]["json_schema"]["schema"]["properties"]["confusable"]["items"]["enum"]


def make_default_answer(request):
    subject = get_subject(request)
    candidates = [name for name in get_candidates(request) if name != subject]
    return sorted(candidates, key=lambda name: zlib.crc32(f"{subject}/{name}".encode()))[:2]


@dataclass
class Response:
    """An HTTP response that can sleep `byte_delay` seconds before each byte, or disconnect `missing_bytes` early."""

    body: str
    status: int = 200
    content_type: str = "application/json"
    byte_delay: float = 0
    missing_bytes: int = 0


def make_completion(content, finish_reason="stop", **fields):
    message = {"role": "assistant", "content": content, **fields}
    return json.dumps({"choices": [{"index": 0, "message": message, "finish_reason": finish_reason}]})


def make_error_response(status, message):
    return Response(json.dumps({"error": {"message": message}}), status)


class MockLlmServer(ThreadingHTTPServer):
    """`respond(request)` returns a list of names, the reply's raw text, an HTTP status or a `Response`."""

    request_queue_size = 512

    def __init__(self, port=0, model=MODEL, key=None, delay=0.0):
        super().__init__(("127.0.0.1", port), MockLlmHandler)
        self.model = model
        self.key = key
        self.delay = delay
        self.respond = make_default_answer
        self.model_list = None  # a `Response` that overrides the default model list
        self.requests = []
        self.received_keys = set()
        self.in_flight = self.max_in_flight = 0
        self.lock = threading.Lock()
        self.url = f"http://127.0.0.1:{self.server_port}/v1"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.stop()

    def stop(self):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """Ignore the connection errors caused by clients that time out."""

    def pop_subjects(self):
        """Return the subjects of the recorded requests, sorted, and clear the requests."""
        subjects = sorted(map(get_subject, self.requests))
        self.requests = []
        return subjects


class MockLlmHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        if self.path == "/health" or self.check_authorization():
            models = {"object": "list", "data": [{"id": self.server.model, "object": "model"}]}
            self.write_response(self.server.model_list or Response(json.dumps(models)))

    def do_POST(self):
        server = self.server
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if not self.check_authorization():
            return
        with server.lock:
            server.requests.append(request)
            server.in_flight += 1
            server.max_in_flight = max(server.max_in_flight, server.in_flight)
        time.sleep(server.delay)
        answer = server.respond(request)
        with server.lock:
            server.in_flight -= 1
        if isinstance(answer, list):
            answer = json.dumps({"confusable": answer})
        if isinstance(answer, str):
            answer = Response(make_completion(answer))
        if isinstance(answer, int):
            answer = make_error_response(answer, f"failed for {self.headers['Authorization']}")
        self.write_response(answer)

    def check_authorization(self):
        key = self.headers.get("Authorization", "").removeprefix("Bearer ")
        self.server.received_keys.add(key)
        if self.server.key not in (None, key):
            self.write_response(make_error_response(401, f"Incorrect API key: {key}"))
        return self.server.key in (None, key)

    def write_response(self, response):
        body = response.body.encode()
        self.send_response(response.status)
        self.send_header("Content-Type", response.content_type)
        self.send_header("Content-Length", str(len(body) + response.missing_bytes))
        self.send_header("Retry-After-Ms", "10")
        self.end_headers()
        for part in [bytes([byte]) for byte in body] if response.byte_delay else [body]:
            time.sleep(response.byte_delay)
            self.wfile.write(part)
        self.close_connection |= bool(response.missing_bytes)

    def log_message(self, *_):
        pass


def install_as_vllm(environment):
    """Install this script as `vllm` in `environment`. Each start appends a line to `starts.jsonl` there."""
    script = environment / "bin/vllm"
    script.parent.mkdir(parents=True)
    script.write_text(f'#!/bin/sh\nexec "{sys.executable}" "{__file__}" "{environment}" "$@"\n')
    script.chmod(0o755)


def read_start_log(environment):
    log = environment / "starts.jsonl"
    return [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []


if __name__ == "__main__":
    environment, _, model, *flags = sys.argv[1:]
    with Path(environment, "starts.jsonl").open("a") as log:
        print(json.dumps({"pid": os.getpid(), "model": model, "flags": flags}), file=log)
    if model == "too-large":
        sys.exit("torch.OutOfMemoryError: CUDA out of memory\nINFO Shutting down")
    time.sleep(0.3)  # simulates loading the model
    port = int(next(flag for flag in flags if flag.startswith("--port=")).removeprefix("--port="))
    server = MockLlmServer(port, model, os.environ["VLLM_API_KEY"])
    if model == "slow":
        server.respond = lambda request: (print("POST"), time.sleep(600))
    if model == "broken":
        server.respond = lambda request: 400
    server.serve_forever()
