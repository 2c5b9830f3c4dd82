"""Policies that also value what they see."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from burnish.control.networks.layer import Pullback, Tensors, by_autograd
from burnish.control.networks.network import network
from burnish.control.options import AgentOptions
from burnish.control.policy import Policy
from burnish.control.spaces import Team

NEAR_UNIFORM = 0.01  # the gain of a new policy's outputs


class Judgement(NamedTuple):
    outputs: Tensor  # for `Actions`
    values: Tensor  # normalised
    memory: Tensor


class ActorCritic(Policy):
    """What the clipped objective trains."""

    @property
    def judging_memory_size(self) -> int:
        return self.actor.memory_size

    def judge(self, inputs: Tensors, draws: Tensors, memory: Tensor, live: Tensor) -> Judgement:
        raise NotImplementedError

    def traced(self, inputs: Tensors, draws: Tensors, memory: Tensor, live: Tensor) -> tuple[Tensor, Tensor, Pullback]:
        """The outputs and the values, with a pullback from slopes at both."""
        (outputs, values, _), pullback = by_autograd(self, self.judge, inputs, draws, memory, live)
        return outputs, values, pullback

    def value_weights(self) -> list[Tensor]:
        """Views of the weights that end in a value, each `[inputs + 1]` with the bias last."""
        raise NotImplementedError


class SharedCritic(ActorCritic):
    def __init__(self, team: Team, options: AgentOptions, module: Any = None) -> None:
        super().__init__(team, options)
        self.actor = network(team.seen, team.members, self.actions.width + 1, NEAR_UNIFORM, options, module)
        for weights in self.value_weights():
            weights.div_(NEAR_UNIFORM)

    def outputs(self, inputs: Tensors, memory: Tensor, live: Tensor) -> tuple[Tensor, Tensor]:
        both, memory = self.actor(inputs, memory, live)
        return both[..., :-1], memory

    def judge(self, inputs: Tensors, draws: Tensors, memory: Tensor, live: Tensor) -> Judgement:
        both, memory = self.actor(inputs, memory, live)
        return Judgement(both[..., :-1], both[..., -1], memory)

    def value_weights(self) -> list[Tensor]:
        return [head.last_layer[:, -1] for head in self.actor.heads]


class SeparateCritic(ActorCritic):
    """A central critic sees the environment's state besides the agent's own observation. Acting never needs it."""

    def __init__(self, team: Team, options: AgentOptions, module: Any = None, central: bool = False) -> None:
        super().__init__(team, options, with_state=central)
        self.actor = network(team.seen, team.members, self.actions.width, NEAR_UNIFORM, options, module)
        self.critic: Any = network(self.leaves, team.members, 1, 1.0, options, module)

    @property
    def judging_memory_size(self) -> int:
        return 2 * self.actor.memory_size

    def judge(self, inputs: Tensors, draws: Tensors, memory: Tensor, live: Tensor) -> Judgement:
        outputs, actors = self.actor(inputs, memory[..., : self.actor.memory_size], live)
        values, critics = self.critic(inputs, memory[..., self.actor.memory_size :], live)
        return Judgement(outputs, values.squeeze(-1), torch.cat([actors, critics], -1))

    def traced(self, inputs: Tensors, draws: Tensors, memory: Tensor, live: Tensor) -> tuple[Tensor, Tensor, Pullback]:
        if not (self.critic.is_plain and live.is_cpu):
            return super().traced(inputs, draws, memory, live)
        (outputs, to_actor), (values, to_critic) = self.actor.traced(inputs), self.critic.traced(inputs)
        return outputs, values.squeeze(-1), lambda first, second: to_actor(first) | to_critic(second.unsqueeze(-1))

    def value_weights(self) -> list[Tensor]:
        return [head.last_layer[:, 0] for head in self.critic.heads]
