"""The Multi-Agent Transformer (Wen and others, 2022): members choose in turn, each knowing the earlier choices."""

from typing import Any

import torch
from torch import Tensor, nn

from burnish.control.algorithms.actor_critic import NEAR_UNIFORM, ActorCritic, Judgement
from burnish.control.networks.attention import Block, normalised
from burnish.control.networks.dense import Dense
from burnish.control.networks.layer import Tensors
from burnish.control.networks.network import network
from burnish.control.options import MATOptions
from burnish.control.spaces import MASK, Team


class Transformer(ActorCritic):
    def __init__(self, team: Team, options: MATOptions, module: Any = None) -> None:
        super().__init__(team, options)
        width, heads, depth = options.hidden_sizes[-1], options.num_heads, range(options.num_blocks)
        self.actor = network(team.seen, team.members, width, 1.0, options, module)
        self.encoder = nn.Sequential(*(Block(width, heads) for _ in depth))
        self.value = Dense([width, width, 1], options.activation)
        self.embed = Dense([self.actions.width, width])
        self.positions = nn.Parameter(0.1 * torch.randn(team.members, width))
        self.among_actions = nn.ModuleList(Block(width, heads, causal=True) for _ in depth)
        self.decoder = nn.ModuleList(Block(width, heads, causal=True) for _ in depth)
        self.head = Dense([width, width, self.actions.width], options.activation, NEAR_UNIFORM)

    def _encode(self, inputs: Tensors, memory: Tensor, live: Tensor) -> tuple[Tensor, Tensor]:
        features, memory = self.actor(inputs, memory, live)
        return self.encoder(features), memory

    def _decode(self, encoded: Tensor, earlier: Tensor) -> Tensor:
        """The outputs of the first members. `earlier` has the features of the action before each one's own."""
        count = earlier.shape[2]
        tokens = self.embed(earlier) + self.positions[:count]
        for among_actions, decode in zip(self.among_actions, self.decoder, strict=True):
            tokens = decode(encoded[:, :, :count], among_actions(tokens))
        return self.head(normalised(tokens))

    def forward(
        self, observations: Tensors, memory: Tensor, live: Tensor, noise: Tensor | None = None
    ) -> tuple[Tensors, Tensor]:
        encoded, memory = self._encode(self.inputs(observations), memory, live)
        earlier, turns = [encoded.new_zeros(*encoded.shape[:2], 1, self.actions.width)], []
        for member in range(self.team.members):
            own = (None if each is None else each.narrow(2, member, 1) for each in (noise, observations.get(MASK)))
            turns.append(self.actions.draw(self._decode(encoded, torch.cat(earlier, 2))[:, :, -1:], *own))
            earlier.append(self._features(turns[-1], live.narrow(2, member, 1)))
        return {name: torch.cat([turn[name] for turn in turns], 2) for name in turns[0]}, memory

    def _features(self, draws: Tensors, live: Tensor) -> Tensor:
        """An agent that is not live has done nothing."""
        return self.actions.features(draws) * live.unsqueeze(-1)

    def judge(self, inputs: Tensors, draws: Tensors, memory: Tensor, live: Tensor) -> Judgement:
        encoded, memory = self._encode(inputs, memory, live)
        outputs = self._decode(encoded, nn.functional.pad(self._features(draws, live), (0, 0, 1, -1)))
        values = self.value(normalised(encoded)).squeeze(-1)
        return Judgement(outputs, values, memory)

    def value_weights(self) -> list[Tensor]:
        return [self.value.last_layer[:, 0]]
