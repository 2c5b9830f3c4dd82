"""Small environments whose right answers are known."""

import os
import signal
import threading

import gymnasium
import numpy as np
from gymnasium import spaces

from burnish import control


def agent_for(algorithm, env, num_envs=2, vector="auto", **options):
    envs = env if isinstance(env, control.Envs) else control.make(env, num_envs=num_envs, vector=vector)
    return getattr(control, algorithm)(envs, **{"disable_tqdm": True, "device": "cpu", "hidden_sizes": [16], **options})


def collect(agent, steps):
    agent.collector.start()
    return agent.collector.collect(steps, np.random.default_rng(0))


def box(*shape, bound=np.inf):
    return spaces.Box(-bound, bound, shape, np.float32)


class Counter(gymnasium.Env):
    """Shows the number of steps taken, and pays it."""

    observation_space, action_space = box(1), spaces.Discrete(2)

    def __init__(self, length=3, terminates=False):
        self.length, self.terminates = length, terminates

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.count += 1
        over = self.count == self.length
        ends = (over and self.terminates, over and not self.terminates)
        return np.float32([self.count]), float(self.count), *ends, {"count": self.count}


class Cue(gymnasium.Env):
    """Pays 1 for repeating, at the last step, what the first showed."""

    observation_space, action_space = box(2), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.left = self.np_random.integers(2), self.np_random.integers(3, 5)
        return np.float32([2 * self.cue - 1, 0]), {}

    def step(self, action):
        self.left -= 1
        return np.float32([0, self.left == 1]), float(not self.left and action == self.cue), not self.left, False, {}


class Menu(gymnasium.Env):
    """Higher actions pay more, but only some are legal, and the observation does not say which."""

    action_space = spaces.Discrete(4)

    def __init__(self, source="info"):
        self.source = source
        own = spaces.Dict({"noise": box(2), "action_mask": spaces.MultiBinary(4)})
        self.observation_space = own if source == "observation" else box(2)
        if source == "method":
            self.action_masks = lambda: self.mask

    def _show(self):
        self.mask = np.zeros(4, np.int8)
        if self.left:
            self.mask[self.np_random.choice(4, 2, replace=False)] = 1
        noise = self.np_random.normal(300, 10, 2).astype(np.float32)
        if self.source == "observation":
            return {"noise": noise, "action_mask": self.mask}, {}
        return noise, {"info": {"action_mask": self.mask}, "list": {"action_mask": self.mask.tolist()}}.get(
            self.source, {}
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = 3
        return self._show()

    def step(self, action):
        assert self.mask[action], "an illegal action"
        self.left -= 1
        observation, info = self._show()
        return observation, float(action), not self.left, False, info


class Everything(gymnasium.Env):
    """Has a leaf of each kind, and checks that actions are in its space."""

    observation_space = spaces.Dict(
        {
            "picture": spaces.Box(0, 255, (6, 6, 3), np.uint8),
            "table": box(3, 2, bound=5),
            "parts": spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiBinary(2)]),
            "wide": spaces.Box(290, 310, (2,), np.float64),
        }
    )
    action_space = spaces.Dict(
        {
            "amounts": spaces.Box(np.float32([0, -np.inf]), np.float32([10, 2])),
            "buttons": spaces.MultiBinary(2),
            "dials": spaces.Tuple([spaces.MultiDiscrete([2, 3], start=[5, 0]), spaces.Discrete(2)]),
        }
    )

    def _show(self):
        draw = self.np_random
        return {
            "picture": draw.integers(256, size=(6, 6, 3), dtype=np.uint8),
            "table": draw.random((3, 2), np.float32),
            "parts": (draw.integers(-1, 2), draw.integers(2, size=2, dtype=np.int8)),
            "wide": draw.uniform(290, 310, 2),
        }

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._show(), {}

    def step(self, action):
        assert action in self.action_space, action
        reward = -abs(action["amounts"][0] - 8) / 4 + action["buttons"][1] + (action["dials"][0][1] == 2)
        return self._show(), float(reward), self.np_random.random() < 0.3, False, {}


class Spot(gymnasium.Env):
    """Pays for saying which half of a picture has a dot."""

    observation_space, action_space = spaces.Box(0, 255, (2, 6, 6), np.uint8), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.picture, (row, self.column) = np.zeros((2, 6, 6), np.uint8), self.np_random.integers(6, size=2)
        self.picture[1, row, self.column] = 255
        return self.picture, {}

    def step(self, action):
        return self.picture, float(action == self.column // 3), True, False, {}


class Faulty(Counter):
    def __init__(self, fault):
        super().__init__()
        self.fault = fault

    def step(self, action):
        if self.fault == "raises":
            raise ArithmeticError("the pump is dry", threading.Lock())  # which cannot be pickled
        if self.fault == "dies":
            os.kill(os.getpid(), signal.SIGKILL)
        observation, reward, *rest = super().step(action)
        return (
            observation + os.urandom(1)[0] * (self.fault == "random"),
            np.nan if self.fault == "nan" else reward,
            *rest,
        )


class Parallel:
    """What the toys for several agents have in common."""

    possible_agents = ("a", "b")

    def observation_space(self, agent):
        return box(1)

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents, self.count, self.random = list(self.possible_agents), 0, np.random.default_rng(seed)
        return self._show(), {agent: {} for agent in self.agents}

    def _show(self):
        return {agent: np.float32([self.count]) for agent in self.agents}

    def step(self, actions):
        assert sorted(actions) == self.agents
        self.count += 1
        rewards, terminations, truncations = self._outcome(actions)
        observations, infos = self._show(), {agent: {"count": self.count} for agent in self.agents}
        self.agents = [agent for agent in self.agents if not (terminations[agent] or truncations[agent])]
        return observations, rewards, terminations, truncations, infos

    def close(self):
        pass


class Mortal(Parallel):
    """`a` dies in the second step, for a reward of 7. `b` runs out of time in the fourth."""

    def _outcome(self, actions):
        dies = {agent: agent == "a" and self.count == 2 for agent in actions}
        return {agent: 7.0 if dies[agent] else 1.0 for agent in actions}, dies, dict.fromkeys(actions, self.count == 4)


class Differ(Parallel):
    """Pays both if they choose differently, though they see the same."""

    def __init__(self, continuous=False):
        self.continuous = continuous

    def action_space(self, agent):
        return box(1, bound=1) if self.continuous else spaces.Discrete(2)

    def _outcome(self, actions):
        reward = float(np.abs(actions["a"] - actions["b"]).sum()) / (1 + self.continuous)
        return dict.fromkeys(actions, reward), dict.fromkeys(actions, self.count == 4), dict.fromkeys(actions, False)
