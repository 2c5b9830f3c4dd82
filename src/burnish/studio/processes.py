"""A job's processes on this machine. They are known by a mark in their environment, since pids are used again."""

import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path

import psutil

from burnish.studio import supervisor

MARK_VARIABLE = "BURNISH_JOB_ID"
_GONE = (psutil.Error, OSError)


def start(mark: str, order: str, log: Path) -> int:
    """In a session of its own, so that closing the studio or its terminal leaves it running. Returns its pid."""
    with log.open("ab") as file:
        process = subprocess.Popen(
            [sys.executable, "-m", supervisor.__name__],
            env=os.environ | {MARK_VARIABLE: mark, supervisor.ORDER_VARIABLE: order},
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
            start_new_session=True,
        )
    threading.Thread(target=process.wait, daemon=True).start()
    while process.returncode is None and not _has_mark(process.pid, mark):  # the system shows it a moment later
        time.sleep(0.005)
    return process.pid


def is_alive(mark: str, pid: int) -> bool:
    """`pid` is only where to look first."""
    return _has_mark(pid, mark) or any(_has_mark(each, mark) for each in psutil.pids())


def stop(mark: str, patience: float) -> None:
    """Ask the topmost processes to end, as they may save first. Then kill whatever is left."""
    members = _members(mark)
    pids, tops = {each.pid for each in members}, set()
    for each in members:
        with suppress(*_GONE):
            if each.ppid() not in pids:
                tops.add(each)
    _signal(tops, psutil.Process.terminate, patience)
    # The supervisor goes last, as it has a config to delete.
    _signal((members | _members(mark)) - tops, psutil.Process.kill, 1)
    _signal(tops, psutil.Process.terminate, 1)
    _signal(tops | _members(mark), psutil.Process.kill, 1)


def _has_mark(pid: int, mark: str) -> bool:
    with suppress(*_GONE):
        return psutil.Process(pid).environ().get(MARK_VARIABLE) == mark
    return False


def _members(mark: str) -> set[psutil.Process]:
    """With their descendants and their process groups, since a process can clear its environment."""
    everyone, members, groups = [*psutil.process_iter()], set(), set()
    for each in everyone:
        with suppress(*_GONE):
            if _has_mark(each.pid, mark):
                members |= {each, *each.children(recursive=True)}
                groups.add(os.getpgid(each.pid))
    for each in everyone:
        with suppress(*_GONE):
            if os.getpgid(each.pid) in groups:
                members.add(each)
    return members


def _signal(processes: Collection[psutil.Process], send: Callable[[psutil.Process], None], patience: float) -> None:
    """psutil sends nothing to a pid that has passed to another process."""
    for each in processes:
        with suppress(*_GONE):
            send(each)
    deadline = time.monotonic() + patience
    while any(map(_runs, processes)) and time.monotonic() < deadline:
        time.sleep(0.05)


def _runs(process: psutil.Process) -> bool:
    with suppress(*_GONE):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
