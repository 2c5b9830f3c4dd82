"""Rows for distillation, where a conversation's last turn is the answer and the rest is the prompt."""

from collections.abc import Sequence
from dataclasses import dataclass

from burnish.data.formats import Row
from burnish.data.prepare import Encoder
from burnish.data.prompts import PromptEncoder
from burnish.data.rows import DataError, split_last_turn
from burnish.data.supervised import SupervisedEncoder

TEACHER_COLUMN = "teacher_id"
_CONVERSATIONS = ("messages", "conversations")


class _LastTurn(Encoder):
    def standardise(self, row: Row) -> Row:
        return split_last_turn(super().standardise(row))


@dataclass(kw_only=True)
class AnsweredEncoder(_LastTurn, SupervisedEncoder):
    """Only the answer is scored."""

    def standardise(self, row: Row) -> Row:
        row = super().standardise(row)
        if "completion" not in row:
            raise DataError("it needs an answer: `completion`, or a last message from the assistant")
        return row


@dataclass(kw_only=True)
class UnansweredEncoder(_LastTurn, PromptEncoder):
    def reads(self, columns: Sequence[str]) -> list[str]:
        own = (*_CONVERSATIONS, "completion", "output", TEACHER_COLUMN)
        return super().reads(columns) + [name for name in columns if name in own]

    def check_columns(self, columns: Sequence[str]) -> None:
        if not set(_CONVERSATIONS) & set(columns):
            super().check_columns(columns)
