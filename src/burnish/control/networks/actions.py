"""Distributions over actions, as plain functions of a network's outputs.

To sample is to add noise to the outputs and take their mode: Gumbel noise for logits, and Gaussian noise for means.
So a whole rollout's randomness is drawn at once, and sampling, greedy play and export are one code path.

Losses of them are differentiated by hand, since autograd would take longer over that than over a small network.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from burnish.control.networks.layer import Gradients, Layer, Tensors
from burnish.control.spaces import Array, Space, Team, categories
from burnish.declare import check

NEVER = -1e30  # finite, so that an illegal action's probability times its logarithm is 0


def _dtype(leaf: Space) -> torch.dtype:
    return torch.from_numpy(np.zeros(0, leaf.dtype)).dtype


class Odds(NamedTuple):
    """Of some draws, under some outputs."""

    log_prob: Tensor
    entropy: Callable[[], Tensor]
    # From a loss's slopes at the log-probability and the entropy, to those at the outputs and at any parameters.
    slopes: Callable[[Tensor, Tensor | None], tuple[Tensor, Gradients]]


class Categorical(Layer):
    """For Discrete, MultiDiscrete and MultiBinary. A draw is the index of each part's value."""

    columns: Tensor
    padding: Tensor
    starts: Tensor

    def __init__(self, leaf: Space) -> None:
        super().__init__()
        sizes, starts = categories(leaf)
        self.width, self._grid_shape = int(sizes.sum()), (len(sizes), int(sizes.max()))
        self._shape, self._dtype = leaf.shape, _dtype(leaf)
        real = np.arange(sizes.max()) < sizes[:, None]
        self._is_ragged, self._places = not real.all(), real.ravel().nonzero()[0].tolist()
        self.register_buffer("columns", torch.from_numpy(real.cumsum() - 1), persistent=False)
        self.register_buffer("padding", torch.from_numpy(~real.ravel()), persistent=False)
        self.register_buffer("starts", torch.from_numpy(starts), persistent=False)

    def _grid(self, logits: Tensor) -> Tensor:
        """`[..., parts, values]`."""
        if self._is_ragged:
            logits = logits.index_select(-1, self.columns).masked_fill(self.padding, 2 * NEVER)
        return logits.view(*logits.shape[:-1], *self._grid_shape)

    def noise(self, random: np.random.Generator, shape: tuple[int, ...]) -> Array:
        return random.gumbel(size=(*shape, self.width))

    def mode(self, logits: Tensor) -> Tensor:
        return self._grid(logits).argmax(-1)

    def _flat(self, grid: Tensor) -> Tensor:
        return grid.flatten(-2)[..., self._places] if self._is_ragged else grid.flatten(-2)

    def odds(self, logits: Tensor, draws: Tensor) -> Odds:
        logps, drawn = self._grid(logits).log_softmax(-1), draws.unsqueeze(-1)

        def slopes(of_log_prob: Tensor, of_entropy: Tensor | None) -> tuple[Tensor, Gradients]:
            chances, pull = logps.exp(), of_log_prob.view(*of_log_prob.shape, 1, 1)
            grid = torch.zeros_like(chances).scatter_(-1, drawn, 1).sub_(chances).mul_(pull)
            if of_entropy is not None:
                grid -= of_entropy.view(pull.shape) * chances * (logps - (chances * logps).sum(-1, keepdim=True))
            return self._flat(grid), {}

        return Odds(logps.gather(-1, drawn).sum((-2, -1)), lambda: -(logps.exp() * logps).sum((-2, -1)), slopes)

    def features(self, draws: Tensor) -> Tensor:
        return self._flat(draws.unsqueeze(-1) == torch.arange(self._grid_shape[1], device=draws.device)).float()

    def decode(self, draws: Tensor) -> Tensor:
        return (draws + self.starts).view(*draws.shape[:-1], *self._shape).type(self._dtype)


