"""What a stage of a run is to do. It travels to every worker."""

import math
import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from datasets import Dataset

from burnish.cluster.options import ClusterOptions, ExploringOptions
from burnish.data.prompts import too_few_rows
from burnish.declare import check
from burnish.trainers import checkpoints
from burnish.trainers.online.config import GroupConfig
from burnish.trainers.online.priorities import NO_STREAM

# What a trainer's options could ask for, but explorers and a buffer do another way.
_REPLACED = {
    "num_iterations": "Use `buffer_max_uses`.",
    "steps_per_generation": "Use `sync_interval`.",
    "generation_batch_size": "Use `sync_interval`.",
    "load_best_model_at_end": "Evaluate the checkpoints with `--mode benchmark`.",
    "multi_objective_aggregation": "An episode keeps only its total reward.",
}


@dataclass(frozen=True)
class Stage:
    name: str
    folder: Path
    cluster: ClusterOptions
    use_cpu: bool
    settings: Mapping[str, Any]  # from `select_settings`

    def find_checkpoint(self) -> Path | None:
        """The last complete one, or None to start at step 0. Raises `ValueError` if every checkpoint is damaged."""
        return checkpoints.find_checkpoint(True, str(self.folder)) if checkpoints.in_order(self.folder) else None

    def new_meeting(self) -> Path:
        """A file through which the members of a process group find each other."""
        return self.folder / f".meeting-{secrets.token_hex(8)}"


@dataclass(frozen=True)
class OfflineStage(Stage):
    """`fit` builds a trainer with some callbacks, resumes from a checkpoint if it gets one, trains, and saves."""

    fit: Callable[[list[Any], Path | None], Any]


@dataclass(frozen=True)
class DataStage(Stage):
    """`curate` writes a dataset for later stages, in the coordinator's process, and returns metrics."""

    curate: Callable[[], Mapping[str, float]]


@dataclass(frozen=True)
class OnlineStage(Stage):
    config_class: type[GroupConfig]
    trainer_options: Mapping[str, Any]
    model: str
    peft_config: Any
    quantization_config: Any
    exploring: ExploringOptions
    rewards: Any  # has `reward_funcs`, `reward_options` and `reward_model_name_or_path`

    def __post_init__(self) -> None:
        for name, advice in _REPLACED.items():
            declared = self.config_class.__dataclass_fields__.get(name)
            usual = declared is None or self.trainer_options[name] == declared.default
            check(usual, f"`{name}` does not apply to `burnish run`. {advice}")
        uses_server = self.trainer_options["use_vllm"] and self.trainer_options["vllm_mode"] == "server"
        check(
            not uses_server or self.exploring.num_explorers == 1,
            f"`num_explorers` must be 1 with `vllm_mode='server'`, got {self.exploring.num_explorers}: a server holds "
            "one version of the weights. Raise `max_concurrent_episodes` and the server's `--data-parallel-size`, "
            "or use `vllm_mode='colocate'`.",
        )

    def config(self, **overrides: Any) -> Any:
        """For a rank of the trainer."""
        return self.config_class(**{**self.trainer_options, **overrides})

    def single_config(self, **overrides: Any) -> Any:
        """For a process that does not train. Its one rank stands for all of the trainer's."""
        steps = self.trainer_options["gradient_accumulation_steps"] * self.cluster.num_trainers
        alone = {"deepspeed": None, "fsdp": None, "fsdp_config": None, "use_liger_kernel": False}
        return self.config(gradient_accumulation_steps=steps, **alone | overrides)

    def coordinator_config(self) -> Any:
        """For a process that runs no model."""
        return self.single_config(use_cpu=True, bf16=False, fp16=False, tf32=None)


@dataclass(frozen=True)
class Pace:
    """A stage in whole steps."""

    groups: int  # in a step
    steps: int
    save_steps: int | None
    eval_steps: int | None

    @classmethod
    def of(cls, config: GroupConfig, tasks: Any) -> "Pace":
        groups = (config.generation_batch_size or 0) // config.num_generations
        epoch = len(tasks) // groups if isinstance(tasks, Dataset) else None
        check(config.max_steps > 0 or epoch is not None, "The number of tasks is not known, so set `max_steps`.")
        check(tasks is None or epoch is not None or not config.priority_sampling, NO_STREAM)
        check(epoch != 0, too_few_rows(groups))
        steps = config.max_steps if config.max_steps > 0 else math.ceil(config.num_train_epochs * (epoch or 0))

        def interval(name: str) -> int | None:
            strategy, given = getattr(config, f"{name}_strategy"), getattr(config, f"{name}_steps")
            check(
                strategy in ("no", "steps") or (strategy == "epoch" and bool(epoch)), f"Set `{name}_strategy: steps`."
            )
            if strategy != "steps":
                return None if strategy == "no" else epoch
            return math.ceil(given * steps) if given < 1 else int(given)

        return cls(groups, steps, interval("save"), interval("eval"))
