"""Show that resident memory is flat over 2,000 steps, on rows of varied lengths.

Usage, from the top of the checkout: python -m ci.memory [KIND...]
"""

import argparse
import json
import sys

import psutil

from ci.commands import TRAINERS, scratch_folder, started, training_command

STEPS = (200, 1000, 2000)
_MOST_GROWTH = 16  # MiB, between the last two
# It goes on a little, so that it is still training when it is last measured.
_TRAINING = f"--max_steps {STEPS[-1] + 50} --save_steps 150 --save_total_limit 1 --logging_steps 10"


def logged_step(folder):
    lines = [line for path in folder.glob("log_history.jsonl") for line in path.read_text().split("\n")[-2:-1]]
    return json.loads(lines[0])["step"] if lines else 0


def resident_sizes(kind, scratch):
    """In MiB, of the command and all that it has started."""
    folder, sizes = scratch / kind, []
    with started([*training_command(kind, scratch, folder, rows=4000), *_TRAINING.split()], scratch / "log") as process:
        own = psutil.Process(process.pid)
        for step in STEPS:
            while process.is_alive() and logged_step(folder) < step:
                process.join(0.1)
            if process.is_alive():
                sizes.append(sum(each.memory_info().rss for each in [own, *own.children(recursive=True)]) / 2**20)
        process.join()
    return sizes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=["sft", "dpo", "grpo", "run"], help=", ".join(TRAINERS))
    kinds, growths = parser.parse_args().kinds, []
    with scratch_folder() as scratch:
        for kind in kinds:
            sizes = resident_sizes(kind, scratch)
            growths.append(sizes[-1] - sizes[-2])
            shown = (f"{size:.1f} MiB at step {step:,}" for size, step in zip(sizes, STEPS, strict=True))
            print(f"{kind}: {', '.join(shown)}.", flush=True)
    sys.exit(max(growths) > _MOST_GROWTH and f"Memory grew by more than {_MOST_GROWTH} MiB.")


if __name__ == "__main__":
    main()
