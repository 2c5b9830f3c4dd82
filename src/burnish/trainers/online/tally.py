"""What a batch of episodes earned, and how it is logged."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, SupportsFloat

import numpy as np
import torch
from torch import Tensor

from burnish.ops.advantages import nanstd, weighted_total
from burnish.rollout.episode import Episode


class EpisodeSummary(NamedTuple):
    """What `Tally.metrics` reads of an episode. An evaluation retains these, and not the tokens or images."""

    rewards: Sequence[float]
    length: int
    truncated: bool
    tool_calls: int
    tool_failures: int

    @classmethod
    def from_episode(cls, episode: Episode) -> "EpisodeSummary":
        return cls(*(getattr(episode, name) for name in cls._fields))


@dataclass(frozen=True)
class Tally:
    names: Sequence[str]  # of the reward functions; there are none where episodes come with one total
    weights: Sequence[float]
    has_tools: bool = False

    def totals(self, episodes: Sequence[Episode | EpisodeSummary]) -> Tensor:
        """Each episode's weighted reward in fp64, or NaN if it has none."""
        return weighted_total(reward_table(episodes), torch.tensor(self.weights, dtype=torch.float64))

    def metrics(self, episodes: Sequence[Episode | EpisodeSummary]) -> dict[str, float]:
        lengths = np.array([episode.length for episode in episodes])
        truncated = np.array([episode.truncated for episode in episodes])
        metrics: dict[str, SupportsFloat] = {"completions/clipped_ratio": truncated.mean()}
        for name, counted in (("length", lengths), ("terminated_length", lengths[~truncated])):
            for kind in ("mean", "min", "max"):
                metrics[f"completions/{kind}_{name}"] = getattr(counted, kind)() if len(counted) else 0
        if self.has_tools:
            calls = sum(episode.tool_calls for episode in episodes)
            metrics["tools/call_frequency"] = calls / len(episodes)
            metrics["tools/failure_frequency"] = sum(episode.tool_failures for episode in episodes) / max(calls, 1)
        for name, rewards in zip(self.names, reward_table(episodes).T, strict=False):
            metrics |= {f"rewards/{name}/mean": rewards.nanmean(), f"rewards/{name}/std": nanstd(rewards)}
        totals = self.totals(episodes)
        metrics |= {"reward": totals.nanmean(), "reward_std": nanstd(totals)}
        return {name: float(value) for name, value in metrics.items()}


def reward_table(episodes: Sequence[Episode | EpisodeSummary]) -> Tensor:
    """`[episodes, reward functions]`."""
    return torch.tensor([episode.rewards for episode in episodes], dtype=torch.float64)
