"""Workflows of one turn."""

from collections.abc import Mapping

from burnish.rollout.model import Model
from burnish.workflows.task import LATER, Auxiliary, Outcome, Task


async def single_turn(model: Model, task: Task, auxiliary: Mapping[str, Auxiliary], later: bool = False) -> Outcome:
    """Answer the prompt. The task's reward functions rate the answer, unless its reward comes `later`."""
    await model.answer(task.prompt)
    return LATER if later else None


single_turn.columns = ("prompt",)  # type: ignore[attr-defined]
