"""Time work that neither library was tuned for, beside Stable-Baselines3 with its own defaults, and print a table."""

import argparse
import gc
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from functools import partial

from measure import Burnish, StableBaselines, speed
from tasks import Task

LIBRARIES = {"burnish": Burnish, "sb3": StableBaselines}
CARTPOLE = "CartPole-v1"


def cartpole_as_dict():
    import gymnasium

    cart, pole = (gymnasium.spaces.Box(-9, 9, (2,)) for _ in range(2))
    space = gymnasium.spaces.Dict(cart=cart, pole=pole, side=gymnasium.spaces.Discrete(2))
    return gymnasium.wrappers.TransformObservation(
        gymnasium.make(CARTPOLE), lambda seen: {"cart": seen[:2], "pole": seen[2:], "side": int(seen[0] > 0)}, space
    )


def ppo(env, num_envs, steps, **options):
    """One rollout, which is shorter than by default. A step costs the same."""
    return Task("PPO", env, num_envs, {"n_steps": steps // num_envs, "n_epochs": 10, **options}, steps)


def dqn(env, num_envs, steps, **options):
    own = {"learning_rate": 1e-4, "batch_size": 32, "gradient_steps": 1, "target_update_interval": 10_000}
    return Task("DQN", env, num_envs, own | {"learning_starts": 100, "buffer_size": 1_000_000, **options}, steps)


TRAINING = {
    "PPO, one environment": ppo(CARTPOLE, 1, 512),
    "PPO, 64 environments": ppo("Acrobot-v1", 64, 1024),
    "PPO, 512x512": ppo(CARTPOLE, 4, 256, net_arch=[512, 512]),
    "PPO, Dict observation": ppo(cartpole_as_dict, 4, 512),
    "PPO, continuous": ppo("MountainCarContinuous-v0", 4, 512),
    "DQN, one environment": dqn(CARTPOLE, 1, 1024),
    "DQN, 64 environments": dqn("Acrobot-v1", 64, 8192),
    "DQN, 512x512": dqn(CARTPOLE, 1, 512, net_arch=[512, 512]),
    "DQN, Dict observation": dqn(cartpole_as_dict, 1, 1024),
}


def each_call(function, calls):
    return statistics.median(timeit.repeat(function, number=1, repeat=calls))


def acting(library, task):
    import gymnasium

    observation, _ = (task.env() if callable(task.env) else gymnasium.make(task.env)).reset(seed=0)
    return each_call(partial(LIBRARIES[library](task, 0).act, observation), 300)


def evaluating(library, episodes):
    """Every episode of Pendulum has 200 steps. Each library plays them side by side, in new environments."""
    trainer = LIBRARIES[library](ppo("Pendulum-v1", 1, 64), 0)
    return each_call(partial(trainer.evaluate, episodes), 1)


def saving(library, task):
    trainer = LIBRARIES[library](task, 0)
    trainer.train(1)
    with tempfile.TemporaryDirectory() as folder:
        return each_call(partial(trainer.save, f"{folder}/agent"), 15)


def loading(library, task):
    trainer = LIBRARIES[library](task, 0)
    trainer.train(1)
    with tempfile.TemporaryDirectory() as folder:
        trainer.save(f"{folder}/agent")
        return each_call(partial(trainer.load, f"{folder}/agent"), 3)


def training(library, task):
    gc.collect()  # or a full collection, which takes longer than these steps, would fall in one case by chance
    return 1 / speed(library, task, 0)["steps_per_second"]


_SMALL, _LARGE = (ppo(CARTPOLE, 1, 64, n_epochs=1, net_arch=[width, width]) for width in (64, 512))
START = "Start-up, to the end of a first update"
# Each gives the seconds for one step or one call.
CASES = {
    **{f"A step of {name}": partial(training, task=task) for name, task in TRAINING.items()},
    "Act on one observation": partial(acting, task=_SMALL),
    "Act, 512x512": partial(acting, task=_LARGE),
    "Act, Dict observation": partial(acting, task=TRAINING["PPO, Dict observation"]),
    "Act, continuous": partial(acting, task=TRAINING["PPO, continuous"]),
    "Act, DQN": partial(acting, task=TRAINING["DQN, one environment"]),
    "Evaluate one episode": partial(evaluating, episodes=1),
    "Evaluate 10 episodes": partial(evaluating, episodes=10),
    "Save": partial(saving, task=_SMALL),
    "Save, 512x512": partial(saving, task=_LARGE),
    "Load": partial(loading, task=_SMALL),
    "Load, 512x512": partial(loading, task=_LARGE),
}


def measure(library, names, launched):
    LIBRARIES[library](_SMALL, 0).train(1)
    print(json.dumps({START: time.time() - launched} | {name: CASES[name](library) for name in names}))


def in_new_process(library):
    command = [sys.executable, *sys.argv, f"--library={library}", f"--launched={time.time()}"]
    return json.loads(subprocess.check_output(command, env=os.environ | {"OMP_NUM_THREADS": "1"}))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="only the cases whose names have one of these")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--library", choices=LIBRARIES, help=argparse.SUPPRESS)
    parser.add_argument("--launched", type=float, help=argparse.SUPPRESS)
    given = parser.parse_args()
    names = [name for name in CASES if any(word in name for word in given.words or [""])]
    if given.library:
        measure(given.library, names, given.launched)
        return
    runs = list(zip(*([in_new_process(library) for library in LIBRARIES] for _ in range(given.repeats)), strict=True))
    print("| Case | Burnish, ms | SB3, ms | Speed-up |\n|---|---|---|---|")
    for name in (*names, START):
        ours, theirs = (1000 * statistics.median(run[name] for run in own) for own in runs)
        cells = (f"{each:,.0f}" if each >= 100 else f"{each:.3g}" for each in (ours, theirs))
        print(f"| {name} | {' | '.join(cells)} | {theirs / ours:.1f}x |")


if __name__ == "__main__":
    main()
