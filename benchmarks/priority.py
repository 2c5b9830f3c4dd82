"""Reward for the tokens that GRPO generates, with and without `priority_sampling`.

A tiny model learns which word answers each of 196 two-word prompts. In `mixed`, three eighths of the tasks are solved
by any answer and as many by none. In `open`, all can be learned.
"""

import argparse
import itertools
import random
import tempfile
from pathlib import Path

import numpy as np
import torch
from datasets import Dataset
from transformers import AutoTokenizer, PrinterCallback, TrainerCallback

from burnish import GRPOConfig, GRPOTrainer

MODEL = str(Path(__file__).parents[1] / "examples" / "agents" / "tiny_model")
KINDS = {"mixed": ["open"] * 2 + ["always", "never"] * 3, "open": ["open"]}
EPISODES = 64  # in a step, each of one token


def tasks(kinds, seed):
    rng, words = (
        random.Random(seed),
        sorted(AutoTokenizer.from_pretrained(MODEL).vocab.items(), key=lambda each: each[1])[2:],
    )
    pairs = rng.sample(list(itertools.product(words, repeat=2)), len(words) ** 2)
    return [
        {"prompt": f"{a} {b}", "ids": [first, second], "kind": kind, "target": rng.choice(words)[1]}
        for ((a, first), (b, second)), kind in zip(pairs, itertools.cycle(kinds))
    ]


def reward(completion_ids, kind, target, **_):
    cases = zip(completion_ids, kind, target, strict=True)
    return [{"always": 1.0, "never": 0.0}.get(own, float(ids[0] == right)) for ids, own, right in cases]


class Curve(TrainerCallback):
    """The exact chance of a right answer, over all the tasks that can be learned."""

    def __init__(self, rows):
        rows = [row for row in rows if row["kind"] == "open"]
        self.ids, self.targets = (torch.tensor([row[name] for row in rows]) for name in ("ids", "target"))
        self.chances = []

    @torch.no_grad()
    def on_step_end(self, args, state, control, model, **_):
        chances = model(self.ids).logits[:, -1].softmax(-1)
        self.chances.append(chances.gather(1, self.targets[:, None]).mean().item())


def train(kinds, by_priority, seed, steps):
    rows = tasks(kinds, seed)
    with tempfile.TemporaryDirectory() as folder:
        sizes = {"per_device_train_batch_size": EPISODES, "max_completion_length": 1, "max_steps": steps}
        quiet = {"save_strategy": "no", "logging_steps": steps, "disable_tqdm": True, "use_cpu": True}
        pace = {"learning_rate": 2e-3, "lr_scheduler_type": "constant", "entropy_coef": 0.05}
        config = GRPOConfig(
            folder, priority_sampling=by_priority, seed=seed, num_completions_to_print=0, **sizes, **quiet, **pace
        )
        trainer = GRPOTrainer(MODEL, reward, config, Dataset.from_list(rows), callbacks=[curve := Curve(rows)])
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    log = trainer.state.log_history[0]
    gain = (curve.chances[-1] - curve.chances[0]) / (steps * EPISODES) * 1e4
    return [curve.chances[steps // 2 - 1], curve.chances[-1], gain, log["frac_reward_zero_std"], log["reward"]]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", choices=KINDS)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--priority", nargs="+", choices=["off", "on"], default=["off", "on"])
    given = parser.parse_args()
    half, whole = (f"Reward after {given.steps * EPISODES // part:,} tokens" for part in (2, 1))
    last = "Gain per 10,000 tokens | Groups of equal rewards | Reward of a sampled token"
    print(f"| Tasks | Priority | {half} | {whole} | {last} |")
    for priority in given.priority:
        runs = np.array([train(KINDS[given.tasks], priority == "on", seed, given.steps) for seed in range(given.seeds)])
        cells = (f"{column.mean():.2f} ± {column.std(ddof=len(column) > 1):.2f}" for column in runs.T)
        print(f"| {given.tasks} | {priority} | {' | '.join(cells)} |", flush=True)
