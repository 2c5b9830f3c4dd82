"""The options that a run used, and those that differ between runs."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from burnish.data.config_file import read_config
from burnish.studio.fields import Config, fields_of
from burnish.studio.jobs import Job, find_config_job
from burnish.studio.runs import Run, has_stages
from burnish.studio.tails import read_object

NOT_RECORDED = "(not recorded)"

_IGNORED_DIFFERENCES = ("output_dir", "logging_dir", "run_name")
_SOURCES = "_sources.json"
_SOURCE_OPTION_NAMES = {"model": "model_name_or_path", "train_dataset": "train_dataset_hash"}
_TRAINING_ARGS = ("training_args.json", "checkpoint-*/training_args.json")


def read_run_options(run: Run) -> Config:
    """Return the options that the studio launched `run` with, followed by the others that the run recorded."""
    job, saved_path = _find_effective_job(run), _find_latest_file(run.folder, _TRAINING_ARGS)
    launch_options = _read_launch_options(job)
    if "algorithm" in run.record:
        return launch_options | _get_control_options(run.record)
    recorded_options = _get_stage_options(run.record) | (read_object(saved_path) if saved_path else {})
    recorded_options |= _read_sources(run.folder)
    was_resumed_elsewhere = job and saved_path and saved_path.stat().st_mtime > job.end.get("time", math.inf)
    return launch_options | recorded_options | ({} if was_resumed_elsewhere else launch_options)


def find_differences(runs: Sequence[Run]) -> dict[str, list[Any]]:
    """Return each run's value of the options that differ. None is the default, and `NOT_RECORDED` is unknown."""
    run_options = list(map(read_run_options, runs))
    launch_names = {name for run in runs for name in _read_launch_options(_find_effective_job(run))}
    differences = {}
    for name in dict.fromkeys(name for options in run_options for name in options if name not in _IGNORED_DIFFERENCES):
        # The studio knows all that it launched a run with, so an option that is absent there had its default.
        values = [
            options.get(name, None if run.jobs and name in launch_names else NOT_RECORDED)
            for run, options in zip(runs, run_options, strict=True)
        ]
        # Other unknown values are left out, or a run that has not saved yet would differ in every default.
        is_essential = name in launch_names or name in ("dataset_name", "model_name_or_path")
        compared_values = [value for value in values if is_essential or value is not NOT_RECORDED]
        if any(value != compared_values[0] for value in compared_values):
            differences[name] = values
    return differences


def _find_latest_file(directory: Path, patterns: Sequence[str]) -> Path | None:
    paths = (path for pattern in patterns for path in directory.glob(pattern))
    return max(paths, key=lambda path: path.stat().st_mtime_ns, default=None)


def _find_effective_job(run: Run) -> Job | None:
    """Skip the resumes that failed without saving, such as for a refused setting: their options trained nothing."""
    saved_path = _find_latest_file(run.folder, [*_TRAINING_ARGS, *(f"*/{pattern}" for pattern in _TRAINING_ARGS)])
    saved_time = saved_path.stat().st_mtime if saved_path else math.inf
    return find_config_job([job for job in run.jobs if job.record["time"] <= saved_time or job.state() != "failed"])


def _read_launch_options(job: Job | None) -> Config:
    canonical_names = {alias: field.name for field in fields_of("data show", {}) for alias in field.aliases}
    config = read_config(job.config_file) if job else {}
    return {canonical_names.get(name, name): value for name, value in config.items()}


def _read_sources(directory: Path) -> Config:
    """A trainer records its model and dataset. The hash tells apart datasets that have one name, or none."""
    sources = read_object(directory / _SOURCES)
    return {_SOURCE_OPTION_NAMES.get(name, name): value for name, value in sources.items() if value is not None}


def _get_stage_options(record: dict[str, Any]) -> Config:
    """Return the settings of `burnish run`. Those of all stages but the last are named `STAGE.option`."""
    stages = record.get("settings", {}) if has_stages(record) else {}
    options: Config = {}
    for index, (stage_name, settings) in enumerate(stages.items(), 1):
        prefix = f"{stage_name}." if index < len(stages) else ""
        dataset_hash = record.get("task_settings", {}).get(stage_name, {}).get("train_dataset")
        stage_options = settings | ({_SOURCE_OPTION_NAMES["train_dataset"]: dataset_hash} if dataset_hash else {})
        options |= {prefix + name: value for name, value in stage_options.items()}
    return options


def _get_control_options(record: dict[str, Any]) -> Config:
    """Return them under their names in `burnish control train`."""
    env_options = dict(record.get("envs", {}).get("recipe", {}))
    task_options = {"env": env_options.pop("source", NOT_RECORDED), "algo": record["algorithm"]}
    return task_options | {"steps": record.get("goal")} | env_options | record.get("options", {})
