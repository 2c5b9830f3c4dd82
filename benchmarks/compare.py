"""Run workloads on Burnish and on TRL, one process after another, and print a Markdown table.

The peer is the fastest of each given TRL, with the step as one batch and as micro-batches of one.
On a GPU it is tried with and without Liger's kernels, if installed, in the largest micro-batches that fit.
Memory is compared with the leanest TRL run that takes the step as one batch, and losses with the last such run.
"""

import argparse
import importlib.util
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from measure import ON_GPU, add_options, time_evaluation, time_steps, timer_of
from workloads import SHAPES, TRAITS, USUAL, Workload, save_random_model


def measure(python, library, workload, options, micro_batch=None, liger=False):
    flags = {name: getattr(options, name) for name in ("model", "data", "steps", "rows", "tokens", "chats")}
    flags["micro-batch"] = micro_batch
    command = [python, Path(__file__).with_name("measure.py"), library, workload]
    command += [f"--{name}={value}" for name, value in flags.items() if value is not None]
    process = subprocess.run(command + ["--liger"] * liger, capture_output=True, text=True)
    if library == "trl" and "OutOfMemoryError" in process.stderr:
        half = (micro_batch or Workload.parse(workload).step_rows(options.rows)) // 2
        return half and measure(python, library, workload, options, half, liger)
    if process.returncode:
        sys.exit(f"{library} failed on {workload}:\n{process.stderr[-4000:]}")
    result = json.loads(process.stdout.splitlines()[-1])
    result = result and result | {"micro_batch": micro_batch, "liger": liger}
    print(workload, result, file=sys.stderr)
    return result


def table_row(workload, options):
    ours = measure(sys.executable, "burnish", workload, options)
    # KTO's and BCO's losses depend on their micro-batches.
    parsed = Workload.parse(workload)
    batches = timer_of(parsed) in (time_steps, time_evaluation) or parsed.has("command")
    settings = [{}]
    if ON_GPU:
        settings += [{"liger": True}] * bool(batches and importlib.util.find_spec("liger_kernel"))
    elif batches and not parsed.is_unpaired:
        settings += [{"micro_batch": 1}]
    theirs = [measure(python, "trl", workload, options, **each) for python in options.peer for each in settings]
    theirs = [run for run in theirs if run]
    if not theirs:  # only TRL 1.5.1 has BCO, PRM, PPO and online DPO
        return f"| {workload} | {ours['seconds']:.3g} | No peer has it | | {ours['peak_gb']:.1f} | | |"
    peer = min(theirs, key=lambda run: run["seconds"])
    whole = [run for run in theirs if not run["micro_batch"]] or theirs  # some of TRL's losses change with accumulation
    peer_memory = min(run["peak_gb"] for run in whole)
    gaps = (abs(a - b) for a, b in zip(ours["losses"], whole[-1]["losses"], strict=True))
    gap = "" if parsed.is_sampled or not ours["losses"] else f"{max(gaps, default=0):.0e}"
    setting = ", Liger" * peer["liger"] + f", micro-batches of {peer['micro_batch']}" * bool(peer["micro_batch"])
    return (
        f"| {workload} | {ours['seconds']:.3g} | {peer['seconds']:.3g} ({peer['library']}{setting}) "
        f"| {peer['seconds'] / ours['seconds']:.1f}x | {ours['peak_gb']:.1f} | {peer_memory:.1f} | {gap} |"
    )


def main():
    traits = "\n".join(f"  {name:12}{meaning}" for name, meaning in TRAITS.items())
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=f"traits:\n{traits}", formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("workloads", nargs="*", default=USUAL, help="a method and any traits, as in dpo-long-lora")
    parser.add_argument("--peer", nargs="+", default=[sys.executable], help="Pythons that each have a TRL")
    parser.add_argument("--random-model", choices=SHAPES, help="build the model from a config")
    parser.add_argument("--tokenizer", help="a folder with one for the random model")
    add_options(parser)
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        if options.random_model:
            save_random_model(folder, options.random_model, options.tokenizer)
            options.model = folder
        print("| Workload | Burnish, s | Peer, s | Speed-up | Burnish, GB | TRL, GB | Largest gap in loss |")
        print("|---|---|---|---|---|---|---|")
        for workload in options.workloads:
            print(table_row(workload, options), flush=True)


if __name__ == "__main__":
    main()
