"""Deep Q-learning, with double and duelling networks, n-step returns and prioritised replay."""

import copy
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from burnish.control.algorithms.learner import Learner, Progress
from burnish.control.algorithms.replay import Priorities, Replay
from burnish.control.collector import Rollout
from burnish.control.networks.layer import Gradients, Pullback, Tensors, by_autograd
from burnish.control.networks.network import network
from burnish.control.options import DQNOptions
from burnish.control.policy import Policy, tensors
from burnish.control.spaces import MASK, Array, Arrays, Team
from burnish.control.storage import nested, part_of
from burnish.declare import check

_OVERWHELMING = 1e20  # noise that drowns any value, but not a mask
_DRAWN_AT_ONCE, _ROWS_AT_ONCE = 2**20, 4096  # numbers of input, and steps
_SMALLEST_ERROR = 1e-6


class Greedy(Policy):
    """Its outputs are the actions' values. It explores by acting at random with the chance `epsilon`."""

    _no_memory: Tensor

    def __init__(self, team: Team, options: DQNOptions, module: Any = None) -> None:
        super().__init__(team, options)
        check(isinstance(team.action_space, spaces.Discrete), f"DQN cannot act in {team.action_space}. Use PPO.")
        self.actor = network(team.seen, team.members, self.actions.width + options.dueling, 0.1, options, module)
        self._dueling, self.epsilon = options.dueling, options.exploration_final_eps
        self.register_buffer("_no_memory", self.blank_memory(1), persistent=False)

    def outputs(self, inputs: Tensors, memory: Tensor, live: Tensor) -> tuple[Tensor, Tensor]:
        outputs, memory = self.actor(inputs, memory, live)
        return self._values(outputs), memory

    def _values(self, outputs: Tensor) -> Tensor:
        if not self._dueling:
            return outputs
        advantages, state_value = outputs.split_with_sizes([self.actions.width, 1], -1)
        return advantages + (state_value - advantages.mean(-1, keepdim=True))

    def last_values(self, inputs: Tensors, live: Tensor) -> Tensor:
        """Of the actions at the last step of each window. Memory starts blank at its first."""
        if not self.actor.memory_size:
            return self.outputs(inputs, self._no_memory, live)[0]
        return self.outputs(inputs, self.blank_memory(live.shape[1]), live)[0][-1:]

    def traced(self, inputs: Tensors, live: Tensor) -> tuple[Tensor, Pullback]:
        if not (self.actor.is_plain and live.is_cpu):
            (values,), pullback = by_autograd(self, lambda: [self.last_values(inputs, live)])
            return values, pullback
        outputs, to_actor = self.actor.traced(inputs)

        def through_duel(slopes: Tensor) -> Gradients:
            total = slopes.sum(-1, keepdim=True)
            return to_actor(torch.cat([slopes.sub(total, alpha=1 / slopes.shape[-1]), total], -1))

        return self._values(outputs), through_duel if self._dueling else to_actor

    def noise(self, random: np.random.Generator, steps: int, num_envs: int) -> Array:
        uniform = random.random((steps, num_envs, self.team.members, self.actions.width + 1), np.float32)
        return uniform[..., 1:] * (uniform[..., :1] < self.epsilon) * _OVERWHELMING


class _Windows(NamedTuple):
    """Observations, each with those before it if the policy has memory."""

    inputs: Tensors
    live: Tensor

    def split(self, count: int) -> list["_Windows"]:
        parts = zip(*(each.chunk(count, 1) for each in (self.live, *self.inputs.values())), strict=True)
        return [_Windows(dict(zip(self.inputs, inputs, strict=True)), live) for live, *inputs in parts]

    def legal_values(self, policy: Greedy) -> Tensor:
        mask = self.inputs[MASK][-1:] if MASK in self.inputs else None
        return policy.actions.masked(policy.last_values(*self), mask)


