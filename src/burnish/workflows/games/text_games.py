"""TextWorld's games, and ALFWorld's, which run on its planning engine."""

import fcntl
import hashlib
import json
import re
from argparse import ArgumentParser
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NoReturn

import textworld

_INFOS = {"admissible_commands": True, "won": True}
_PLAIN_WORDS = re.compile(r"[a-z0-9' -]{1,150}")  # the interpreter reads 198 bytes, and a backslash is its escape
_STATUS_LINE = re.compile(r"\n>[^\n]*\s*\Z")
_CUSTOM = {"world_size": 5, "nb_objects": 10, "quest_length": 3, "theme": "house", "only_last_action": False}


class _Game:
    _game: Any = None

    def _start(self, path: str, show_actions: bool, infos: Any, wrappers: list[Any]) -> None:
        if self._game is not None:
            self._game.close()
        self._game, self._show_actions, self._score = textworld.start(path, infos, wrappers), show_actions, 0.0
        self._game.seed(1)
        self._state = self._game.reset()

    def _seen(self, text: str) -> str:
        text = re.sub(r"\n{3,}", "\n\n", _STATUS_LINE.sub("", text)).strip()
        return f"{text}\n\nActions: {', '.join(self._state.admissible_commands)}" if self._show_actions else text

    def step(self, action: str) -> tuple[str, float, bool]:
        self._state, points, done = self._game.step(action.lower().removesuffix("."))
        score = 1.0 if self._state.won else points / (self._state.max_score or 1)
        earlier, self._score = self._score, score
        return self._seen(self._state.feedback), score - earlier, done


class HouseholdGame(_Game):
    """Its engine only compares an action with the admissible ones."""

    def reset(self, game: str, show_actions: bool) -> str:
        from alfworld.agents.environment.alfred_tw_env import AlfredDemangler

        self._start(game, show_actions, textworld.EnvInfos(**_INFOS), [AlfredDemangler(shuffle=False)])
        return self._seen(self._state.feedback)


class StoryGame(_Game):
    def reset(self, game: str | dict[str, Any], show_actions: bool, cache_dir: str) -> str:
        path = game if isinstance(game, str) else str(_generated(game, Path(cache_dir)))
        self._start(path, show_actions, textworld.EnvInfos(**_INFOS), [])
        # The opening begins with a banner of ASCII art.
        return self._seen(self._state.feedback.rpartition("$$")[2])

    def step(self, action: str) -> tuple[str, float, bool]:
        if not self._is_one_move(action.lower().removesuffix(".")):
            return self._seen(f"Give one action that begins with: {', '.join(self._state.verbs)}."), 0.0, False
        return super().step(action)

    def _is_one_move(self, action: str) -> bool:
        """The parser also takes `save`, `script`, `undo` and the like, and chains commands by punctuation or `then`."""
        if action in map(str.lower, self._state.admissible_commands):
            return True
        words = action.split()
        return bool(_PLAIN_WORDS.fullmatch(action) and words and words[0] in self._state.verbs) and "then" not in words


def _generated(recipe: dict[str, Any], folder: Path) -> Path:
    """A group's episodes ask at once. One compiles the game, and the others wait for it."""
    name = hashlib.sha256(json.dumps([textworld.__version__, recipe], sort_keys=True).encode()).hexdigest()[:32]
    path = folder / f"{name}.z8"
    folder.mkdir(parents=True, exist_ok=True)
    with path.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            with TemporaryDirectory() as scratch:
                compiled = _compile(Path(scratch) / "game.z8", **recipe)
                path.with_suffix(".json").write_bytes(compiled.with_suffix(".json").read_bytes())
                path.with_suffix(".part").write_bytes(compiled.read_bytes())
            path.with_suffix(".part").replace(path)
    return path


class _SettingsParser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(f"`settings` does not suit the challenge: {message}.")


def _compile(path: Path, seed: int, challenge: str | None, settings: dict[str, Any]) -> Path:
    from textworld.challenges import CHALLENGES

    options = textworld.GameOptions()
    options.seeds, options.path = seed, str(path)
    textworld.g_rng.set_seed(seed)
    if challenge:
        _, make, add_arguments = CHALLENGES[challenge]
        flags = [
            f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}")
            for name, value in settings.items()
            if value is not False
        ]
        game = make(vars(add_arguments(_SettingsParser()).parse_args(flags)), options)
    else:
        if unknown := settings.keys() - _CUSTOM.keys():
            raise ValueError(f"`settings` has {', '.join(sorted(unknown))}, but takes only: {', '.join(_CUSTOM)}.")
        chosen: dict[str, Any] = _CUSTOM | settings
        options.nb_rooms, options.nb_objects = chosen["world_size"], chosen["nb_objects"]
        options.quest_length = chosen["quest_length"]
        options.grammar.theme, options.grammar.only_last_action = chosen["theme"], chosen["only_last_action"]
        game = textworld.generator.make_game(options)
    return Path(textworld.generator.compile_game(game, options))
