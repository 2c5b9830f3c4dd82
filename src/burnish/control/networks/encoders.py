"""From the leaves of an observation to one vector of features."""

import copy
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from burnish.control.networks.attention import Block, normalised
from burnish.control.networks.dense import Dense
from burnish.control.networks.layer import Layer, Tensors
from burnish.control.spaces import OBSERVATION, STATE, Space, categories, channel_axes
from burnish.declare import check

# Channels, kernel and stride of each convolution: from the Nature paper on DQN, and from MinAtar's.
_LARGE_CNN, _SMALL_CNN = ((32, 8, 4), (64, 4, 2), (64, 3, 1)), ((16, 3, 1),)
_SMALLEST_FOR_LARGE_CNN = 36
_TABLE_WIDTH, _TABLE_HEADS = 64, 2
# A state is wide, and mostly repeats the agent's own view. At full strength, a central critic fits its noise.
_STATE_WEIGHT = 0.15


def _input_shape(leaf: Space) -> tuple[int, ...]:
    one_hot = isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete)
    return (int(categories(leaf)[0].sum()),) if one_hot else leaf.shape


def _brightest(leaf: Space) -> float:
    """What a picture is divided by. It is 1 for other leaves."""
    peak = 1.0 if channel_axes(leaf) is None else float(np.abs([leaf.low, leaf.high], dtype=float).max())
    return peak if 0 < peak < math.inf else 1.0


def _scaled(values: Tensor, brightest: float) -> Tensor:
    return (
        values.float()
        if brightest == 1
        else values / brightest
        if values.dtype == torch.uint8
        else values.float() / brightest
    )


class Flat(Layer):
    def __init__(self, leaf: Space) -> None:
        super().__init__()
        shape = _input_shape(leaf)
        self.width, self._brightest, self._is_flat = math.prod(shape), _brightest(leaf), len(shape) == 1

    def forward(self, values: Tensor) -> Tensor:
        return values if self._is_flat else _scaled(values, self._brightest).reshape(*values.shape[:3], self.width)


class Convolutional(Layer):
    def __init__(self, leaf: Space, channel_axes: tuple[int, ...]) -> None:
        super().__init__()
        plane = [axis for axis in range(len(leaf.shape)) if axis not in channel_axes]
        self._order, self._brightest = [0, *(1 + axis for axis in (*plane, *channel_axes))], _brightest(leaf)
        height, width = (leaf.shape[axis] for axis in plane)
        channels = math.prod(leaf.shape[axis] for axis in channel_axes)
        self._shape = (height, width, channels)
        self.layers = nn.Sequential()
        for outputs, kernel, stride in _LARGE_CNN if min(height, width) >= _SMALLEST_FOR_LARGE_CNN else _SMALL_CNN:
            convolution = nn.Conv2d(channels, outputs, kernel, stride)
            nn.init.orthogonal_(convolution.weight, 2**0.5)
            nn.init.zeros_(convolution.get_parameter("bias"))
            self.layers.extend([convolution, nn.ReLU(inplace=True)])
            channels, height, width = outputs, (height - kernel) // stride + 1, (width - kernel) // stride + 1
        self.width = channels * height * width

    def forward(self, pictures: Tensor) -> Tensor:
        # Convolutions are fastest with channels last in memory, and bytes are the cheapest to move there.
        pixels = pictures.flatten(0, 2).permute(self._order).reshape(-1, *self._shape).contiguous()
        features = self.layers(_scaled(pixels, self._brightest).permute(0, 3, 1, 2))
        return features.permute(0, 2, 3, 1).reshape(*pictures.shape[:3], self.width)


class Attentive(Layer):
    """For a table with a row for each entity, or for each recent step."""

    width = _TABLE_WIDTH

    def __init__(self, leaf: Space) -> None:
        super().__init__()
        rows, columns = leaf.shape
        self.embed, self.block = Dense([columns, self.width, self.width]), Block(self.width, _TABLE_HEADS)
        self.positions = nn.Parameter(0.1 * torch.randn(rows, self.width))

    def forward(self, table: Tensor) -> Tensor:
        return normalised(self.block(self.embed(table) + self.positions)).mean(-2)


def _branch(leaf: Space, kind: str) -> Any:
    if kind == "mlp":
        return Flat(leaf)
    if (axes := channel_axes(leaf)) is not None:
        return Convolutional(leaf, axes)
    is_table = isinstance(leaf, spaces.Box) and len(leaf.shape) == 2 and min(leaf.shape) > 1
    return Attentive(leaf) if is_table else Flat(leaf)


class Custom(Layer):
    """A user's module, from a batch of observations to a batch of vectors."""

    def __init__(self, module: nn.Module | Callable[[], nn.Module], leaves: Mapping[str, Space]) -> None:
        super().__init__()
        self.module = (copy.deepcopy(module) if isinstance(module, nn.Module) else module()).cpu().eval()
        self._brightest = {name: _brightest(leaf) for name, leaf in leaves.items()}
        with torch.no_grad():
            features = self({name: torch.zeros(1, 2, 1, *_input_shape(leaf)) for name, leaf in leaves.items()})
        check(features.ndim == 4, "`module` must return `[batch, features]`.")
        self.width = features.shape[-1]

    def forward(self, inputs: Tensors) -> Tensor:
        rows = {
            name.removeprefix(f"{OBSERVATION}."): _scaled(inputs[name], brightest).flatten(0, 2)
            for name, brightest in self._brightest.items()
        }
        features = self.module(rows[OBSERVATION] if OBSERVATION in self._brightest else rows)
        return features.unflatten(0, inputs[next(iter(self._brightest))].shape[:3])


class Encoder(Layer):
    """Each leaf's features, side by side, and then the member's index if several share the network."""

    def __init__(self, leaves: Mapping[str, Space], kind: str, members: int, module: Any = None) -> None:
        super().__init__()
        own = {name: leaf for name, leaf in leaves.items() if module is not None and name.startswith(OBSERVATION)}
        self._named = {name: _branch(leaf, kind) for name, leaf in leaves.items() if name not in own}
        self.branches, self._members = nn.ModuleList(self._named.values()), members
        self.custom = Custom(module, own) if own else None
        self.width = sum(each.width for each in (*self.branches, self.custom) if each) + members * (members > 1)

    def forward(self, inputs: Tensors) -> Tensor:
        parts = [
            branch(inputs[name]) * _STATE_WEIGHT if name == STATE else branch(inputs[name])
            for name, branch in self._named.items()
        ]
        if self.custom is not None:
            parts.append(self.custom(inputs))
        if self._members > 1:
            parts.append(torch.eye(self._members, device=parts[0].device))
        if len(parts) == 1:
            return parts[0]
        return torch.cat([part.expand(*parts[0].shape[:2], self._members, -1) for part in parts], -1)
