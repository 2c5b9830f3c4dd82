"""A generator that keeps running on a thread of its own, for requests and new weights that come at any time."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import closing
from queue import SimpleQueue
from typing import Any, NamedTuple

from burnish.generation.protocol import Generator, Request
from burnish.rollout.calls import Call


class GeneratorFailed(RuntimeError):
    """The generator has stopped, and serves nothing more."""


class _Update(NamedTuple):
    load: Callable[[], None]
    version: int


class GeneratorService:
    """Requests wait while the weights change, so each completion comes from one version."""

    def __init__(self, generator: Generator, version: int = 0) -> None:
        self.version, self.max_length = version, generator.max_length
        self.failure: GeneratorFailed | None = None  # once it takes no more requests
        self._generator = generator
        self._inbox: SimpleQueue[tuple[Request | _Update | None, Future[Any]]] = SimpleQueue()
        self._waiting: deque[tuple[Request | _Update | None, Future[Any]]] = deque()
        self._running: dict[Request, Future[Call]] = {}
        self._thread = threading.Thread(target=self._serve, name="burnish-generator", daemon=True)
        self._thread.start()

    async def generate(self, request: Request) -> Call:
        """`request.on_token` is called on the generator's thread."""
        return await self._ask(request)

    async def update(self, load: Callable[[], None], version: int) -> None:
        """Have `load` change the model's weights, once the requests that came before are finished."""
        await asyncio.shield(self._ask(_Update(load, version)))

    async def close(self) -> None:
        """Requests that are still running fail."""
        self.failure = self.failure or GeneratorFailed("The generator is closed.")
        self._inbox.put((None, Future()))
        await asyncio.to_thread(self._thread.join)

    def _ask(self, job: Request | _Update) -> asyncio.Future[Any]:
        if self.failure:  # a job behind the one that closes it would never be answered
            raise GeneratorFailed(*self.failure.args) from self.failure.__cause__
        answer: Future[Any] = Future()
        self._inbox.put((job, answer))
        return asyncio.wrap_future(answer)

    def _serve(self) -> None:
        failure = GeneratorFailed("The generator is closed.")
        try:
            with closing(self._generator):
                while self._serve_one_version():
                    pass
        except Exception as error:  # half-loaded weights, or a broken engine, must not answer anything
            failure = GeneratorFailed(f"The generator failed: {error!r}")
            failure.__cause__ = error
            self.failure = failure
        for answer in self._running.values():
            answer.set_exception(failure)
        while True:
            job, answer = self._waiting.popleft() if self._waiting else self._inbox.get()
            if job is None:
                return
            if answer.set_running_or_notify_cancel():
                answer.set_exception(failure)

    def _serve_one_version(self) -> bool:
        """Returns False on being closed."""
        self._receive(block=not self._waiting)
        if isinstance(self._waiting[0][0], Request):
            with self._generator.session():
                self._serve_requests()
        if any(job is None for job, _ in self._waiting):
            return False
        update, answer = self._waiting[0]
        assert isinstance(update, _Update)
        update.load()
        self.version = update.version
        self._waiting.popleft()
        if answer.set_running_or_notify_cancel():
            answer.set_result(None)
        return True

    def _serve_requests(self) -> None:
        """Until an update is next and nothing runs, or it is closed."""
        while True:
            while self._waiting and isinstance(request := self._waiting[0][0], Request):
                self._start(request, self._waiting.popleft()[1])
            if self._waiting and (not self._running or self._waiting[-1][0] is None):
                return
            for request, completion in self._generator.step() if self._running else ():
                self._running.pop(request).set_result(Call(request.prompt, completion, self.version))
            self._receive(block=not (self._running or self._waiting))

    def _start(self, request: Request, answer: Future[Call]) -> None:
        if answer.set_running_or_notify_cancel():
            self._running[request] = answer  # first, so that it is answered if the generator breaks
            try:
                self._generator.add(request)
            except ValueError as error:
                self._running.pop(request).set_exception(error)

    def _receive(self, block: bool) -> None:
        while block or not self._inbox.empty():
            self._waiting.append(self._inbox.get())
            block = False
