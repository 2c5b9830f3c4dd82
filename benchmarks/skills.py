"""Steps per second of training a hierarchy, beside plain PPO with the same simulator and options.

    python benchmarks/skills.py hierarchy
    python benchmarks/skills.py simulators

A rate is the simulator's steps from the first line of metrics to the last, over that time.
"""

import argparse
import gc
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import gymnasium
import numpy as np

from burnish import control, skills

sys.path.insert(0, str(Path(__file__).parents[1] / "examples" / "skills"))
from cstr import SENSORS, Reactor

CARTPOLE = "CartPole-v1"
TASKS = {
    "reactor": (
        Reactor,
        SENSORS,
        skills.maintain("concentration", "target", 0.2) & skills.avoid("temperature", above=400),
    ),
    "cartpole": (
        CARTPOLE,
        ["x", "speed", "angle", "spin"],
        skills.maintain("angle", 0, 0.05) & skills.avoid("x", above=2),
    ),
}


def rate(marks):
    (first_time, first), (last_time, last) = marks[0], marks[-1]
    return (last - first) / (last_time - first_time)


def plain(env, steps, folder, vector="sync"):
    marks = []
    gc.collect()  # or a full collection would fall in some runs, and not in others
    agent = control.PPO(control.make(env, vector=vector), output_dir=folder, disable_tqdm=True)
    agent.train(steps, [lambda _, line: marks.append((time.perf_counter(), line["step"]))])
    return rate(marks)


def hierarchy(simulator, root, steps, folder, **options):
    """Of the part that is trained last."""
    marks = {}
    gc.collect()
    agent = skills.Agent(simulator, root, output_dir=folder, steps=steps, disable_tqdm=True, **options)
    agent.train(
        workers=1, callbacks=[lambda name, line: marks.setdefault(name, []).append((time.perf_counter(), line["step"]))]
    )
    return rate([*marks.values()][-1])


def roots(task):
    _, sensors, goal = TASKS[task]

    def children():
        return [skills.Skill(name, goal, steps=1) for name in "abc"]

    def follow(s):
        error = s.set_point - s[sensors[1]]
        return error if task == "reactor" else int(error > 0)

    low, high = (300, 380) if task == "reactor" else (-2, 2)
    leader = skills.Skill("set_point", skills.Teacher(goal=goal, action_space=gymnasium.spaces.Box(low, high, (1,))))
    return {
        "one skill": skills.Skill("only"),
        "one skill, with two goals": skills.Skill("only", goal),
        "a group, with two goals": skills.Group("group", [leader, skills.Controller("loop", follow)]),
        "a selector over three skills, with two goals": skills.Selector("pick", children(), goal),
        "the same, with `hold=2`": skills.Selector("pick", children(), goal, hold=2),
    }


def compare_hierarchies(steps, repeats):
    print("| Simulator | Training | Steps/s | Of plain PPO's |\n|---|---|---|---|")
    for task, (env, sensors, _) in TASKS.items():
        rates = {}
        for _ in range(repeats):
            with tempfile.TemporaryDirectory() as folder:
                rates.setdefault("plain PPO", []).append(plain(env, steps, f"{folder}/plain"))
                for index, (name, root) in enumerate(roots(task).items()):
                    rates.setdefault(name, []).append(hierarchy(env, root, steps, f"{folder}/{index}", sensors=sensors))
                if env == CARTPOLE:
                    rates.setdefault("plain PPO, native vector form", []).append(
                        plain(env, steps, f"{folder}/n", "native")
                    )
        for name, own in rates.items():
            shares = np.divide(own, rates["plain PPO"])
            spread = f"{np.median(shares):.0%} ({shares.min():.0%} to {shares.max():.0%})"
            print(f"| {task} | {name} | {statistics.median(own):,.0f} | {spread} |", flush=True)


def compare_simulators(steps, repeats):
    print("| Where | Steps/s |\n|---|---|")
    command = [sys.executable, "-m", "burnish", "sim", "serve", CARTPOLE, "--port=0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            simulators = {where: skills.Simulator(CARTPOLE, where=where) for where in ("here", "subprocess", "ray")}
            simulators["gRPC"] = skills.Simulator(server.stdout.readline().split()[-1])
            for name, simulator in simulators.items():
                with simulator, tempfile.TemporaryDirectory() as folder:
                    root = skills.Skill("only", num_envs=4)
                    rates = [hierarchy(simulator, root, steps, f"{folder}/{index}") for index in range(repeats)]
                print(f"| {name} | {statistics.median(rates):,.0f} |", flush=True)
        finally:
            server.kill()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", choices=["hierarchy", "simulators"])
    parser.add_argument("--steps", type=int, help="By default 30,000, and 5,000 for the simulators.")
    parser.add_argument("--repeats", type=int, default=3)
    given = parser.parse_args()
    if given.what == "hierarchy":
        compare_hierarchies(given.steps or 30_000, given.repeats)
    else:
        compare_simulators(given.steps or 5_000, given.repeats)
