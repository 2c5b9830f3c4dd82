"""An encoder, hidden layers, memory and outputs, for each member of a team."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from burnish.control.networks.dense import Dense
from burnish.control.networks.encoders import Encoder
from burnish.control.networks.layer import Layer, Pullback, Tensors
from burnish.control.options import AgentOptions
from burnish.control.spaces import Space

_KEEPING_BIAS = 1.5


class Recurrent(Layer):
    def __init__(self, kind: str, width: int) -> None:
        super().__init__()
        self.cell = nn.GRUCell(width, width) if kind == "gru" else nn.LSTMCell(width, width)
        self.memory_size = width if kind == "gru" else 2 * width
        # The second gate of both keeps the past. Half open, it would let a thousandth through ten steps.
        self.cell.bias_hh.data[width : 2 * width] += _KEEPING_BIAS

    def forward(self, features: Tensor, memory: Tensor, live: Tensor) -> tuple[Tensor, Tensor]:
        """Memory is wiped after a step that is not live. An episode's first step, and no other, follows such a one."""
        state, outputs = memory.flatten(0, 1), []
        for step, kept in zip(features.flatten(1, 2), live.flatten(1).unsqueeze(-1), strict=True):
            if isinstance(self.cell, nn.GRUCell):
                output = state = self.cell(step, state)
            else:
                output, cell_state = self.cell(step, state.chunk(2, -1))
                state = torch.cat([output, cell_state], -1)
            outputs.append(output)
            state = state * kept
        return torch.stack(outputs).view(features.shape), state.view(memory.shape)


class Shared(Layer):
    """One network for all members. Memory is `[envs, members, memory_size]`, and may be 0 wide."""

    def __init__(
        self, leaves: Mapping[str, Space], members: int, outputs: int, gain: float, options: AgentOptions, module: Any
    ) -> None:
        super().__init__()
        self.encoder = Encoder(leaves, options.encoder, members, module)
        sizes = [self.encoder.width, *options.hidden_sizes]
        self.recurrent, self.memory_size = None, 0
        if options.memory != "none":
            self.torso, self.recurrent = Dense(sizes, options.activation), Recurrent(options.memory, sizes[-1])
            sizes, self.memory_size = sizes[-1:], self.recurrent.memory_size
        self.head = Dense([*sizes, outputs], options.activation, gain)
        self.heads, self.is_plain = [self.head], len(list(self.parameters())) == 1  # and then the head is all

    def forward(self, inputs: Tensors, memory: Tensor, live: Tensor) -> tuple[Tensor, Tensor]:
        features = self.encoder(inputs)
        if self.recurrent:
            features = getattr(self.torso(features), self.torso.activation)()
            recalled, memory = self.recurrent(features, memory, live)
            features = features + recalled
        return self.head(features), memory

    def traced(self, inputs: Tensors) -> tuple[Tensor, Pullback]:
        """Only if it is plain, and on a CPU."""
        return self.head.traced(self.encoder(inputs))


class Separate(Layer):
    """A network for each member."""

    def __init__(self, networks: list[Shared]) -> None:
        super().__init__()
        self.networks, self.memory_size = nn.ModuleList(networks), networks[0].memory_size
        self.heads, self.is_plain = [network.head for network in networks], False

    def forward(self, inputs: Tensors, memory: Tensor, live: Tensor) -> tuple[Tensor, Tensor]:
        outputs, memories = [], []
        for member, network in enumerate(self.networks):
            own = {name: each if each.shape[2] == 1 else each.narrow(2, member, 1) for name, each in inputs.items()}
            output, recalled = network(own, memory.narrow(1, member, 1), live.narrow(2, member, 1))
            outputs.append(output)
            memories.append(recalled)
        return torch.cat(outputs, 2), torch.cat(memories, 1)


def network(
    leaves: Mapping[str, Space], members: int, outputs: int, gain: float, options: AgentOptions, module: Any
) -> Shared | Separate:
    """`gain` scales the first weights of the outputs."""
    if options.share_policy or members == 1:
        return Shared(leaves, members, outputs, gain, options, module)
    return Separate([Shared(leaves, 1, outputs, gain, options, module) for _ in range(members)])
