"""A buffer in one process's memory."""

from dataclasses import replace

from burnish.experience.buffer import Rules
from burnish.experience.sql import SQLBuffer


class QueueBuffer(SQLBuffer):
    """It is SQLite in memory, and always drops what a checkpoint has learned from."""

    def __init__(self, rules: Rules) -> None:
        super().__init__("sqlite://", "queue", replace(rules, keeps_used=False))
