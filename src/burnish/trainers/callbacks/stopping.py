"""End a run early without losing its work."""

import logging
from typing import Any

import torch
from transformers import TrainerCallback, TrainerState

from burnish.signals import Interrupted, Interruption

logger = logging.getLogger(__name__)

SAVED_NOTICE = "Stopped after step %d. Set `resume_from_checkpoint` to true to go on."


class SaveOnInterruption(TrainerCallback):
    """Once any rank is interrupted, all save a checkpoint at the end of the step, and then stop."""

    def __init__(self, interruption: Interruption) -> None:
        self._interruption, self._is_stopping = interruption, False

    def on_step_end(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        self._is_stopping = bool(self._interruption)
        if args.world_size > 1:
            torch.distributed.all_reduce(votes := torch.tensor(int(self._is_stopping), device=args.device))
            self._is_stopping = bool(votes)
        control.should_save |= self._is_stopping

    def on_save(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        if not self._is_stopping:
            return
        if args.world_size > 1:  # a launcher ends the other ranks as soon as one has gone
            torch.distributed.barrier()
        if args.should_save:
            logger.warning(SAVED_NOTICE, state.global_step)
        raise Interrupted
