"""What every algorithm has."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from burnish.control.algorithms.adam import Adam
from burnish.control.collector import Rollout
from burnish.control.policy import Policy
from burnish.control.spaces import Array, Arrays


class Progress(NamedTuple):
    steps: int
    goal: int

    @property
    def fraction(self) -> float:
        return min(self.steps / self.goal, 1.0)


class Learner:
    """Improves one policy from rollouts, wherever they come from. The policy must be on its device already."""

    rollout_steps: int  # of each environment, that it wants between updates

    def __init__(self, policy: Policy, options: Any) -> None:
        self.policy: Any = policy.eval()  # dropout would make the policy that learns differ from the one that acted
        self.options, self.device = options, policy.device
        self.optimizer = Adam(policy.parameters(), options.adam_epsilon, options.max_grad_norm)
        self.saved = nn.ModuleDict({"policy": policy, "optimizer": self.optimizer})
        self._rate = options.learning_rate

    def prepare(self, progress: Progress) -> None:
        """Follow the schedules, before a rollout is collected."""
        remaining = 1 - progress.fraction if self.options.lr_schedule == "linear" else 1
        self._rate = self.options.learning_rate * remaining

    def update(self, rollout: Rollout, random: np.random.Generator) -> None:
        raise NotImplementedError

    def metrics(self) -> dict[str, float]:
        """Of the last update. They are worked out only when asked for."""
        raise NotImplementedError

    def state(self) -> Arrays:
        return {name: tensor.numpy(force=True) for name, tensor in self.saved.state_dict().items()}

    def restore(self, state: Mapping[str, Array]) -> None:
        self.saved.load_state_dict({name: torch.from_numpy(state[name]) for name in self.saved.state_dict()})
