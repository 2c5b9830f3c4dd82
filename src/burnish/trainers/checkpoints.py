"""A checkpoint's own record, and which checkpoints a kill, a full disk or a partial copy has left incomplete."""

import json
import logging
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from transformers.trainer import SCHEDULER_NAME, TRAINER_STATE_NAME

from burnish import disk
from burnish.declare import check
from burnish.runs import outputs

logger = logging.getLogger(__name__)

FORMAT_VERSION = 2  # format 1 has no `files`, `position` or `run`
STATE_NAME, ARGS_NAME = "burnish_state.json", "training_args.json"
# Resuming reads none of these, so a user may edit or remove them.
_UNREAD_FILES = (*outputs.TOKENIZER_OUTPUTS, outputs.MODEL_CARD, "generation_config.json", "training_args.bin")
_OPTIMIZER_FILES = {
    "deepspeed": ("global_step*/*optim_states.pt",),
    "fsdp": ("optimizer.bin", "optimizer_0/*.distcp"),
    "none": ("optimizer.pt",),
}
_WEIGHT_FILES = (
    *("model.safetensors", "pytorch_model.bin", "*.index.json", "adapter_model.*", "*/adapter_model.*"),
    *("pytorch_model_fsdp*", "global_step*/*model_states.pt"),
)


def step_of(folder: Path) -> int | None:
    return outputs.get_checkpoint_step(folder.name)


def write_state(checkpoint: Path, state: Mapping[str, Any], files: Iterable[Path] | None = None) -> None:
    """Write Burnish's record. Once the checkpoint is complete, pass its `files`, whose sizes are then recorded."""
    record = {"format_version": FORMAT_VERSION, **state}
    if files is not None:
        sizes = {path.relative_to(checkpoint).as_posix(): path.stat().st_size for path in files}
        record["files"] = {name: size for name, size in sizes.items() if not outputs.matches_any(name, _UNREAD_FILES)}
    disk.replace_text(checkpoint / STATE_NAME, json.dumps(record))


def read_json(checkpoint: Path, name: str) -> dict[str, Any]:
    """Return an empty dictionary if there is no such file, as in a checkpoint from TRL."""
    return json.loads((checkpoint / name).read_bytes()) if (checkpoint / name).exists() else {}


def read_state(checkpoint: Path) -> dict[str, Any]:
    state = read_json(checkpoint, STATE_NAME)
    is_supported = state.get("format_version", 0) <= FORMAT_VERSION
    check(is_supported, f"{checkpoint} was written by a newer Burnish. Upgrade to resume from it.")
    return state


def get_sharding(checkpoint: Path) -> str | None:
    """Return what sharded the optimizer's state: `deepspeed`, `fsdp` or `none`. None if there is no such state."""
    return next((name for name, patterns in _OPTIMIZER_FILES.items() if _has_any(checkpoint, patterns)), None)


def _has_any(directory: Path, patterns: Iterable[str]) -> bool:
    return any(any(directory.glob(pattern)) for pattern in patterns)


def _is_readable(path: Path) -> bool:
    """Each of these formats records where it ends, which a truncated file contradicts."""
    try:
        if path.suffix == ".json":
            json.loads(path.read_bytes())
        elif path.suffix == ".safetensors":
            safe_open(path, "np")
        else:
            return zipfile.is_zipfile(path)
    except (OSError, ValueError, SafetensorError):
        return False
    return True


def find_damage(checkpoint: Path) -> str | None:
    """Return which file of a checkpoint is missing or truncated, or None if it is complete."""
    own_files = [STATE_NAME] if (checkpoint / ARGS_NAME).exists() else []
    for name in (TRAINER_STATE_NAME, *own_files):
        if not _is_readable(checkpoint / name):
            return f"{name} is missing or truncated"
    state = read_state(checkpoint)
    if "files" not in state:
        return _infer_damage(checkpoint, state)
    for name, size in state["files"].items():
        path = checkpoint / name
        if not (_is_readable(path) if path.suffix == ".json" else path.is_file() and path.stat().st_size == size):
            return f"{name} is missing or truncated"
    return None


