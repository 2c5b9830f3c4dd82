"""From raw observations to what a network reads. Nothing here is trained by gradients."""

from collections.abc import Mapping

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from burnish.control.networks.layer import Layer, Tensors
from burnish.control.spaces import MASK, Array, Space, categories, channel_axes

CLIP = 10.0


class Standardised(Layer):
    """Changed only by `observe`, so acting, saving and exporting all use the moments of the last update."""

    moments: Tensor
    centre: Tensor
    scale: Tensor

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        # The count, the mean, and the sum of squares about the mean.
        self.register_buffer("moments", torch.zeros(3, *shape, dtype=torch.float64))
        self.register_buffer("centre", torch.zeros(shape))
        self.register_buffer("scale", torch.ones(shape))

    def forward(self, values: Tensor) -> Tensor:
        return (values.float() - self.centre).mul_(self.scale).clamp_(-CLIP, CLIP)

    def observe(self, rows: Tensor) -> None:
        count, mean, squares = self.moments
        offsets = rows.double() - mean
        count += len(rows)
        shift = offsets.sum(0) / count
        squares += (offsets * (offsets - shift)).sum(0)
        mean += shift
        self.centre.copy_(mean)
        self.scale.copy_((squares / count + 1e-8).rsqrt())


class OneHot(Layer):
    parts: Tensor
    values: Tensor

    def __init__(self, leaf: Space) -> None:
        super().__init__()
        sizes, starts = categories(leaf)
        values = np.concatenate([np.arange(start, start + size) for size, start in zip(sizes, starts, strict=True)])
        self.register_buffer("parts", torch.from_numpy(np.arange(len(sizes)).repeat(sizes)), persistent=False)
        self.register_buffer("values", torch.from_numpy(values), persistent=False)

    def forward(self, values: Tensor) -> Tensor:
        return (values.long().reshape(*values.shape[:3], -1).index_select(3, self.parts) == self.values).float()


class _Floats(Layer):
    def forward(self, values: Tensor) -> Tensor:
        return values.float()


def _reader(leaf: Space, normalise: bool) -> nn.Module:
    if isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete):
        return OneHot(leaf)
    if channel_axes(leaf) is not None:
        return nn.Identity()  # a picture stays small until its encoder reads it
    return Standardised(leaf.shape) if normalise and isinstance(leaf, spaces.Box) else _Floats()


class Inputs(Layer):
    def __init__(self, leaves: Mapping[str, Space], normalise: bool) -> None:
        super().__init__()
        self._named = {name: _reader(leaf, normalise) for name, leaf in leaves.items()}
        self.readers = nn.ModuleList(self._named.values())

    def forward(self, observations: Mapping[str, Tensor]) -> Tensors:
        inputs = {name: read(observations[name]) for name, read in self._named.items() if name in observations}
        if MASK in observations:
            inputs[MASK] = observations[MASK]
        return inputs

    def observe(self, observations: Mapping[str, Array], live: Array) -> None:
        """Add what live agents saw to the running moments."""
        for name, reader in self._named.items():
            if isinstance(reader, Standardised) and live.any():
                values = observations[name][: len(live)]
                rows = values[live if values.shape[2] == live.shape[2] else live.any(2, keepdims=True)]
                reader.observe(torch.from_numpy(rows).to(reader.centre.device))
