"""Run a function in another process, which ends with this one."""

import multiprocessing
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from types import ModuleType
from typing import Any, NamedTuple

import cloudpickle

from burnish.control.processes import follow_parent


class Failure(NamedTuple):
    """An exception as text, since not every one can be pickled."""

    message: str
    traceback: str


class Child:
    """Calls `function(connection, *arguments)`. If that raises, it sends a `Failure`.

    `patience` is the seconds that it has to end by itself, if this process dies.
    """

    def __init__(self, function: Callable[..., None], *arguments: Any, patience: float = 0) -> None:
        work = cloudpickle.dumps((function, arguments))
        context = multiprocessing.get_context("spawn")  # a fork would inherit the threads' locks of torch and gRPC
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=_main, args=(theirs, work, patience))
        # The script's own functions travel by value, so it need not run again there, or guard against that.
        script, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
        try:
            self.process.start()
        finally:
            sys.modules["__main__"] = script
            theirs.close()

    def end(self, patience: float = 0) -> None:
        self.connection.close()
        self.process.join(patience)
        self.process.kill()
        self.process.join()


def _main(connection: Any, work: bytes, patience: float) -> None:
    follow_parent(patience)
    try:
        function, arguments = cloudpickle.loads(work)
        function(connection, *arguments)
    except Exception as error:
        with suppress(OSError):
            connection.send(Failure(str(error), traceback.format_exc()))
