"""Keep the log in `log_history.jsonl` as it grows, for `burnish studio` and other readers."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainerState

from burnish.runs.metrics import MetricsEntry, MetricsWriter
from burnish.runs.outputs import TRAINER_LOG


class MetricsFile(TrainerCallback):
    """Mirrors `log_history`, so a resumed run drops the steps that it repeats."""

    def __init__(self, method: str) -> None:
        self._method = method
        self._writer: MetricsWriter | None = None  # a trainer that only evaluates leaves another run's file alone

    def on_train_begin(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        if state.is_world_process_zero:
            self._writer = MetricsWriter(Path(args.output_dir, TRAINER_LOG))
            self._writer.replace(self._label_entries(state, state.log_history))

    def on_log(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        if self._writer:
            self._writer.append(self._label_entries(state, state.log_history[-1:]))

    def _label_entries(self, state: TrainerState, entries: Iterable[Mapping[str, Any]]) -> list[MetricsEntry]:
        return [{"method": self._method, "max_steps": state.max_steps, **entry} for entry in entries]
