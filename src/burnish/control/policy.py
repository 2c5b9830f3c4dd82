"""A policy, as a function of tensors."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from burnish.control.networks.actions import Actions
from burnish.control.networks.inputs import Inputs
from burnish.control.networks.layer import Layer, Tensors
from burnish.control.options import AgentOptions
from burnish.control.spaces import MASK, STATE, Array, Team


class Policy(Layer):
    """From a team's raw observations to its actions, normalisation included. Tensors are `[time, envs, members, ...]`.

    It holds no state of an episode or of training, so it can be frozen, copied and exported.
    """

    actor: Any  # a network

    def __init__(self, team: Team, options: AgentOptions, with_state: bool = False) -> None:
        super().__init__()
        self.team = team
        self.leaves = team.seen | ({STATE: team.state_space} if with_state else {})
        self.inputs = Inputs(self.leaves, options.normalize_observations)
        self.actions = Actions(team, options.share_policy)

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def blank_memory(self, num_envs: int) -> Tensor:
        return torch.zeros(num_envs, self.team.members, self.actor.memory_size, device=self.device)

    def forward(
        self, observations: Tensors, memory: Tensor, live: Tensor, noise: Tensor | None = None
    ) -> tuple[Tensors, Tensor]:
        """The draws, which `actions.decode` turns into actions, and the next memory. With no noise, the best draws."""
        outputs, memory = self.outputs(self.inputs(observations), memory, live)
        return self.actions.draw(outputs, noise, observations.get(MASK)), memory

    def outputs(self, inputs: Tensors, memory: Tensor, live: Tensor) -> tuple[Tensor, Tensor]:
        return self.actor(inputs, memory, live)

    def noise(self, random: np.random.Generator, steps: int, num_envs: int) -> Array:
        """What makes it explore for that many steps."""
        return self.actions.noise(random, (steps, num_envs, self.team.members))


def tensors(arrays: Mapping[str, Array], device: torch.device) -> Tensors:
    return {name: torch.from_numpy(array).to(device) for name, array in arrays.items()}
