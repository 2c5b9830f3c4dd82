"""ALFWorld: household tasks, in its text engine."""

import os
from functools import partial
from pathlib import Path
from typing import Any

from burnish.data.formats import Row
from burnish.data.rows import DataError
from burnish.extras import require
from burnish.workflows.game_process import GameProcess
from burnish.workflows.inputs import first_of
from burnish.workflows.text_environment import TextEnvironment

_INSTRUCTIONS = (
    "You do a household task. Name things with their numbers, as in `go to shelf 1`. `help` lists the kinds of action."
)

_require = partial(require, extra="alfworld", feature="The `alfworld` workflow")


class AlfWorld(TextEnvironment):
    """The reward is 1 if the task is done, else 0."""

    columns = ("game",)

    def __init__(self, show_actions: bool = True, max_turns: int = 50, **options: Any) -> None:
        _require("alfworld")
        _require("fast_downward", package="fast-downward-textworld")

        def choose(row: Row) -> dict[str, Any]:
            return {"game": _game(row), "show_actions": show_actions}

        game = partial(GameProcess, "text_games:HouseholdGame", choose, _INSTRUCTIONS)
        super().__init__(game, max_turns=max_turns, **options)

    @staticmethod
    def check_row(row: Row) -> None:
        _game(row)


def _game(row: Row) -> str:
    """A relative path starts in the working directory, or else in ALFWorld's data."""
    given = Path(os.path.expandvars(str(first_of(row, "game")))).expanduser()
    path = given.absolute() if given.exists() else Path(_require("alfworld").ALFWORLD_DATA) / given
    if not (path.suffix == ".tw-pddl" and path.is_file()):
        raise DataError(f"its `game` is {path}, but must be a .tw-pddl file. `alfworld-download` fetches the games")
    return str(path)
