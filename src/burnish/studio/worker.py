"""A process for what is slow to import or to read, so that the page stays quick."""

import asyncio
import multiprocessing
import signal
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar

T = TypeVar("T")


class Worker:
    """Takes one call at a time. It starts on the first, and again if one kills it or takes more than `patience`."""

    def __init__(self, patience: float) -> None:
        self._patience, self._calls = patience, ThreadPoolExecutor(1)
        self._running: tuple[BaseProcess, Connection] | None = None

    async def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """Whatever goes wrong is a `ValueError` to show."""
        return await asyncio.wrap_future(self._calls.submit(self._call, function, arguments))

    def close(self) -> None:
        self._calls.shutdown(wait=False, cancel_futures=True)
        self._kill()

    def _call(self, function: Callable[..., T], arguments: tuple[Any, ...]) -> T:
        if not (self._running and self._running[0].is_alive()):
            context = multiprocessing.get_context("spawn")
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs,), daemon=True)
            process.start()
            theirs.close()
            self._running = process, ours
        pipe = self._running[1]
        try:
            pipe.send((function, arguments))
            if not pipe.poll(self._patience):
                self._kill()
                raise ValueError(f"There was no answer within {self._patience:g} seconds.")
            result, error = pipe.recv()
        except (EOFError, OSError):
            self._kill()
            raise ValueError("The process that was working on this died. It may have run out of memory.") from None
        if error is not None:
            raise ValueError(error)
        return result

    def _kill(self) -> None:
        running, self._running = self._running, None
        if running:
            running[0].kill()


def _serve(pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with suppress(EOFError, ConnectionError):  # the studio is gone
        while True:
            function, arguments = pipe.recv()
            answer: tuple[Any, str | None]
            try:
                answer = function(*arguments), None
            except (ValueError, OSError, ImportError) as error:
                answer = None, str(error)
            except Exception as error:
                answer = None, f"{type(error).__name__}: {error}"
            pipe.send(answer)
