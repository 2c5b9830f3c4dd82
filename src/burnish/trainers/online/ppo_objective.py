"""PPO's view of a batch of episodes: token rewards, advantages, and the loss."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from burnish.data.sample import Sample
from burnish.models.scores import Scores
from burnish.ops.advantages import generalised_advantages, whitened
from burnish.ops.policy import clipped_loss, clipped_sides, clipped_value_loss
from burnish.rollout.episode import Episode
from burnish.trainers.objective import Metrics, Objective
from burnish.trainers.online.config import PPOConfig


def sample_of(episode: Episode, longest: int) -> Sample:
    """As in TRL, a completion shorter than the batch's longest has one more state, in which its reward arrives."""
    sample = episode.sample()
    if len(episode.completion_ids) == longest:
        return sample
    return Sample(np.append(sample.input_ids, 0), np.append(sample.labels, 0))


def widened(scores: Scores, width: int) -> Tensor:
    """`[samples, width, columns]`."""
    table = scores.padded_values()
    return pad(table, (0, 0, 0, width - table.shape[1]))


@dataclass(frozen=True)
class Trajectories:
    """`[episodes, longest completion]` tensors."""

    acts: Tensor  # true for tokens
    states: Tensor  # true for those and the state after them
    logps: Tensor
    values: Tensor
    advantages: Tensor
    returns: Tensor

    @classmethod
    def of(
        cls, acts: Tensor, logps: Tensor, values: Tensor, penalties: Tensor, scores: Tensor, args: PPOConfig
    ) -> "Trajectories":
        """An episode whose score is NaN is not trained on."""
        states, scores = pad(acts[:, :-1], (1, 0), value=True), scores[:, None].to(penalties)
        rewards = (-penalties).scatter_add(1, states.sum(1, keepdim=True) - 1, scores.nan_to_num(0.0))
        acts, states = acts & ~scores.isnan(), states & ~scores.isnan()
        if args.whiten_rewards:
            rewards = whitened(rewards, states, keep_mean=True)
        next_values, discounts = pad(values[:, 1:], (0, 1)), torch.full_like(values, args.gamma)
        advantages = generalised_advantages(rewards.T, values.T, next_values.T, discounts.T, args.lam).T
        return cls(acts, states, logps, values, whitened(advantages, acts), advantages + values)

    def select(self, rows: Sequence[int], device: torch.device) -> "Trajectories":
        return replace(self, **{each.name: getattr(self, each.name)[list(rows)].to(device) for each in fields(self)})


class ActorCritic(Objective):
    tokens = 0  # they were counted when they were sampled

    def __init__(self, samples: list[Sample], old: Trajectories, args: PPOConfig) -> None:
        self._old, self._args = old, args
        self.samples = samples
        self.groups = [[index] for index in range(len(samples))]
        self.counts = {"tokens": int(old.acts.sum()), "states": int(old.states.sum())}

    def _terms(self, scores: Scores) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        old, args, table = self._old, self._args, widened(scores, self._old.acts.shape[1])
        log_ratio = (table[..., 0] - old.logps).where(old.acts, 0)
        policy_losses = clipped_loss(log_ratio.exp(), old.advantages, args.cliprange, args.cliprange)
        value_losses, value_clipped = clipped_value_loss(table[..., -1], old.values, old.returns, args.cliprange_value)
        return log_ratio, policy_losses, value_losses * old.states, value_clipped & old.states

    def loss(self, scores: Scores, totals: Mapping[str, float]) -> Tensor:
        _, policy_losses, value_losses, _ = self._terms(scores)
        return policy_losses.sum() / totals["tokens"] + self._args.vf_coef * value_losses.sum() / totals["states"]

    def metrics(self, scores: Scores) -> Metrics:
        old, reach, entropy = self._old, self._args.cliprange, scores.padded().entropy
        log_ratio, policy_losses, value_losses, value_clipped = self._terms(scores)
        low, high = clipped_sides(log_ratio.exp(), old.advantages, reach, reach)
        by_token = {
            "loss/policy_avg": policy_losses,
            "policy/clipfrac_avg": low | high,
            "policy/approxkl_avg": 0.5 * log_ratio.square(),
            "policy/entropy_avg": entropy * old.acts[:, : entropy.shape[1]],
            "val/ratio": log_ratio.exp() * old.acts,
        }
        by_state = {"loss/value_avg": value_losses, "val/clipfrac_avg": value_clipped}
        return {name: (each.sum(), self.counts["tokens"]) for name, each in by_token.items()} | {
            name: (each.sum(), self.counts["states"]) for name, each in by_state.items()
        }
