import contextlib
import uuid

import openai
import pytest

from burnish.experience.buffer import Rules
from burnish.experience.queue import QueueBuffer
from burnish.experience.sql import SQLBuffer
from tests.experience.servers import Served, Speaker, gateway, policy_of, spelled
from tests.postgres import Postgres


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture(scope="session")
def urls(request, tmp_path_factory):
    """Tests share each database, so all of them also check that runs are kept apart."""
    file = tmp_path_factory.mktemp("buffers") / "buffer.db"
    return lambda kind: f"sqlite:///{file}" if kind == "sqlite" else request.getfixturevalue("postgres").url


@pytest.fixture(params=["sqlite", "postgres"])
def url(request, urls):
    return urls(request.param)


@pytest.fixture
def closes():
    with contextlib.ExitStack() as stack:
        yield lambda buffer: stack.enter_context(contextlib.closing(buffer))


@pytest.fixture(params=["queue", "sqlite", "postgres"])
def new_buffer(request, urls, closes):
    def make(group_size=2, **rules):
        if request.param == "queue":
            return closes(QueueBuffer(Rules(group_size, **rules)))
        return closes(SQLBuffer(urls(request.param), uuid.uuid4().hex, Rules(group_size, **rules)))

    return make


@pytest.fixture(scope="session")
def client():
    with openai.OpenAI(api_key="unused", base_url="http://127.0.0.1", max_retries=0, timeout=60) as shared:
        yield shared


@pytest.fixture
def serve(client, closes, monkeypatch):
    """`says` is a policy, a text to always answer with, or a function from a prompt's text to a text."""
    monkeypatch.delenv("BURNISH_API_KEY", raising=False)
    with contextlib.ExitStack() as stack:

        def start(says="hello world", buffer=None, **options):
            speaker, buffer = None, buffer or closes(QueueBuffer(Rules(1)))
            if isinstance(says, str) or callable(says):
                speak = says if callable(says) else lambda _, text=says: text
                speaker = Speaker(lambda prompt: spelled(speak(prompt)))
                says = stack.enter_context(policy_of(speaker))
            return Served(stack.enter_context(gateway(says, buffer, **options)), client, buffer, speaker)

        yield start
