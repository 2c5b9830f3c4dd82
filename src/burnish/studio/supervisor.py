"""Run one job, here or on a Ray node, and note how it ended. It outlives the studio."""

import base64
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from filelock import FileLock

from burnish.disk import replace_text

# The config may hold secrets, so it is in no argument and no run's folder.
ORDER_VARIABLE = "BURNISH_JOB"
LOG, END = "log.txt", "end.json"


def encode_order(arguments: list[str], config: str | None, job_folder: Path, modules: Path | None) -> str:
    """In base64, since Ray would expand what looks like a variable.

    `arguments` follow `burnish`, `config` is passed with `--config`, and `modules` is added to `PYTHONPATH`.
    """
    paths = {"job": str(job_folder), "cwd": str(Path.cwd()), "modules": modules and str(modules)}
    return base64.b64encode(
        json.dumps({"arguments": arguments, "config": config, **paths}, ensure_ascii=False).encode()
    ).decode()


def build_environment(module_directory: Path | str | None) -> dict[str, str]:
    """Return the environment variables of a command that may import from `module_directory`."""
    python_path = os.pathsep.join(str(entry) for entry in (os.environ.get("PYTHONPATH"), module_directory) if entry)
    return os.environ | {"PYTHONUNBUFFERED": "1"} | ({"PYTHONPATH": python_path} if python_path else {})


def note_end(job_folder: Path, code: int | None, message: str = "") -> None:
    """The supervisor and any studio may try. Only the supervisor, which has no `message`, corrects another."""
    with FileLock(job_folder / ".lock"):
        if not (message and (job_folder / END).exists()):
            replace_text(job_folder / END, json.dumps({"code": code, "message": message, "time": time.time()}))


def main() -> int:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))  # so that the config is deleted
    order = json.loads(base64.b64decode(os.environ.pop(ORDER_VARIABLE)))
    folder = Path(order["job"])
    if not (folder.is_dir() and Path(order["cwd"]).is_dir()):
        sys.exit(f"This machine must have the run's folder and {order['cwd']} at the same paths as the studio's.")
    arguments, variables = [sys.executable, "-m", "burnish", *order["arguments"]], build_environment(order["modules"])
    with tempfile.TemporaryDirectory(prefix="burnish-") as private, (folder / LOG).open("ab") as log:
        if order["config"] is not None:
            config = Path(private, "config.yaml")
            config.write_text(order["config"], encoding="utf-8")
            arguments += ["--config", str(config)]
        child = subprocess.Popen(arguments, cwd=order["cwd"], env=variables, stdout=log, stderr=log)
        signal.signal(signal.SIGTERM, lambda *_: child.terminate())
        code = child.wait()
    note_end(folder, code)
    return code if code >= 0 else 128 - code


if __name__ == "__main__":
    sys.exit(main())
