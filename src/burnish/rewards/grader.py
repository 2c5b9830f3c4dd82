"""Check mathematical answers in a separate process.

math-verify's time limits are signals, which reach only a main thread and cannot stop every computation. The process is
not from `multiprocessing`, which would either fork a CUDA context or run the user's script again.
"""

import atexit
import json
import logging
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

logger = logging.getLogger(__name__)


class Verdict(NamedTuple):
    reward: float | None
    gold_parsed: str
    answer_parsed: str


class Grader:
    def __init__(self, seconds: float = 30) -> None:
        self.seconds = seconds
        self._lock = threading.Lock()
        self._process: subprocess.Popen[str] | None = None
        atexit.register(self.close)

    def __call__(self, solution: str, answer: str) -> Verdict:
        with self._lock:
            line = ""
            try:
                line = self._ask(json.dumps([solution, answer, self.seconds]))
            finally:
                if not line:  # after an interrupt too, or the next request would get this one's verdict
                    self.close()
        if line:
            return Verdict(*json.loads(line))
        logger.warning("An answer scores 0 because checking it crashed or took over %g s.", self.seconds)
        return Verdict(0.0, "[timeout]", "[timeout]")

    def _ask(self, request: str) -> str:
        if self._process and self._process.poll() is not None:
            self.close()
        is_new = self._process is None
        process = self._process = self._process or subprocess.Popen(
            [sys.executable, Path(__file__).with_name("grader_process.py")],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,  # Ctrl-C is for the trainer; this process ends when its input closes
        )
        assert process.stdin and process.stdout
        if is_new and "ready\n" not in process.stdout:
            raise RuntimeError("The process that runs math-verify did not start. Its error is printed above.")
        print(request, file=process.stdin, flush=True)
        return process.stdout.readline()

    def close(self) -> None:
        process, self._process = self._process, None
        if process:
            with suppress(BrokenPipeError), process:
                process.kill()
