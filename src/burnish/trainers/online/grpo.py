"""Group relative policy optimisation, and its many variants."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np
import torch
import transformers
from accelerate.utils import gather_object
from datasets import Dataset
from torch import Tensor

from burnish.declare import check
from burnish.models.loading import compute_logits_in_fp32
from burnish.models.scores import Scores
from burnish.ops import advantages as estimators
from burnish.ops.policy import (
    POLICY_LOSSES,
    Policy,
    SamplerCorrection,
    clipped_sides,
    kl_estimate,
    sequence_mean,
    vespo_weights,
)
from burnish.rollout.episode import Episode
from burnish.rollout.tools import Factory, Tool, Toolbox
from burnish.trainers import setup
from burnish.trainers.objective import Extreme, Metrics, Objective
from burnish.trainers.online.config import GRPOConfig
from burnish.trainers.online.experience import Experience, ExperienceObjective, Tokens, by_experience, samples_of
from burnish.trainers.online.groups import GroupTrainer
from burnish.trainers.online.tally import reward_table


class GroupRelative(ExperienceObjective):
    """`focus` is 1 for the tokens that the policy's loss and the entropy bonus apply to."""

    def __init__(self, args: GRPOConfig, tokens: float, entropy_weight: float | None, **experiences: Any) -> None:
        super().__init__(**experiences, device=args.device)
        self._args, self._rule, self._entropy_weight = args, POLICY_LOSSES[args.loss_type], entropy_weight
        self._sampling_logps, self._reference_logps = self.field("sampling_logps"), self.field("reference_logps")
        self._even_tokens = tokens
        self.focus = self.mask
        self._policy_loss = self.mask.new_zeros(())

    def _sampler_gap(self, tokens: Tokens) -> Tensor:
        return (tokens.old_logps - self._sampling_logps).where(self.runs, torch.nan)

    def _correction(self, tokens: Tokens) -> SamplerCorrection:
        args = self._args
        bounds = (args.vllm_importance_sampling_clip_min, args.vllm_importance_sampling_clip_max)
        return SamplerCorrection.of(self._sampler_gap(tokens).nan_to_num(), args.vllm_importance_sampling_mode, *bounds)

    def _policy(self, tokens: Tokens) -> Policy:
        args, log_ratio = self._args, tokens.logps - tokens.old_logps
        ratio = (log_ratio if args.importance_sampling_level == "token" else sequence_mean(log_ratio, self.mask)).exp()
        weights = self._correction(tokens).weights if args.corrects_sampler else torch.ones_like(self.advantages)
        return Policy(tokens.logps, log_ratio, ratio, self.advantages, self.mask, weights, args)

    def _kl(self, policy: Policy) -> Tensor:
        estimate = kl_estimate(policy.logps, self._reference_logps)
        return estimate * policy.log_ratio.exp() if self._args.use_bias_correction_kl else estimate

    def loss(self, scores: Scores, totals: Mapping[str, float]) -> Tensor:
        args, tokens = self._args, self.read(scores)
        policy = self._policy(tokens)
        losses = self._rule.per_token(policy) * self.focus
        if args.off_policy_mask_threshold is not None:
            sampled = tokens.old_logps.where(self._sampling_logps.isnan(), self._sampling_logps)
            drift = sequence_mean(sampled - tokens.logps.detach(), self.mask)
            losses = losses * ((self.advantages >= 0) | (drift <= args.off_policy_mask_threshold))
        if args.beta:
            losses = losses + args.beta * self._kl(policy) * self.mask
        loss = (losses / self._rule.divisor(policy, {**totals, "tokens": self._even_tokens * totals["batches"]})).sum()
        self._policy_loss = loss.detach() * (1 if self._rule.spans_step else totals["batches"])
        if self._entropy_weight:
            total, count = self.focused_entropy(scores)
            loss = loss - self._entropy_weight * total / count.clamp(min=1) / totals["batches"]
        return loss

    def focused_entropy(self, scores: Scores) -> tuple[Tensor, Tensor]:
        return (self.read(scores).entropy * self.focus).sum(), self.focus.sum()

    def metrics(self, scores: Scores) -> Metrics:
        args, tokens = self._args, self.read(scores)
        policy, high = self._policy(tokens), args.epsilon_high or 0.0
        metrics: Metrics = {"entropy": self.mean(tokens.entropy)}
        if args.beta:
            metrics["kl"] = self.mean(self._kl(policy))
        if self._entropy_weight is not None:
            metrics["policy_loss"] = (self._policy_loss, 1)
        if self._rule.clips:
            ratio = policy.ratio if args.delta is None else policy.ratio.clamp(max=args.delta)
            metrics |= self.clip_metrics(*clipped_sides(ratio, self.advantages, args.epsilon, high))
        elif args.loss_type == "cispo":
            metrics["cispo_clip_ratio"] = self.mean(((policy.ratio > high) & (self.advantages > 0)).float())
        elif args.loss_type == "vespo":
            metrics["vespo/phi_seq_mean"] = self.mean(vespo_weights(policy))
        return metrics | (self._sampler_metrics(tokens) if args.corrects_sampler else {})

    def _sampler_metrics(self, tokens: Tokens) -> Metrics:
        correction, gap = self._correction(tokens), self._sampler_gap(tokens).abs()
        metrics: Metrics = {
            "sampling/frac_modified_importance_sampling_ratio": self.mean(correction.out_of_bounds.float(), self.runs)
        }
        for name, values, extremes in (
            ("sampling_logp_difference", gap, ["max"]),
            ("importance_sampling_ratio", correction.weights, ["min", "max"]),
            ("raw_importance_sampling_ratio", correction.raw, ["min", "max"]),
        ):
            metrics[f"sampling/{name}/mean"] = self.mean(values, self.runs)
            counted = values.where(self.counted(values, self.runs), torch.nan)
            metrics |= {f"sampling/{name}/{extreme}": Extreme.of(counted, extreme) for extreme in extremes}
        return metrics


