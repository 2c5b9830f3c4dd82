"""Progress and the latest metrics, drawn in place on a terminal."""

import atexit
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from transformers import TrainerCallback, TrainerState
from transformers.trainer_utils import has_length

from burnish.extras import require
from burnish.terminal import printable


class RichProgressCallback(TrainerCallback):
    """Shows bars for training and evaluation, and a table for each group of metrics. Set `disable_tqdm` with it."""

    def __init__(self) -> None:
        require("rich", extra="rich", feature="`RichProgressCallback`")
        self._live: Any = None  # only during training, on the first rank
        self._bars: Any = None
        self._training = self._evaluation = 0

    def on_train_begin(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        from rich.console import Console
        from rich.live import Live
        from rich.progress import Progress

        self._stop()
        if state.is_world_process_zero:
            # All that is printed meanwhile passes through this console, a model's completions included.
            console = Console(markup=False, emoji=False, highlight=False)
            self._bars = Progress(console=console)
            self._training = self._bars.add_task("Training", total=state.max_steps, completed=state.global_step)
            self._evaluation = self._bars.add_task("Evaluation", visible=False)
            self._live = Live(self._bars, console=console)
            self._live.start()
            atexit.register(self._stop)  # or an error would leave the cursor hidden

    def on_step_end(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        if self._live:
            self._bars.update(self._training, completed=state.global_step)

    def on_prediction_step(self, *_: Any, eval_dataloader: Any = None, **__: Any) -> None:
        if self._live and has_length(eval_dataloader):
            self._bars.update(self._evaluation, total=len(eval_dataloader), advance=1, visible=True)

    def on_evaluate(self, *_: Any, **__: Any) -> None:
        if self._live:
            self._bars.reset(self._evaluation, visible=False)

    on_predict = on_evaluate

    def on_log(self, args: Any, state: TrainerState, control: Any, logs: Mapping[str, Any], **_: Any) -> None:
        from rich.columns import Columns
        from rich.console import Group
        from rich.panel import Panel
        from rich.table import Column, Table

        if not self._live:
            return
        tables: defaultdict[str, Any] = defaultdict(
            lambda: Table(Column(), Column(justify="right"), show_header=False, box=None, title_style="bold")
        )
        for name, value in logs.items():
            group, _slash, rest = printable(name).partition("/") if "/" in name else ("", "", printable(name))
            tables[group].title = group
            tables[group].add_row(rest, f"{value:.4g}" if isinstance(value, float) else printable(str(value)))
        metrics = Panel(Columns(tables.values(), padding=(1, 3)), title=f"Step {state.global_step}")
        self._live.update(Group(self._bars, metrics))

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._stop()

    def _stop(self) -> None:
        if self._live:
            self._live.stop()
            atexit.unregister(self._stop)
        self._live = None
