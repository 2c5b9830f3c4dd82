"""Run several `measure.py` commands at once, one step at a time, so that a noisy machine affects all alike.

    python benchmarks/interleave.py "python benchmarks/measure.py burnish sft" "python benchmarks/measure.py trl sft"

For each command, prints the median time of a step and the median of its ratios to the first command's steps.
"""

import argparse
import json
import shlex
import statistics
import subprocess

READY = "ready for a step"


def read_until_ready(process):
    """Return None when the process waits for its turn, or its result when it has finished."""
    last_line = ""
    for line in process.stdout:
        if line.strip() == READY:
            return None
        last_line = line
    return json.loads(last_line)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("commands", nargs="+")
    commands = parser.parse_args().commands
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    processes = [subprocess.Popen([*shlex.split(command), "--paced"], **pipes) for command in commands]
    results = list(map(read_until_ready, processes))
    while None in results:
        for index, process in enumerate(processes):
            if results[index] is None:
                print(file=process.stdin, flush=True)
                results[index] = read_until_ready(process)
    for command, result in zip(commands, results, strict=True):
        warmup, *durations = result["step_durations"]
        ratios = [actual / first for actual, first in zip(durations, results[0]["step_durations"][1:], strict=True)]
        print(
            f"{statistics.median(durations):.2f} s, ratio {statistics.median(ratios):.2f} ({min(ratios):.2f} to "
            f"{max(ratios):.2f}), first step {warmup:.0f} s, {result['peak_gb']:.1f} GB, "
            f"last loss {result['losses'][-1]:.4f}: {command}"
        )


if __name__ == "__main__":
    main()
