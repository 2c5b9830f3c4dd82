"""Read files that another process is writing, without reading them whole."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

PAGE_BYTES = 2**16
_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


class LogPage(NamedTuple):
    text: str
    start: int
    end: int
    size: int


def _window(path: Path, end: int | None) -> tuple[bytes, int, int]:
    """The page before `end`, from the start of a line if it has one. Also where it ends, and the file's size."""
    with path.open("rb") as file:
        size = file.seek(0, 2)
        end = size if end is None else min(end, size)
        start = file.seek(max(end - PAGE_BYTES, 0))
        data = file.read(end - start)
    return (data.partition(b"\n")[2] if start else b"") or data, end, size


def read_log(path: Path, end: int | None = None) -> LogPage:
    """As a terminal would have left it: a progress bar shows only its last state."""
    data, end, size = _window(path, end)
    lines = _ESCAPES.sub("", data.decode(errors="replace")).split("\n")
    text = "\n".join(line.rstrip().rpartition("\r")[2] for line in lines)
    return LogPage(text.strip("\n"), end - len(data), end, size)


def as_object(data: bytes) -> dict[str, Any]:
    """Nothing, for what is cut short or is no JSON object."""
    try:
        value = json.loads(data)
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def read_object(path: Path) -> dict[str, Any]:
    try:
        return as_object(path.read_bytes())
    except OSError:
        return {}


def last_objects(path: Path, count: int) -> list[dict[str, Any]]:
    return [each for each in map(as_object, _window(path, None)[0].splitlines()[-count:]) if each]
