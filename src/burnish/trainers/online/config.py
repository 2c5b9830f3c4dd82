"""The online trainers' configs, and checks on them."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from burnish.declare import check, check_choice
from burnish.generation.protocol import Sampling
from burnish.ops.policy import POLICY_LOSSES
from burnish.trainers.config import TrainerConfig
from burnish.trainers.online.options import (
    GroupOptions,
    GRPOOptions,
    OnlineDPOOptions,
    OnlineOptions,
    PPOOptions,
    RLOOOptions,
)
from burnish.trainers.sampling import GenerationOptions


def _check_positive(config: Any, *names: str) -> None:
    for name in names:
        check(getattr(config, name) is None or getattr(config, name) > 0, f"`{name}` must be positive.")


def refuse_batch_functions(data_collator: Any, compute_metrics: Any, preprocess_logits_for_metrics: Any) -> None:
    """Some of TRL's online trainers take these."""
    check(data_collator is None, "Prompts are never padded, so a `data_collator` is not used. Apply it with `map`.")
    check(
        compute_metrics is None and preprocess_logits_for_metrics is None,
        "Evaluation samples completions and keeps no logits, so `compute_metrics` and "
        "`preprocess_logits_for_metrics` do not apply.",
    )


@dataclass
class OnlineConfig(OnlineOptions, TrainerConfig):
    _VALID_DICT_FIELDS = (*TrainerConfig._VALID_DICT_FIELDS, "generation_kwargs", "chat_template_kwargs")

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("auto_find_batch_size", "neftune_noise_alpha", "label_smoothing_factor"):
            check(not getattr(self, name), f"`{name}` does not apply to online training.")
        check_choice("train_sampling_strategy", self.train_sampling_strategy, ["random"])
        check(
            self.ds3_gather_for_generation,
            "`ds3_gather_for_generation=False` is not supported, as ranks generate at their own pace. Try `use_vllm`.",
        )
        check(
            self.log_completions or not self.log_completions_hub_repo,
            "`log_completions_hub_repo` needs `log_completions`.",
        )
        check(all(map(math.isfinite, self.reward_weights or ())), "`reward_weights` must be finite.")
        _check_positive(self, "generation_cache_gb")
        self.sampling(())

    def _generation_options(self) -> GenerationOptions:
        assert not isinstance(self.generation_kwargs, str)
        return GenerationOptions(self.generation_kwargs or {})

    @property
    def order_seed(self) -> int | None:
        """That of the prompts' order, if they are shuffled."""
        return (self.seed if self.data_seed is None else self.data_seed) if self.shuffle_dataset else None

    def sampling(self, stop_ids: tuple[int, ...]) -> Sampling:
        usual = {name: getattr(self, name) for name in ("temperature", "top_p", "repetition_penalty")}
        usual |= {"top_k": self.top_k or 0, "min_p": self.min_p or 0.0, "stop_ids": stop_ids}
        return self._generation_options().sampling(**usual)

    def max_tokens(self, usual: int | None) -> int | None:
        return self._generation_options().max_tokens(usual)

    @property
    def other_generation_options(self) -> dict[str, Any]:
        """Those of `generation_kwargs` that are left to the generator."""
        return self._generation_options().others


