"""A run's metrics, as one JSON object per line."""

import json
import math
import os
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import Any

from burnish import disk
from burnish.runs.manifest import create_write_lock

MetricsEntry = dict[str, Any]


def _convert_value(value: Any) -> Any:
    if getattr(value, "ndim", None) == 0:  # a NumPy or torch scalar
        value = value.item()
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _encode_entries(entries: Iterable[Mapping[str, Any]]) -> str:
    converted = ({name: _convert_value(value) for name, value in entry.items()} for entry in entries)
    return "".join(json.dumps(entry, default=str) + "\n" for entry in converted)


class MetricsWriter:
    """Non-finite values are written as null. A line that a kill or a full disk truncated is skipped.

    Args:
        path: The file, which the caller has reserved in its `RunDirectory`.
        is_shared: Whether several processes write to it, in which case each change takes a lock.
    """

    def __init__(self, path: Path, is_shared: bool = False) -> None:
        self.path = path
        self._is_shared = is_shared

    def _hold_lock(self) -> AbstractContextManager[Any]:
        return create_write_lock(self.path.parent) if self._is_shared else nullcontext()

    def read(self) -> list[MetricsEntry]:
        entries = []
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            for line in file:
                with suppress(ValueError):
                    entries.append(json.loads(line))
        return entries

    def append(self, entries: Iterable[Mapping[str, Any]]) -> None:
        if text := _encode_entries(entries):
            with self._hold_lock(), self.path.open("a+b") as file:
                file.seek(max(file.seek(0, os.SEEK_END) - 1, 0))
                separator = b"" if file.read() in (b"", b"\n") else b"\n"
                file.write(separator + text.encode())

    def replace(self, entries: Iterable[Mapping[str, Any]]) -> None:
        """Atomically replace the whole file."""
        with self._hold_lock():
            disk.replace_text(self.path, _encode_entries(entries))

    def truncate(self, step: int, stage: str | None = None) -> list[MetricsEntry]:
        """Drop the entries after `step`, which a resumed run logs again, and return those up to it.

        With `stage`, other stages' entries are neither dropped nor returned.
        """

        def is_selected(entry: MetricsEntry) -> bool:
            return stage is None or entry["stage"] == stage

        with self._hold_lock():
            retained = [entry for entry in self.read() if not is_selected(entry) or entry["step"] <= step]
            disk.replace_text(self.path, _encode_entries(retained))
        return list(filter(is_selected, retained))
