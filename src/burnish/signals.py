"""Ctrl-C and SIGTERM: end in good order, and save first."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import Any, NoReturn

_NOTICE = b"\nStopping once the work so far is saved. Press Ctrl-C again to stop at once.\n"


def _end(number: int, *_: Any) -> NoReturn:
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)


@contextmanager
def _handled(number: int, handler: Any) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():  # no signal reaches it
        yield
        return
    usual = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, usual)


@contextmanager
def exiting_on_sigterm(even_if_handled: bool = False) -> Iterator[None]:
    """By default it would end Python without any cleaning up."""
    usual = signal.getsignal(signal.SIGTERM)
    with _handled(signal.SIGTERM, _end) if even_if_handled or usual is signal.SIG_DFL else nullcontext():
        yield


class Interruption:
    """A signal that has been held back, if there is one."""

    number: int | None = None

    def __bool__(self) -> bool:
        return self.number is not None

    def note(self, number: int, *_: Any) -> None:
        if self.number is None:
            self.number = number
            with suppress(OSError):
                os.write(2, _NOTICE)  # `print` may be in use
        elif number == self.number == signal.SIGINT:
            _end(number)


class Interrupted(Exception):
    """The work is saved, and ends early."""


@contextmanager
def holding_signals(holds: bool = True) -> Iterator[Interruption]:
    """The first is delivered when the block ends. A signal that the program handles itself is left to it."""
    interruption = Interruption()
    with ExitStack() as handlers:
        for number in (signal.SIGINT, signal.SIGTERM) if holds else ():
            if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler, _end):
                handlers.enter_context(_handled(number, interruption.note))
        yield interruption
    if interruption.number:
        _end(interruption.number)
