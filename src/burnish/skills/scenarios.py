"""The conditions under which episodes start."""

import math
from collections import deque
from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np

from burnish.declare import check


class Scenario:
    """Values for the simulator, which gets them in `reset(options=...)`.

    A tuple `(low, high)` is a range to draw from evenly. A `set` or a `range` is a choice. All else is constant.
    """

    def __init__(self, name: str, /, **values: Any) -> None:
        check(isinstance(name, str) and bool(name), f"A scenario's name must be text, and is {name!r}.")
        self.name, self.values = name, values
        for key, value in values.items():
            where = f"Scenario `{name}`: `{key}`"
            if isinstance(value, tuple):
                numbers = len(value) == 2 and all(isinstance(each, Real) and math.isfinite(each) for each in value)
                check(numbers and value[0] <= value[1], f"{where} must be `(low, high)`. A constant vector is a list.")
            elif isinstance(value, set | frozenset | range):
                check(len(value) > 0, f"{where} has nothing to choose from.")
            elif isinstance(value, float):
                check(not math.isnan(value), f"{where} is not a number.")

    def draw(self, random: np.random.Generator) -> dict[str, Any]:
        return {key: _drawn(value, random) for key, value in self.values.items()}


def _drawn(value: Any, random: np.random.Generator) -> Any:
    if isinstance(value, tuple):
        return random.uniform(*value)
    if isinstance(value, set | frozenset):
        value = tuple(sorted(value, key=repr))  # a set's own order changes from process to process
    elif not isinstance(value, range):
        return value.copy() if isinstance(value, list | dict | np.ndarray) else value
    return value[random.integers(len(value))]


class Curriculum:
    """Stages of training, each a scenario or a list to draw from.

    The next begins once `success_rate` of the last `episodes` in this one have succeeded.
    """

    def __init__(self, stages: Sequence[Any], success_rate: float = 0.8, episodes: int = 50) -> None:
        self.stages = [[stage] if isinstance(stage, Scenario) else list(stage) for stage in stages]
        self.success_rate, self.episodes = success_rate, episodes
        filled = all(stage and all(isinstance(each, Scenario) for each in stage) for stage in self.stages)
        check(bool(self.stages) and filled, "Expected a `Scenario`, a list of them, or a `Curriculum` of such stages.")
        check(0 <= success_rate <= 1, f"`success_rate` is {success_rate}, but must be from 0 to 1.")
        check(isinstance(episodes, int) and episodes >= 1, f"`episodes` is {episodes}, but must be 1 or more.")
        self.scenarios = list(dict.fromkeys(each for stage in self.stages for each in stage))
        names = [each.name for each in self.scenarios]
        check(len(set(names)) == len(names), f"Two scenarios have the same name, among: {', '.join(names)}.")


def as_curriculum(given: Any) -> Curriculum:
    return given if isinstance(given, Curriculum) else Curriculum([Scenario("default") if given is None else given])


class Course:
    """How far a skill has come through a curriculum."""

    def __init__(self, curriculum: Curriculum, stage: int = 0, results: Sequence[bool] = ()) -> None:
        self._curriculum, self.stage = curriculum, min(stage, len(curriculum.stages) - 1)
        self.results = deque(results, curriculum.episodes)

    @property
    def is_at_last_stage(self) -> bool:
        return self.stage == len(self._curriculum.stages) - 1

    def note(self, stage: int, success: bool | None) -> None:
        """An episode that began in an earlier stage says nothing about this one."""
        if stage == self.stage and not self.is_at_last_stage:
            self.results.append(bool(success))
            count = self._curriculum.episodes
            if len(self.results) == count and sum(self.results) / count >= self._curriculum.success_rate:
                self.stage += 1
                self.results.clear()
