"""Let a critic learn returns of any size."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

_DECAY = 0.95  # for each rollout, since returns change as the policy does
_SMALLEST_VARIANCE = 1e-8


class ValueScale(nn.Module):
    """The running mean and deviation of returns."""

    moments: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("moments", torch.tensor([0.0, 0.0, 1.0], dtype=torch.float64))  # weight, mean, variance

    @property
    def affine(self) -> tuple[float, float]:
        _, mean, variance = self.moments.tolist()
        return mean, max(variance, _SMALLEST_VARIANCE) ** 0.5

    def normalised(self, returns: Tensor) -> Tensor:
        mean, deviation = self.affine
        return (returns - mean) / deviation

    def restored(self, values: Tensor) -> Tensor:
        mean, deviation = self.affine
        return values * deviation + mean

    def observe(self, returns: Tensor, preserved: Sequence[Tensor] = ()) -> None:
        """PopArt (van Hasselt and others, 2016) changes the weights in `preserved` so that their values do not."""
        (weight, mean, variance), (_, old_deviation) = self.moments.tolist(), self.affine
        share = 1 / (_DECAY * weight + 1)
        shift = returns.mean().item() - mean
        variance = (1 - share) * (variance + share * shift**2) + share * returns.var(correction=0).item()
        self.moments.copy_(torch.tensor([1 / share, mean + share * shift, variance], dtype=torch.float64))
        _, deviation = self.affine
        for weights in preserved if weight else ():  # an untrained critic has nothing worth preserving
            weights.mul_(old_deviation / deviation)
            weights[-1] -= share * shift / deviation
