"""Burnish post-trains language models with TRL's interface, computing each distinct token once."""

import importlib
from typing import TYPE_CHECKING, Any

from burnish.imports import exported

if TYPE_CHECKING:
    from burnish.cli.arguments import ModelConfig, ScriptArguments
    from burnish.cli.quiet import init_zero_verbose
    from burnish.cli.scripts import (
        DatasetMixtureConfig,
        TrlParser,
        get_dataset,
        get_kbit_device_map,
        get_peft_config,
        get_quantization_config,
    )
    from burnish.data.blocks import pack_dataset
    from burnish.data.collators import DataCollatorForLanguageModeling, DataCollatorForPreference
    from burnish.data.formats import (
        apply_chat_template,
        extract_prompt,
        is_conversational,
        is_conversational_from_value,
        maybe_apply_chat_template,
        maybe_convert_to_chatml,
        maybe_extract_prompt,
        maybe_unpair_preference_dataset,
        prepare_multimodal_messages,
        unpair_preference_dataset,
    )
    from burnish.data.templates import (
        add_response_schema,
        get_training_chat_template,
        prepare_multimodal_messages_vllm,
        supports_tool_calling,
    )
    from burnish.models.vocabulary import clone_chat_template
    from burnish.trainers.bco import BCOTrainer
    from burnish.trainers.callbacks.completions import LogCompletionsCallback
    from burnish.trainers.callbacks.progress import RichProgressCallback
    from burnish.trainers.callbacks.weights import BEMACallback, SyncRefModelCallback
    from burnish.trainers.config import (
        BCOConfig,
        CPOConfig,
        DPOConfig,
        KTOConfig,
        ORPOConfig,
        PRMConfig,
        RewardConfig,
        SFTConfig,
    )
    from burnish.trainers.dpo import DPOTrainer
    from burnish.trainers.kto import KTOTrainer
    from burnish.trainers.online.config import GRPOConfig, OnlineDPOConfig, PPOConfig, RLOOConfig
    from burnish.trainers.online.distillation import DistillationConfig, DistillationTrainer
    from burnish.trainers.online.dpo import OnlineDPOTrainer
    from burnish.trainers.online.gkd import GKDConfig, GKDTrainer
    from burnish.trainers.online.grpo import GRPOTrainer
    from burnish.trainers.online.ppo import PPOTrainer
    from burnish.trainers.online.rloo import RLOOTrainer
    from burnish.trainers.reference import create_reference_model
    from burnish.trainers.reference_free import CPOTrainer, ORPOTrainer
    from burnish.trainers.reward import PRMTrainer, RewardTrainer
    from burnish.trainers.sft import SFTTrainer

__all__ = [
    "BCOConfig",
    "BCOTrainer",
    "BEMACallback",
    "CPOConfig",
    "CPOTrainer",
    "DPOConfig",
    "DPOTrainer",
    "DataCollatorForLanguageModeling",
    "DataCollatorForPreference",
    "DatasetMixtureConfig",
    "DistillationConfig",
    "DistillationTrainer",
    "GKDConfig",
    "GKDTrainer",
    "GRPOConfig",
    "GRPOTrainer",
    "KTOConfig",
    "KTOTrainer",
    "LogCompletionsCallback",
    "ModelConfig",
    "ORPOConfig",
    "ORPOTrainer",
    "OnlineDPOConfig",
    "OnlineDPOTrainer",
    "PPOConfig",
    "PPOTrainer",
    "PRMConfig",
    "PRMTrainer",
    "RLOOConfig",
    "RLOOTrainer",
    "RewardConfig",
    "RewardTrainer",
    "RichProgressCallback",
    "SFTConfig",
    "SFTTrainer",
    "ScriptArguments",
    "SyncRefModelCallback",
    "TrlParser",
    "add_response_schema",
    "apply_chat_template",
    "clone_chat_template",
    "create_reference_model",
    "extract_prompt",
    "get_dataset",
    "get_kbit_device_map",
    "get_peft_config",
    "get_quantization_config",
    "get_training_chat_template",
    "init_zero_verbose",
    "is_conversational",
    "is_conversational_from_value",
    "maybe_apply_chat_template",
    "maybe_convert_to_chatml",
    "maybe_extract_prompt",
    "maybe_unpair_preference_dataset",
    "pack_dataset",
    "prepare_multimodal_messages",
    "prepare_multimodal_messages_vllm",
    "supports_tool_calling",
    "unpair_preference_dataset",
]

# Lightest first: a name is imported on first use, so that the command line starts without torch.
_MODULES = (
    "cli.quiet",
    "cli.arguments",
    "data.formats",
    "data.blocks",
    "data.collators",
    "data.templates",
    "models.vocabulary",
    "cli.scripts",
    "trainers.config",
    "trainers.reference",
    "trainers.callbacks.progress",
    "trainers.callbacks.weights",
    "trainers.callbacks.completions",
    "trainers.sft",
    "trainers.dpo",
    "trainers.kto",
    "trainers.bco",
    "trainers.reference_free",
    "trainers.reward",
    "trainers.online.config",
    "trainers.online.grpo",
    "trainers.online.rloo",
    "trainers.online.ppo",
    "trainers.online.dpo",
    "trainers.online.distillation",
    "trainers.online.gkd",
)


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version(__name__)
    if name in __all__:
        return exported(name, __name__, _MODULES)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
