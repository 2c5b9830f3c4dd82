"""What a workflow gets and gives."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, Protocol

from burnish.data.formats import Message, Row
from burnish.data.prompts import Prompt


class Later(Enum):
    LATER = "later"


LATER = Later.LATER

# A reward; a dictionary of `reward` and other numbers to log; `LATER`, if someone will send the reward for `Task.id`;
# or None, to have the task's reward functions rate the model's last reply. A dictionary's `reward` is any of these.
Outcome = float | Mapping[str, Any] | Later | None


@dataclass(frozen=True)
class Task:
    """One episode of a dataset's row."""

    row: Row
    id: str  # of the episode
    seed: int  # the same for the episodes of a group, so that they can meet the same environment
    is_evaluation: bool = False

    @property
    def prompt(self) -> Prompt:
        return self.row["prompt"]

    @property
    def system_prompt(self) -> str | None:
        """The row's `system` column. `prompt` has it already."""
        return self.row.get("system") or None

    @property
    def messages(self) -> list[Message]:
        """The prompt as a new list of messages, which is empty if the row has none."""
        prompt = self.row.get("prompt") or []
        return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)


class Auxiliary(Protocol):
    """A model that is asked but not trained, such as a judge."""

    async def chat(self, messages: Sequence[Message], *, max_tokens: int | None = None) -> Message: ...
