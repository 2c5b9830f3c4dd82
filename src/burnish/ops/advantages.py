"""From rewards to advantages. Grouped rewards are `[groups, members]`, with NaN where there is none."""

import torch
from torch import Tensor

_EPSILON = 1e-4


def nanstd(values: Tensor, dim: int | None = None) -> Tensor:
    """The sample standard deviation, kept as a dimension. It is NaN with fewer than two values."""
    count = (~values.isnan()).sum(dim, keepdim=True)
    variance = _centred(values, dim).square().nansum(dim, keepdim=True) / (count - 1)
    return variance.sqrt().where(count > 1, torch.nan)


def _centred(values: Tensor, dim: int | None) -> Tensor:
    below_peak = _below_peak(values, dim)
    return below_peak - below_peak.nanmean(dim, keepdim=True)


def _below_peak(values: Tensor, dim: int | None) -> Tensor:
    """Equal values become exactly 0, which subtracting their mean would not give."""
    return values - values.nan_to_num(-torch.inf).amax(() if dim is None else dim, keepdim=True)


def standardised(values: Tensor, dim: int | None = None) -> Tensor:
    return _centred(values, dim) / (nanstd(values, dim) + _EPSILON)


def weighted_total(rewards: Tensor, weights: Tensor) -> Tensor:
    """Sums `[..., functions]`, leaving out NaN unless all are."""
    return (rewards * weights).nansum(-1).where(~rewards.isnan().all(-1), torch.nan)


def group_relative(rewards: Tensor, scale: str = "none", softness: float | None = None) -> Tensor:
    """Each reward less its group's baseline, over the spread of the `group`, the `batch` or `none`.

    The baseline is the mean, or with `softness` the log-mean-exp at that temperature.
    """
    if softness is None:
        advantages = _centred(rewards, 1)
    else:
        below_peak = _below_peak(rewards, 1)
        advantages = below_peak - softness * (below_peak / softness).exp().nanmean(1, keepdim=True).log()
    if scale == "none":
        return advantages
    return advantages / (nanstd(rewards, 1 if scale == "group" else None) + _EPSILON)


def leave_one_out(rewards: Tensor) -> Tensor:
    """Each reward less the mean of the others in its group."""
    count = (~rewards.isnan()).sum(1, keepdim=True)
    return _centred(rewards, 1) * count / (count - 1)


def generalised_advantages(
    rewards: Tensor, values: Tensor, next_values: Tensor, discounts: Tensor, traces: Tensor | float
) -> Tensor:
    """GAE over `[time, ...]` tensors.

    `discounts` is gamma, or 0 where an episode terminates. `traces` is lambda, or 0 where it is cut short.
    """
    advantages = rewards + discounts * next_values - values
    decays = discounts * traces
    for time in reversed(range(len(rewards) - 1)):
        advantages[time].addcmul_(decays[time], advantages[time + 1])
    return advantages


def whitened(values: Tensor, mask: Tensor, keep_mean: bool = False) -> Tensor:
    """With unit variance over `mask`, and 0 outside it."""
    kept = values[mask]
    variance = kept.var() if len(kept) > 1 else kept.new_ones(())
    return ((values - kept.mean()) * torch.rsqrt(variance + 1e-8) + keep_mean * kept.mean()).where(mask, 0)