@dataclass
class GroupConfig(GroupOptions, OnlineConfig):
    _VALID_DICT_FIELDS = (*OnlineConfig._VALID_DICT_FIELDS, "transformers_continuous_batching_config")

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_positive(self, "max_completion_length", "generation_batch_size", "steps_per_generation")
        _check_positive(self, "num_iterations", "num_generations_eval", "dynamic_sampling_max_batches")
        _check_positive(self, "priority_floor")
        check(0 <= self.priority_update_rate <= 1, "`priority_update_rate` must be from 0 to 1.")
        check(self.shuffle_dataset or not self.priority_sampling, "`priority_sampling` needs `shuffle_dataset`.")
        check(self.num_generations >= 2, "`num_generations` must be at least 2, as a group is its own baseline.")
        check(bool(self.beta) or not self.sync_ref_model, "`sync_ref_model` needs a `beta` above 0.")
        self.check_reference_sync()

        micro_batch = self.per_device_train_batch_size * self.world_size
        size = self.generation_batch_size or micro_batch * (
            self.steps_per_generation or self.gradient_accumulation_steps
        )
        check(size % micro_batch == 0, f"`generation_batch_size` must be a multiple of {micro_batch}, a micro-batch.")
        check(
            self.steps_per_generation in (None, size // micro_batch),
            "Set `generation_batch_size` or `steps_per_generation`, but not both.",
        )
        check(
            size % self.num_generations == 0,
            f"A generation batch has {size} completions, which is not a multiple of `num_generations`, "
            f"{self.num_generations}. Change that, `per_device_train_batch_size` or `gradient_accumulation_steps`.",
        )
        self.generation_batch_size, self.steps_per_generation = size, size // micro_batch
        if self.epsilon_high is None:
            self.epsilon_high = 5.0 if getattr(self, "loss_type", None) == "cispo" else self.epsilon


@dataclass
class GRPOConfig(GRPOOptions, GroupConfig):
    """Options of `GRPOTrainer`."""

    losses = POLICY_LOSSES

    def __post_init__(self) -> None:
        super().__post_init__()
        scale = str(self.loss_type != "opmd" if self.scale_rewards is None else self.scale_rewards).lower()
        self.scale_rewards = {"true": "group", "false": "none", "no": "none"}.get(scale, scale)
        check_choice("scale_rewards", self.scale_rewards, ["group", "batch", "none"])
        check(0 <= self.top_entropy_quantile <= 1, "`top_entropy_quantile` must be from 0 to 1.")
        check(self.loss_type != "dr_grpo" or bool(self.max_completion_length), "dr_grpo needs `max_completion_length`.")
        _check_positive(self, "tool_timeout", "sapo_temperature_pos", "sapo_temperature_neg")
        check(self.opmd_tau >= 0, "`opmd_tau` must not be negative.")
        check(
            self.opmd_baseline == "mean"
            or (self.loss_type, self.opmd_tau > 0, self.multi_objective_aggregation)
            == ("opmd", True, "sum_then_normalize"),
            "`opmd_baseline='logavgexp'` needs the opmd loss, a positive `opmd_tau`, and rewards summed first.",
        )
        if self.vllm_importance_sampling_cap is not None:
            self.vllm_importance_sampling_clip_max = self.vllm_importance_sampling_cap
        check(
            (self.vllm_importance_sampling_clip_min or 0) < (self.vllm_importance_sampling_clip_max or math.inf),
            "`vllm_importance_sampling_clip_min` must be below `vllm_importance_sampling_clip_max`.",
        )
        check(
            not (self.corrects_sampler and self.loss_type == "vespo")
            or self.vllm_importance_sampling_mode.startswith("token"),
            "With vespo, `vllm_importance_sampling_mode` must be token_truncate or token_mask.",
        )

    @property
    def corrects_sampler(self) -> bool:
        return self.use_vllm and self.vllm_importance_sampling_correction


@dataclass
class RLOOConfig(RLOOOptions, GroupConfig):
    """Options of `RLOOTrainer`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        bounds = self.reward_clip_range
        check(not bounds or (len(bounds) == 2 and bounds[0] < bounds[1]), "`reward_clip_range` must be low, then high.")


@dataclass
class OnlineDPOConfig(OnlineDPOOptions, OnlineConfig):
    """Options of `OnlineDPOTrainer`. Batch sizes count prompts in training, and completions in evaluation."""

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_positive(self, "max_new_tokens")
        self.check_reference_sync()
        check(min(self.betas, default=0) > 0, "`beta` must be positive.")
        check(
            (self.max_length or math.inf) > (self.max_tokens(self.max_new_tokens) or 0),
            "`max_length` must be above `max_new_tokens`, or nothing would be left of the prompt.",
        )

    @property
    def betas(self) -> list[float]:
        """`beta` may be a single number."""
        return np.atleast_1d(self.beta).tolist()


@dataclass
class PPOConfig(PPOOptions, OnlineConfig):
    """Options of `PPOTrainer`. A step is one batch of completions, with all the updates that it gives."""

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_positive(self, "total_episodes", "response_length", "num_ppo_epochs", "num_mini_batches")
        _check_positive(self, "kl_target", "kl_horizon")
        check(self.stop_token in ("eos", None), "`stop_token` must be 'eos' or None. Use `stop_token_id` for another.")
        check(self.kl_target is None or self.kl_coef > 0, "`kl_target` needs a `kl_coef` above 0 to start from.")
        check(
            self.local_batch_size % self.num_mini_batches == 0,
            f"`num_mini_batches` must divide the {self.local_batch_size} completions that a rank has in a step.",
        )

    @property
    def local_batch_size(self) -> int:
        return self.per_device_train_batch_size * self.gradient_accumulation_steps

    @property
    def batch_size(self) -> int:
        return self.local_batch_size * self.world_size
