"""Which of a stage's options are recorded in `run.json`, and in what form."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from datasets import Dataset

from burnish.cluster.options import ClusterOptions
from burnish.experience.options import GatewayOptions
from burnish.runs.outputs import matches_any
from burnish.runs.settings import encode_settings
from burnish.trainers.fingerprints import hash_dataset

# These say where and how a run is executed, logged, saved and evaluated. They include every password and token.
_UNRECORDED = (
    *(field.name for options in (ClusterOptions, GatewayOptions) for field in fields(options)),
    *("config", "output_dir", "resume_from_checkpoint", "ignore_data_skip", "use_cpu", "trust_remote_code"),
    *("log*", "*_to_print", "disable_tqdm", "report_to", "run_name", "project", "trackio_*", "*hub*", "save_*"),
    *("eval_*", "*_eval", "per_device_eval_*", "benchmark_*", "dataloader_*", "dataset_num_proc", "ddp_*"),
    *("*_explorer", "num_explorers", "max_concurrent_*", "weight_transport", "weight_bucket_mb", "*_timeout"),
    *("buffer_url", "buffer_capacity", "buffer_keeps_used", "vllm_server_*", "vllm_group_port", "vllm_gpu_*"),
    *("max_tokens_per_pack", "generation_cache_gb", "torch_compile*", "*_checkpointing*"),
)
# The buffer holds episodes from beyond the checkpoint, to which a change of these would not apply.
_EPISODE_SETTINGS = (
    *("num_generations", "workflow", "reward_funcs", "reward_weights", "reward_model_name_or_path"),
    *("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "max_completion_length"),
    *("generation_kwargs", "chat_template_kwargs"),
)
# A task is stored by its index, whose row and seeds follow from these.
_ORDER_SETTINGS = ("seed", "data_seed", "shuffle_dataset", "priority_sampling")
DATA_SETTINGS = (*_ORDER_SETTINGS, "train_dataset")
_DIGEST_LENGTH = 16


def _hide_structure(value: Any) -> Any:
    """A mapping may hold an API key, so only its digest is recorded."""
    text = json.dumps(value, sort_keys=True)
    return f"sha256:{hashlib.sha256(text.encode()).hexdigest()[:_DIGEST_LENGTH]}" if "{" in text else value


def select_settings(options: Mapping[str, Any], run_directory: Path) -> dict[str, Any]:
    """The options that affect a stage's result. Paths in `run_directory` are relative, so that it can be moved."""
    selected = encode_settings({name: value for name, value in options.items() if not matches_any(name, _UNRECORDED)})
    for name, value in selected.items():
        if isinstance(value, str) and Path(value).is_relative_to(run_directory):
            selected[name] = f"$output_dir/{Path(value).relative_to(run_directory).as_posix()}"
    return {name: _hide_structure(value) for name, value in selected.items()}


def select_task_settings(settings: Mapping[str, Any], dataset: Any, groups_per_step: int) -> dict[str, Any]:
    """What the tasks in a buffer depend on: `settings` from `select_settings`, and the training rows."""
    selected = {name: settings.get(name) for name in (*_EPISODE_SETTINGS, *_ORDER_SETTINGS)}
    selected["per_device_train_batch_size * gradient_accumulation_steps * num_trainers"] = (
        groups_per_step * settings["num_generations"]
    )
    size = f"{len(dataset)} rows" if isinstance(dataset, Dataset) else "a stream"
    return selected | {"train_dataset": f"{size} with the hash {hash_dataset(dataset)}"}
