"""Kill each kind of run at random moments, resume it, and compare its weights with those of an unbroken run.

No process may outlive a run. SIGKILL goes to the command alone. Ctrl-C and SIGTERM go to its process group, as from a
terminal and from `timeout`.

Usage, from the top of the checkout: python -m ci.kills [--kills N] [KIND...]
"""

import argparse
import os
import random
import signal
import sys
import time
from contextlib import suppress

import numpy as np
import psutil
from safetensors.numpy import load_file

from burnish.trainers.callbacks.stopping import SAVED_NOTICE
from ci.commands import TRAINERS, scratch_folder, started, training_command

CONTROL = {
    "control-ppo": "control train Pendulum-v1 --memory gru --steps 30000 --save_steps 700",
    "control-dqn": "control train CartPole-v1 --algo dqn --prioritized --steps 20000 --save_steps 500",
    "control-mappo": "control train simple_spread --algo mappo --num_envs 2 --steps 4000 --save_steps 100",
    "control-mat": "control train simple_spread --algo mat --num_envs 2 --steps 3000 --save_steps 100",
}
KINDS = [*TRAINERS, *CONTROL, "skills"]
_TRAINING = "--max_steps 60 --save_steps 1 --save_total_limit 2 --learning_rate 1e-3"
_ENDING_SECONDS = 30  # for a run that has had its signal, and then for the processes that it started


def command(kind, scratch, folder):
    """It goes on from whatever the folder holds."""
    if kind == "skills":
        return [kind, str(folder)]
    if kind in CONTROL:
        resumes = (folder / "agent.safetensors").exists()
        return ["control", "resume", str(folder)] if resumes else [*CONTROL[kind].split(), f"--output_dir={folder}"]
    resumes = any(folder.glob("run.json" if kind.startswith("run") else "checkpoint-*"))
    return [*training_command(kind, scratch, folder), *_TRAINING.split(), *["--resume_from_checkpoint=true"] * resumes]


def saves(kind, folder):
    if kind not in TRAINERS:
        return {
            path.stat().st_mtime_ns for pattern in ("run.json", "skills/*/run.json") for path in folder.glob(pattern)
        }
    return set(folder.glob("checkpoint-*"))


def attempt(kind, scratch, folder, number=None, delay=None):
    """The signal comes that long after the first new save has begun.

    Returns whether it came in time, and the seconds from that save to the end.
    """
    before, codes = saves(kind, folder), (0, -number, 128 + number) if number else (0,)
    with started(command(kind, scratch, folder), scratch / "log", codes) as process:
        while process.is_alive() and saves(kind, folder) == before:
            time.sleep(0.002)
        start = time.monotonic()
        process.join(delay)
        if was_running := process.is_alive():
            stop(process, number)
    must_save = was_running and number != signal.SIGKILL and kind in TRAINERS and not any(folder.glob("*.safetensors"))
    if must_save and SAVED_NOTICE.partition("%")[0] not in (log := (scratch / "log").read_text()):
        sys.exit(f"{kind} did not save on {number.name}:\n{log[-3000:]}")
    return was_running, time.monotonic() - start


def stop(process, number):
    with suppress(psutil.NoSuchProcess, ProcessLookupError):  # it has just finished
        children = psutil.Process(process.pid).children(recursive=True)
        (os.kill if number == signal.SIGKILL else os.killpg)(process.pid, number)
        process.join(_ENDING_SECONDS)
        deadline = time.monotonic() + _ENDING_SECONDS
        while children := list(filter(is_running, children)):
            if time.monotonic() > deadline:
                names = [each.name() for each in children]
                for each in children:
                    each.kill()
                sys.exit(f"After {number.name}, these were left: {', '.join(names)}.")
            time.sleep(0.1)


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def weights(folder):
    paths = [*folder.glob("*.safetensors"), *folder.glob("skills/*/agent.safetensors")]
    assert paths
    return {(path.relative_to(folder), name): each for path in paths for name, each in load_file(path).items()}


def check(kind, scratch, kills, draws):
    whole, broken = scratch / f"{kind}-whole", scratch / f"{kind}-broken"
    signals = [signal.SIGKILL] * kills + [signal.SIGTERM, signal.SIGINT]
    draws.shuffle(signals)
    longest = attempt(kind, scratch, whole)[1] / len(signals) / 2
    landed = sum(attempt(kind, scratch, broken, number, draws.uniform(0, longest))[0] for number in signals)
    attempt(kind, scratch, broken)
    found, expected = weights(broken), weights(whole)
    is_equal = found.keys() == expected.keys() and all(np.array_equal(found[name], expected[name]) for name in found)
    print(f"{kind}: stopped {landed} times, and ended {'equal' if is_equal else 'DIFFERENT'}.", flush=True)
    return is_equal


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=KINDS, metavar="KIND", help=", ".join(KINDS))
    parser.add_argument("--kills", type=int, default=20, help="with SIGKILL, besides one SIGTERM and one Ctrl-C")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with scratch_folder() as scratch:
        results = [check(kind, scratch, options.kills, random.Random(options.seed)) for kind in options.kinds]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