class Gaussian(Layer):
    """For Box. A draw from -1 to 1 spans the bounds, where both are finite. It is clipped only for the environment."""

    affine: Tensor

    def __init__(self, leaf: Space, copies: int) -> None:
        super().__init__()
        check(leaf.dtype.kind == "f", f"Actions in {leaf} are whole numbers. Use MultiDiscrete for them.")
        low, high = leaf.low.ravel(), leaf.high.ravel()
        self.width, self._shape = len(low), leaf.shape
        self.log_std = nn.Parameter(torch.zeros(copies, self.width))
        bounded = (low > -1e30) & (high < 1e30)
        first, last = np.where(bounded, low, -1), np.where(bounded, high, 1)
        affine = np.stack([(last + first) / 2, (last - first) / 2, low, high]).astype(leaf.dtype)
        self.register_buffer("affine", torch.from_numpy(affine), persistent=False)

    def noise(self, random: np.random.Generator, shape: tuple[int, ...]) -> Array:
        return random.standard_normal((*shape, self.width)) * self.log_std.exp().numpy(force=True)

    def mode(self, means: Tensor) -> Tensor:
        return means

    def odds(self, means: Tensor, draws: Tensor) -> Odds:
        log_std = self.log_std
        deviation = log_std.exp()
        scores = (draws - means).div_(deviation)
        squares, constant = scores * scores, 0.5 * self.width * math.log(2 * math.pi)

        def slopes(of_log_prob: Tensor, of_entropy: Tensor | None) -> tuple[Tensor, Gradients]:
            pull = of_log_prob.unsqueeze(-1)
            of_log_std = (squares * pull).sub_(pull if of_entropy is None else pull - of_entropy.unsqueeze(-1))
            return (scores * pull).div_(deviation), {log_std: of_log_std.sum_to_size(log_std.shape)}

        return Odds(
            torch.add(log_std, squares, alpha=0.5).sum(-1).neg_().sub_(constant),
            lambda: ((log_std + 0.5).sum(-1) + constant).expand(means.shape[:-1]),
            slopes,
        )

    def features(self, draws: Tensor) -> Tensor:
        return draws.clamp(-1, 1)

    def decode(self, draws: Tensor) -> Tensor:
        centre, radius, low, high = self.affine.unbind()
        return torch.addcmul(centre, draws.to(low.dtype), radius).clamp(low, high).view(*draws.shape[:-1], *self._shape)


class Actions(Layer):
    """A distribution for each leaf of the action space. The logits come first, in the order of a mask's entries."""

    def __init__(self, team: Team, shared: bool = True) -> None:
        super().__init__()
        self._named: dict[str, Any] = {
            name: Gaussian(leaf, 1 if shared else team.members) if isinstance(leaf, spaces.Box) else Categorical(leaf)
            for name, leaf in sorted(team.acted.items(), key=lambda item: isinstance(item[1], spaces.Box))
        }
        self.parts = nn.ModuleList(self._named.values())
        self._widths = [part.width for part in self._named.values()]
        self.width = sum(self._widths)

    def _split(self, outputs: Tensor) -> Iterator[tuple[str, Any, Tensor]]:
        pieces = outputs.split(self._widths, -1) if len(self._widths) > 1 else [outputs]
        return zip(self._named, self._named.values(), pieces, strict=True)

    def masked(self, outputs: Tensor, mask: Tensor | None) -> Tensor:
        if mask is None:
            return outputs
        if means := self.width - mask.shape[-1]:
            mask = torch.cat([mask, mask.new_ones(*mask.shape[:-1], means)], -1)
        return outputs.where(mask, NEVER)

    def noise(self, random: np.random.Generator, shape: tuple[int, ...]) -> Array:
        return np.concatenate([part.noise(random, shape) for part in self._named.values()], -1, dtype=np.float32)

    def draw(self, outputs: Tensor, noise: Tensor | None, mask: Tensor | None) -> Tensors:
        outputs = self.masked(outputs if noise is None else outputs + noise, mask)
        return {name: part.mode(piece) for name, part, piece in self._split(outputs)}

    def odds(self, outputs: Tensor, draws: Tensors, mask: Tensor | None) -> Odds:
        parts = [part.odds(piece, draws[name]) for name, part, piece in self._split(self.masked(outputs, mask))]
        if len(parts) == 1:
            return parts[0]

        def slopes(of_log_prob: Tensor, of_entropy: Tensor | None) -> tuple[Tensor, Gradients]:
            pieces, gradients = zip(*(part.slopes(of_log_prob, of_entropy) for part in parts), strict=True)
            return torch.cat(pieces, -1), {key: value for each in gradients for key, value in each.items()}

        log_prob = torch.stack([part.log_prob for part in parts]).sum(0)
        return Odds(log_prob, lambda: torch.stack([part.entropy() for part in parts]).sum(0), slopes)

    def features(self, draws: Tensors) -> Tensor:
        """For a network to read, as wide as the outputs."""
        return torch.cat([part.features(draws[name]) for name, part in self._named.items()], -1)

    def decode(self, draws: Tensors) -> Tensors:
        """As the environment takes them."""
        return {name: part.decode(draws[name]) for name, part in self._named.items()}
