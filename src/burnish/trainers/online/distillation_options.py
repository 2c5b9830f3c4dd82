"""The options of the trainers that have a teacher. This module imports nothing heavy."""

from dataclasses import dataclass
from typing import Any

from burnish.declare import SWITCH, check, option
from burnish.trainers.online.options import OnlineOptions
from burnish.trainers.options import SFTOptions, refused

_BETA = "From 0 for the KL divergence of the student from the teacher, through Jensen-Shannon, to 1 for the reverse."
_LMBDA = "The share of micro-batches that the student answers itself. The others keep the dataset's answers."


@dataclass
class TeacherOptions:
    teacher_model_name_or_path: dict[str, str] | str | None = option(
        None, "The teacher, if none is passed to the trainer. Of several by name, a row's `teacher_id` picks one."
    )
    teacher_model_revision: str | None = option(None, "A branch, tag or commit of the teacher.")
    teacher_model_init_kwargs: dict[str, Any] | str | None = option(
        None, "Arguments for the teacher's `from_pretrained`; with several, under their names."
    )
    beta: float = option(1.0, _BETA)
    lmbda: float = option(1.0, _LMBDA)

    def check_shares(self) -> None:
        for name in ("beta", "lmbda"):
            check(0 <= getattr(self, name) <= 1, f"`{name}` must be from 0 to 1.")


@dataclass
class DistillationOptions(TeacherOptions, OnlineOptions):
    learning_rate: float = option(1e-6, "The peak learning rate.")
    temperature: float = option(1.0, "The temperature at which tokens are drawn, and both models are compared.")
    num_generations: int = option(1, "Completions of each prompt.")
    max_completion_length: int | None = option(512, "Most tokens after the prompt, over all turns.")
    max_length: int | None = option(None, "Most tokens of a prompt and its completion. A longer prompt is an error.")
    disable_dropout: bool = option(False, "Turn off dropout in the student.")
    max_tool_calling_iterations: int | None = option(None, "Most turns in which tools answer. By default, any number.")
    tool_timeout: float | None = option(300.0, "Seconds after which a tool's call becomes an error for the model.")
    cache_implementation: str | None = option(None, "No effect: the generator has its own cache.")

    # Only TRL 1.5 has these.
    derived = ("generation_batch_size",)
    loss_top_k: int | None = refused("the divergence is always over the whole vocabulary, as with 0.")
    loss_add_tail: bool = option(True, "No effect without `loss_top_k`.")
    reverse_kl_top_1_mode: str = option("sampled", "No effect without `loss_top_k`.")
    use_teacher_server: bool | None = refused("a server gives only the likeliest tokens. Load the teacher.", **SWITCH)
    teacher_model_server_url: str | None = refused("a server gives only the likeliest tokens. Load the teacher.")
    max_prompt_length: int | None = refused("prompts are never cut. Filter out the long ones.")
    vllm_sync_frequency: int = refused("completions always come from the current weights.", default=1)
    log_completions_steps: int | None = refused("completions are logged by `logging_steps`.")
    wandb_entity: str | None = refused("set the environment variable WANDB_ENTITY.")
    wandb_project: str | None = refused("set the environment variable WANDB_PROJECT.")
    wandb_run_group: str | None = refused("set the environment variable WANDB_RUN_GROUP.")


@dataclass
class GKDOptions(TeacherOptions, SFTOptions):
    beta: float = option(0.5, _BETA)
    lmbda: float = option(0.5, _LMBDA)
    seq_kd: bool = option(False, "Have the teacher answer in place of the dataset.")
    temperature: float = option(0.9, "The temperature at which answers are drawn. The models are compared at 1.")
    max_new_tokens: int = option(128, "Most tokens in an answer that is drawn.")
    truncation_mode: str = option("keep_end", "Which end `max_length` keeps.", choices=("keep_start", "keep_end"))
    disable_dropout: bool = option(True, "Turn off dropout in the student.")
