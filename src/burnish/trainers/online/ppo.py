"""Proximal policy optimisation with a value model."""

import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from accelerate.utils import gather_object
from datasets import Dataset
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers.integrations.liger import apply_liger_kernel

from burnish.data.chat import tokenizer_of
from burnish.declare import check
from burnish.models import vocabulary
from burnish.models.head import is_classifier
from burnish.models.joint import JointScorer, PolicyAndValue
from burnish.models.loading import disable_dropout, load_classifier, transformer_of
from burnish.models.scorer import Scorer
from burnish.ops.policy import kl_estimate
from burnish.rollout.episode import Episode
from burnish.trainers import checkpoints, setup
from burnish.trainers.base import Batch
from burnish.trainers.online.base import OnlineTrainer
from burnish.trainers.online.collector import own_part
from burnish.trainers.online.config import PPOConfig
from burnish.trainers.online.ppo_objective import ActorCritic, Trajectories, sample_of, widened
from burnish.trainers.online.reward_models import RewardModel, TokenRewardModel

logger = logging.getLogger(__name__)

_VALUE_WEIGHTS = "value_model/weights.safetensors"


class PPOTrainer(OnlineTrainer):
    """Trains a model on its own completions, with a value model as the baseline for each token.

    Takes the arguments of TRL 1.5's `PPOTrainer`. `reward_model` reads the policy's tokens. `reward_funcs`, as in
    `GRPOTrainer`, may stand in its place or beside it. With no `value_model`, one is loaded from the reward model's
    or the policy's source.
    """

    method = "PPO"
    saved_attributes = ("kl_coef",)

    args: PPOConfig
    model: Any
    control: Any

    def __init__(
        self,
        args: PPOConfig | None = None,
        processing_class: Any = None,
        model: setup.ModelSource | None = None,
        ref_model: setup.ModelSource | None = None,
        reward_model: setup.ModelSource | None = None,
        train_dataset: Any = None,
        value_model: setup.ModelSource | None = None,
        data_collator: Callable[..., Any] | None = None,
        eval_dataset: Any = None,
        optimizers: tuple[Any, Any] = (None, None),
        callbacks: list[transformers.TrainerCallback] | None = None,
        peft_config: Any = None,
        reward_funcs: Any = None,
        reward_processing_classes: Any = None,
        quantization_config: Any = None,
    ) -> None:
        if model is None:
            raise TypeError("PPOTrainer needs a `model`.")
        self.args = args = PPOConfig.coerce(args, setup.default_output_dir(model, self.method))
        pads_only = data_collator is None or isinstance(data_collator, transformers.DataCollatorWithPadding)
        check(pads_only, "Prompts are never padded, so a `data_collator` is not used. Apply it with `map`.")
        check(
            not isinstance(value_model, nn.Module) or value_model is not reward_model,
            "`value_model` is trained, so it cannot be the same object as `reward_model`.",
        )
        given_reference = setup.get_reference(ref_model, model, args)
        self.load_policy(model, processing_class, peft_config, quantization_config)
        self.value_model = self._load_value_model(
            value_model or reward_model or model, is_given=value_model is not None
        )
        pair = PolicyAndValue(self.policy_model, self.value_model)
        disable_dropout(pair)
        for each in (self.policy_model, self.value_model) if args.use_liger_kernel else ():
            apply_liger_kernel(each, args.liger_kernel_config)

        if args.max_steps <= 0 and (args.total_episodes or isinstance(train_dataset, Dataset)):
            args.max_steps = math.ceil(
                (args.total_episodes or args.num_train_epochs * len(train_dataset)) / args.batch_size
            )
        self.reward_model, self.kl_coef = reward_model, args.kl_coef
        self._eos_ids = vocabulary.stop_ids(self._transformer, tokenizer_of(self.processing_class))
        stop_ids = (args.stop_token_id,) if args.stop_token_id is not None else None if args.stop_token else ()
        super().__init__(
            pair,
            self.make_player(args.response_length, stop_ids),
            reward_funcs,
            reward_processing_classes,
            train_dataset=train_dataset,
            eval_dataset=eval_dataset,
            callbacks=callbacks,
            optimizers=optimizers,
        )
        if args.kl_coef:
            self.set_up_reference(self.policy_model, given_reference)

    def _load_value_model(self, source: setup.ModelSource, is_given: bool) -> Any:
        model: Any = source
        if not (is_given and isinstance(source, nn.Module)):
            check(bool(setup.name_of(source)), "No model was loaded from a folder or the Hub, so pass a `value_model`.")
            model = load_classifier(setup.name_of(source), **setup.companion_kwargs(self.args), may_be_new=True)
        transformer, tokenizer = transformer_of(model), tokenizer_of(self.processing_class)
        check(is_classifier(transformer), "`value_model` must be a sequence classifier with one label.")
        self._check_vocabulary("value_model", transformer.config)
        transformer.config.get_text_config().pad_token_id = tokenizer.pad_token_id
        return model

    def _check_vocabulary(self, name: str, config: Any) -> None:
        fits = config.get_text_config().vocab_size >= len(tokenizer_of(self.processing_class))
        check(fits, f"`{name}` reads the policy's tokens, but its vocabulary is smaller.")

    def own_rewards(self) -> list[Any]:
        if self.reward_model is None:
            return []
        reward: RewardModel = self.reward_model_from(self.reward_model, self.processing_class, TokenRewardModel)
        self._check_vocabulary("reward_model", reward.config)
        return [reward]

    def build_scorer(self, wrapped: nn.Module, model: nn.Module | None, **options: Any) -> Scorer:
        if model is None or model is self.policy_model:
            return JointScorer(self.model, wrapped=wrapped, **options)
        return super().build_scorer(wrapped, model, **options)

    @property
    def trained_transformers(self) -> list[Any]:
        return [self._transformer, transformer_of(self.value_model)]

    @property
    def prompts_per_batch(self) -> int:
        return self.args.batch_size

    @property
    def tickets_per_batch(self) -> int:
        return self.args.gradient_accumulation_steps

    # Steps

    def objectives(self, batches: Sequence[Batch]) -> list[ActorCritic]:
        """One for each of the step's updates, in order."""
        args, episodes = self.args, self.next_episodes(1)
        trajectories, divergence = self._trajectories(episodes)
        if args.kl_target is not None:
            error = min(max(divergence / args.kl_target - 1, -0.2), 0.2)
            self.kl_coef *= 1 + error * min(1, len(episodes) / args.kl_horizon)
        samples = [sample_of(episode, trajectories.acts.shape[1]) for episode in episodes]
        mini_batches = [
            own_part(sorted(members.tolist()), self.accelerator)
            for epoch in range(args.num_ppo_epochs)
            for members in np.array_split(self.shuffled(len(episodes), epoch), args.num_mini_batches)
        ]
        return [
            ActorCritic([samples[row] for row in rows], trajectories.select(rows, args.device), args)
            for rows in mini_batches
        ]

    def train_on(self, model: nn.Module, batches: Sequence[Batch]) -> Tensor:
        start = time.perf_counter()
        losses: list[Tensor] = []
        for objective in self.objectives(batches):
            if losses:
                self._update(model, losses[-1])
            losses.append(self.backward(model, [objective]))
        ratios = self._metrics["train"]["val/ratio"][-len(losses) :]
        self.note_metrics({"val/ratio_var": float(np.var(ratios, ddof=1)) if len(ratios) > 1 else 0.0})
        self.note_metrics({"eps": self.args.batch_size / (time.perf_counter() - start)})
        return torch.stack(losses).mean()

    def _update(self, model: nn.Module, loss: Tensor) -> None:
        """What `Trainer` does after a step's last backward pass, but for moving the schedule on."""
        self._guard.record_loss(self.accelerator.reduce(loss, "sum"))
        self._get_grad_norm(model, self._clip_grad_norm(model) if self.args.max_grad_norm > 0 else None)
        self.control = self.callback_handler.on_pre_optimizer_step(self.args, self.state, self.control)
        self.optimizer.step()
        self.control = self.callback_handler.on_optimizer_step(self.args, self.state, self.control)
        model.zero_grad()

    def _trajectories(self, episodes: Sequence[Episode]) -> tuple[Trajectories, float]:
        """Of all ranks' episodes, and their mean divergence from the reference."""
        args, lengths = self.args, torch.tensor([len(episode.completion_ids) for episode in episodes])
        longest = int(lengths.max())
        acts = torch.arange(longest) < lengths[:, None]
        samples = [sample_of(episode, longest) for episode in own_part(episodes, self.accelerator)]
        own = widened(self.policy_scores(samples), longest)
        reference = widened(self.reference_logps(samples), longest) if self._reference else own
        columns = torch.stack([own[..., 0], reference[..., 0], own[..., -1]], dim=-1).cpu()
        logps, reference_logps, values = torch.cat(gather_object([columns])).unbind(-1)
        divergences = kl_estimate(logps, reference_logps, args.kl_estimator).where(acts, 0)

        ends = torch.tensor([np.isin(episode.completion_ids, self._eos_ids).sum() for episode in episodes])
        scores = self.tally.totals(episodes) - (args.missing_eos_penalty or 0) * (ends == 0)
        divergence = divergences.sum(1).mean().item()
        trajectories = Trajectories.of(acts, logps, values, self.kl_coef * divergences, scores, args)
        self._completions.note(episodes, scores.tolist(), trajectories.advantages[:, 0].tolist())
        self.note_metrics(
            {
                "objective/kl": divergence,
                "objective/kl_coef": self.kl_coef,
                "objective/entropy": -logps.where(acts, 0).sum(1).mean().item(),
                "objective/non_score_reward": -self.kl_coef * divergence,
                "objective/scores": scores.nanmean().item(),
                "objective/rlhf_reward": scores.nanmean().item() - self.kl_coef * divergence,
                "val/num_eos_tokens": ends.sum().item(),
            }
        )
        return trajectories, divergence

    def evaluate_episodes(self, episodes: Sequence[Episode]) -> None:
        self._trajectories(episodes)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "learning_rate" in logs:
            logs |= {"lr": logs["learning_rate"], "episode": self.state.global_step * self.args.batch_size}
        super().log(logs, start_time)

    # `Trainer` has no public way to save and load a part of its model.

    @contextmanager
    def _policy_alone(self) -> Iterator[None]:
        pair, self.model = self.model, self.policy_model
        try:
            yield
        finally:
            self.model = pair

    def _save(self, output_dir: str | None = None, state_dict: dict[str, Tensor] | None = None) -> None:
        if not self.args.should_save:
            return
        weights = self.model.state_dict() if state_dict is None else state_dict
        policy, value = (
            {name.removeprefix(prefix): each for name, each in weights.items() if name.startswith(prefix)}
            for prefix in ("policy.", "value_model.")
        )
        with self._policy_alone():
            super()._save(output_dir, policy)
        if output_dir and checkpoints.step_of(Path(output_dir)) is not None:
            trained = {name for name, each in self.value_model.named_parameters() if each.requires_grad}
            (Path(output_dir) / _VALUE_WEIGHTS).parent.mkdir(exist_ok=True)
            save_file(
                {name: value[name].contiguous() for name in trained & value.keys()}, Path(output_dir) / _VALUE_WEIGHTS
            )

    def load_extra_state(self, checkpoint: Path | None) -> None:
        super().load_extra_state(checkpoint)
        # Release 0.1.0 froze a value model that came from an adapter, so its optimizer has no state for one.
        if checkpoint and (checkpoint / _VALUE_WEIGHTS).exists():
            with safe_open(checkpoint / _VALUE_WEIGHTS, "pt") as file:
                if not file.keys():
                    logger.warning("The value model did not train in %s, and stays frozen.", checkpoint)
                    self.value_model.requires_grad_(False)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        if self.is_fsdp_enabled:  # it has saved the pair itself
            super()._load_from_checkpoint(resume_from_checkpoint, model)
            return
        path = Path(resume_from_checkpoint) / _VALUE_WEIGHTS
        check(path.exists(), f"{resume_from_checkpoint} holds no value model, so PPO cannot resume from it.")
        with self._policy_alone():
            super()._load_from_checkpoint(resume_from_checkpoint)
        self.value_model.load_state_dict(load_file(path), strict=False)

    def _load_best_model(self) -> None:
        if self.is_fsdp_enabled or self.is_deepspeed_enabled:
            super()._load_best_model()
        else:
            self._load_from_checkpoint(self.state.best_model_checkpoint)