class GRPOTrainer(GroupTrainer):
    """Trains a model to make the better of its own completions of a prompt more likely.

    Takes the arguments of `trl.GRPOTrainer`. A reward is a function, a sequence classifier or the name of one.
    """

    method = "GRPO"
    saved_attributes = ("entropy_coef", "entropy_is_low")

    args: GRPOConfig

    def __init__(
        self,
        model: setup.ModelSource,
        reward_funcs: Any = None,
        args: GRPOConfig | transformers.TrainingArguments | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        reward_processing_classes: Any = None,
        callbacks: list[transformers.TrainerCallback] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        peft_config: Any = None,
        tools: Sequence[Tool] | None = None,
        rollout_func: Callable[..., Mapping[str, Any]] | None = None,
        environment_factory: Factory | Mapping[str, Factory] | None = None,
        quantization_config: Any = None,
    ) -> None:
        self.args = args = GRPOConfig.coerce(args, setup.default_output_dir(model, self.method))
        acts = bool(tools) or environment_factory is not None
        check(not (acts and rollout_func), "A `rollout_func` calls its own tools and environments. Pass it alone.")
        if train_dataset is None and environment_factory is not None:
            check(args.max_steps > 0, "With no `train_dataset`, set `max_steps`.")
            train_dataset = Dataset.from_dict({"prompt": [[{"role": "user", "content": ""}]] * self.prompts_per_batch})
        toolbox = Toolbox(tools or (), environment_factory, args.tool_timeout) if acts else None
        self.load_policy(model, processing_class, peft_config, quantization_config, [train_dataset, eval_dataset])
        if args.cast_lm_head_to_fp32:
            compute_logits_in_fp32(self._transformer)
        self.entropy_coef, self.entropy_is_low = args.entropy_coef, False
        super().__init__(
            self.make_player(
                args.max_completion_length, toolbox=toolbox, max_tool_turns=args.max_tool_calling_iterations
            ),
            reward_funcs,
            reward_processing_classes=reward_processing_classes,
            rollout_func=rollout_func,
            train_dataset=train_dataset,
            eval_dataset=eval_dataset,
            callbacks=callbacks,
            optimizers=optimizers,
        )

    def advantages(self, episodes: Sequence[Episode], own: Mapping[int, Experience], group_size: int) -> Tensor:
        args = self.args
        if args.multi_objective_aggregation == "sum_then_normalize":
            rewards = self.tally.totals(episodes).view(-1, group_size)
            spreads = estimators.nanstd(rewards, None if args.scale_rewards == "batch" else 1)
            softness = args.opmd_tau if args.opmd_baseline == "logavgexp" else None
            advantages = estimators.group_relative(rewards, args.scale_rewards or "none", softness)
        else:
            table = reward_table(episodes).unflatten(0, (-1, group_size))
            scores = estimators.standardised(table, 1).nan_to_num(0.0).where(~table.isnan(), torch.nan)
            rewards = estimators.weighted_total(scores, table.new_tensor(self.tally.weights))
            spreads, advantages = estimators.nanstd(rewards), estimators.standardised(rewards)
        self.note_spreads(spreads.nan_to_num(0.0) if group_size == 1 else spreads)
        return advantages

    @property
    def _entropy_weight(self) -> float | None:
        """None if there is never a bonus."""
        if self.args.use_adaptive_entropy:
            return self.entropy_coef * self.entropy_is_low
        return self.entropy_coef or None

    def needs_training(self, experience: Experience) -> bool:
        return super().needs_training(experience) or bool(self.args.beta) or self._entropy_weight is not None

    def objectives_of(self, batches: Sequence[tuple[list[Experience], float]]) -> Sequence[Objective]:
        self._objectives = [
            GroupRelative(
                self.args,
                tokens,
                self._entropy_weight,
                batch=batch,
                needed=[self.needs_training(each) for each in batch],
                version=self.state.global_step,
            )
            for batch, tokens in batches
        ]
        if self.args.top_entropy_quantile < 1:
            self._focus_on_uncertain_tokens([batch for batch, _ in batches])
        return self._objectives

    def _focus_on_uncertain_tokens(self, batches: Sequence[list[Experience]]) -> None:
        """The threshold is over a micro-batch on all ranks, so it has to be known before any pack is trained on."""
        experiences = [each for batch in batches for each in batch]
        by_sample = iter(by_experience(self.policy_scores(samples_of(experiences)).tokens.entropy, experiences))
        for objective, batch in zip(self._objectives, batches, strict=True):
            own = list(islice(by_sample, len(batch)))
            everyone = np.concatenate([np.empty(0, dtype=np.float32), *gather_object(own)])
            threshold = np.quantile(everyone, 1 - self.args.top_entropy_quantile) if len(everyone) else math.inf
            objective.focus = objective.padded([(each >= threshold).astype(np.float32) for each in own])

    def record(self, objectives: Sequence[Objective], scores: Sequence[Scores]) -> None:
        super().record(objectives, scores)
        args = self.args
        if self._entropy_weight is None or not self.model.training:
            return
        if args.use_adaptive_entropy:
            parts = [torch.stack(each.focused_entropy(own)) for each, own in zip(self._objectives, scores, strict=True)]
            total, count = self.accelerator.reduce(torch.stack(parts).sum(0), "sum").tolist()
            self.entropy_is_low = total / max(count, 1) <= args.entropy_target
            if self.entropy_is_low:
                self.entropy_coef = min(self.entropy_coef + args.entropy_coef_delta, args.entropy_coef_max)
            else:
                self.entropy_coef = max(self.entropy_coef - args.entropy_coef_delta, args.entropy_coef_min)
        self.note_metrics({"entropy_coef": self.entropy_coef})
