"""The clipped objective, for PPO, MAPPO and MAT."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from burnish.control.algorithms.actor_critic import ActorCritic
from burnish.control.algorithms.learner import Learner
from burnish.control.algorithms.value_scale import ValueScale
from burnish.control.collector import Rollout
from burnish.control.networks.layer import Gradients, Tensors
from burnish.control.options import ClippedOptions
from burnish.control.policy import tensors
from burnish.control.spaces import MASK, Array, Arrays
from burnish.ops.advantages import generalised_advantages, whitened
from burnish.ops.policy import clipped_loss, clipped_slope, clipped_value_loss, kl_estimate

_JUDGED_AT_ONCE = 2**22  # numbers of input, which bounds the memory for a rollout of pictures


class _Seen(NamedTuple):
    """Of a minibatch, for the metrics."""

    batch: Tensors
    log_ratio: Tensor
    values: Tensor
    entropy: Callable[[], Tensor]


class ClippedLearner(Learner):
    """A batch is one dictionary of inputs, draws and targets, each `[time, sequences, members, ...]`.

    Without memory, a sequence is one step.
    """

    options: ClippedOptions

    def __init__(self, policy: ActorCritic, options: ClippedOptions) -> None:
        super().__init__(policy, options)
        self.rollout_steps, self.value_scale = options.n_steps, ValueScale().to(self.device)
        self.saved["value_scale"] = self.value_scale
        self._length = 1 if options.memory == "none" else options.sequence_length
        self._bounds = options.clip_range, options.clip_range, options.dual_clip
        self._memory = torch.zeros(0)  # of the actor and the critic, where the last rollout stopped
        self._last_epoch: list[_Seen] = []
        self._gradient_norm = 0.0  # of the last step that was taken

    @torch.no_grad()
    def update(self, rollout: Rollout, random: np.random.Generator) -> None:
        options, batch = self.options, self.batch_of(rollout)
        for minibatches in self.epochs(batch, random) if batch else ():
            self._last_epoch = []
            for minibatch in minibatches:
                gradients = self.gradients(minibatch)
                if options.target_kl is not None and self._divergence() > options.target_kl:
                    return
                self._gradient_norm = self.optimizer.step(gradients, self._rate)

    def _divergence(self) -> float:
        """Of the policy from the one that acted, over the latest minibatch."""
        batch, log_ratio, *_ = self._last_epoch[-1]
        return kl_estimate(torch.zeros_like(log_ratio), log_ratio).mul_(batch["weights"]).sum().item()

    def batch_of(self, rollout: Rollout) -> Tensors:
        """Also moves the normalisation of observations and values on. It is empty if no step was a transition."""
        policy, options = self.policy, self.options
        observations, draws = tensors(rollout.observations, self.device), tensors(rollout.draws, self.device)
        live, rewards, discounts = (
            torch.from_numpy(each).to(self.device) for each in (rollout.live, rollout.rewards, rollout.discounts)
        )
        if not rollout.continues or self._memory.shape[:2] != live.shape[1:]:
            self._memory = torch.zeros(*live.shape[1:], policy.judging_memory_size, device=self.device)
        logps, values, memories = self._judged(policy.inputs(observations), draws, live)
        values = self.value_scale.restored(values)
        advantages = generalised_advantages(rewards, values[:-1], values[1:], discounts, options.gae_lambda * live[1:])
        values, live = values[:-1], live[:-1]
        returns = values + advantages
        if not live.any():
            return {}
        self._explained = values[live], returns[live]

        # The old probabilities are from before this, so the ratio counts it as a change to the policy.
        policy.inputs.observe(rollout.observations, rollout.live[:-1])
        if options.value_norm != "none":
            self.value_scale.observe(returns[live], policy.value_weights() if options.value_norm == "popart" else ())
        if options.joint_ratio:
            team_mean = advantages.where(live, 0).sum(2, keepdim=True) / live.sum(2, keepdim=True).clamp(min=1)
            advantages = team_mean.expand_as(live)
        steps = {
            **policy.inputs({name: each[:-1] for name, each in observations.items()}),
            **draws,
            "live": live,
            "logps": logps,
            "advantages": whitened(advantages, live),
            "returns": self.value_scale.normalised(returns),
            **({} if options.clip_range_vf is None else {"values": self.value_scale.normalised(values)}),
        }
        batch = {
            name: each.unflatten(0, (-1, self._length)).transpose(0, 1).flatten(1, 2) for name, each in steps.items()
        }
        return batch | ({"memory": torch.cat(memories[:-1])[None]} if self._memory.numel() else {})

    def _judged(self, inputs: Tensors, draws: Tensors, live: Tensor) -> tuple[Tensor, Tensor, list[Tensor]]:
        """Each step's log-probability, each observation's value, and the memory before each sequence."""
        step_size = sum(each[0].numel() for each in inputs.values())
        length = self._length if self._memory.numel() else max(1, _JUDGED_AT_ONCE // step_size)
        draws = {name: torch.cat([each, each[:1]]) for name, each in draws.items()}  # the last one is a stand-in
        logps, values, memories, memory = [], [], [], self._memory
        for start in range(0, len(live), length):
            memories.append(memory)
            part = {name: each[start : start + length] for name, each in (inputs | draws).items()}
            outputs, value, memory = self.policy.judge(part, part, memory, live[start : start + length])
            logps.append(self.policy.actions.odds(outputs, part, part.get(MASK)).log_prob)
            values.append(value)
        self._memory = memories[-1]
        return torch.cat(logps)[:-1], torch.cat(values), memories

    def epochs(self, batch: Tensors, random: np.random.Generator) -> Iterator[list[Tensors]]:
        """Minibatches of nearly equal size, whose weights make each loss a mean over live steps, in expectation."""
        live = batch["live"].numpy(force=True)
        sequences = np.flatnonzero(live.any((0, 2)))
        count = math.ceil(len(sequences) / max(1, self.options.batch_size // self._length))
        batch["weights"] = batch["live"] * float(count / np.count_nonzero(live))
        for epoch in range(self.options.n_epochs):
            if count > 1 or not epoch:  # the order within a minibatch does not matter
                order = torch.from_numpy(random.permutation(sequences)).to(self.device)
                columns = (each.index_select(1, order).tensor_split(count, 1) for each in batch.values())
                minibatches = [dict(zip(batch, parts, strict=True)) for parts in zip(*columns, strict=True)]
            yield minibatches

    def gradients(self, batch: Tensors) -> Gradients:
        """Of `sum(weights * (clipped_loss + vf_coef * squared_error - ent_coef * entropy))`."""
        policy, options, live, weights = self.policy, self.options, batch["live"], batch["weights"]
        memory = batch["memory"][0] if "memory" in batch else self._memory[:1]
        outputs, values, pullback = policy.traced(batch, batch, memory, live)
        odds = policy.actions.odds(outputs, batch, batch.get(MASK))
        log_ratio = odds.log_prob - batch["logps"]
        if self._length > 1 or live.shape[2] > 1:  # otherwise every step here is live
            log_ratio = log_ratio.where(live, 0)
        if options.joint_ratio:
            log_ratio = log_ratio.sum(2, keepdim=True).expand_as(live)
        self._last_epoch.append(_Seen(batch, log_ratio, values, odds.entropy))

        of_log_prob = clipped_slope(log_ratio.exp(), batch["advantages"], *self._bounds).mul_(weights)
        if options.joint_ratio:
            of_log_prob = of_log_prob.sum(2, keepdim=True) * live
        of_outputs, gradients = odds.slopes(of_log_prob, -options.ent_coef * weights if options.ent_coef else None)
        of_values = (values - batch["returns"]).mul_(weights).mul_(2 * options.vf_coef)
        if options.clip_range_vf is not None:
            of_values *= ~clipped_value_loss(values, batch["values"], batch["returns"], options.clip_range_vf)[1]
        return pullback(of_outputs, of_values) | gradients

    @torch.no_grad()
    def metrics(self) -> dict[str, float]:
        if not self._last_epoch:
            return {}
        batches, log_ratios, values, entropies = zip(*self._last_epoch, strict=True)
        live, advantages, returns = (
            torch.cat([batch[name] for batch in batches], 1) for name in ("live", "advantages", "returns")
        )
        log_ratio = torch.cat(log_ratios, 1)
        per_step = {
            "policy_loss": clipped_loss(log_ratio.exp(), advantages, *self._bounds),
            "value_loss": (torch.cat(values, 1) - returns).square(),
            "entropy": torch.cat([entropy() for entropy in entropies], 1),
            "approx_kl": kl_estimate(torch.zeros_like(log_ratio), log_ratio),
            "clip_fraction": (log_ratio.expm1().abs() > self.options.clip_range).float(),
        }
        predicted, observed = self._explained
        unexplained = (observed - predicted).var(correction=0) / observed.var(correction=0).clamp(min=1e-12)
        return {name: each[live].mean().item() for name, each in per_step.items()} | {
            "explained_variance": 1 - unexplained.item(),
            "grad_norm": self._gradient_norm,
            "learning_rate": self._rate,
        }

    def state(self) -> Arrays:
        return super().state() | {"memory": self._memory.numpy(force=True)}

    def restore(self, state: Mapping[str, Array]) -> None:
        super().restore(state)
        self._memory = torch.from_numpy(state["memory"]).to(self.device)
