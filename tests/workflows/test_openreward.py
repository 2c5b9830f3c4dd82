"""OpenReward's SDK against its own server, on loopback."""

import asyncio
import socket
import threading
from types import SimpleNamespace

import pytest

from tests.workflows.plays import built_in, call, closing, episode, play, seen

sdk = pytest.importorskip("openreward.environments")
pydantic, uvicorn = pytest.importorskip("pydantic"), pytest.importorskip("uvicorn")

log = SimpleNamespace(open=0, secrets=None, stuck=threading.Event())


class Number(pydantic.BaseModel):
    number: int


class Answer(pydantic.BaseModel):
    text: str


def said(text, **fields):
    return sdk.ToolOutput(blocks=[sdk.TextBlock(text=text)], **fields)


class Guess(sdk.Environment):
    def __init__(self, task_spec, secrets):
        super().__init__(task_spec)
        log.open, log.secrets = log.open + 1, secrets

    def teardown(self):
        log.open -= 1

    @classmethod
    def list_splits(cls):
        return ["train", "test"]

    @classmethod
    def list_tasks(cls, split):
        return [{"number": number} for number in {"train": [3, 5], "test": [8]}[split]]

    def get_prompt(self):
        return [sdk.TextBlock(text="Guess my number.")]

    @sdk.tool
    async def guess(self, given: Number) -> sdk.ToolOutput:
        """Make a guess."""
        if given.number < 0:
            log.stuck.set()
            await asyncio.sleep(60)
        right = given.number == self.task_spec["number"]
        return said("Yes", reward=1, finished=True) if right else said("No", reward=-0.25)


class Say(Guess):
    @sdk.terminal
    @sdk.tool
    async def submit(self, given: Answer) -> sdk.ToolOutput:
        """Give the answer."""
        return said("", reward=float(given.text == str(self.task_spec["number"])), finished=True)


@pytest.fixture(scope="module")
def url():
    # Its own `run` would listen on every address, and ask PyPI for updates.
    server = uvicorn.Server(
        uvicorn.Config(sdk.Server([Guess, Say]).app, log_level="error", timeout_graceful_shutdown=1)
    )
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        server.should_exit = True
        thread.join()


def test_tool_calls_earn_the_servers_rewards(url, monkeypatch):
    monkeypatch.setenv("OPENREWARD_API_KEY", "for the hosted service")
    replies = [call("guess", number=3), call("guess", number="many"), call("peek"), call("guess", number=5)]
    outcome, model = play(built_in("openreward", environment="guess", base_url=url), {"index": 1}, replies)
    assert outcome.items() >= {("reward", 1), ("success", 1), ("turns", 4), ("tool_failures", 2)}
    assert seen(model)[:3:2] == ["Guess my number.", "No"] and "Make a guess." in model.turns[0].text
    assert log.open == 0 and "hosted" not in str(log.secrets)

    summing = built_in("openreward", environment="guess", base_url=url, rewards="sum")
    assert play(summing, {"index": 1}, replies)[0]["reward"] == 0.75
    outcome, _ = play(built_in("openreward", environment="guess", base_url=url), {"index": 0}, ["I give up."])
    assert outcome.items() >= {("reward", 0), ("turns", 1)}


def test_a_plain_reply_goes_to_the_terminal_tool(url):
    workflow = built_in("openreward", environment="guess", variant="say", base_url=url)
    assert play(workflow, {"index": 0, "split": "test"}, ["8"])[0]["reward"] == 1


def test_a_timeout_ends_the_session(url):
    async def give_up():
        async with closing(built_in("openreward", environment="guess", base_url=url)) as workflow:
            running = asyncio.create_task(episode(workflow, {"index": 0}, [call("guess", number=-1)]))
            assert await asyncio.to_thread(log.stuck.wait, 10)
            running.cancel()

    asyncio.run(give_up())
    assert log.open == 0
