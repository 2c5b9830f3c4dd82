"""An agent's parts, laid out for one simulator. What can be checked without running anything is checked here."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from gymnasium import spaces

from burnish.control.spaces import ACTION, Space, categories, split
from burnish.declare import check
from burnish.skills.blame import Blame, SkillError, not_among
from burnish.skills.parts import Controller, Group, Part, Population, Selector, Skill, Together
from burnish.skills.sensors import BUILT_IN, Perceptor, Reader, Sensor, as_sensors
from burnish.skills.simulators.plant import ALONE, Interface
from burnish.skills.teachers import OF_POLICY, check_teacher, written

_DEEPEST, _MOST_PLACES = 100, 10_000


@dataclass(eq=False)
class Place:
    """Where a part stands. One part may stand in several places."""

    part: Part
    parent: "Place | None"
    wanted: Space | None  # of its action, by the simulator. None if that goes to another part
    agents: tuple[str, ...] = ()  # for whom it acts, if it is a member of a team
    children: list["Place"] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.part.name

    @property
    def action_space(self) -> Space | None:
        """Of its policy."""
        if isinstance(self.part, Selector):
            return spaces.Discrete(len(self.part.children))
        own = self.part.teacher.action_space
        return self.wanted if own is None else own

    @property
    def lead(self) -> "Place":
        """The part whose teacher speaks for this one."""
        return self.children[0].lead if isinstance(self.part, Group) else self

    @property
    def is_watched(self) -> bool:
        """Whether a selector above needs to know when its teacher would end the episode."""
        if self.parent is None:
            return False
        if isinstance(self.parent.part, Group):
            return self.parent.children[0] is self and self.parent.is_watched
        return isinstance(self.parent.part, Selector) and self.parent.part.hold != 1

    def family(self) -> Iterator["Place"]:
        """Children come before their parents, and in a group the later ones first: the order of training."""
        for child in reversed(self.children) if isinstance(self.part, Group) else self.children:
            yield from child.family()
        yield self

    def neighbours(self) -> tuple[list["Place"], list["Place"]]:
        """Those that act before it and after it, in the groups that it is part of."""
        if self.parent is None:
            return [], []
        before, after = self.parent.neighbours()
        if isinstance(self.parent.part, Group):
            row = self.parent.children
            return before + row[: row.index(self)], row[row.index(self) + 1 :] + after
        return before, after

    def needs(self) -> list["Place"]:
        """All that stands between its choice and the simulator, and itself."""
        return [each for place in (*reversed(self.neighbours()[1]), self) for each in place.family()]


class Design:
    def __init__(
        self, root: Part, sensors: Sequence[Sensor | str], perceptors: Sequence[Perceptor], interface: Interface
    ) -> None:
        self.interface, self.perceptors = interface, list(perceptors)
        first = next(iter(interface.teams.values()))
        self.sensors = as_sensors(sensors, first.observation_space)
        self.readers = {agent: self._reader(agent) for agent in interface.teams}
        self._parts: dict[str, Part] = {}
        self._count = 0
        joint = {agent: team.action_space for agent, team in interface.teams.items()}
        self.root = self._place(root, None, spaces.Dict(list(joint.items())) if interface.agents else joint[ALONE], ())
        self.everywhere = list(self.root.family())
        self.places: dict[str, Place] = {}  # the first of each. A population's name is that of the team
        for place in self.everywhere:
            if not (place.parent and isinstance(place.parent.part, Population)):
                self.places.setdefault(place.name, place)
        self.seats = interface.agents or tuple(dict.fromkeys(name for each in self.everywhere for name in each.agents))
        for place in self.everywhere:
            with Blame(str(place.part)):
                self._check(place)

    def _reader(self, agent: str) -> Reader:
        sources: list[Sensor | Perceptor] = [*self.sensors, *self.perceptors]
        for each in sources:
            for name in set(each.agents or ()) - set(self.interface.agents):
                who = f"{type(each).__name__} `{each.name}`"
                raise SkillError(f"{who}: The simulator has no agent {not_among(name, self.interface.agents)}")
        own = [sensor for sensor in self.sensors if sensor.agents is None or agent in sensor.agents]
        reader = Reader(own, self.interface.teams[agent].observation_space)
        names = reader.names + [each.name for each in self.perceptors_of(agent)]
        for name in {name for name in names if names.count(name) > 1}:
            raise SkillError(f"Two sensors or perceptors are named `{name}`.")
        return reader

    def perceptors_of(self, agent: str) -> list[Perceptor]:
        return [each for each in self.perceptors if each.agents is None or agent in each.agents]

    def _source(self, agent: str) -> str:
        """The agent of the simulator whose observation a member reads."""
        return agent if self.interface.agents else ALONE

    def sensed(self, agent: str) -> list[str]:
        """With PettingZoo, only agents have sensors."""
        if (source := self._source(agent)) not in self.readers:
            return []
        return self.readers[source].names + [each.name for each in self.perceptors_of(source)]

    def sensor_spaces(self, place: Place) -> dict[str, Space]:
        reader = self.readers.get(self._source(place.agents[0] if place.agents else ALONE))
        return reader.spaces if reader else {}

    def visible(self, place: Place) -> list[str]:
        """The readings that its policy sees, unless the teacher has `observe`."""
        if place.part.teacher.sensors is not None:
            return list(place.part.teacher.sensors)
        return self.sensed(place.agents[0] if place.agents else ALONE) + [each.name for each in place.neighbours()[0]]

    def place(self, name: str | None) -> Place:
        if name is None:
            return self.root
        if name not in self.places:
            raise SkillError(f"The agent has no part {not_among(name, self.places)}")
        return self.places[name]

    def _place(self, part: Part, parent: Place | None, wanted: Space | None, trail: tuple[Part, ...]) -> Place:
        check(isinstance(part, Part), f"Expected a part, such as a `Skill`, and got {part!r}.")
        if part in trail:
            cycle = " > ".join(each.name for each in (*trail[trail.index(part) :], part))
            raise SkillError(f"{part} contains itself: {cycle}.")
        self._count += 1
        check(len(trail) < _DEEPEST, f"{part} is more than {_DEEPEST} levels deep.")
        check(self._count <= _MOST_PLACES, f"The agent has more than {_MOST_PLACES} parts, counting each use of one.")
        is_namesake = parent is not None and isinstance(parent.part, Population)
        if not is_namesake and self._parts.setdefault(part.name.casefold(), part) is not part:
            raise SkillError(f"Two different parts are named `{part.name}`, whatever the case of the letters.")
        place, trail = Place(part, parent, wanted), (*trail, part)
        if isinstance(part, Together):
            with Blame(str(part)):
                self._seat(place, part, trail)
        for index, child in enumerate(part.children, 1):
            feeds_next = isinstance(part, Group) and index < len(part.children)
            place.children.append(self._place(child, place, None if feeds_next else wanted, trail))
        return place

    def _seat(self, place: Place, team: Together, trail: tuple[Part, ...]) -> None:
        own = dict(place.wanted.spaces) if isinstance(place.wanted, spaces.Dict) else {}
        seats, edits = team.seats(self.interface.agents or tuple(own)), team.teacher.transform is not None
        check(bool(seats), "The simulator names no members, so list them in `agents`.")
        if self.interface.agents or (place.wanted is not None and not edits):
            needed = self.interface.agents or tuple(own)
            check(
                bool(needed), f"The simulator takes {place.wanted}, so the coach's `transform` must join the actions."
            )
            check(set(seats) == set(needed), f"It has the members {list(seats)}, but the simulator has {list(needed)}.")
        for member in dict.fromkeys(seats.values()):
            agents = tuple(agent for agent, part in seats.items() if part is member)
            alike = all(own.get(agent) == own.get(agents[0]) for agent in agents)
            check(alike, f"The agents {list(agents)} share a policy, but their actions differ. Use a `CoordinatedSet`.")
            is_free = edits and (member.teacher.action_space is not None or isinstance(member, Controller))
            place.children.append(self._place(member, place, None if is_free else own.get(agents[0]), trail))
            place.children[-1].agents = agents

    def _check(self, place: Place) -> None:
        part, teacher = place.part, place.part.teacher
        check_teacher(teacher)
        used: Sequence[str] = ("transform",) if isinstance(part, Together) else ()
        if part.has_policy:
            used = OF_POLICY if isinstance(part, Skill) else ("sensors", "observe", "mask")
        for name in set(written(teacher, OF_POLICY)) - set(used):
            raise ValueError(f"Its teacher has `{name}`, for which this {part.kind} has no use.")
        leaders = [each.name for each in place.neighbours()[0]]
        for agent in place.agents or (ALONE,):
            sensed = self.sensed(agent)
            for name in set(leaders) & set(sensed):
                raise ValueError(f"`{name}` names both a sensor and a part before it in a group.")
            known = [*sensed, *leaders, "step"]
            for name in set(self.visible(place) if part.has_policy else ()) - set(known):
                raise ValueError(f"There is no sensor {not_among(name, known)}")
            for name in set(() if teacher.goal is None else teacher.goal.sensors()) - {*known, *BUILT_IN, *self.places}:
                raise ValueError(f"Its goal reads no known sensor: {not_among(name, known)}")
        if isinstance(part, Selector):
            check(len(set(part.children)) == len(part.children), "A child is listed twice.")
            for child in place.children if part.hold is None else ():
                own = child.lead.part.teacher
                ends = written(own, ("terminate", "max_steps")) or (own.goal is not None and own.goal.can_be_reached)
                check(bool(ends), f"`{child.name}` would never give way. It needs an end, or the selector a `hold`.")
        if isinstance(part, Skill | Controller) and self.interface.agents and not place.agents:
            check(place.wanted is None, "The simulator has several agents. Use a `CoordinatedSet` or a `Population`.")
        if part.has_policy:
            check(bool(teacher.observe or self.visible(place)), "It sees no sensor. Give its teacher `observe`.")
        if isinstance(part, Skill):
            check(isinstance(place.action_space, spaces.Space), "Its teacher needs an `action_space`, from Gymnasium.")
            if teacher.transform is None and place.wanted is not None:
                fits = _is_within(place.action_space, place.wanted)
                check(
                    fits, f"It acts in {place.action_space}, but the simulator takes {place.wanted}. Add a `transform`."
                )


def _is_within(own: Any, wanted: Any) -> bool:
    leaves, others = split(own, own, ACTION), split(wanted, wanted, ACTION)
    return leaves.keys() == others.keys() and all(_leaf_is_within(leaves[name], others[name]) for name in leaves)


def _leaf_is_within(own: Space, wanted: Space) -> bool:
    if type(own) is not type(wanted) or own.shape != wanted.shape:
        return False
    if isinstance(own, spaces.Box):
        low, high = own.low.astype(wanted.dtype), own.high.astype(wanted.dtype)
        return bool((low >= wanted.low).all() and (high <= wanted.high).all())
    (sizes, starts), (wanted_sizes, wanted_starts) = categories(own), categories(wanted)
    return bool((starts >= wanted_starts).all() and (starts + sizes <= wanted_starts + wanted_sizes).all())
