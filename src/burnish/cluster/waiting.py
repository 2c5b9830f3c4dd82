"""How the coordinator's coroutines wait for each other."""

import asyncio
from collections.abc import Awaitable, Sequence
from typing import Any

POLL_SECONDS = 0.05  # for what another process changes, such as the buffer


class Changes:
    """Take `next()` before looking at the state, and wait on it after, so that no change is missed."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def announce(self) -> None:
        self._event.set()
        self._event = asyncio.Event()

    def next(self) -> asyncio.Event:
        return self._event


async def wait_or_poll(change: asyncio.Event, seconds: float = POLL_SECONDS) -> None:
    await first_of(change.wait(), asyncio.sleep(seconds))


async def first_of(*work: Awaitable[Any]) -> Any:
    """The result or error of whichever ends first. The others are cancelled, and have ended when this does."""
    tasks = [asyncio.ensure_future(each) for each in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task in done).result()
    finally:
        await _cancel(tasks)


async def all_of(*work: Awaitable[Any]) -> list[Any]:
    """As `asyncio.gather`, but an error cancels the others."""
    tasks = [asyncio.ensure_future(each) for each in work]
    try:
        return await asyncio.gather(*tasks)
    finally:
        await _cancel(tasks)


async def _cancel(tasks: Sequence[asyncio.Future[Any]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


class Background:
    """Work that nobody waits for, but whose errors must not be lost."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Future[Any]] = set()
        self._failure: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def start(self, work: Awaitable[Any]) -> None:
        self._tasks.add(task := asyncio.ensure_future(work))
        task.add_done_callback(self._ended)

    def _ended(self, task: asyncio.Future[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()) and not self._failure.done():
            self._failure.set_exception(error)

    async def watch(self) -> None:
        """Raises the first error. When it ends, so does all the work."""
        try:
            await self._failure
        finally:
            await _cancel(list(self._tasks))
