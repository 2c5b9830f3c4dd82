import threading
from http.server import ThreadingHTTPServer

import pytest

from tests.curate.helpers import KEY, Chatting
from tests.online.runs import save_model

pytest.importorskip("rensa")


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def policy_dir(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("policy"))


class _Server(ThreadingHTTPServer):
    request_queue_size = 64


@pytest.fixture
def server(monkeypatch):
    pytest.importorskip("openai")
    monkeypatch.setenv("MODEL_API_KEY", KEY)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with _Server(("127.0.0.1", 0), Chatting) as server:
        server.requests, server.url = [], f"http://127.0.0.1:{server.server_port}/v1"
        server.options = {"model": "writer", "base_url": server.url, "max_retries": 0}
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()
