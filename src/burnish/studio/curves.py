"""A run's metrics, followed as they are written, in memory that does not grow with the run."""

import math
import os
import threading
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

from burnish.studio.tails import as_object, read_object

METRICS, HISTORY, TRAINER_STATE, RECORD = "metrics.jsonl", "log_history.jsonl", "trainer_state.json", "run.json"
MOST_POINTS = 1024

_NOT_METRICS = ("step", "time", "max_steps")
_CHUNK_BYTES = 2**20


class Point(NamedTuple):
    """Stands for one or more values, up to `step`."""

    step: float
    mean: float
    low: float
    high: float


class Curve(NamedTuple):
    points: list[Point]
    not_finite: int  # values that are left out


class _Series:
    """When it has too many points, neighbours merge. A spike stays in `low` or `high`."""

    def __init__(self) -> None:
        self.steps: list[float] = []
        self.values: list[float] = []  # too few yet for a point
        self.not_finite, self._width = 0, 1
        self._points: list[Point] = []

    def fold(self) -> None:
        start = 0
        while (end := start + self._width) <= len(self.values):
            self._points.append(self._point(start, end))
            start = end
            if len(self._points) == MOST_POINTS:
                pairs = zip(self._points[::2], self._points[1::2], strict=True)
                merged = [
                    Point(b.step, (a.mean + b.mean) / 2, min(a.low, b.low), max(a.high, b.high)) for a, b in pairs
                ]
                self._points, self._width = merged, 2 * self._width
        del self.steps[:start], self.values[:start]

    def curve(self) -> Curve:
        rest = [self._point(0, len(self.values))] if self.values else []
        return Curve(sorted(self._points + rest), self.not_finite)

    def _point(self, start: int, end: int) -> Point:
        values = self.values[start:end]
        return Point(self.steps[end - 1], sum(values) / len(values), min(values), max(values))


def source_of(folder: Path) -> Path | None:
    """The file that holds a run's metrics. A run of TRL's has them only in its latest checkpoint."""
    # Beside a trainer's own history, `metrics.jsonl` is that of `burnish run`, or else a script's, in any format.
    for name in (METRICS, HISTORY) if (folder / RECORD).exists() else (HISTORY, METRICS):
        if (folder / name).exists():
            return folder / name
    states = [*folder.glob(TRAINER_STATE), *folder.glob(f"checkpoint-*/{TRAINER_STATE}")]
    return max(states, key=lambda path: path.stat().st_mtime_ns, default=None)


class Curves:
    def __init__(self, folder: Path) -> None:
        self._folder, self._lock = folder, threading.Lock()
        self._series: defaultdict[str, defaultdict[str, _Series]] = defaultdict(lambda: defaultdict(_Series))
        self._source: Any = None  # what tells the file from one that has taken its place
        self._offset, self._last_line = 0, b""

    def read(self) -> dict[str, dict[str, Curve]]:
        """By metric, and then by stage. Only what is new is read."""
        with self._lock:
            path = source_of(self._folder)
            if path and path.name != TRAINER_STATE:
                self._follow(path)
            elif path and (source := (path, path.stat().st_mtime_ns)) != self._source:
                self._restart(source)
                self._add(read_object(path).get("log_history", ()))
            return {name: {stage: each.curve() for stage, each in own.items()} for name, own in self._series.items()}

    def _restart(self, source: Any) -> None:
        self._series.clear()
        self._source, self._offset, self._last_line = source, 0, b""

    def _follow(self, path: Path) -> None:
        with path.open("rb") as file:
            # A run that resumes takes back the steps after its checkpoint.
            file.seek(self._offset - len(self._last_line))
            if (inode := os.fstat(file.fileno()).st_ino) != self._source or file.readline() != self._last_line:
                self._restart(inode)
            file.seek(self._offset)
            while lines := file.readlines(_CHUNK_BYTES):
                if is_unfinished := not lines[-1].endswith(b"\n"):
                    lines.pop()
                self._add(map(as_object, lines))
                self._offset += sum(map(len, lines))
                self._last_line = lines[-1] if lines else self._last_line
                if is_unfinished:
                    break

    def _add(self, entries: Any) -> None:
        for entry in entries:
            step, stage = entry.get("step"), str(entry.get("stage", ""))
            for name, value in entry.items() if isinstance(step, int | float) else ():
                if (value is None or isinstance(value, int | float)) and name not in _NOT_METRICS:
                    series = self._series[name][stage]
                    if value is None or not -math.inf < value < math.inf:
                        series.not_finite += 1
                    else:
                        series.steps.append(step)
                        series.values.append(value)
        for own in self._series.values():
            for series in own.values():
                series.fold()


def smoothed(points: list[Point], weight: float) -> list[tuple[float, float]]:
    """An exponential moving average, without its pull towards 0 at the start."""
    total = norm = 0.0
    line = []
    for point in points:
        total, norm = weight * total + point.mean, weight * norm + 1
        line.append((point.step, total / norm))
    return line
