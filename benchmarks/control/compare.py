"""Compare Burnish with Stable-Baselines3, each on one thread, and print a table."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from tasks import SCORE, SPEED

LIBRARIES = ("burnish", "sb3")


def measured(library, kind, task, seeds, limit):
    command = [sys.executable, Path(__file__).with_name("measure.py"), library, kind, task, "--limit", limit]
    command += ["--launched", time.time(), "--seeds", *seeds]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    output = subprocess.run(
        list(map(str, command)), env=environment, check=True, stdout=subprocess.PIPE, text=True
    ).stdout
    print(output, end="", file=sys.stderr, flush=True)
    return list(map(json.loads, output.splitlines()))


def spread(runs, name, digits=0):
    values = [run[name] for run in runs]
    return f"{statistics.median(values):,.{digits}f} ({min(values):,.{digits}f} to {max(values):,.{digits}f})"


def ratio(above, below, name):
    return f"{statistics.median(run[name] for run in above) / statistics.median(run[name] for run in below):.1f}x"


def speed_row(task, given):
    ours, theirs = (measured(library, "speed", task, given.seeds, given.limit) for library in LIBRARIES)
    return [
        spread(ours, "steps_per_second"),
        spread(theirs, "steps_per_second"),
        ratio(ours, theirs, "steps_per_second"),
    ]


def score_row(task, given):
    """Each run is a new process. One that never reaches the score counts with the time that it ran."""
    runs = [[measured(library, "score", task, [seed], given.limit)[0] for library in LIBRARIES] for seed in given.seeds]
    ours, theirs = zip(*runs, strict=True)
    cells = [
        [spread(each, "seconds", 1), spread(each, "steps"), f"{sum(run['reached'] for run in each)} of {len(each)}"]
        for each in (ours, theirs)
    ]
    return [*cells[0], *cells[1], ratio(theirs, ours, "seconds")]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=("speed", "score"))
    parser.add_argument("tasks", nargs="*", help="by default, all")
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    parser.add_argument("--limit", type=float, default=float("inf"), help="give up on a score after this many seconds")
    given = parser.parse_args()
    tasks, row, columns = {
        "speed": (SPEED, speed_row, ["Burnish, steps/s", "SB3, steps/s"]),
        "score": (SCORE, score_row, ["Burnish, s", "Steps", "Reached", "SB3, s", "Steps", "Reached"]),
    }[given.kind]
    print("| Task |", " | ".join(columns), "| Speed-up |\n" + "|---" * (len(columns) + 2) + "|")
    for task in given.tasks or tasks:
        print(f"| {task} |", " | ".join(row(task, given)), "|", flush=True)


if __name__ == "__main__":
    main()
