"""Policy-gradient losses. Tensors are `[sequences, tokens]`, or `[sequences, 1]` where tokens share a value."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor


def clipped_loss(ratio: Tensor, advantages: Tensor, low: float, high: float, ceiling: float | None = None) -> Tensor:
    """PPO's pessimistic bound. A ratio above `ceiling` gets no gradient, whatever its advantage's sign."""
    capped = ratio if ceiling is None else ratio.clamp(max=ceiling)
    return -torch.minimum(capped * advantages, ratio.clamp(1 - low, 1 + high) * advantages)


def clipped_slope(ratio: Tensor, advantages: Tensor, low: float, high: float, ceiling: float | None = None) -> Tensor:
    """The derivative of `clipped_loss` by the logarithm of the ratio: the loss itself, unless a bound holds it."""
    losses = clipped_loss(ratio, advantages, low, high, ceiling)
    return losses * (losses == -ratio * advantages)


def clipped_sides(ratio: Tensor, advantages: Tensor, low: float, high: float) -> tuple[Tensor, Tensor]:
    """Where `clipped_loss` takes the lower bound, and where the upper."""
    return (ratio < 1 - low) & (advantages < 0), (ratio > 1 + high) & (advantages > 0)


def clipped_value_loss(values: Tensor, old_values: Tensor, returns: Tensor, reach: float) -> tuple[Tensor, Tensor]:
    """Half the squared error, with no credit for moving beyond `reach` of the old value. Also says where that binds."""
    errors, bounded = (
        (each - returns).square() for each in (values, values.clamp(old_values - reach, old_values + reach))
    )
    return 0.5 * torch.maximum(errors, bounded), bounded > errors


def kl_estimate(logps: Tensor, reference_logps: Tensor, estimator: str = "k3") -> Tensor:
    """Of the policy's divergence from the reference, at tokens that the policy drew. k3 is never negative."""
    log_ratio = reference_logps - logps
    return -log_ratio if estimator == "k1" else log_ratio.expm1() - log_ratio


def sequence_mean(values: Tensor, mask: Tensor) -> Tensor:
    return (values * mask).sum(-1, keepdim=True) / mask.sum(-1, keepdim=True).clamp(min=1)


class SamplerCorrection(NamedTuple):
    """Importance weights for tokens that a slightly different policy drew."""

    weights: Tensor
    raw: Tensor
    out_of_bounds: Tensor

    @classmethod
    def of(cls, log_ratio: Tensor, mode: str, low: float | None, high: float | None) -> "SamplerCorrection":
        """`log_ratio` is 0 where masked. `mode` is `token` or `sequence`, then `_truncate` or `_mask`."""
        raw = (log_ratio.sum(-1, keepdim=True) if mode.startswith("sequence") else log_ratio).exp()
        bounded = raw.clamp(low or 0.0, math.inf if high is None else high)
        outside = bounded != raw
        return cls(bounded if mode.endswith("truncate") else raw.masked_fill(outside, 0), raw, outside)


class Policy(NamedTuple):
    """What a loss may read."""

    logps: Tensor
    log_ratio: Tensor  # of each token, to the policy that sampled it; 0 where masked
    ratio: Tensor  # of each token or sequence
    advantages: Tensor
    mask: Tensor
    sampler_weights: Tensor
    options: Any  # a `GRPOConfig`


def _clipped(policy: Policy) -> Tensor:
    options = policy.options
    losses = clipped_loss(policy.ratio, policy.advantages, options.epsilon, options.epsilon_high, options.delta)
    return losses * policy.sampler_weights


def _cispo(policy: Policy) -> Tensor:
    weights = policy.ratio.detach().clamp(max=policy.options.epsilon_high) * policy.sampler_weights
    return -weights * policy.advantages * policy.logps


def _sapo(policy: Policy) -> Tensor:
    options = policy.options
    sharpness = torch.where(policy.advantages > 0, options.sapo_temperature_pos, options.sapo_temperature_neg)
    gate = 4 / sharpness * torch.sigmoid(sharpness * (policy.ratio - 1))
    return -gate * policy.advantages * policy.sampler_weights


@torch.no_grad()
def vespo_weights(policy: Policy) -> Tensor:
    """`w**k * exp(rate * (1 - w))` of each sequence's importance weight `w`."""
    options, floor = policy.options, math.log(1e-8)
    terms = policy.log_ratio.clamp(-20, 20) + policy.sampler_weights.log().clamp(floor, 20)
    log_weight = (terms * policy.mask * (policy.sampler_weights > 0)).sum(-1, keepdim=True).clamp(floor, 20)
    gains = policy.advantages >= 0
    power = torch.where(gains, options.vespo_k_pos, options.vespo_k_neg)
    rate = torch.where(gains, options.vespo_lambda_pos, options.vespo_lambda_neg).clamp(min=1e-4)
    return (power * log_weight - rate * log_weight.expm1()).exp()


def _vespo(policy: Policy) -> Tensor:
    return -vespo_weights(policy) * policy.advantages * policy.logps * (policy.sampler_weights > 0)


def _opmd(policy: Policy) -> Tensor:
    return -policy.advantages * policy.logps * policy.sampler_weights / (1 + policy.options.opmd_tau)


# What a micro-batch's token losses are divided by, given the step's `tokens`, `sequences` and `batches`.
Divisor = Callable[[Policy, Mapping[str, float]], Tensor | float]


def _step_tokens(policy: Policy, totals: Mapping[str, float]) -> float:
    return totals["tokens"]


def _own_length(policy: Policy, totals: Mapping[str, float]) -> Tensor:
    return policy.mask.sum(-1, keepdim=True).clamp(min=1) * totals["sequences"]


class PolicyLoss(NamedTuple):
    per_token: Callable[[Policy], Tensor]
    divisor: Divisor

    @property
    def clips(self) -> bool:
        return self.per_token is _clipped

    @property
    def spans_step(self) -> bool:
        return self.divisor is _step_tokens


POLICY_LOSSES = {
    "grpo": PolicyLoss(_clipped, _own_length),
    "dapo": PolicyLoss(_clipped, _step_tokens),
    "bnpo": PolicyLoss(_clipped, lambda policy, totals: policy.mask.sum().clamp(min=1) * totals["batches"]),
    "dr_grpo": PolicyLoss(_clipped, lambda policy, totals: policy.options.max_completion_length * totals["sequences"]),
    "luspo": PolicyLoss(_clipped, lambda policy, totals: totals["sequences"]),
    "cispo": PolicyLoss(_cispo, _step_tokens),
    "sapo": PolicyLoss(_sapo, _own_length),
    "vespo": PolicyLoss(_vespo, _step_tokens),
    "opmd": PolicyLoss(_opmd, _step_tokens),
}
