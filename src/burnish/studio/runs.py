"""Find runs of every kind, whoever started them, and say how each stands."""

import math
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from burnish.declare import check
from burnish.runs.directory import STAGING_NAME, read_kind
from burnish.runs.trainer_directory import TrainerDirectory
from burnish.studio.curves import HISTORY, METRICS, RECORD, TRAINER_STATE, source_of
from burnish.studio.jobs import GOING, JOBS, Job, jobs_in
from burnish.studio.tails import last_objects, read_object

HEADLINES = ("reward", "mean_return", "loss", "train_loss")  # the first that a run has stands for it

_ELSEWHERE = ".elsewhere"
_SIGNS = {METRICS, HISTORY, TRAINER_STATE, JOBS, RECORD}
_PARTS = (".", JOBS, STAGING_NAME, "_unsaved-", "checkpoint-", "wandb", "tensorboard")
_WEIGHT_PATTERNS = ("model*.safetensors", "pytorch_model*.bin", "adapter_model.*", "agent.safetensors")
_DEEPEST = 5
_LAST_LINES = 20
_ACTIVE_SECONDS = 120


class Run(NamedTuple):
    name: str
    folder: Path
    kind: str
    state: str
    step: float | None
    goal: float | None
    headline: tuple[str, float] | None
    updated: float
    jobs: list[Job]
    record: dict[str, Any]  # the `run.json` of `burnish run` or `burnish control`

    @property
    def logs(self) -> list[Path]:
        own = sorted([*self.folder.glob("*.log"), *self.folder.glob("*.out")])
        return own + [job.log for job in self.jobs if job.log.exists()]

    @property
    def has_control_agent(self) -> bool:
        return self.kind.startswith("control") and "algorithm" in self.record

    @property
    def module_directory(self) -> Path | None:
        """The directory that the studio added to the last job's `PYTHONPATH`."""
        return Path(directory) if self.jobs and (directory := self.jobs[-1].record["modules"]) else None


class Runs:
    """Those under `root`, and those that the studio launched elsewhere. A name is a path from `root`."""

    def __init__(self, root: Path) -> None:
        self.root = root.resolve()

    def name_of(self, folder: Path) -> str:
        return os.path.relpath(folder, self.root)

    def remember(self, folder: Path) -> None:
        if folder not in self._folders():
            self.root.mkdir(parents=True, exist_ok=True)
            with (self.root / _ELSEWHERE).open("a", encoding="utf-8") as file:
                print(self.name_of(folder), file=file)

    def all(self) -> list[Run]:
        """The latest first."""
        runs = []
        for folder in self._folders():
            with suppress(OSError):  # it is being deleted, or is another user's
                runs.append(self._summary(folder))
        return sorted(runs, key=lambda run: -run.updated)

    def named(self, name: str) -> Run:
        folder = Path(os.path.normpath(self.root / name))
        check(folder.is_dir() and _is_run([each.name for each in folder.iterdir()]), f"There is no run {name}.")
        return self._summary(folder)

    def _folders(self) -> list[Path]:
        notes = self.root / _ELSEWHERE
        elsewhere = notes.read_text(encoding="utf-8").splitlines() if notes.exists() else []
        noted = (Path(os.path.normpath(self.root / name)) for name in elsewhere)
        return list(dict.fromkeys([*_found(self.root, 0), *(each for each in noted if (each / JOBS).is_dir())]))

    def _summary(self, folder: Path) -> Run:
        jobs, record, source = jobs_in(folder), read_object(folder / RECORD), source_of(folder)
        latest, written = _latest(source), (source or folder).stat().st_mtime
        own_goal = _latest(folder / HISTORY).get("max_steps") if (folder / HISTORY).exists() else None
        step, goal = _number(latest.get("step")), _number(record.get("goal") or own_goal or latest.get("max_steps"))

        states = [job.state() for job in jobs]
        job_time = max((job.end.get("time", job.record["time"]) for job in jobs), default=0.0)
        if going := [each for each in states if each in GOING]:
            state = going[0]
        elif jobs and (not source or written < job_time + 1):  # or else it has gone on from a shell
            state = states[-1]
        elif (step or 0) >= (goal or math.inf) or _has_ended(record, latest):
            state = "finished"
        else:
            state = "active" if time.time() < written + _ACTIVE_SECONDS else "idle"

        headline = next(((name, latest[name]) for name in HEADLINES if _number(latest.get(name)) is not None), None)
        kind, updated = _describe_kind(folder, record, jobs), max(written, job_time)
        return Run(self.name_of(folder), folder, kind, state, step, goal, headline, updated, jobs, record)


