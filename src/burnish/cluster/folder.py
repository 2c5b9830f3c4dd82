"""A run's `output_dir`: whose it is, how far it has come, and its metrics. Several jobs may share it."""

import json
import secrets
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock
from sqlalchemy import URL, make_url

from burnish import disk
from burnish.declare import check
from burnish.experience.buffer import Rules
from burnish.experience.sql import SQLBuffer
from burnish.runs import outputs
from burnish.runs.directory import RunDirectory
from burnish.runs.metrics import MetricsWriter
from burnish.runs.preflight import check_output_directory

FORMAT_VERSION = 2

# Each role has one job at a time. The trainer's ranks hold the lock of the role `training`.
_ROLES = {"both": ("learning", "exploring"), "train": ("learning",), "explore": ("exploring",)}


def weights_folder(folder: Path) -> Path:
    return folder / "weights"


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.directory = RunDirectory(path, "cluster")
        self._state_file = path / outputs.RUN_RECORD
        self._metrics = MetricsWriter(path / outputs.METRICS, is_shared=True)
        self._lock = FileLock(path / "_run.lock")

    @property
    def state(self) -> dict[str, Any]:
        """`id`; whether it is `shared` by separate jobs; whether it has `trained`; the stages that are `finished`; the
        `buffer` in use and its `model`; which weights may have been `lost`; and each stage's `settings` and
        `task_settings`. It is empty where there is no run."""
        if not self._state_file.exists():
            return {}
        state = json.loads(self._state_file.read_bytes())
        check(state["format_version"] <= FORMAT_VERSION, f"{self.path} was written by a newer Burnish. Upgrade.")
        return state

    def update(self, **changes: Any) -> None:
        with self._lock:
            self._write_state(self.state | changes)

    def _write_state(self, state: Mapping[str, Any]) -> None:
        disk.replace_text(self._state_file, json.dumps(state, indent=2) + "\n")

    def record(self, section: str, stage: str, settings: Mapping[str, Any]) -> None:
        with self._lock:
            self.update(**{section: self.state.get(section, {}) | {stage: dict(settings)}})

    @contextmanager
    def claimed(self, mode: str, resume: bool, stage_names: Sequence[str] = ()) -> Iterator[None]:
        """Begin a run, join that of another job, or resume one. `stage_names` are the stages' subdirectories."""
        with ExitStack() as held:
            for role in _ROLES.get(mode, ()):
                held.enter_context(self.directory.lock(role))
            self.path.mkdir(parents=True, exist_ok=True)
            with self._lock:
                check_output_directory(self.path, "run", resume=resume, mode=mode, stage_names=stage_names)
                if mode == "benchmark":
                    self.directory.reserve(outputs.METRICS)
                else:
                    self._begin(mode, resume)
            yield

    def _begin(self, mode: str, resume: bool) -> None:
        state = self.state
        self.directory.reserve(*outputs.CLUSTER_OUTPUTS)
        self.directory.set_kind("run")
        if not (state and (resume or (mode != "both" and state.get("shared")))):
            state = {"format_version": FORMAT_VERSION, "id": secrets.token_hex(8), "trained": False, "finished": []}
        self._write_state(state | {"shared": mode != "both"})

    def finish(self, stage: str, settings: Mapping[str, Any]) -> None:
        with self._lock:
            self.record("settings", stage, settings)
            self.update(finished=[*self.state["finished"], stage])

    def reopen(self, stage: str) -> None:
        with self._lock:
            self.update(finished=[name for name in self.state["finished"] if name != stage])

    def is_finished(self, stage: str) -> bool:
        return stage in self.state.get("finished", ())

    def make_buffer(self, stage: str, url: str | None, rules: Rules, patience: float) -> SQLBuffer:
        """Notes where it is, without any password, for `open_buffer`."""
        name = f"{self.state['id']}/{stage}"
        buffer = SQLBuffer(url or self._own_database, name, rules, patience)
        if url is not None:
            given = make_url(url).difference_update_query(["password", "sslpassword"])
            url = URL.create(
                given.drivername, given.username, None, given.host, given.port, given.database, given.query
            ).render_as_string()
        self.update(buffer={"url": url, "run": name})
        return buffer

    def open_buffer(self, url: str | None = None) -> SQLBuffer:
        """That of the latest stage to have one."""
        noted = self.state.get("buffer")
        check(noted is not None, f"{self.path} holds no run with a database of experience.")
        return SQLBuffer(url or noted["url"] or self._own_database, noted["run"], None)  # type: ignore[index]

    @property
    def _own_database(self) -> Path:
        return self.path / "buffer.sqlite"

    def write_metrics(self, stage: str, entries: Sequence[Mapping[str, Any]]) -> None:
        self._metrics.append({"stage": stage, "time": round(time.time(), 3), **entry} for entry in entries)

    def rewind_metrics(self, stage: str, checkpoint: Path | None) -> list[dict[str, Any]]:
        """Forget the steps after the checkpoint, and add those before it that a kill kept from being written.

        Returns the entries of the checkpoint's own step.
        """
        saved = json.loads((checkpoint / outputs.TRAINER_STATE).read_bytes()) if checkpoint else {}
        step = saved.get("global_step", -1)
        retained = self._metrics.truncate(step, stage) if self._metrics.path.exists() else []
        last_written = max((entry["step"] for entry in retained), default=-1)
        missed = [entry for entry in saved.get("log_history", ()) if entry["step"] > last_written]
        self.write_metrics(stage, missed)
        return [entry for entry in (*retained, *missed) if entry["step"] == step]
