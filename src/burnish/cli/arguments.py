"""The options of the commands that belong to no trainer, under TRL's names."""

from copy import copy
from dataclasses import InitVar, dataclass, fields, make_dataclass
from typing import Any

from burnish.declare import check, option
from burnish.trainers.online.options import OnlineOptions
from burnish.trainers.options import SFTOptions

ROWS_OF_A_STREAM = 10_000  # that are taken where a dataset is only looked at


@dataclass
class ScriptArguments:
    dataset_name: str | None = option(
        None, "A Hub id, a directory, or a JSONL, JSON, CSV, TSV, text or Parquet file. Text formats may be gzipped."
    )
    dataset_config: str | None = option(None, "The configuration of a Hub dataset.")
    dataset_train_split: str = option("train", "The split to train on.")
    dataset_test_split: str = option("test", "The split to evaluate on.")
    dataset_streaming: bool = option(False, "Read the dataset as a stream.")
    ignore_bias_buffers: bool = option(False, "Keep boolean buffers out of DDP's synchronisation.")


@dataclass
class DataArguments(ScriptArguments):
    dataset_streaming: bool = option(False, "Read the dataset as a stream.", aliases=["--streaming"])
    dataset_columns: list[str] | None = option(
        None,
        "Take columns from others or from nested values, as in `prompt=question solution=reward_model.ground_truth`.",
    )
    eval_dataset_name: str | None = option(None, "Evaluate on this dataset or file, and not on a split.")
    test_split_size: float | None = option(None, "Hold out this share of the rows to evaluate on.")
    datasets: list[str] | None = option(None, "A mixture of datasets, listed in a YAML file.")

    def __post_init__(self) -> None:
        check((self.test_split_size or 0) >= 0, f"`test_split_size` must be >= 0, got {self.test_split_size}.")

    @property
    def names_eval_data(self) -> bool:
        """Whether an option provides rows whose only use is evaluation."""
        return bool(self.test_split_size or self.eval_dataset_name)


@dataclass
class ModelConfig:
    model_name_or_path: str | None = option(None, "A Hub id or a folder.", aliases=["--model"])
    model_revision: str | None = option(None, "A branch, tag or commit of the model.")
    dtype: str = option("float32", "The type of the weights.", choices=("auto", "bfloat16", "float16", "float32"))
    attn_implementation: str | None = option(None, "The model's attention, for what does not run on a tree.")

    use_peft: bool = option(False, "Train a LoRA adapter.")
    lora_r: int = option(16, "The adapter's rank.")
    lora_alpha: int = option(32, "The adapter's scale.")
    lora_dropout: float = option(0.05, "The adapter's dropout.")
    lora_target_modules: list[str] | None = option(None, "The modules to adapt: names, a pattern, or all-linear.")
    lora_target_parameters: list[str] | None = option(None, "The parameters to adapt, for fused experts.")
    lora_modules_to_save: list[str] | None = option(None, "Modules to train whole.")
    lora_task_type: str = option("CAUSAL_LM", "PEFT's task type.")
    use_rslora: bool = option(False, "Scale the adapter by the root of its rank.")
    use_dora: bool = option(False, "Learn each weight's magnitude apart from its direction.")

    load_in_8bit: bool = option(False, "Quantise the frozen weights to 8 bits.")
    load_in_4bit: bool = option(False, "Quantise the frozen weights to 4 bits.")
    bnb_4bit_quant_type: str = option("nf4", "The 4-bit format.", choices=("fp4", "nf4"))
    use_bnb_nested_quant: bool = option(False, "Quantise the quantisation constants too.")
    bnb_4bit_quant_storage: str | None = option(None, "The type in which 4-bit weights are stored.")

    trust_remote_code: InitVar[bool] = False  # for scripts to read; no field, as the flag is the trainer's

    def __post_init__(self, trust_remote_code: bool) -> None:
        vars(self)["trust_remote_code"] = trust_remote_code
        check(self.lora_r > 0, f"`lora_r` must be > 0, got {self.lora_r}.")
        check(0 <= self.lora_dropout < 1, f"`lora_dropout` must be in [0, 1), got {self.lora_dropout}.")


@dataclass
class RewardArguments:
    reward_funcs: list[str] | None = option(None, "Built-in rewards by name, and your own as `module.function`.")
    reward_options: dict[str, Any] | str | None = option(
        None, 'Arguments for rewards that are made by a call, as in {"get_cosine_scaled_reward": {"max_len": 256}}.'
    )
    reward_model_name_or_path: str | None = option(None, "A sequence classifier, as the first reward.")


@dataclass
class AgentArguments(RewardArguments):
    tools: list[str] | None = option(None, "Functions that the model may call, each as `module.function`.")
    environment_factory: str | None = option(None, "What makes an environment, as `module.Class`.")


@dataclass
class JudgeArguments(RewardArguments):
    judge: str | None = option(None, "What chooses between two completions, as `module.function`.")
    judge_options: dict[str, Any] | str | None = option(
        None, "Arguments with which `judge` is called to make one. With no `judge`, those of `get_pairwise_judge`."
    )


# The options of each online command, besides those of its trainer.
ONLINE_ARGUMENTS = {
    "grpo": AgentArguments,
    "rloo": RewardArguments,
    "ppo": RewardArguments,
    "online-dpo": JudgeArguments,
}


def _some_fields(options: type, *names: str) -> list[Any]:
    return [(each.name, each.type, copy(each)) for each in fields(options) if each.name in names]


ShowArguments = make_dataclass(
    "ShowArguments",
    [
        ("row", int, option(0, "The row to print, counted from 0.", aliases=["--index"])),
        ("per_device_train_batch_size", int, option(8, "Rows in a micro-batch.")),
        ("gradient_accumulation_steps", int, option(1, "Micro-batches in a step.")),
        ("color", str, option("auto", "Mark trained tokens with colour.", choices=("auto", "always", "never"))),
        *_some_fields(ModelConfig, "model_name_or_path", "model_revision"),
        *_some_fields(
            SFTOptions,
            *("trust_remote_code", "chat_template_path", "eos_token", "max_length", "truncation_mode"),
            *("completion_only_loss", "assistant_only_loss", "dataset_text_field", "dataset_num_proc"),
        ),
    ],
)

ChatArguments = make_dataclass(
    "ChatArguments",
    [
        ("system", str | None, option(None, "A system message.")),
        ("max_new_tokens", int, option(512, "Most tokens in an answer.")),
        ("temperature", float, option(0.7, "At 0, the likeliest token is always taken.")),
        ("min_p", float, option(0.0, "Draw no token below this share of the likeliest one's probability.")),
        ("seed", int | None, option(None, "Makes the answers repeatable.")),
        *_some_fields(OnlineOptions, "top_k", "top_p", "repetition_penalty", "trust_remote_code"),
        *_some_fields(ModelConfig, "model_name_or_path", "model_revision"),
    ],
)
