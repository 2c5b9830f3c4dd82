"""Losses on preference pairs. Every tensor has one entry per pair, and so has every loss."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid


@dataclass(frozen=True)
class Side:
    """The chosen or the rejected answers."""

    logps: Tensor
    reference_logps: Tensor
    lengths: Tensor

    @property
    def log_ratio(self) -> Tensor:
        return self.logps - self.reference_logps


@dataclass(frozen=True)
class Pairs:
    """Scored pairs, with the hyperparameters that the losses read."""

    chosen: Side
    rejected: Side
    beta: float = 0.1
    label_smoothing: float = 0.0
    discopop_tau: float = 0.05
    divergence: str = "reverse_kl"
    divergence_alpha: float = 0.5

    def score(self, side: Side) -> Tensor:
        return F_DIVERGENCES[self.divergence](side.log_ratio, self.divergence_alpha)

    @property
    def margin(self) -> Tensor:
        return self.beta * (self.score(self.chosen) - self.score(self.rejected))

    @property
    def gap_per_token(self) -> Tensor:
        chosen, rejected = (self.score(side) / side.lengths.clamp(min=1) for side in (self.chosen, self.rejected))
        return chosen - rejected

    @property
    def rewards(self) -> tuple[Tensor, Tensor]:
        return self.beta * self.chosen.log_ratio, self.beta * self.rejected.log_ratio


def _alpha_divergence(log_ratio: Tensor, alpha: float) -> Tensor:
    if abs(alpha - 1) < 1e-6:
        return log_ratio
    return torch.expm1(((alpha - 1) * log_ratio).clamp(max=80)) / (alpha - 1)  # exp overflows fp32 at 88


# The derivative of each f at the probability ratio, shifted to be 0 where policy and reference agree.
F_DIVERGENCES: dict[str, Callable[[Tensor, float], Tensor]] = {
    "reverse_kl": lambda log_ratio, _: log_ratio,
    "forward_kl": lambda log_ratio, _: -torch.expm1(-log_ratio),
    "js_divergence": lambda log_ratio, _: math.log(2) + logsigmoid(log_ratio),
    "alpha_divergence": _alpha_divergence,
}


def _smoothed_logistic(margin: Tensor, smoothing: float) -> Tensor:
    return -(1 - smoothing) * logsigmoid(margin) - smoothing * logsigmoid(-margin)


def sigmoid(pairs: Pairs) -> Tensor:
    return -logsigmoid(pairs.margin)


def sigmoid_norm(pairs: Pairs) -> Tensor:
    return -logsigmoid(pairs.beta * pairs.gap_per_token)


def hinge(pairs: Pairs) -> Tensor:
    return torch.relu(1 - pairs.margin)


def ipo(pairs: Pairs) -> Tensor:
    return (pairs.gap_per_token - 0.5 / pairs.beta).square()


def exo_pair(pairs: Pairs) -> Tensor:
    """KL from the model's preference to the smoothed label."""
    log_preference = logsigmoid(torch.stack([pairs.margin, -pairs.margin], dim=-1))
    log_label = log_preference.new_tensor([1 - pairs.label_smoothing, pairs.label_smoothing]).log()
    return (log_preference.exp() * (log_preference - log_label)).sum(-1)


def robust(pairs: Pairs) -> Tensor:
    """Unbiased when labels are flipped with probability `label_smoothing`."""
    margin, flip = pairs.margin, pairs.label_smoothing
    return (flip * logsigmoid(-margin) - (1 - flip) * logsigmoid(margin)) / (1 - 2 * flip)


def udpo(pairs: Pairs) -> Tensor:
    margin, odds = pairs.margin, pairs.label_smoothing / (1 - pairs.label_smoothing)
    log_likelihood = torch.logaddexp(logsigmoid(margin), logsigmoid(-margin) + margin.new_tensor(odds).log())
    return -log_likelihood * (1 + math.sqrt(odds)) / (1 - math.sqrt(odds))


def discopop(pairs: Pairs) -> Tensor:
    margin = pairs.margin
    blend = torch.sigmoid(margin / pairs.discopop_tau)
    return blend * torch.exp(-margin) - (1 - blend) * logsigmoid(margin)


def nca_pair(pairs: Pairs) -> Tensor:
    chosen, rejected = pairs.rewards
    return -logsigmoid(chosen) - (logsigmoid(-chosen) + logsigmoid(-rejected)) / 2


def bco_pair(pairs: Pairs) -> Tensor:
    chosen, rejected = pairs.rewards
    return -logsigmoid(chosen) - logsigmoid(-rejected)


