"""Run coroutines from ordinary code, and bound how long they take."""

import asyncio
import threading
from collections.abc import Awaitable, Coroutine
from concurrent.futures import Future
from functools import cache
from typing import Any, TypeVar

T = TypeVar("T")


@cache
def _background_loop() -> asyncio.AbstractEventLoop:
    """One for the process, so that a client which a tool or reward function keeps stays usable."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="burnish-episodes", daemon=True).start()
    return loop


def in_background(coroutine: Coroutine[Any, Any, T]) -> Future[T]:
    return asyncio.run_coroutine_threadsafe(coroutine, _background_loop())


async def within(seconds: float, work: Awaitable[T], *, late: Exception | None = None, trusts: bool = True) -> T:
    """Before Python 3.12, `asyncio.wait_for` swallows a cancellation that comes just as its work ends.

    Work that takes too long is cancelled, and `late` is raised. Unless it `trusts` the work, this does not wait for it
    to end, nor take its cancelling itself for the caller's being cancelled.
    """
    task = asyncio.ensure_future(work)
    try:
        if not (await asyncio.wait([task], timeout=seconds))[0]:
            raise late or asyncio.TimeoutError
        if task.cancelled() and not trusts:
            raise RuntimeError("It was cancelled from within.")
        return task.result()
    finally:
        if task.cancel() and trusts:
            await asyncio.gather(task, return_exceptions=True)
