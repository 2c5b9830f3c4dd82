"""The state of a running episode, and how an observation becomes its readings."""

from collections.abc import Callable, Mapping
from typing import Any

from burnish.control.spaces import MASK
from burnish.skills.blame import Blame
from burnish.skills.design import Design
from burnish.skills.sensors import Readings
from burnish.skills.simulators.plant import ALONE
from burnish.skills.teachers import Judge, fresh


class Subject:
    """What a part acts for: a whole episode, or one member of a team in it."""

    readings: Readings
    judge: Judge

    def __init__(self, design: Design, slot: int, agent: str, random: Any) -> None:
        self.slot, self.agent, self.random = slot, agent, random
        self.step, self.live, self.terminated = -1, True, False
        self.earned = self.total = 0.0  # in the last step, and in all
        self.turns: dict[Any, Any] = {}  # the state of each part that has acted for it
        self.watchers: list[Callable[[Readings], None]] = []  # each is shown the next readings, once
        self._read = design.readers.get(agent)
        perceptors = design.perceptors_of(agent) if self._read else ()
        self._perceptors = [(each.name, fresh(each.function)) for each in perceptors]

    def perceive(self, observation: Any, info: Mapping[str, Any], reward: float, step: int) -> dict[str, Any]:
        assert self._read is not None
        values = self._read(observation)
        values["step"], values["reward"], values["info"] = step, reward, info
        if MASK in info:
            values.setdefault(MASK, info[MASK])
        if self.agent:
            values["agent"] = self.agent
        self.readings, self.step = Readings(values), step
        for name, function in self._perceptors:
            try:
                values[name] = function(self.readings)
            except Exception as error:
                raise Blame(f"Perceptor `{name}`").of(error) from error
        return values

    def tell_watchers(self) -> None:
        for watcher in self.watchers:
            watcher(self.readings)
        self.watchers.clear()


class Episode(Subject):
    def __init__(self, design: Design, slot: int, random: Any = None) -> None:
        super().__init__(design, slot, ALONE, random)
        self.seats: dict[str, Subject] = {}  # of the members who have appeared
        self.carried: dict[str, Any] = {}  # the latest action of each part that leads another
        self.acting: tuple[str, ...] = ()  # what the selectors have chosen in this step
        self.ended: str | None = None
        self._design = design

    def sense(self, observation: Any, info: Mapping[str, Any], reward: Any = 0.0) -> None:
        """With PettingZoo, each argument is a dictionary by agent, though `reward` may be 0."""
        step, self.acting = self.step + 1, ()
        if self._read is not None:
            values = self.perceive(observation, info, float(reward), step)
            if not (self._design.seats or self.carried or self.watchers):  # the usual case
                return
            for agent in self._design.seats:
                seat = self._seat(agent)
                seat.readings, seat.step = Readings(values | {"agent": agent}), step
            present = self._design.seats
        else:
            rewards, present = reward or {}, tuple(observation)
            for agent in present:
                self._seat(agent).perceive(observation[agent], info.get(agent) or {}, rewards.get(agent, 0.0), step)
            values = {"step": step, "reward": sum(rewards.values()) / max(len(rewards), 1), "info": info}
            self.readings, self.step = Readings(values), step
        if present or self.seats:
            values["agents"] = {agent: self.seats[agent].readings for agent in present}
        for name, action in self.carried.items():
            self.carry(name, action)
        for seat in self.seats.values():
            seat.tell_watchers()
        if self.watchers:
            self.tell_watchers()

    def _seat(self, agent: str) -> Subject:
        if agent not in self.seats:
            self.seats[agent] = Subject(self._design, self.slot, agent, self.random)
        return self.seats[agent]

    def carry(self, name: str, action: Any) -> None:
        """Make a leader's action a reading, until it acts again."""
        self.carried[name] = vars(self.readings)[name] = action
        for seat in self.seats.values():
            vars(seat.readings)[name] = action
