"""Priority sampling for explorers.

Tasks are drawn ahead of the trainer, and the buffer keeps their episodes past any checkpoint. So draws and outcomes go
into a journal as they happen, from which a resumed run knows which row each task number stood for.
"""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from burnish.data.formats import Row
from burnish.declare import check
from burnish.disk import replace_text
from burnish.experience.buffer import Record
from burnish.trainers.online.config import GroupConfig
from burnish.trainers.online.priorities import Priorities

FORMAT_VERSION = 1


class Drawing:
    def __init__(self, path: Path, tasks: Any, config: GroupConfig, size: int, kept_batches: float = math.inf) -> None:
        """Batches have `size` tasks. Those from `kept_batches` on are forgotten, as their episodes were."""
        self._path, self._size, self._priorities = path, size, Priorities(tasks, config)
        self._batches: dict[int, list[int]] = {}
        self._awaited: dict[int, int] = {}  # the row of each task that has no outcome yet
        heading = {"format_version": FORMAT_VERSION, "rows": len(tasks), "size": size}
        entries = [heading]
        if path.exists() and not config.ignore_data_skip:
            with path.open(encoding="utf-8") as file:
                entries = [json.loads(line) for line in file if line.endswith("\n")]
        advice = "Set `ignore_data_skip` to begin them anew."
        check(entries[:1] == [heading], f"{path} has priorities for other tasks or another batch size. {advice}")
        kept = [entry for entry in entries[1:] if entry["batch"] < kept_batches]
        for entry in kept:
            self._apply(entry)
        replace_text(path, "".join(json.dumps(entry) + "\n" for entry in [heading, *kept]))

    def draw(self, batch: int) -> list[int]:
        if batch not in self._batches:
            self._write({"batch": batch, "rows": self._priorities.draw(self._size, batch)})
        return self._batches[batch]

    def rows(self, indices: Sequence[int]) -> list[Row]:
        return self._priorities.rows(indices)

    def note(self, task: int, records: Sequence[Record]) -> None:
        """It counts once, and only when all its rewards have come."""
        rewards = [record.reward for record in records]
        if task in self._awaited and None not in rewards:
            known = [each for each in rewards if each is not None and not math.isnan(each)]
            self._write({"batch": task // self._size, "task": task, "rewards": known})

    def _write(self, entry: dict[str, Any]) -> None:
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(entry) + "\n")
        self._apply(entry)

    def _apply(self, entry: dict[str, Any]) -> None:
        if "task" in entry:
            self._priorities.update(self._awaited.pop(entry["task"]), entry["rewards"])
        else:
            self._batches[entry["batch"]] = entry["rows"]
            self._awaited |= enumerate(entry["rows"], entry["batch"] * self._size)
