"""Callbacks whose state is part of a checkpoint."""

from abc import ABC, abstractmethod
from pathlib import Path

from transformers import TrainerCallback


class SavedCallback(TrainerCallback, ABC):
    """`on_save` would be too late: by then the checkpoint counts as whole, and older ones are gone."""

    @abstractmethod
    def save(self, checkpoint: Path, writes: bool) -> None:
        """Every rank takes part, and those that `writes` keep the result."""

    @abstractmethod
    def load(self, checkpoint: Path) -> None:
        """Undo `save`. It is called before `on_train_begin`, and before the model has the checkpoint's weights."""
