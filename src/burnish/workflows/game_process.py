"""A game in a process of its own.

These engines keep global state, hold the interpreter lock, and start other programs. A process group can be killed
whatever it is doing, with all that it started.
"""

import json
import os
import signal
import subprocess
import sys
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from burnish.data.formats import Row

_HOST = Path(__file__).with_name("games") / "host.py"


class GameProcess:
    """`game` names a class in `games/`. `choose` turns a row into the arguments of its `reset`."""

    def __init__(self, game: str, choose: Callable[[Row], Mapping[str, Any]], instructions: str) -> None:
        self.instructions, self._choose = instructions, choose
        scratch = TemporaryDirectory(prefix="burnish-game-", ignore_cleanup_errors=True)
        # A fixed hash seed makes every process generate the same game from the same seed.
        variables = {"TMPDIR": scratch.name, "PYTHONHASHSEED": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
        self._process = subprocess.Popen(
            [sys.executable, _HOST, game, scratch.name],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | variables,
            start_new_session=True,
        )
        self.close = weakref.finalize(self, _end, self._process, scratch)

    def reset(self, row: Row, seed: int) -> str:
        return self._ask("reset", self._choose(row))

    def step(self, action: str) -> tuple[str, float, bool]:
        return self._ask("step", {"action": action})

    def _ask(self, method: str, arguments: Mapping[str, Any]) -> Any:
        assert self._process.stdin and self._process.stdout
        with suppress(BrokenPipeError):
            print(json.dumps([method, arguments]), file=self._process.stdin, flush=True)
        if not (line := self._process.stdout.readline()):
            raise RuntimeError("The game's process has ended. Any error of its own is printed above.")
        result, error = json.loads(line)
        if error:
            raise RuntimeError(f"The game failed: {error}")
        return result


def _end(process: "subprocess.Popen[str]", scratch: "TemporaryDirectory[str]") -> None:
    with scratch, suppress(BrokenPipeError), process, suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