def _infer_damage(checkpoint: Path, state: Mapping[str, Any]) -> str | None:
    """For a checkpoint without a list of its files: of format 1, from TRL, or killed just before writing the list."""
    patterns = ("**/*.safetensors", "**/*.pt", "rng_state*.pth", "optimizer.bin", "pytorch_model*.bin")
    for pattern in (*patterns, "*_state.json", "*.index.json", ARGS_NAME):
        for path in checkpoint.glob(pattern):
            if not _is_readable(path):
                return f"{path.relative_to(checkpoint)} is truncated"
    for index in checkpoint.glob("*.index.json"):
        for name in set(read_json(checkpoint, index.name)["weight_map"].values()):
            if not (checkpoint / name).exists():
                return f"{name} is missing"
    if not _has_any(checkpoint, _WEIGHT_FILES):
        return "the weights file is missing"
    if read_json(checkpoint, ARGS_NAME).get("save_only_model"):
        return None
    if (sharding := get_sharding(checkpoint)) is None:
        return "optimizer.pt is missing"
    if sharding != "deepspeed" and not (checkpoint / SCHEDULER_NAME).exists():
        return f"{SCHEDULER_NAME} is missing"
    has_random_states = len(list(checkpoint.glob("rng_state*.pth"))) >= state.get("ranks", 1)
    return None if has_random_states else "rng_state.pth is missing"


def is_whole(folder: Path) -> bool:
    return find_damage(folder) is None


def in_order(folder: Path) -> list[Path]:
    """The checkpoints in a directory, complete or not, from the earliest."""
    steps = {path: step for path in folder.glob("checkpoint-*") if (step := step_of(path)) is not None}
    return sorted(steps, key=steps.__getitem__)


def latest_checkpoint(folder: Path) -> Path | None:
    return next(filter(is_whole, reversed(in_order(folder))), None)


def saved_steps(folder: Path) -> int:
    latest = latest_checkpoint(folder)
    return (latest and step_of(latest)) or 0


def find_checkpoint(resume: str | Path | bool | None, output_dir: str) -> Path | None:
    """Return the checkpoint to resume from, or None to start at step 0.

    Args:
        resume: A checkpoint, a directory of them, or True for `output_dir`.
        output_dir: The run's directory.

    Raises:
        ValueError: There is no checkpoint, or all are damaged.
    """
    if not resume or str(resume).lower() == "false":
        return None
    path = Path(output_dir if str(resume).lower() == "true" else str(resume))
    step = step_of(path) if path.is_dir() else None
    if step is not None:
        candidates = [sibling for sibling in in_order(path.parent) if (step_of(sibling) or 0) <= step]
    elif _has_any(path, (STATE_NAME, SCHEDULER_NAME, "rng_state*.pth")):  # a checkpoint under another name
        candidates = [path]
    else:
        candidates = in_order(path)
    check(bool(candidates), f"There is no checkpoint to resume from in {path}.")
    for candidate in reversed(candidates):
        if (damage := find_damage(candidate)) is None:
            return candidate
        logger.warning("Skipping the incomplete checkpoint %s: %s.", candidate, damage)
    check(
        all(map(_was_interrupted, candidates)),
        f"Cannot resume from {candidates[-1]}: {find_damage(candidates[-1])}, and no earlier checkpoint is complete. "
        "Restore the file, or start a new run without `resume_from_checkpoint`.",
    )
    logger.warning("The run was killed while it saved its first checkpoint, so training starts from step 0.")
    return None


def _was_interrupted(checkpoint: Path) -> bool:
    """Whether saving never finished, as opposed to a file being lost afterwards."""
    if not _is_readable(checkpoint / STATE_NAME):
        return not (checkpoint / TRAINER_STATE_NAME).exists()
    state = read_state(checkpoint)
    return "files" not in state and (state["format_version"] > 1 or not _is_readable(checkpoint / TRAINER_STATE_NAME))
