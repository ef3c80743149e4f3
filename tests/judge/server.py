"""A scripted OpenAI-compatible judge on loopback."""

import base64
import json
import random
import re
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit


@dataclass
class Received:
    body: dict
    authorization: str
    time: float
    path: str
    api_key: str | None

    @property
    def text(self):
        return self.body["messages"][-1]["content"][0]["text"]

    @property
    def urls(self):
        return [part["image_url"]["url"] for part in self.body["messages"][-1]["content"][1:]]

    @property
    def images(self):
        return [base64.b64decode(url.partition(",")[2]) for url in self.urls]

    @property
    def is_candidate(self):
        return self.body["messages"][0]["role"] == "system"

    @property
    def checkpoints(self):
        return list(dict.fromkeys(re.findall(r"[A-G]_check_\d|Q\d+", self.text)))


@dataclass
class Raw:
    """An HTTP response as it is, for everything that is not a well-formed completion."""

    status: int
    body: bytes
    headers: dict = field(default_factory=dict)
    missing_bytes: int = 0  # The connection closes this many bytes early.
    drip: float = 0  # Seconds between bytes.


def completion(text, finish_reason="stop", **fields):
    choice = {"index": 0, "message": {"role": "assistant", "content": text, **fields}, "finish_reason": finish_reason}
    return Raw(200, json.dumps({"object": "chat.completion", "choices": [choice]}).encode())


def refusal(status, message="No.", **headers):
    return Raw(status, json.dumps({"error": {"message": message}}).encode(), headers)


def verdict(request, failing=(), score=10, **extra):
    """Every checkpoint passes but those in `failing`."""
    if request.is_candidate:
        return json.dumps({"score": score, "reasoning": "It moves on.", "matches_positive": True, **extra})
    results = {id_: {"pass": int(id_ not in failing)} for id_ in request.checkpoints}
    return json.dumps({"checkpoint_results": results, "rationale_short": "Fine.", "flags": [], **extra})


def varied_verdict(request):
    """Differs from case to case, and is the same for the same checkpoints and picture whoever sends them."""
    if request.is_candidate:
        return verdict(request, score=len(request.images) * 2.35)
    draw = random.Random(request.images[-1] + "".join(request.checkpoints).encode())
    return verdict(request, [id_ for id_ in request.checkpoints if draw.random() < 0.3], flags=["blur", "seam"])


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        request = Received(body, self.headers["Authorization"], time.monotonic(), self.path, self.headers["api-key"])
        self.server.requests.append(request)
        known = urlsplit(self.path).path == "/v1/chat/completions"
        answer = self.server.script(request) if known else refusal(404, "Not Found")
        answer = answer if isinstance(answer, Raw) else completion(answer)
        with suppress(OSError):  # The client may have given up.
            self.send_response(answer.status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(answer.body) + answer.missing_bytes))
            for name, value in answer.headers.items():
                self.send_header(name.replace("_", "-"), value)
            self.end_headers()
            for block in [bytes([byte]) for byte in answer.body] if answer.drip else [answer.body]:
                self.wfile.write(block)
                self.server.closing.wait(answer.drip)

    def log_message(self, *_):
        pass


class ScriptedJudge(ThreadingHTTPServer):
    """Set `script` to a function from a request to the reply's text, or to a `Raw` response."""

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.script: Callable = verdict
        self.requests: list[Received] = []
        self.closing = threading.Event()
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()
