"""Check a command's `output_dir` before any long work, without side effects."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from burnish.declare import check
from burnish.runs import outputs
from burnish.runs.directory import RunDirectory
from burnish.runs.trainer_directory import TrainerDirectory


def check_output_directory(
    path: str | Path, kind: str, *, resume: bool = False, mode: str = "both", stage_names: Sequence[str] = ()
) -> None:
    """Raise `ValueError` if the command would refuse to write to `path`.

    Args:
        path: The `output_dir`.
        kind: `run`, `control`, or a trainer's method.
        resume: Whether the command continues the run in `path`.
        mode: The `mode` of `burnish run`, or `serve`.
        stage_names: The subdirectories of a `burnish run` with several stages.
    """
    path = Path(path)
    if kind == "run":
        _check_cluster(path, resume, mode, stage_names)
    elif kind == "control":
        directory = RunDirectory(path, "control")
        directory.check_outputs(outputs.CONTROL_OUTPUTS)
        check(
            resume or set(outputs.CONTROL_OUTPUTS).isdisjoint(directory.list_owned_files()),
            f"{path} holds another run. Continue it with `burnish control resume`, or choose another `output_dir`.",
        )
    else:
        _check_trainer(path, resume)


def _check_trainer(path: Path, resume: bool) -> None:
    steps = [outputs.get_checkpoint_step(checkpoint.name) or 0 for checkpoint in path.glob("checkpoint-*")]
    TrainerDirectory(path).check_training(max(steps, default=0) if resume else None)


def _check_cluster(path: Path, resume: bool, mode: str, stage_names: Sequence[str]) -> None:
    directory = RunDirectory(path, "cluster")
    if mode == "benchmark":  # it only appends to the metrics
        directory.check_outputs([outputs.METRICS])
        return
    directory.check_outputs(outputs.CLUSTER_OUTPUTS)
    directory.raise_if_conflicts([name for name in stage_names if (path / name).is_file()])
    directory.check_outputs(f"{stage}/{name}" for stage in stage_names for name in outputs.DATA_STAGE_OUTPUTS)
    stage_directories = [path / name for name in stage_names] or [path]
    record_file = path / outputs.RUN_RECORD
    record: dict[str, Any] = json.loads(record_file.read_bytes()) if record_file.exists() else {}
    if mode != "both" and record.get("shared"):  # it joins the run of another job
        is_taken = mode == "train" and record["trained"]
    else:
        trained = (TrainerDirectory(stage).has_results() for stage in stage_directories)
        has_results = any(name.endswith((outputs.METRICS, outputs.STAGE_DATA)) for name in directory.list_owned_files())
        is_taken = record.get("shared") or has_results or any(trained)
    check(
        not is_taken or (resume and bool(record)),
        f"{path} holds an earlier run. Choose another `output_dir`"
        + (", or continue that run with `--resume_from_checkpoint true`." if record else "."),
    )
    if mode in ("both", "train"):
        for stage_directory in stage_directories:
            _check_trainer(stage_directory, resume=False)
