"""Gather experience. No algorithm does this for itself."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from burnish.control.actors import actor_for
from burnish.control.envs.batch import Envs, View
from burnish.control.policy import Policy
from burnish.control.spaces import Array, Arrays
from burnish.control.storage import nested, part_of

logger = logging.getLogger(__name__)


@dataclass
class Rollout:
    """A team's steps, `[time, envs, members, ...]`. It is all that an algorithm knows of the environments.

    Step `t` leads from observation `t` to observation `t + 1`, and is a transition only where `live[t]`. An episode's
    last step leads to its final observation, which is not live.
    """

    observations: Arrays  # one more than there are steps
    live: Array  # likewise
    draws: Arrays
    rewards: Array
    discounts: Array  # of the value of the next observation: 0 after termination, and otherwise any factor
    continues: bool = True  # from where the last rollout stopped


def _stacked(steps: Sequence[Arrays]) -> Arrays:
    return {name: np.array([step[name] for step in steps]) for name in steps[0]}


class Collector:
    def __init__(self, envs: Envs, policies: Sequence[Policy], gamma: float, seed: int) -> None:
        self.envs, self._gamma, self._seed = envs, np.float32(gamma), seed
        self._actors = [actor_for(policy, envs.num_envs) for policy in policies]
        self._saved: Arrays = {}  # the episodes to go back to, while the environments are closed
        self._running = self._continues = False
        self.steps = 0

    def start(self) -> None:
        """Make the environments ready: where they were, or else in new episodes."""
        if self._running:
            return
        self._continues = self.envs.restore(self._saved)
        if not self._continues:
            if self.steps:
                logger.warning("The running episodes could not be played again, so training goes on in new ones.")
            self.envs.reset([self._seed, self.steps])
            for actor in self._actors:
                actor.memory = torch.zeros_like(actor.memory)
        self._running, self._saved = True, {}

    def close(self, keep_episodes: bool = True) -> None:
        if self._running:
            self._saved = self._episodes() if keep_episodes else {}
        self._running = False
        self.envs.close()

    def collect(self, steps: int, random: np.random.Generator) -> list[Rollout]:
        """That many steps of each environment, as a rollout for each team."""
        envs = self.envs
        noises = [actor.policy.noise(random, steps, envs.num_envs) for actor in self._actors]
        views, draws = [envs.views], []
        for time in range(steps):
            players = zip(self._actors, views[-1], noises, strict=True)
            acts = [actor.act(view.observations, view.live, noise[time]) for actor, view, noise in players]
            draws.append([draw for draw, _ in acts])
            self.steps += envs.playing
            views.append(envs.step([action for _, action in acts]))
        rollouts = list(map(self._rollout, zip(*views, strict=True), zip(*draws, strict=True)))
        self._continues = True
        return rollouts

    def _rollout(self, views: Sequence[View], draws: Sequence[Arrays]) -> Rollout:
        seen, live, rewards, terminated = zip(*views, strict=True)
        observations, earned = _stacked(seen), np.array(rewards[1:], np.float32)
        for name, values in (*observations.items(), ("reward", earned)):
            if values.dtype.kind == "f" and not np.isfinite(values).all():
                env = np.argwhere(~np.isfinite(values))[0, 1]
                raise FloatingPointError(f"Environment {env} gave a non-finite `{name}` before step {self.steps}.")
        if limit := self.envs.reward_limit:
            earned = earned.clip(-limit, limit)
        discounts = self._gamma * ~np.array(terminated[1:])
        return Rollout(observations, np.array(live), _stacked(draws), earned, discounts, self._continues)

    def _episodes(self) -> Arrays:
        return self.envs.state() if self._running and self._continues else self._saved

    def state(self) -> Arrays:
        memories = {str(index): actor.memory.numpy(force=True) for index, actor in enumerate(self._actors)}
        return {"steps": np.array(self.steps), **nested(episodes=self._episodes(), memory=memories)}

    def restore(self, state: Mapping[str, Array]) -> None:
        self.steps, self._saved = int(state["steps"]), part_of(state, "episodes")
        for index, actor in enumerate(self._actors):
            if (memory := state[f"memory/{index}"]).shape == actor.memory.shape:
                actor.memory.copy_(torch.from_numpy(memory))
