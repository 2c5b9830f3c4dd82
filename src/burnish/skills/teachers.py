"""What a skill is taught by, and how an episode is judged."""

import copy
import difflib
import math
from collections.abc import Sequence
from types import FunctionType, NoneType
from typing import Any

from burnish.control.spaces import Space
from burnish.declare import check
from burnish.skills.blame import not_among
from burnish.skills.goals import Goal
from burnish.skills.sensors import Readings

JUDGING, ACTING = ("reward", "success", "terminate"), ("observe", "transform", "mask")
OF_POLICY = ("sensors", "action_space", *ACTING)
FIELDS = ("goal", "max_steps", *JUDGING, *OF_POLICY)

# Why episodes end, besides what a goal or `terminate` says.
REACHED, BY_TEACHER, BY_SIMULATOR, TIME_LIMIT, LOST = (
    "goal reached",
    "ended by teacher",
    "ended by simulator",
    "time limit",
    "simulator lost",
)


class Teacher:
    """Pass what differs from the default as keywords, or subclass it and write methods. `s` is the `Readings`.

    - `reward(s, action)`: for the step that led to `s`. By default the simulator's, unless there is a goal.
    - `terminate(s)`: whether the episode ends here. Text says why.
    - `success(s)`: whether the episode went well, asked when it has ended.
    - `goal`: stands in for those three. A `reward` is added to its score.
    - `max_steps`: a time limit, besides the simulator's.
    - `sensors`: the names of those that the policy sees. By default, all.
    - `observe(s)`: the numbers that the policy sees, in place of `sensors`.
    - `action_space`: the policy's. By default, the simulator's.
    - `transform(s, action)`: from the policy's action to the simulator's.
    - `mask(s)`: a truth value for each discrete action, which says whether it is allowed.

    A subclass may keep state, since each episode gets copies: one that judges, and one for the last three functions.
    Those then act the same in use, where nothing is judged.
    """

    goal: Goal | None = None
    max_steps: int | None = None
    sensors: Sequence[str] | None = None
    action_space: Space | None = None
    reward: Any = None
    terminate: Any = None
    success: Any = None
    observe: Any = None
    transform: Any = None
    mask: Any = None

    def __init__(self, **given: Any) -> None:
        for name, value in given.items():
            check(name in FIELDS, f"A {type(self).__name__} has no {not_among(name, FIELDS)}")
            setattr(self, name, value)


class Coach(Teacher):
    """The teacher of a whole team. `s.agents` has each member's readings, and `action` has their actions by name.

    Its `reward` and `goal` are added to each member's own reward. `transform` edits the joint action, and `terminate`
    ends the episode.
    """


def as_teacher(given: Any, kind: type[Teacher] = Teacher) -> Teacher:
    if given is None or isinstance(given, Goal):
        return kind(goal=given)
    teacher = given() if isinstance(given, type) else given
    check(isinstance(teacher, kind), f"Expected a {kind.__name__} or a goal, and got {given!r}.")
    return teacher


def written(teacher: Teacher, names: Sequence[str] = FIELDS) -> list[str]:
    return [name for name in names if getattr(teacher, name) is not None]


def check_teacher(teacher: Teacher) -> None:
    for name in written(teacher, JUDGING + ACTING):
        check(callable(getattr(teacher, name)), f"`{name}` must be a function.")
    check(teacher.goal is None or isinstance(teacher.goal, Goal), "`goal` must be a goal, such as `approach(...)`.")
    check(teacher.max_steps is None or teacher.max_steps >= 1, "`max_steps` must be 1 or more.")
    check(not isinstance(teacher.sensors, str), "`sensors` must be a list of names.")
    check(teacher.sensors is None or teacher.observe is None, "`observe` takes the place of `sensors`. Give only one.")
    unwritten = [name for name in JUDGING + ACTING if getattr(teacher, name) is None]
    for name, value in vars(type(teacher)).items():
        if callable(value) and not name.startswith("_"):
            for meant in difflib.get_close_matches(name, unwritten, n=1, cutoff=0.8):
                raise ValueError(f"Nothing calls the teacher's `{name}`. Name it `{meant}`, or else `_{name}`.")


def fresh(code: Any) -> Any:
    """A user's function, class or object, with no state from an earlier use."""
    return code if type(code) is FunctionType else code() if isinstance(code, type) else copy.deepcopy(code)


def has_state(teacher: Teacher, functions: Sequence[str]) -> bool:
    """Whether those of its functions may keep any."""
    return any(type(getattr(teacher, name)) not in (NoneType, FunctionType) for name in functions)


def copied(teacher: Teacher) -> Teacher:
    return copy.deepcopy(teacher, {id(each): each for each in (teacher.goal, teacher.action_space)})


class Judge:
    """Follows one episode, or one turn under a selector. Without `rewards`, it only tells when that is over."""

    def __init__(self, teacher: Teacher, rewards: bool = True) -> None:
        self._teacher = teacher = copied(teacher) if has_state(teacher, JUDGING) else teacher
        self.goal = None if teacher.goal is None else teacher.goal.start()
        self._takes_simulators = self.goal is None and not isinstance(teacher, Coach)
        # A method may keep the state that `terminate` reads.
        shares_state = teacher.terminate is not None and getattr(teacher.reward, "__self__", None) is teacher
        self._reward = teacher.reward if rewards or shares_state else None
        self._steps_left = teacher.max_steps or math.inf
        self.ended: str | None = None

    def step(self, s: Readings, action: Any) -> float:
        if self._reward is not None:
            earned = float(self._reward(s, action))
        else:
            earned = s.reward if self._takes_simulators else 0.0
        self._steps_left -= 1
        if self._steps_left <= 0:
            self.ended = TIME_LIMIT
        if self._teacher.terminate is not None and (why := self._teacher.terminate(s)):
            self.ended = why if isinstance(why, str) else BY_TEACHER
        if self.goal is not None:
            earned += self.goal.update(s)
            self.ended = REACHED if self.goal.reached else self.goal.failure or self.ended
        if not math.isfinite(earned):
            raise ValueError(f"The reward is {earned} at step {s.step}.")
        return earned

    def succeeded(self, s: Readings) -> bool | None:
        """None if the teacher does not say."""
        if self._teacher.success is not None:
            return bool(self._teacher.success(s))
        return None if self.goal is None else bool(self.goal.met)
