"""Simulators that are simple enough to work out by hand."""

import os
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete
from pettingzoo import ParallelEnv

from burnish import skills

QUICK = {"num_envs": 4, "n_steps": 8, "n_epochs": 2, "hidden_sizes": [16], "steps": 64, "disable_tqdm": True}


def agent(env, root, folder=None, **options):
    return skills.Agent(env, root, output_dir=folder, **{"sensors": getattr(env, "sensors", ())} | QUICK | options)


class Clock(gymnasium.Env):
    """Step `t` pays `t`, counted from 1. It shows the time and the last action."""

    observation_space, action_space, sensors = Box(-99, 99, (2,)), Box(-9, 9, (1,)), ("time", "last")

    def __init__(self, length=5, terminates=True):
        self.length, self.terminates = length, terminates

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.zeros(2, np.float32), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.time += 1
        over = self.time == self.length
        seen = np.array([self.time, action[0]], np.float32)
        return seen, self.time, over and self.terminates, over and not self.terminates, {}


class Line(gymnasium.Env):
    """A point that is pushed about, and is paid for being near a target."""

    observation_space, action_space, sensors = Box(-99, 99, (2,)), Box(-1, 1, (1,)), ("x", "target")

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.target, self.time = self.np_random.uniform(-1, 1), (options or {}).get("target", 0), 0
        self.length = self.np_random.integers(8, 20)
        return np.array([self.x, self.target], np.float32), {}

    def step(self, action):
        self.x, self.time = self.x + 0.5 * float(action[0]) + self.np_random.normal(0, 0.01), self.time + 1
        seen = np.array([self.x, self.target], np.float32)
        return seen, -abs(self.x - self.target), False, self.time == self.length, {"odd": object()}


class Doors(gymnasium.Env):
    """Of three doors, one is locked in each step, and the one that is shown pays."""

    observation_space, action_space = Dict(best=Discrete(3), noise=Box(0, 1, (2,))), Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.look()

    def look(self):
        self.best, self.locked, _ = self.np_random.permutation(3)
        seen = {"best": self.best, "noise": self.np_random.random(2, np.float32)}
        return seen, {"action_mask": np.arange(3) != self.locked}

    def step(self, action):
        assert action != self.locked
        reward, self.time = float(action == self.best), self.time + 1
        seen, info = self.look()
        return seen, reward, self.time == 6, False, info


class Levers(gymnasium.Env):
    """Two levers move one point."""

    observation_space, action_space, sensors = Box(-99, 99, (1,)), Dict(a=Box(-1, 1, (1,)), b=Box(-1, 1, (1,))), ("x",)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.time = self.np_random.uniform(-2, 2), 0
        return np.array([self.x], np.float32), {}

    def step(self, action):
        self.x, self.time = self.x + float(action["a"][0] + action["b"][0]), self.time + 1
        return np.array([self.x], np.float32), -abs(self.x), False, self.time == 12, {}


class Mortals(ParallelEnv):
    """`short` is paid 1 and terminates after two steps. `long` is paid 10, and is cut off after four."""

    possible_agents, sensors = ("short", "long"), ("time", "last")

    def observation_space(self, agent):
        return Box(0, 9, (2,))

    def action_space(self, agent):
        return Discrete(3)

    def reset(self, seed=None, options=None):
        self.agents, self.time = list(self.possible_agents), 0
        return {agent: np.zeros(2, np.float32) for agent in self.agents}, {}

    def step(self, actions):
        assert list(actions) == self.agents or set(actions) == set(self.agents)
        self.time += 1
        seen = {agent: np.array([self.time, action], np.float32) for agent, action in actions.items()}
        terminated = {agent: agent == "short" and self.time == 2 for agent in actions}
        truncated = dict.fromkeys(actions, self.time == 4)
        self.agents = [agent for agent in actions if not (terminated[agent] or truncated[agent])]
        return seen, {agent: 1 if agent == "short" else 10 for agent in actions}, terminated, truncated, {}


class Frail(Clock):
    """In its third step, the first copy to find the file `fuse` removes it, and does what it says."""

    def __init__(self, fuse):
        super().__init__()
        self.fuse = Path(fuse)

    def step(self, action):
        if self.time == 2:
            try:
                fate = self.fuse.rename(self.fuse.with_suffix(".blown")).read_text()
            except FileNotFoundError:
                fate = None
            if fate == "die":
                os.kill(os.getpid(), 9)
            if fate == "raise":
                raise ZeroDivisionError("the solver diverged")
            if fate == "hang":
                time.sleep(3)
        return super().step(action)
