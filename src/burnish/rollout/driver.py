"""Episodes are coroutines on a background thread, while the calling thread runs the generator."""

import asyncio
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from burnish.background import in_background
from burnish.generation.protocol import Completion, Generator, Request

T = TypeVar("T")

_IDLE_SECONDS = 0.02


class ModelHandle:
    """The generator as episodes see it."""

    def __init__(self, inbox: SimpleQueue[dict[Request, Future[Completion]]]) -> None:
        self._inbox = inbox
        self._asked: dict[Request, Future[Completion]] = {}

    async def generate(self, request: Request) -> Completion:
        # Requests made in one turn of the loop arrive together, so thread timing does not shape the batch.
        if not self._asked:
            asyncio.get_running_loop().call_soon(self._send)
        self._asked[request] = Future()
        return await asyncio.wrap_future(self._asked[request])

    def _send(self) -> None:
        self._inbox.put(self._asked)
        self._asked = {}


def drive(generator: Generator, episodes: Callable[[ModelHandle], Coroutine[Any, Any, T]]) -> T:
    """Serve the coroutine's requests until it ends. Call this inside the generator's session."""
    inbox: SimpleQueue[dict[Request, Future[Completion]]] = SimpleQueue()
    result = in_background(episodes(ModelHandle(inbox)))
    result.add_done_callback(lambda _: inbox.put({}))
    answers: dict[Request, Future[Completion]] = {}
    try:
        while not result.done():
            try:
                asked = inbox.get(block=not answers, timeout=_IDLE_SECONDS)
            except Empty:
                for request, completion in generator.step():
                    if (answer := answers.pop(request)).set_running_or_notify_cancel():
                        answer.set_result(completion)
            else:
                answers |= asked
                for request in asked:
                    generator.add(request)
        return result.result()
    finally:
        result.cancel()
