"""ScienceWorld: experiments of school science, in a simulated house."""

import shutil
from collections.abc import Sequence
from functools import partial
from typing import Any

from burnish.data.formats import Row
from burnish.data.rows import DataError
from burnish.declare import check, check_choice
from burnish.extras import require
from burnish.workflows.game_process import GameProcess
from burnish.workflows.inputs import first_of, index_in
from burnish.workflows.text_environment import TextEnvironment

_INSTRUCTIONS = (
    "You carry out a science task in a simulated house. In an action, put an object's name in place of OBJ. "
    "Focus only on what the task tells you to: focusing on anything else fails it."
)
_SIMPLIFICATIONS = (
    "easy",
    "noElectricalAction",
    "openContainers",
    "openDoors",
    "selfWateringFlowerPots",
    "teleportAction",
)

_require = partial(require, extra="scienceworld", feature="The `scienceworld` workflow")


class ScienceWorld(TextEnvironment):
    """The reward is the final score, from 0 to 1. A failed task earns 0."""

    columns = ("task", "variation")

    def __init__(self, simplifications: str | Sequence[str] = (), max_turns: int = 50, **options: Any) -> None:
        _require("scienceworld")
        check(shutil.which("java") is not None, "The `scienceworld` workflow needs `java` on the PATH.")
        names = [simplifications] if isinstance(simplifications, str) else simplifications
        for name in names:
            check_choice("simplifications", name, _SIMPLIFICATIONS)

        def choose(row: Row) -> dict[str, Any]:
            return _chosen(row) | {"simplifications": ",".join(names)}

        game = partial(GameProcess, "science_game:ScienceGame", choose, _INSTRUCTIONS)
        super().__init__(game, max_turns=max_turns, **options)

    @staticmethod
    def check_row(row: Row) -> None:
        _chosen(row)


def _chosen(row: Row) -> dict[str, Any]:
    task = _require("scienceworld.utils").infer_task(str(first_of(row, "task")))
    if task not in (known := _require("scienceworld.constants").ID2TASK.values()):
        raise DataError(f"its `task` is {row['task']!r}, but must be one of: {', '.join(known)}")
    return {"task": task, "variation": index_in(row, "variation")}
