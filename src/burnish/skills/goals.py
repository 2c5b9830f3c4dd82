"""Goals, which stand in for a reward function. Each scores a step from 0 to 1."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, asdict, dataclass
from typing import Any, TypeAlias

import numpy as np

from burnish.declare import check
from burnish.skills.sensors import Readings

Target: TypeAlias = float | str | Sequence[float]  # a value, or the name of the sensor that has it


class Goal:
    """Combine goals with `&`, `|` and `then`. A goal is plain data. `start` gives a copy that follows an episode."""

    reached = False  # for good, so that there is nothing left to do
    failure: str | None = None  # also for good

    @property
    def can_be_reached(self) -> bool:
        return False

    @property
    def met(self) -> bool:
        """Whether the episode would be a success if it ended now."""
        return self.reached

    def start(self) -> "Goal":
        started = object.__new__(type(self))
        vars(started).update(vars(self))
        return started

    def update(self, s: Readings) -> float:
        """The score of the step that led to these readings."""
        score = 0.0 if self.reached or self.failure else self._score(s)
        return 1.0 if self.reached else 0.0 if self.failure else score

    def _score(self, s: Readings) -> float:
        raise NotImplementedError

    def progress(self) -> list[bool]:
        """Which steps on the way are done. A policy is shown them, since no sensor tells."""
        return []

    def sensors(self) -> Iterator[str]:
        yield from (value for value in self.to_json()["fields"].values() if isinstance(value, str))

    def to_json(self) -> dict[str, Any]:
        own: Any = self
        fields = {name: np.asarray(value).tolist() for name, value in asdict(own).items()}
        return {"kind": type(self).__name__, "fields": fields}

    @staticmethod
    def from_json(record: Mapping[str, Any]) -> "Goal":
        kind: Any = _KINDS[record["kind"]]
        return kind(*map(Goal.from_json, record["goals"])) if "goals" in record else kind(**record["fields"])

    def __and__(self, other: "Goal") -> "Goal":
        return All(self, other)

    def __or__(self, other: "Goal") -> "Goal":
        return Either(self, other)

    def then(self, other: "Goal") -> "Goal":
        return Then(self, other)

    def __bool__(self) -> bool:
        raise TypeError("Combine goals with `&` and `|`. Python's `and` and `or` would drop one of them.")


def _gap(s: Readings, upper: Any, lower: Any) -> float:
    """By how much one exceeds the other, where that is least."""
    gap = (getattr(s, upper) if type(upper) is str else upper) - (getattr(s, lower) if type(lower) is str else lower)
    return gap if isinstance(gap, float) else float(np.min(gap))


def _distance(s: Readings, sensor: str, target: Target) -> float:
    value, wanted = getattr(s, sensor), getattr(s, target) if isinstance(target, str) else target
    if isinstance(value, float) and isinstance(wanted, (float, int)):
        return abs(value - wanted)
    return float(np.linalg.norm(np.subtract(value, wanted, dtype=float)))


@dataclass
class _Near(Goal):
    sensor: str
    target: Target
    tolerance: float

    def __post_init__(self) -> None:
        check(0 < self.tolerance < math.inf, f"The `tolerance` for `{self.sensor}` must be above 0.")

    def _score(self, s: Readings) -> float:
        distance = _distance(s, self.sensor, self.target)
        self._note(distance <= self.tolerance)
        return self.tolerance / (self.tolerance + distance)

    def _note(self, within: bool) -> None:
        raise NotImplementedError


class approach(_Near):
    """Bring a sensor within `tolerance` of `target`, as soon as possible."""

    @property
    def can_be_reached(self) -> bool:
        return True

    def _note(self, within: bool) -> None:
        self.reached = within


@dataclass
class maintain(_Near):
    """Keep a sensor within `tolerance` of `target`: for `share` of the steps, or else for `steps` in a row."""

    _: KW_ONLY
    share: float = 0.8
    steps: int | None = None

    _seen = _within = _in_a_row = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        check(0 < self.share <= 1, f"The `share` for `{self.sensor}` must be above 0, and at most 1.")
        check(self.steps is None or self.steps >= 1, f"The `steps` for `{self.sensor}` must be 1 or more.")

    @property
    def can_be_reached(self) -> bool:
        return self.steps is not None

    @property
    def met(self) -> bool:
        return self.reached if self.steps else self._within / max(self._seen, 1) >= self.share

    def _note(self, within: bool) -> None:
        self._seen, self._within = self._seen + 1, self._within + within
        self._in_a_row = self._in_a_row + 1 if within else 0
        self.reached = self.steps is not None and self._in_a_row >= self.steps


@dataclass
class avoid(Goal):
    """Fail when a sensor is at or `below` a value, at or `above` one, or within `tolerance` of the point `near`.

    The score falls from 1 to 0 over the last `margin` before that.
    """

    sensor: str
    _: KW_ONLY
    below: Target | None = None
    above: Target | None = None
    near: Target | None = None
    tolerance: float = 0.0
    margin: float = 0.0

    def __post_init__(self) -> None:
        limits = (self.below, self.above, self.near)
        check(any(each is not None for each in limits), f"Say what `{self.sensor}` avoids: `below`, `above` or `near`.")
        check(self.tolerance >= 0 and self.margin >= 0, "`tolerance` and `margin` cannot be negative.")

    @property
    def met(self) -> bool:
        return not self.failure

    def _score(self, s: Readings) -> float:
        clearance = math.inf if self.near is None else _distance(s, self.sensor, self.near) - self.tolerance
        if self.below is not None:
            clearance = min(_gap(s, self.sensor, self.below), clearance)
        if self.above is not None:
            clearance = min(_gap(s, self.above, self.sensor), clearance)
        if not clearance > 0:  # NaN is not safe either
            self.failure = f"failed to avoid {self.sensor}"
        return min(clearance / self.margin, 1.0) if self.margin else 1.0


@dataclass
class maximise(Goal):
    """The score rises from 0 at `low` to 1 at `high`. With `enough`, success needs a mean of at least that."""

    sensor: str
    low: float
    high: float
    _: KW_ONLY
    enough: float | None = None

    _sign, _seen, _sum = 1, 0, 0.0

    def __post_init__(self) -> None:
        check(-math.inf < self.low < self.high < math.inf, f"For `{self.sensor}`, `low` must be less than `high`.")

    @property
    def met(self) -> bool:
        return self.enough is None or self._sign * (self._sum / max(self._seen, 1) - self.enough) >= 0

    def _score(self, s: Readings) -> float:
        value = float(s[self.sensor])
        self._seen, self._sum = self._seen + 1, self._sum + value
        height = min(max((value - self.low) / (self.high - self.low), 0.0), 1.0)
        return height if self._sign > 0 else 1 - height


class minimise(maximise):
    """The score falls from 1 at `low` to 0 at `high`. With `enough`, success needs a mean of at most that."""

    _sign = -1


class _Combined(Goal):
    def __init__(self, *goals: Goal) -> None:
        check(all(isinstance(goal, Goal) for goal in goals), "A goal can be combined only with another goal.")
        self.goals: list[Goal] = []
        for goal in goals:
            self.goals += goal.goals if isinstance(goal, type(self)) else [goal]

    @property
    def can_be_reached(self) -> bool:
        return any(goal.can_be_reached for goal in self.goals)

    def start(self) -> Goal:
        return type(self)(*(goal.start() for goal in self.goals))

    def progress(self) -> list[bool]:
        return [done for goal in self.goals for done in goal.progress()]

    def sensors(self) -> Iterator[str]:
        return (name for goal in self.goals for name in goal.sensors())

    def to_json(self) -> dict[str, Any]:
        return {"kind": type(self).__name__, "goals": [goal.to_json() for goal in self.goals]}


class All(_Combined):
    """The mean score. It is reached when those that can be are, and the rest are met."""

    @property
    def met(self) -> bool:
        return all(goal.met for goal in self.goals)

    def _score(self, s: Readings) -> float:
        total, any_reached = 0.0, False
        for goal in self.goals:
            total += goal.update(s)
            any_reached, self.failure = any_reached or goal.reached, self.failure or goal.failure
        self.reached = any_reached and all(self._done()) and self.met
        return total / len(self.goals)

    def _done(self) -> list[bool]:
        return [goal.reached for goal in self.goals if goal.can_be_reached]

    def progress(self) -> list[bool]:
        done = self._done()
        return (done if len(done) > 1 else []) + super().progress()


class Either(_Combined):
    """The best score. It fails once all have."""

    @property
    def met(self) -> bool:
        return any(goal.met for goal in self.goals)

    def _score(self, s: Readings) -> float:
        score = max([goal.update(s) for goal in self.goals])
        self.reached = any(goal.reached for goal in self.goals)
        if all(goal.failure for goal in self.goals):
            self.failure = self.goals[-1].failure
        return score


class Then(_Combined):
    """Each goal has an equal part of the score, and begins in the step after the one before it is reached."""

    def __init__(self, *goals: Goal) -> None:
        super().__init__(*goals)
        check(
            all(goal.can_be_reached for goal in self.goals[:-1]),
            "A goal before `then` must come to an end: `approach`, or `maintain` with `steps`.",
        )

    @property
    def can_be_reached(self) -> bool:
        return self.goals[-1].can_be_reached

    @property
    def met(self) -> bool:
        return all(goal.reached for goal in self.goals[:-1]) and self.goals[-1].met

    def _score(self, s: Readings) -> float:
        done = sum(goal.reached for goal in self.goals)
        score = self.goals[done].update(s)
        self.reached, self.failure = self.goals[-1].reached, self.goals[done].failure
        return (done + score) / len(self.goals)

    def progress(self) -> list[bool]:
        return [goal.reached for goal in self.goals[:-1]] + super().progress()


_KINDS = {kind.__name__: kind for kind in (approach, maintain, avoid, maximise, minimise, All, Either, Then)}