def sppo_hard(pairs: Pairs) -> Tensor:
    target = 0.5 / pairs.beta
    return (pairs.chosen.log_ratio - target).square() + (pairs.rejected.log_ratio + target).square()


def apo_zero(pairs: Pairs) -> Tensor:
    chosen, rejected = pairs.rewards
    return torch.sigmoid(-chosen) + torch.sigmoid(rejected)


def apo_down(pairs: Pairs) -> Tensor:
    chosen, rejected = pairs.rewards
    return torch.sigmoid(chosen) + torch.sigmoid(rejected - chosen)


def _quantile_loss(pairs: Pairs, better: Tensor, worse: Tensor) -> Tensor:
    return _smoothed_logistic(pairs.beta * (better.sort().values - worse.sort().values), pairs.label_smoothing)


def aot(pairs: Pairs) -> Tensor:
    chosen, rejected = pairs.chosen, pairs.rejected
    return _quantile_loss(pairs, chosen.logps - rejected.logps, chosen.reference_logps - rejected.reference_logps)


def aot_unpaired(pairs: Pairs) -> Tensor:
    return _quantile_loss(pairs, pairs.chosen.log_ratio, pairs.rejected.log_ratio)


@dataclass(frozen=True)
class PairLoss:
    compute: Callable[[Pairs], Tensor]
    takes_divergence: bool = False
    takes_smoothing: bool = False
    sorts_batch: bool = False


PAIR_LOSSES = {
    "sigmoid": PairLoss(sigmoid, takes_divergence=True),
    "sigmoid_norm": PairLoss(sigmoid_norm, takes_divergence=True),
    "hinge": PairLoss(hinge, takes_divergence=True),
    "ipo": PairLoss(ipo, takes_divergence=True),
    "discopop": PairLoss(discopop, takes_divergence=True),
    "exo_pair": PairLoss(exo_pair, takes_divergence=True, takes_smoothing=True),
    "robust": PairLoss(robust, takes_divergence=True, takes_smoothing=True),
    "udpo": PairLoss(udpo, takes_divergence=True, takes_smoothing=True),
    "nca_pair": PairLoss(nca_pair),
    "bco_pair": PairLoss(bco_pair),
    "sppo_hard": PairLoss(sppo_hard),
    "apo_zero": PairLoss(apo_zero),
    "apo_down": PairLoss(apo_down),
    "aot": PairLoss(aot, takes_smoothing=True, sorts_batch=True),
    "aot_unpaired": PairLoss(aot_unpaired, takes_smoothing=True, sorts_batch=True),
}


# From how far an answer's reward is on the right side of the baseline to its loss.
UNPAIRED_LOSSES: dict[str, Callable[[Tensor], Tensor]] = {
    "kto": lambda gain: torch.sigmoid(-gain),
    "apo_zero_unpaired": lambda gain: torch.sigmoid(-gain),
    "bco": lambda gain: -logsigmoid(gain),
}


def contrastive_loss(gap: Tensor, loss_type: str, beta: float, smoothing: float, simpo_margin: float) -> Tensor:
    """CPO's losses, of how much higher the chosen answer scores."""
    if loss_type == "ipo":
        return (gap - 0.5 / beta).square()
    if loss_type == "hinge":
        return torch.relu(1 - beta * gap)
    return _smoothed_logistic(beta * gap - simpo_margin * (loss_type == "simpo"), smoothing)


def log_odds(logps: Tensor) -> Tensor:
    """A certain answer would have infinite odds, and a gradient of NaN."""
    return logps - torch.log(-torch.expm1(logps.clamp(max=-1e-7)))


def answer_logps(token_logps: Tensor, lengths: Tensor, ld_alpha: float | None) -> Tensor:
    """Sum `[2 * pairs, tokens]` log-probs (chosen rows first, zero-padded) to `[2 * pairs]`.

    With `ld_alpha`, tokens past the end of the pair's shorter answer count that much (LD-DPO).
    """
    if ld_alpha is not None:
        shared = torch.minimum(*lengths.tensor_split(2)).repeat(2)
        beyond = torch.arange(token_logps.shape[1], device=lengths.device) >= shared[:, None]
        token_logps = torch.where(beyond, ld_alpha * token_logps, token_logps)
    return token_logps.sum(1)


def on_policy_weights(token_logps: Tensor, log_collision: Tensor, lengths: Tensor) -> Tensor:
    """WPO's `[pairs]` weights, from `[2 * pairs, tokens]` log-probs and logs of the summed squared probabilities."""
    per_answer = (token_logps.detach() - log_collision).sum(1) / lengths.clamp(min=1)
    return torch.add(*per_answer.tensor_split(2)).exp()
