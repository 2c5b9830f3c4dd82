"""Log the loss of a run that ends before its first logging step."""

from typing import Any

from transformers import TrainerCallback, TrainerState

from burnish.trainers.options import TrainerOptions


class ShortRunLogging(TrainerCallback):
    """Logs every step if the run has fewer steps than the default `logging_steps`."""

    def on_train_begin(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        if state.max_steps < args.logging_steps == TrainerOptions.logging_steps:
            state.logging_steps = 1
