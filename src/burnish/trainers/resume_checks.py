"""Which changes a resumed run cannot apply. Each is an error that names the setting.

Any other option is read as the run proceeds, or applied by `ResumableTrainer`.
"""

import json
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from transformers.trainer import TRAINER_STATE_NAME

from burnish.declare import check
from burnish.runs.settings import SettingChange, encode_settings, find_changes
from burnish.trainers import checkpoints

Changes = Mapping[str, SettingChange]

# Their product is the number of rows in a step.
BATCH_SETTINGS = ("per_device_train_batch_size", "gradient_accumulation_steps", "world_size")
_ORDER_SETTINGS = (
    *("seed", "data_seed", "shuffle_dataset", "train_sampling_strategy", "dataloader_drop_last", "packing"),
    *("split_batches", "use_seedable_sampler", "even_batches"),
    *("num_generations", "generation_batch_size", "num_iterations", "priority_sampling"),
)
_OPTIMIZER_SETTINGS = ("optim", "optim_args", "optim_target_modules")
_ADAPTER_SETTINGS = (
    *("peft_type", "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora", "target_modules"),
)
RESTORE_ADVICE = "Restore the recorded value, or pass the checkpoint as `model` to a new run in another `output_dir`."
ORDER_ADVICE = (
    "Rows would be skipped or repeated. Restore the recorded value, or set `ignore_data_skip` to keep the weights, "
    "optimizer and step count, and start a new epoch."
)


def raise_if_changed(checkpoint: Path, changes: Changes, names: Iterable[str], advice: str) -> None:
    if descriptions := [str(changes[name]) for name in names if name in changes]:
        raise ValueError(f"Cannot resume from {checkpoint}: {'; '.join(descriptions)}. {advice}")


def _flatten_settings(settings: dict[str, Any]) -> dict[str, Any]:
    if settings.get("optim") == "adamw_torch_fused":  # the same algorithm and state
        settings["optim"] = "adamw_torch"
    return (settings.get("accelerator_config") or {}) | settings


def read_settings(checkpoint: Path) -> dict[str, Any]:
    """Return the recorded config and `world_size`. A checkpoint from TRL has only the batch size and world size."""
    settings = checkpoints.read_json(checkpoint, checkpoints.ARGS_NAME)
    if not settings and (batch_size := checkpoints.read_json(checkpoint, TRAINER_STATE_NAME).get("train_batch_size")):
        settings["per_device_train_batch_size"] = batch_size
    if world_size := checkpoints.read_state(checkpoint).get("run", {}).get("world_size"):
        settings["world_size"] = world_size
    elif not settings.get("save_on_each_node"):
        settings["world_size"] = len(list(checkpoint.glob("rng_state*.pth")))
    return _flatten_settings(settings)


def check_config(checkpoint: Path, config: Any, world_size: int | None = None, is_stream: bool = False) -> Changes:
    """Check that a trainer's config can resume from a complete checkpoint. It loads no model and writes nothing.

    Args:
        checkpoint: As `checkpoints.find_checkpoint` returns it.
        config: The config of the run that resumes.
        world_size: Its number of ranks. By default, the checkpoint's.
        is_stream: Whether the training dataset is an `IterableDataset`.

    Returns:
        The settings that changed, by name.

    Raises:
        ValueError: A change cannot be applied.
    """
    recorded = read_settings(checkpoint)
    check(
        not recorded.get("save_only_model"),
        f"Cannot resume from {checkpoint}: it was saved with `save_only_model`, so it has no optimizer state. "
        "Pass it as `model` to a new run in another `output_dir`.",
    )
    requested = _flatten_settings(json.loads(config.to_json_string()))
    requested["world_size"] = world_size or recorded.get("world_size", 1)
    if world_size is None:  # the config derived it from this process's world size
        requested.pop("generation_batch_size", None)
    changes = {change.name: change for change in find_changes(recorded, requested)}

    raise_if_changed(checkpoint, changes, _OPTIMIZER_SETTINGS, RESTORE_ADVICE)
    if recorded.get("sync_ref_model"):
        raise_if_changed(checkpoint, changes, ["sync_ref_model"], f"The reference has moved. {RESTORE_ADVICE}")
    if checkpoints.read_json(checkpoint, TRAINER_STATE_NAME).get("best_metric") is not None:
        advice = f"The best value so far would not be comparable. {RESTORE_ADVICE}"
        raise_if_changed(checkpoint, changes, ["metric_for_best_model", "greater_is_better"], advice)
    if checkpoints.get_sharding(checkpoint) == "deepspeed":
        raise_if_changed(
            checkpoint, changes, ["world_size"], f"DeepSpeed saved a shard for each rank. {RESTORE_ADVICE}"
        )
    if not config.ignore_data_skip:
        raise_if_changed(checkpoint, changes, _list_order_settings(requested, changes, is_stream), ORDER_ADVICE)
    return changes


