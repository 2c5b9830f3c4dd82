"""Blocking code, called from episodes."""

import asyncio
import inspect
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any

_Jobs = SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]


class Worker:
    """A thread that does not hold up the process's exit, as an executor's would if its job hung."""

    def __init__(self) -> None:
        self._jobs: _Jobs = SimpleQueue()
        threading.Thread(target=self._serve, args=(self._jobs,), name="burnish-tool", daemon=True).start()
        weakref.finalize(self, self._jobs.put, None)

    @staticmethod
    def _serve(jobs: _Jobs) -> None:
        for job, result in iter(jobs.get, None):
            if result.set_running_or_notify_cancel():
                try:
                    result.set_result(job())
                except StopIteration as error:  # which no future of asyncio's would take
                    result.set_exception(RuntimeError(f"It raised {error!r}."))
                except Exception as error:
                    result.set_exception(error)
                except SystemExit as error:  # from code that a model wrote
                    result.set_exception(RuntimeError(f"It exited with status {error.code}."))
            del job, result  # they may refer to this thread's owner, and so keep both alive

    async def run(self, job: Callable[[], Any]) -> Any:
        result: Future[Any] = Future()
        self._jobs.put((job, result))
        value = await asyncio.wrap_future(result)
        return await value if inspect.isawaitable(value) else value