class QLearner(Learner):
    options: DQNOptions

    def __init__(self, policy: Greedy, options: DQNOptions) -> None:
        super().__init__(policy, options)
        self.rollout_steps, self.target = options.train_freq, copy.deepcopy(policy).requires_grad_(False)
        self.saved["target"] = self.target
        self._length = 1 if options.memory == "none" else options.sequence_length
        self._replay: Replay | None = None  # shaped by the first rollout
        self._saved_replay: Arrays = {}
        self._steps, self._synced, self._beta = 0, 0, options.priority_beta
        self._last: tuple[Tensor, Tensor, Tensor, float] | None = None

    def prepare(self, progress: Progress) -> None:
        super().prepare(progress)
        options, self._steps = self.options, progress.steps
        left = max(0, 1 - progress.fraction / options.exploration_fraction) if options.exploration_fraction else 0
        falling = options.exploration_final_eps + (1 - options.exploration_final_eps) * left
        self.policy.epsilon = 1.0 if progress.steps < options.learning_starts else falling
        self._beta = options.priority_beta + (1 - options.priority_beta) * progress.fraction

    @torch.no_grad()
    def update(self, rollout: Rollout, random: np.random.Generator) -> None:
        options, replay = self.options, self._store(rollout)
        self.policy.inputs.observe(rollout.observations, rollout.live[:-1])
        steps = self._steps + np.count_nonzero(rollout.live[:-1].any(2))
        if steps < options.learning_starts or not steps:
            return
        if (due := int(steps) // options.target_update_interval) != self._synced:  # a resume may raise the interval
            self._synced = due
            for old, new in zip(self.target.parameters(), self.policy.parameters(), strict=True):
                old.lerp_(new.detach(), options.tau)

        # The target network holds still during an update, so it values several minibatches in one call.
        rows = min(_ROWS_AT_ONCE, _DRAWN_AT_ONCE // (replay.place_size * self._length))
        together = 1 if options.prioritized else max(1, rows // options.batch_size)
        count = options.gradient_steps or math.ceil(options.train_freq * replay.num_envs / 8)
        for start in range(0, count, together):
            self._learn(replay, min(together, count - start), random)

    def _store(self, rollout: Rollout) -> Replay:
        if self._replay is None:
            self._replay = Replay(rollout, self.options.buffer_size)
            places = self._replay.rows * self._replay.num_envs
            self._priorities = Priorities(places) if self.options.prioritized else None
            if saved := self._saved_replay:
                self._replay.restore(saved)
                if self._priorities:
                    self._priorities.set(np.arange(places), saved["priorities"][:places])
                    self._priorities.highest = float(saved["highest"])
            self._saved_replay = {}
        rows, envs = self._replay.add(rollout), self._replay.num_envs
        if self._priorities:
            fresh = self._priorities.highest * self._replay.playing(rows)
            self._priorities.set((rows[:, None] * envs + np.arange(envs)).ravel(), fresh.ravel())
        return self._replay

    def _learn(self, replay: Replay, count: int, random: np.random.Generator) -> None:
        """Take `count` gradient steps on the Huber loss."""
        options, priorities, policy = self.options, self._priorities, self.policy
        places = (priorities.draw if priorities else replay.uniform)(count * options.batch_size, random)
        drawn = replay.transitions(places, options.n_step)
        if not (transitions := np.count_nonzero(drawn.live)):
            return
        weights = drawn.live * (count / transitions)
        if priorities:
            chances = priorities.values[places]
            weights *= (chances.min() / chances[:, None]) ** self._beta
        # A step's weight is at the action that it took, and the other actions have none.
        taken = weights.astype(np.float32)[..., None] * (drawn.choices[..., None] == np.arange(policy.actions.width))
        arrays = (taken, drawn.returns[..., None], drawn.discounts[..., None])
        shares, returns, discounts = (torch.from_numpy(each[None]).to(self.device) for each in arrays)
        now, later = self._windows(replay, drawn.slots), self._windows(replay, drawn.next_slots)
        candidates = torch.addcmul(returns, discounts, later.legal_values(self.target))  # a target for each next action
        if not options.double:
            candidates = candidates.amax(-1, keepdim=True)
        nexts = later.split(count) if options.double else [None] * count
        minibatches = zip(now.split(count), nexts, candidates.chunk(count, 1), shares.chunk(count, 1), strict=True)
        for before, after, targets, share in minibatches:
            if after:
                targets = targets.gather(-1, after.legal_values(policy).argmax(-1, keepdim=True))
            values, pullback = policy.traced(*before)
            slopes = (values - targets).clamp_(-options.huber_delta, options.huber_delta).mul_(share)
            norm = self.optimizer.step(pullback(slopes), self._rate)
        self._last = values, targets, share, norm
        if priorities:
            errors = (np.abs((values - targets).numpy(force=True)[0]) * (taken > 0)).max((1, 2))
            priorities.set(places, (errors + _SMALLEST_ERROR) ** options.priority_alpha)

    def _windows(self, replay: Replay, slots: Array) -> _Windows:
        observations, live = replay.windows(slots, self._length)
        return _Windows(self.policy.inputs(tensors(observations, self.device)), torch.from_numpy(live).to(self.device))

    def metrics(self) -> dict[str, float]:
        metrics = {"epsilon": self.policy.epsilon, "learning_rate": self._rate}
        if self._last is None:
            return metrics
        values, targets, weights, norm = self._last
        losses = torch.nn.functional.huber_loss(values, targets.expand_as(values), "none", self.options.huber_delta)
        loss, value = (((each * weights).sum() / weights.sum().clamp(min=1e-12)).item() for each in (losses, values))
        return metrics | {"loss": loss, "mean_value": value, "grad_norm": norm}

    def state(self) -> Arrays:
        replay = self._replay.state() if self._replay else self._saved_replay
        if self._replay and self._priorities:
            replay |= {"priorities": self._priorities.values, "highest": np.array(self._priorities.highest)}
        return super().state() | {"synced": np.array(self._synced)} | nested(replay=replay)

    def restore(self, state: Mapping[str, Array]) -> None:
        super().restore(state)
        self._synced, self._saved_replay = int(state["synced"]), part_of(state, "replay")
