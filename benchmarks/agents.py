"""Time asynchronous training beside lock-step, and an episode as one tree beside turn by turn."""

import argparse
import asyncio
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean

from workloads import SMALL_MODEL, generated_problems


async def two_turns(model, task, auxiliary, seconds=0.0):
    """The environment takes `seconds` in all, and tells each episode something else."""
    messages = task.messages
    for problem in generated_problems(2, seed=task.id):
        await asyncio.sleep(seconds / 2)
        messages.append({"role": "user", "content": problem["question"]})
        messages.append(await model.chat(messages))
    return random.random()  # so that no episode is skipped


def steady_steps(options, folder, name, steps, warm_up, **settings):
    """The seconds that a step of `burnish run` takes, and the share of them in which its trainer is busy."""
    (folder / "tasks.jsonl").write_text('{"prompt": "Solve the problems that follow."}\n' * 16)
    config = {"model_name_or_path": options.model, "dataset_name": str(folder / "tasks.jsonl")}
    config |= {"workflow": "agents.two_turns", "num_generations": 4, "per_device_train_batch_size": 8}
    config |= {"max_completion_length": 8, "max_steps": steps, "logging_steps": 1, "save_strategy": "no"}
    (folder / "run.yaml").write_text(json.dumps(config | settings))
    command = [sys.executable, "-m", "burnish", "run", folder / "run.yaml", "--output_dir", folder / name]
    subprocess.run(command, cwd=Path(__file__).parent, check=True, stdout=sys.stderr)
    entries = map(json.loads, (folder / name / "metrics.jsonl").read_text().splitlines())
    timed = [entry for entry in entries if "loss" in entry][warm_up:]
    seconds = fmean(entry["step_time"] / entry["trainer_busy"] for entry in timed)
    return seconds, fmean(entry["step_time"] for entry in timed) / seconds


def time_schedules(options):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        computing, _ = steady_steps(options, folder, "computing", 3, 1, max_staleness=0)
        slow = {"workflow_options": {"seconds": computing}}
        lock_step = steady_steps(options, folder, "lock-step", 3, 1, max_staleness=0, **slow)
        # The explorers begin several steps ahead, so the run must outlast that lead.
        asynchronous = steady_steps(options, folder, "asynchronous", options.steps, 2, **slow)
    print(f"Computing takes {computing:.3g} s a step, and so does waiting on the environment.")
    for title, (seconds, busy) in (("Lock-step", lock_step), ("Asynchronous", asynchronous)):
        print(f"{title}: {seconds:.3g} s a step, with the trainer {busy:.0%} busy; {lock_step[0] / seconds:.2g}x")


def time_episode(options):
    """Eight turns of 60 tokens read and 30 written, after 200 of instructions."""
    import numpy as np
    import torch

    from burnish.generation.protocol import Completion
    from burnish.models.head import Needs
    from burnish.models.loading import load_model
    from burnish.models.memory import choose_budget
    from burnish.models.scorer import Scorer
    from burnish.rollout.calls import Call, episode_of

    model, ids = load_model(options.model), np.random.default_rng(0).integers(100, 300, 200 + 8 * 90)
    scorer = Scorer(model, choose_budget([model], model.device))
    calls = [Call(ids[: end - 30], Completion(ids[end - 30 : end], "stop_id", None), 0) for end in range(290, 921, 90)]
    turns = [episode_of([call]).sample() for call in calls]

    def with_burnish(samples):
        with scorer.forward(samples, Needs(statistics=True)) as scores:
            scores.tokens.logps.sum().backward()

    def with_transformers(sample):
        logits = model(torch.from_numpy(sample.input_ids)[None], use_cache=False, logits_to_keep=31).logits[0, :-1]
        torch.nn.functional.cross_entropy(logits, torch.from_numpy(sample.targets), reduction="sum").backward()

    ways = {
        "As one tree": lambda: with_burnish([each.sample() for each in episode_of(calls).sequences]),
        "Turn by turn, on Burnish's forward pass": lambda: [with_burnish([turn]) for turn in turns],
        "Turn by turn, on transformers'": lambda: [with_transformers(turn) for turn in turns],
    }
    next(iter(ways.values()))()
    seconds = {}
    for title, train in ways.items():
        start = time.perf_counter()
        train()
        seconds[title] = time.perf_counter() - start
        print(f"{title}: {seconds[title]:.3g} s; {seconds[title] / seconds['As one tree']:.2g}x")


if __name__ == "__main__":
    timers = {"schedules": time_schedules, "episode": time_episode}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=timers)
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--steps", type=int, default=14, help="of the asynchronous run")
    arguments = parser.parse_args()
    timers[arguments.what](arguments)