def _list_order_settings(settings: Mapping[str, Any], changes: Changes, is_stream: bool) -> list[str]:
    """Return the settings that decide which rows each step gets."""
    names = list(_ORDER_SETTINGS)
    if settings.get("packing"):
        names += ["packing_strategy", "max_length"]
    if is_stream:  # workers take turns over its shards
        names.append("dataloader_num_workers")
    recorded_size = requested_size = 1
    for name in changes.keys() & BATCH_SETTINGS:
        recorded_size *= changes[name].recorded
        requested_size *= changes[name].requested
    depends_on_split = (
        is_stream
        or settings["dataloader_drop_last"]
        or settings.get("split_batches")
        or settings["train_sampling_strategy"] not in ("random", "sequential")
    )
    return [*BATCH_SETTINGS, *names] if depends_on_split or recorded_size != requested_size else names


def check_adapter(checkpoint: Path, configs: Mapping[str, Any]) -> None:
    """Check the model's PEFT configs against the checkpoint's. `Trainer` would skip weights that do not match."""
    paths = [*checkpoint.glob("adapter_config.json"), *checkpoint.glob("*/adapter_config.json")]
    if paths or (checkpoint / "config.json").exists():  # sharded FSDP checkpoints have neither
        check(
            bool(paths) == bool(configs),
            f"Cannot resume from {checkpoint}: it holds {'an adapter' if paths else 'a full model'}, so `peft_config` "
            f"(`use_peft` on the command line) must be {'set as before' if paths else 'left out'}.",
        )
    if "default" in configs:
        sides = checkpoints.read_json(checkpoint, "adapter_config.json"), encode_settings(configs["default"].to_dict())
        recorded, requested = (_select_adapter_settings(side, _ADAPTER_SETTINGS) for side in sides)
        changes = {change.name: change for change in find_changes(recorded, requested)}
        raise_if_changed(checkpoint, changes, changes, "Restore the recorded `peft_config`.")


def _select_adapter_settings(config: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    selected = {f"peft_config.{name}": value for name, value in config.items() if name in names}
    return {name: sorted(value) if isinstance(value, list) else value for name, value in selected.items()}


def check_run(checkpoint: Path, run: Mapping[str, Any], ignore_data_skip: bool) -> None:
    """Compare what `ResumableTrainer.describe_run` returns with the checkpoint's record. None is not compared."""
    recorded = {name: value for name, value in checkpoints.read_state(checkpoint).get("run", {}).items() if value}
    changes = {change.name: change for change in find_changes(recorded, run) if change.requested}
    raise_if_changed(checkpoint, changes, ["method"], "Pass the checkpoint as `model` to a new run.")
    sharding = checkpoints.get_sharding(checkpoint)
    check(
        sharding == run["sharding"],
        f"Cannot resume from {checkpoint}: the optimizer's sharding (`deepspeed` or `fsdp`) was {sharding} and is now "
        f"{run['sharding']}. {RESTORE_ADVICE}",
    )

    original = f"the run's starting `model` ({recorded.get('model', 'not its checkpoint')}), in the same dtype"
    errors = {
        "trainable_parameters": "other parameters train than before. Restore `model`, `peft_config` or `requires_grad`",
        "base_weights": f"the adapter's base weights have changed. Pass {original}",
        "reference_weights": f"the reference model has changed. Pass the same `ref_model` as before, or {original}",
    }
    if not ignore_data_skip:
        errors["train_row_count"] = (
            f"`train_dataset` had {recorded.get('train_row_count')} rows and now has {run['train_row_count']}, after "
            f"any filtering or packing by `max_length`. {ORDER_ADVICE.removesuffix('.')}"
        )
        errors["train_dataset"] = f"`train_dataset` has other rows, or another order. {ORDER_ADVICE.removesuffix('.')}"
    if run["reference"] and "reference_weights" not in recorded and _is_checkpoint_of_run(run, checkpoint):
        raise ValueError(f"Cannot resume from {checkpoint}: {errors['reference_weights']}.")
    for name, error in errors.items():
        check(name not in changes, f"Cannot resume from {checkpoint}: {error}.")


def _is_checkpoint_of_run(run: Mapping[str, Any], checkpoint: Path) -> bool:
    """Whether the reference was loaded from a checkpoint of the same run. Format 1 has no hash to compare."""
    source = Path(run["reference"]).resolve()
    is_sibling = source.parent == checkpoint.resolve().parent and checkpoints.step_of(source) is not None
    return is_sibling or source == checkpoint.resolve()