def _describe_kind(directory: Path, record: dict[str, Any], jobs: list[Job]) -> str:
    kind = _read_kind(directory)
    if kind == "control":
        is_skill = _read_kind(directory.parent.parent) == "skills"
        return f"{'skill' if is_skill else kind} {record.get('algorithm', '')}".strip()
    return kind or (jobs[-1].record["command"] if jobs else "")  # a job that has just started has no manifest


def _read_kind(directory: Path) -> str | None:
    return _read_cached_kind(directory, directory.stat().st_mtime_ns)


@lru_cache(maxsize=8192)
def _read_cached_kind(directory: Path, modified_ns: int) -> str | None:
    """Replacing the manifest modifies the directory. An unreadable manifest must not hide the run's curves."""
    with suppress(ValueError):
        return read_kind(directory)
    return None


def _has_ended(record: dict[str, Any], latest: dict[str, Any]) -> bool:
    if has_stages(record):
        return latest.get("stage") in record["finished"]
    return "train_runtime" in latest or record.get("reached_return") is not None


def _number(value: Any) -> float | None:
    return value if isinstance(value, int | float) else None


def has_stages(record: dict[str, Any]) -> bool:
    """Whether it is that of `burnish run`."""
    return "trained" in record and isinstance(record.get("finished"), list)


def _is_run(names: list[str]) -> bool:
    return any(name in _SIGNS or name.startswith("checkpoint-") for name in names)


def _found(folder: Path, depth: int) -> Iterator[Path]:
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError:
        return
    if is_run := _is_run([entry.name for entry in entries]):
        yield folder
    if depth < _DEEPEST and not (is_run and has_stages(read_object(folder / RECORD))):
        for entry in entries:
            is_part = entry.name.startswith(_PARTS) or (is_run and entry.name == "best")
            if not is_part and entry.is_dir():
                yield from _found(Path(entry.path), depth + 1)


def _latest(source: Path | None) -> dict[str, Any]:
    """The last value of each metric in the last stage."""
    return _read_latest(source, (status := source.stat()).st_mtime_ns, status.st_size) if source else {}


@lru_cache(maxsize=8192)
def _read_latest(source: Path, modified: int, size: int) -> dict[str, Any]:
    state = {} if source.name != TRAINER_STATE else read_object(source)
    entries = last_objects(source, _LAST_LINES) if source.name != TRAINER_STATE else state.get("log_history", [])
    latest = {"max_steps": state.get("max_steps"), "step": state.get("global_step")}
    for entry in entries[-_LAST_LINES:]:
        latest = entry if entry.get("stage") != latest.get("stage") else latest | entry
    return latest


def can_resume(run: Run) -> bool:
    """A control checkpoint has all its options. Other runs need the config that the studio launched them with."""
    if run.has_control_agent:
        return run.state in ("stopped", "failed", "idle")
    if run.state not in ("stopped", "failed"):
        return False
    return has_stages(run.record) or bool(TrainerDirectory(run.folder).list_checkpoints())


def find_model_directory(run: Run) -> Path | None:
    """Return the directory of the run's final model or agent, which in a run with stages is the last one to train."""
    stage_names = reversed(run.record["finished"]) if has_stages(run.record) else ()
    directories = [*(run.folder / name for name in stage_names), run.folder]
    return next((path for path in directories if any(any(path.glob(pattern)) for pattern in _WEIGHT_PATTERNS)), None)
