"""REINFORCE with a leave-one-out baseline."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import transformers
from accelerate.utils import gather_object
from torch import Tensor

from burnish.models.scores import Scores
from burnish.ops.advantages import leave_one_out, nanstd, standardised
from burnish.ops.policy import clipped_loss, clipped_sides
from burnish.rollout.episode import Episode
from burnish.trainers import setup
from burnish.trainers.objective import Metrics, Objective
from burnish.trainers.online.config import RLOOConfig
from burnish.trainers.online.experience import Experience, ExperienceObjective
from burnish.trainers.online.groups import GroupTrainer


class LeaveOneOut(ExperienceObjective):
    """A whole completion is one action."""

    def __init__(self, args: RLOOConfig, **experiences: Any) -> None:
        super().__init__(**experiences, device=args.device)
        self._bounds = (args.epsilon, args.epsilon_high or 0.0)

    def _ratio(self, scores: Scores) -> Tensor:
        tokens = self.read(scores)
        return (tokens.logps - tokens.old_logps).sum(-1, keepdim=True).exp()

    def loss(self, scores: Scores, totals: Mapping[str, float]) -> Tensor:
        return clipped_loss(self._ratio(scores), self.advantages, *self._bounds).sum() / totals["sequences"]

    def metrics(self, scores: Scores) -> Metrics:
        sides = clipped_sides(self._ratio(scores), self.advantages, *self._bounds)
        return {"entropy": self.mean(self.read(scores).entropy), **self.clip_metrics(*sides)}


class RLOOTrainer(GroupTrainer):
    """Trains a model on its own completions, each against the mean reward of the others for its prompt.

    Takes the arguments of `trl.RLOOTrainer`. A reward is a function, a sequence classifier or the name of one.
    """

    method = "RLOO"

    args: RLOOConfig

    def __init__(
        self,
        model: setup.ModelSource,
        reward_funcs: Any,
        args: RLOOConfig | transformers.TrainingArguments | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        reward_processing_classes: Any = None,
        callbacks: list[transformers.TrainerCallback] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        peft_config: Any = None,
        quantization_config: Any = None,
    ) -> None:
        self.args = args = RLOOConfig.coerce(args, setup.default_output_dir(model, self.method))
        self.load_policy(model, processing_class, peft_config, quantization_config, [train_dataset, eval_dataset])
        super().__init__(
            self.make_player(args.max_completion_length),
            reward_funcs,
            reward_processing_classes=reward_processing_classes,
            train_dataset=train_dataset,
            eval_dataset=eval_dataset,
            callbacks=callbacks,
            optimizers=optimizers,
        )

    def advantages(self, episodes: Sequence[Episode], own: Mapping[int, Experience], group_size: int) -> Tensor:
        args, rewards = self.args, self.tally.totals(episodes)
        if args.reward_clip_range:
            rewards = rewards.clamp(*args.reward_clip_range)
        if args.beta:
            self.fill_old_logps(list(own.values()))
            gaps = {index: each.old_logps - each.reference_logps for index, each in own.items()}
            everyone = sorted(gather_object([(index, float(each.sum()), len(each)) for index, each in gaps.items()]))
            _, divergences, lengths = torch.tensor(everyone, dtype=torch.float64).T
            rewards = rewards - args.beta * divergences
            self.note_metrics({"kl": (divergences.sum() / lengths.sum().clamp(min=1)).item()})
        rewards = rewards.view(-1, group_size)
        self.note_spreads(nanstd(rewards, 1) if group_size > 1 else torch.zeros(1))
        advantages = leave_one_out(rewards)
        return standardised(advantages) if args.normalize_advantages else advantages

    def objectives_of(self, batches: Sequence[tuple[list[Experience], float]]) -> Sequence[Objective]:
        return [
            LeaveOneOut(
                self.args, batch=batch, needed=list(map(self.needs_training, batch)), version=self.state.global_step
            )
            for batch, _ in batches
        ]
