"""What the studio has launched in a run's folder. All of it is in files, so another studio can take over."""

import json
import re
import secrets
import signal
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from burnish.declare import check
from burnish.disk import replace_text
from burnish.studio import processes
from burnish.studio.fields import CONTROL_RESUME, Config
from burnish.studio.redaction import redacted
from burnish.studio.supervisor import END, LOG, note_end
from burnish.studio.tails import read_log, read_object

FORMAT_VERSION = 1
JOBS = "_studio"  # `push_to_hub` leaves out what begins with an underscore
GOING = ("running", "stopping")

_RECORD, _CONFIG, _STOP = "job.json", "config.yaml", "stop"
_LAST_WORDS = re.compile(r"^(?:burnish [\w -]+: error: |(?=[\w.]*(?:Error|Exception)\b: ))", re.MULTILINE)


@dataclass(frozen=True)
class Job:
    folder: Path
    record: dict[str, Any]

    @property
    def id(self) -> str:
        return self.record["id"]

    @property
    def ray_address(self) -> str | None:
        return self.record.get("ray_address")

    @property
    def is_ours(self) -> bool:
        """Whether this machine launched it."""
        return self.record.get("host") == socket.gethostname()

    @property
    def log(self) -> Path:
        return self.folder / LOG

    @property
    def config_file(self) -> Path:
        """It lacks the secrets."""
        return self.folder / _CONFIG

    @property
    def end(self) -> dict[str, Any]:
        return read_object(self.folder / END)

    def state(self) -> str:
        is_watched = self.is_ours and not self.ray_address
        if not self.end and is_watched and not processes.is_alive(self.id, self.record["pid"]):
            self.close(None, "Its process is gone. It was killed, or the machine was restarted.")
        end, was_stopped = self.end, (self.folder / _STOP).exists()
        if not end:
            return "stopping" if was_stopped else "running"
        return "stopped" if was_stopped else "finished" if end["code"] == 0 else "failed"

    def close(self, code: int | None, message: str) -> None:
        """For a job whose supervisor could not say how it ended."""
        if not self.end:
            note_end(self.folder, code, message)

    @contextmanager
    def stopping(self) -> Iterator[None]:
        """However it then ends, it was stopped and has not failed."""
        (self.folder / _STOP).touch()
        try:
            yield
        except ValueError:
            (self.folder / _STOP).unlink(missing_ok=True)
            raise

    def why_failed(self) -> str:
        code, message = self.end["code"], self.end["message"]
        if message:
            return message
        if code is not None and code < 0:
            hint = " The system does that when memory runs out." * (-code == signal.SIGKILL)
            return f"It was ended by signal {-code} ({signal.strsignal(-code)}).{hint}"
        text = read_log(self.log).text if self.log.exists() else ""
        causes = [*_LAST_WORDS.finditer(text)]
        lines = text[causes[-1].end() :].splitlines()[:12] if causes else text.splitlines()[-5:]
        return "\n".join(lines).strip() or f"It ended with status {code}."


def find_config_job(run_jobs: list[Job]) -> Job | None:
    """Return the last job that has the run's full config. A control resume has only overrides."""
    return next((job for job in reversed(run_jobs) if job.record["command"] != CONTROL_RESUME), None)


def jobs_in(run: Path) -> list[Job]:
    """From the earliest. A run has several if it was resumed, or is shared by separate jobs."""
    found = (Job(each.parent, read_object(each)) for each in (run / JOBS).glob(f"*/{_RECORD}"))
    readable = (job for job in found if job.record.get("format_version") == FORMAT_VERSION)
    return sorted(readable, key=lambda job: job.record["time"])


def raise_if_running(run: Path, command: str, config: Config) -> None:
    """Only the jobs of `burnish run` in separate modes can share a directory."""
    if command != "run" or config.get("mode") in (None, "both"):
        check(all(job.state() not in GOING for job in jobs_in(run)), "A job is still running in that `output_dir`.")


def claim(run: Path, command: str, config: Config, modules: Path | None) -> Job:
    """Make a job's folder. Others see the job once it is given to `announce`."""
    # Counted first: a job that appears after the count takes this number, and `mkdir` then fails.
    folder = run / JOBS / str(len([*(run / JOBS).glob("*")]) + 1)
    raise_if_running(run, command, config)
    try:
        folder.mkdir(parents=True)
    except FileExistsError:
        raise ValueError("Another job has just been launched in that `output_dir`.") from None
    (folder / _CONFIG).write_text(redacted(config), encoding="utf-8")
    record = {"id": f"burnish-{secrets.token_hex(12)}", "command": command, "modules": modules and str(modules)}
    return Job(folder, record | {"host": socket.gethostname()})


def announce(job: Job, **more: Any) -> Job:
    record = {"format_version": FORMAT_VERSION, **job.record, "time": time.time(), **more}
    replace_text(job.folder / _RECORD, json.dumps(record, indent=2) + "\n")
    return Job(job.folder, record)
