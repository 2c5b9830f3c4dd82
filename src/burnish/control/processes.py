"""What a process does that has been started to work for another."""

import multiprocessing
import os
import signal
import threading
import time

SECONDS_TO_CLOSE = 5  # for an environment


def outlast(number: int) -> None:
    """A signal to a whole job reaches its children too, but the parent decides, and may need them in order to save."""
    signal.signal(number, lambda *_: None)  # `SIG_IGN` would pass to the programs that an environment starts


def follow_parent(patience: float) -> None:
    """End within that many seconds of the parent, however that has ended and whatever this process is doing."""
    outlast(signal.SIGINT)
    threading.Thread(target=_end_after_parent, args=(patience,), daemon=True).start()


def _end_after_parent(patience: float) -> None:
    parent, forker = multiprocessing.parent_process(), os.getppid()
    assert parent is not None
    while parent.is_alive() and os.getppid() == forker:  # a sibling that was forked later makes it seem alive
        parent.join(1)
    time.sleep(patience)
    os._exit(1)
