"""TextWorld: text adventures, from files or generated from a seed."""

import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from burnish.data.formats import Row
from burnish.data.rows import DataError
from burnish.extras import require
from burnish.workflows.game_process import GameProcess
from burnish.workflows.inputs import first_of, index_in, is_given
from burnish.workflows.text_environment import TextEnvironment

_INSTRUCTIONS = "You play a text adventure. Reach its goal with short commands, such as `go north` or `take key`."
_SEEDS = 2**32

_require = partial(require, extra="textworld", feature="The `textworld` workflow")


class TextWorld(TextEnvironment):
    """The reward is the share of the game's points that was earned. Generated games are kept in `cache_dir`."""

    def __init__(self, show_actions: bool = True, cache_dir: str | None = None, **options: Any) -> None:
        _require("textworld")
        usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "burnish" / "textworld"
        folder = str(Path(cache_dir or usual).expanduser())

        def choose(row: Row) -> dict[str, Any]:
            return {"game": _game(row), "show_actions": show_actions, "cache_dir": folder}

        super().__init__(partial(GameProcess, "text_games:StoryGame", choose, _INSTRUCTIONS), **options)

    @staticmethod
    def check_row(row: Row) -> None:
        _game(row)


def _game(row: Row) -> str | dict[str, Any]:
    """A file, or what to generate one from."""
    first_of(row, "game", "seed")
    if is_given(row.get("game")):
        path = Path(str(row["game"])).expanduser().absolute()
        if not (path.suffix == ".z8" and path.is_file() and path.with_suffix(".json").is_file()):
            raise DataError(f"its `game` is {path}, but must be a .z8 file with TextWorld's .json file beside it")
        return str(path)
    seed, challenge, settings = index_in(row, "seed"), row.get("challenge") or None, row.get("settings") or {}
    if seed >= _SEEDS:
        raise DataError(f"its `seed` is {seed}, but must be below {_SEEDS}")
    if challenge and challenge not in (known := _require("textworld.challenges").CHALLENGES):
        raise DataError(f"its `challenge` is {challenge!r}, but must be one of: {', '.join(known)}")
    if not isinstance(settings, Mapping):
        raise DataError(f"its `settings` is {settings!r}, but must map names to values")
    given = {name: value for name, value in settings.items() if is_given(value)}
    return {"seed": seed, "challenge": challenge, "settings": given}
