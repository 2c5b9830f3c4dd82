"""A run's folder. Its checkpoint is one safetensors file with JSON in the header, so it is replaced whole."""

import json
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from burnish.control.spaces import Array, Arrays
from burnish.declare import check
from burnish.runs import outputs
from burnish.runs.directory import RunDirectory

FORMAT_VERSION = 1
CHECKPOINT = outputs.AGENT_CHECKPOINT
_HEADER_KEY = "burnish.control"


def nested(**parts: Mapping[str, Array]) -> Arrays:
    return {f"{prefix}/{name}": array for prefix, arrays in parts.items() for name, array in arrays.items()}


def part_of(arrays: Mapping[str, Array], prefix: str) -> Arrays:
    """Undoes `nested`."""
    return {name.removeprefix(f"{prefix}/"): each for name, each in arrays.items() if name.startswith(f"{prefix}/")}


def get_directory(path: Path) -> RunDirectory:
    return RunDirectory(path, "control")


def check_free(folder: Path, run: str | None) -> None:
    """Raise `ValueError` if saving the run with the id `run` would overwrite another run or a user's file."""
    directory = get_directory(folder)
    directory.check_outputs(outputs.AGENT_OUTPUTS)
    if set(outputs.CONTROL_OUTPUTS).intersection(directory.list_owned_files()):
        check(
            (folder / CHECKPOINT).exists() and read_record(folder)["run"] == run,
            f"{folder} holds another run. Continue it with `burnish control resume` or `load(..., resume=True)`, "
            "or choose another `output_dir`.",
        )


@contextmanager
def claimed(folder: Path, run: str, steps: int, saves_best: bool) -> Iterator[None]:
    """Lock the directory, for the run with the id `run` to train in from step `steps`."""
    directory = get_directory(folder)
    directory.check_outputs(outputs.CONTROL_OUTPUTS)
    with directory.lock():
        check_free(folder, run)
        if saves_best:
            check_free(folder / outputs.BEST_AGENT, run)
        if (folder / CHECKPOINT).exists() and (saved := read_record(folder)["steps"]) > steps:
            raise ValueError(
                f"The run in {folder} has gone on to step {saved}, past this agent's {steps}. Load it again."
            )
        directory.reserve(*outputs.CONTROL_OUTPUTS)
        yield


def _wanted(names: Iterable[str], replay: bool) -> list[str]:
    return [name for name in names if replay or "/replay/" not in name]


def write(folder: Path, record: Mapping[str, Any], arrays: Mapping[str, Array], replay: bool) -> None:
    kept = {name: np.asarray(arrays[name], order="C") for name in _wanted(arrays, replay)}
    text = json.dumps({"format_version": FORMAT_VERSION, **record}, indent=2, default=np.generic.item)
    directory = get_directory(folder)
    directory.check_outputs(outputs.AGENT_OUTPUTS)
    try:
        staging = directory.begin_staging()  # a kill leaves safetensors' own temporary file in there
        directory.set_kind("control")
        (staging / outputs.RUN_RECORD).write_text(text + "\n", encoding="utf-8")  # a copy, for people to read
        save_file(kept, staging / CHECKPOINT, {_HEADER_KEY: text})
        shutil.copymode(staging / outputs.RUN_RECORD, staging / CHECKPOINT)  # safetensors sets mode 0600
        directory.publish_staged()
    except (SafetensorError, OSError) as error:
        directory.discard_staged()
        raise OSError(f"{folder / CHECKPOINT} could not be written, and is left as it was: {error}") from error


def _opened(folder: Path) -> Any:
    path = folder / CHECKPOINT
    check(path.is_file(), f"There is no saved agent in {folder}: it has no {CHECKPOINT}.")
    try:
        return safe_open(path, "np")
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged: {error}") from error


def read_record(folder: Path) -> dict[str, Any]:
    with _opened(folder) as file:
        header = file.metadata() or {}
    check(_HEADER_KEY in header, f"{folder / CHECKPOINT} was not saved by `burnish.control`.")
    record = json.loads(header[_HEADER_KEY])
    check(record["format_version"] <= FORMAT_VERSION, f"{folder} was written by a newer Burnish. Upgrade to load it.")
    return record


def read_arrays(folder: Path, replay: bool) -> Arrays:
    with _opened(folder) as file:
        return {name: file.get_tensor(name) for name in _wanted(file.keys(), replay)}
