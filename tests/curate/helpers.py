"""Rows to curate, and a server that speaks OpenAI's API."""

import json
import random
import tracemalloc
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler
from pathlib import Path

KEY = "made-up-key"


def sentence(seed, length=30):
    rng = random.Random(seed)
    return " ".join("".join(rng.choices("abcdefghijklmopqrsuvwy", k=rng.randint(3, 8))) for _ in range(length))


def write(path, rows):
    lines = (row if isinstance(row, str) else json.dumps(row) for row in rows)
    Path(path).write_text("".join(line + "\n" for line in lines), encoding="utf-8")
    return path


def read(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


def bare(rows):
    return [{name: value for name, value in row.items() if name not in ("_provenance", "_scores")} for row in rows]


def reasons(result):
    """By the number of the row or line."""
    return {int(each["source"].split()[-1]): each["reason"] for each in result.dropped()}


@contextmanager
def assert_peak_memory(max_megabytes):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < max_megabytes * 2**20
    finally:
        tracemalloc.stop()


class Chatting(BaseHTTPRequestHandler):
    """The server's `speak` gets a request, and gives text, a whole choice, or a status to fail with."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request | {"key": self.headers["Authorization"]})
        said = self.server.speak(request)
        choice = said if isinstance(said, dict) else {"message": {"content": said}, "finish_reason": "stop"}
        body = {"error": f"for {self.headers['Authorization']}"} if isinstance(said, int) else {"choices": [choice]}
        with suppress(ConnectionError):
            self.send_response(said if isinstance(said, int) else 200)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(data := json.dumps(body).encode())))
            self.end_headers()
            self.wfile.write(data)

    def log_message(self, *args):
        """Keep quiet."""


def last_text(request):
    return request["messages"][-1]["content"]
