"""The program that `GameProcess` starts: one JSON request per line in, one result per line out."""

import json
import os
import pkgutil
import shutil
import signal
import sys
import threading
from queue import SimpleQueue


def _listen(descriptor: int, requests: SimpleQueue[str]) -> None:
    """The input ends when the parent does, however that came about, and whatever the game is doing."""
    for line in os.fdopen(descriptor):
        requests.put(line)
    shutil.rmtree(sys.argv[2], ignore_errors=True)
    os.killpg(0, signal.SIGKILL)


def main() -> None:
    requests: SimpleQueue[str] = SimpleQueue()
    threading.Thread(target=_listen, args=(os.dup(0), requests), daemon=True).start()
    results = os.fdopen(os.dup(1), "w")
    # Engines print, and read the terminal, from C too.
    nothing = os.open(os.devnull, os.O_RDWR)
    os.dup2(nothing, 0)
    os.dup2(nothing, 1)
    game = None
    while True:
        method, arguments = json.loads(requests.get())
        try:
            game = game or pkgutil.resolve_name(sys.argv[1])()
            answer = [getattr(game, method)(**arguments), None]
        except (Exception, SystemExit) as error:
            answer = [None, f"{type(error).__name__}: {error}"]
        print(json.dumps(answer), file=results, flush=True)


if __name__ == "__main__":
    try:
        main()
    except BrokenPipeError:  # the parent has gone
        os.killpg(0, signal.SIGKILL)
