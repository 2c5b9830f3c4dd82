"""The tasks that each step used up, for a buffer that is lost with its process."""

from collections.abc import Sequence
from pathlib import Path

from burnish.runs.metrics import MetricsWriter


class TaskLog:
    """Tasks that are given up or finish out of order make the tasks of a step differ from its batch of rows."""

    def __init__(self, path: Path, checkpoint_step: int) -> None:
        self._writer = MetricsWriter(path)
        entries = self._writer.truncate(checkpoint_step)
        self.used_tasks = {name for entry in entries for name in entry["tasks"]}
        # Steps that were not logged, as in format 1, are taken to have used one batch each.
        self.first_batch = min((entry["step"] - 1 for entry in entries), default=checkpoint_step)

    def append(self, step: int, tasks: Sequence[str]) -> None:
        """Call it before the step can save a checkpoint. The first step is 1."""
        self._writer.append([{"step": step, "tasks": list(tasks)}])
