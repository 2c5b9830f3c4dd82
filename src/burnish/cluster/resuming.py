"""Compare a resumed run's stages with the recorded ones, before any worker starts."""

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from burnish.cluster.exploring import Tasks
from burnish.cluster.folder import RunFolder
from burnish.cluster.settings import DATA_SETTINGS, select_task_settings
from burnish.cluster.stage import DataStage, OnlineStage, Pace, Stage
from burnish.declare import check
from burnish.runs.outputs import TRAINER_STATE
from burnish.runs.settings import SettingChange, check_settings, find_changes
from burnish.trainers.checkpoints import latest_checkpoint

TaskLoaders = Mapping[str, Callable[[], Tasks]]

_LENGTH_SETTINGS = ("max_steps", "num_train_epochs")
_EPOCH_TOLERANCE = 1e-6


def prepare_resume(stages: Sequence[Stage], tasks: TaskLoaders, folder: RunFolder, resume: bool) -> None:
    """Reopen a finished stage whose length was raised. Raises `ValueError` for a change that cannot be applied.

    Without `resume`, the run is new, or this job joins another that shares the directory.
    """
    state = folder.state
    started = _list_started_stages(state)
    _check_layout(started, stages, folder)
    for stage in stages[: len(started)]:
        if stage.name in state.get("task_settings", {}):
            _check_tasks(stage, tasks, folder)
    for stage in stages[: len(started)]:
        if folder.is_finished(stage.name) and (resume or stage.cluster.trains):
            _check_finished_stage(stage, tasks, folder, is_last=stage.name == started[-1])


def record_start(stage: Stage, tasks: TaskLoaders, folder: RunFolder) -> None:
    """Each of several separate jobs records the settings that it acts on."""
    if stage.cluster.trains and stage.name not in folder.state.get("settings", {}):
        folder.record("settings", stage.name, stage.settings)
    if (task_settings := _get_task_settings(stage, tasks)) is not None:
        folder.record("task_settings", stage.name, task_settings)


def _list_started_stages(state: Mapping[str, Any]) -> list[str]:
    """A run of format 1 has no settings, and names its stages only in `finished` and `buffer`."""
    buffer_stage = [state["buffer"]["run"].partition("/")[2]] if "buffer" in state else []
    recorded = state.get("settings", {})
    unrecorded = [name for name in state["finished"] if name not in recorded]
    return list(dict.fromkeys([*unrecorded, *recorded, *buffer_stage]))


def _check_layout(started: Sequence[str], stages: Sequence[Stage], folder: RunFolder) -> None:
    requested = [stage.name for stage in stages]
    check(
        requested[: len(started)] == list(started),
        f"Cannot resume from {folder.path}: it has started the stages {list(started)}, but `stages` and `method` now "
        f"give {requested}. Restore them, or start a new run in another `output_dir`.",
    )
    for stage in stages[: len(started)]:
        identity = {name: stage.settings[name] for name in ("method", "stage_directory")}
        check_settings(folder.state.get("settings", {}).get(stage.name, {}), identity, folder.path)


def _get_task_settings(stage: Stage, tasks: TaskLoaders) -> dict[str, Any] | None:
    if not isinstance(stage, OnlineStage) or stage.cluster.mode not in ("both", "explore"):
        return None
    rows = tasks[stage.name]().train
    return select_task_settings(stage.settings, rows, Pace.of(stage.coordinator_config(), rows).groups)


def _check_tasks(stage: Stage, tasks: TaskLoaders, folder: RunFolder) -> None:
    if (requested := _get_task_settings(stage, tasks)) is not None:
        assert isinstance(stage, OnlineStage)
        changeable = DATA_SETTINGS if stage.trainer_options["ignore_data_skip"] else ()
        check_settings(folder.state["task_settings"][stage.name], requested, stage.folder, changeable)


def _check_finished_stage(stage: Stage, tasks: TaskLoaders, folder: RunFolder, is_last: bool) -> None:
    prefix = f"Cannot resume from {folder.path}: the stage {stage.name} has finished"
    if extension := _describe_extension(stage, tasks):
        check(
            is_last,
            f"{prefix} and a later stage has used its model, but {extension}. "
            "Set that option only in the stage that is to continue.",
        )
        check(
            latest_checkpoint(stage.folder) is not None,
            f"{prefix} and {extension}, but {stage.folder} has no complete checkpoint, as with `save_strategy: no`. "
            "Start a new run with that directory as `model_name_or_path`.",
        )
        folder.reopen(stage.name)
        return
    changes = find_changes(folder.state.get("settings", {}).get(stage.name, {}), stage.settings)
    described = [str(change) for change in changes if not _is_relocation(change)]
    if described and stage.cluster.trains:
        raise ValueError(
            f"{prefix}, so a change cannot apply to it: {'; '.join(described)}. "
            "Restore the recorded settings, set them only in a later stage, or use another `output_dir`."
        )


def _is_relocation(change: SettingChange) -> bool:
    """Whether an input has moved, as it does when a run is copied to another machine."""
    if not (isinstance(change.recorded, str) and isinstance(change.requested, str)):
        return False
    recorded, requested = Path(change.recorded), Path(change.requested)
    return recorded.name == requested.name and requested.exists() and not recorded.exists()


def _describe_extension(stage: Stage, tasks: TaskLoaders) -> str | None:
    """None unless the stage's options ask for more steps than it has trained."""
    state_file = stage.folder / TRAINER_STATE
    if isinstance(stage, DataStage) or not state_file.exists():
        return None
    trained = json.loads(state_file.read_bytes())
    max_steps, epochs = (stage.settings[name] for name in _LENGTH_SETTINGS)
    if max_steps > 0:
        is_longer = max_steps > trained["global_step"]
    elif isinstance(stage, OnlineStage):
        is_longer = Pace.of(stage.coordinator_config(), tasks[stage.name]().train).steps > trained["global_step"]
    else:
        is_longer = epochs > trained["epoch"] + _EPOCH_TOLERANCE
    setting = f"`max_steps` is {max_steps}" if max_steps > 0 else f"`num_train_epochs` is {epochs}"
    return f"{setting}, which is beyond its {trained['global_step']} steps" if is_longer else None
