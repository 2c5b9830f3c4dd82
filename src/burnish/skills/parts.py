"""The parts that an agent is put together from. They only describe it, and hold no weights or state."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

from burnish.declare import check
from burnish.skills.blame import Blame
from burnish.skills.scenarios import as_curriculum
from burnish.skills.sensors import check_sensor_name
from burnish.skills.teachers import Coach, Teacher, as_teacher

_NAME = re.compile(r"\w[\w-]{0,63}")  # it names files too


class Part:
    """`teacher` is a `Teacher` or a goal. `scenarios` is a scenario, a list or a `Curriculum`; by default, the agent's.

    `options` are `steps`, `algorithm`, `num_envs`, and those of the algorithm in `burnish.control`.
    """

    kind: ClassVar[str]
    teacher_type: ClassVar[type[Teacher]] = Teacher

    function: Any = None  # if it is programmed
    hold: int | None = 1

    def __init__(self, name: str, teacher: Any = None, scenarios: Any = None, **options: Any) -> None:
        fits = isinstance(name, str) and _NAME.fullmatch(name)
        check(bool(fits), f"A {self.kind}'s name must be up to 64 letters, digits, `_` or `-`, and is {name!r}.")
        self.name, self.options = name, options
        self.children: list[Part] = []
        with Blame(str(self)):
            check_sensor_name(name)
            self.teacher = as_teacher(teacher, self.teacher_type)
            self.curriculum = None if scenarios is None else as_curriculum(scenarios)

    @property
    def has_policy(self) -> bool:
        return False

    def __str__(self) -> str:
        return f"{self.kind.capitalize()} `{self.name}`"

    def _adopt(self, children: Any, least: int) -> None:
        self.children = list(children) if isinstance(children, Sequence) else []
        fits = len(self.children) >= least and all(isinstance(each, Part) for each in self.children)
        check(fits, f"{self} needs a list of {least} or more parts, such as skills and controllers.")

    def _hold_for(self, steps: int | None) -> None:
        fits = self.kind == "selector" if steps is None else isinstance(steps, int) and steps >= 1
        check(fits, f"{self}: `hold` is {steps!r}, but must be 1 or more steps.")
        self.hold = steps


class Skill(Part):
    """A policy, learned under a teacher. Each of its actions stands for `hold` steps."""

    kind = "skill"

    def __init__(self, name: str, teacher: Any = None, *, scenarios: Any = None, hold: int = 1, **options: Any) -> None:
        super().__init__(name, teacher, scenarios, **options)
        self._hold_for(hold)

    @property
    def has_policy(self) -> bool:
        return True


class Controller(Part):
    """A programmed skill: `function(readings)` gives the action. A teacher only judges it.

    To keep state, pass an object that can be called, or its class. A new copy is made whenever it takes over.
    """

    kind = "controller"

    def __init__(
        self, name: str, function: Callable[..., Any], teacher: Any = None, *, scenarios: Any = None, hold: int = 1
    ) -> None:
        super().__init__(name, teacher, scenarios)
        check(callable(function), f"{self} needs a function of the readings.")
        self.function = function
        self._hold_for(hold)


class Selector(Part):
    """Chooses the child that acts. It is learned, unless `choose(readings)` gives the child's name.

    A choice stands for `hold` steps, or until the child's teacher would end its episode. With None, only that ends it.
    """

    kind = "selector"

    def __init__(
        self,
        name: str,
        children: Sequence[Part],
        teacher: Any = None,
        *,
        choose: Callable[..., Any] | None = None,
        scenarios: Any = None,
        hold: int | None = 1,
        **options: Any,
    ) -> None:
        super().__init__(name, teacher, scenarios, **options)
        check(choose is None or callable(choose), f"{self}: `choose` must be a function of the readings.")
        check(choose is None or not options, f"{self} is programmed, so it has no use for: {', '.join(options)}.")
        self.function = choose
        self._adopt(children, least=1)
        self._hold_for(hold)

    @property
    def has_policy(self) -> bool:
        return self.function is None


class Group(Part):
    """Parts in a row. Each one's action is a sensor, under its name, for those after it. The last acts for all."""

    kind = "group"

    def __init__(self, name: str, parts: Sequence[Part]) -> None:
        super().__init__(name)
        self._adopt(parts, least=2)


class Together(Part):
    """Members that act at once: PettingZoo's agents, or the keys of a Dict of actions."""

    teacher_type = Coach

    def seats(self, agents: Sequence[str]) -> dict[str, Part]:
        """The part that acts for each member, where the simulator has these."""
        raise NotImplementedError


class CoordinatedSet(Together):
    """A skill or a controller for each member, by the member's name. The skills train side by side."""

    kind = "set"

    def __init__(
        self, name: str, members: Mapping[str, Part], coach: Any = None, *, scenarios: Any = None, **options: Any
    ) -> None:
        super().__init__(name, coach, scenarios, **options)
        fits = isinstance(members, Mapping) and all(isinstance(each, Skill | Controller) for each in members.values())
        check(fits and bool(members), f"{self} needs a dictionary from each member's name to a skill or a controller.")
        self.members = dict(members)
        for each in members.values():
            alone = each.options or each.curriculum or each.hold != 1
            check(not alone, f"{each} acts with its set, so it has no options, `scenarios` or `hold` of its own.")

    def seats(self, agents: Sequence[str]) -> dict[str, Part]:
        return self.members


class Population(Together):
    """One policy for all members, each under its own copy of `teacher`. By default, `agents` are the simulator's."""

    kind = "population"

    def __init__(
        self,
        name: str,
        teacher: Any = None,
        coach: Any = None,
        *,
        agents: Sequence[str] | None = None,
        scenarios: Any = None,
        **options: Any,
    ) -> None:
        super().__init__(name, coach, scenarios, **options)
        self.member, self.agents = Skill(name, teacher), agents

    def seats(self, agents: Sequence[str]) -> dict[str, Part]:
        return dict.fromkeys(self.agents or agents, self.member)
