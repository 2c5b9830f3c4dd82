"""How a part comes to an action for a batch of episodes: by a function, by a policy, or at random."""

import copy
from collections.abc import Callable, Sequence
from functools import cached_property
from operator import attrgetter
from typing import Any, Protocol

import numpy as np

from burnish.control.spaces import ACTION, MASK, Array, Arrays, Team, categories, join, split
from burnish.declare import check
from burnish.skills.arrays import Layout, as_actions
from burnish.skills.design import Design, Place
from burnish.skills.episode import Subject
from burnish.skills.parts import Skill
from burnish.skills.sensors import Readings
from burnish.skills.teachers import Judge

_REDRAWS = 0.05  # the chance, at each decision, that a stand-in changes its action
_READINGS = attrgetter("readings")


class Brain(Protocol):
    """A trained policy. Arrays are `[slots, members, ...]`."""

    team: Team
    memory_size: int

    def __call__(self, observations: Arrays, live: Array, memory: Array) -> tuple[Arrays, Array]:
        """The best legal actions, and the next memory."""


class Turn:
    """A part's state, from when it takes over until it gives way."""

    seen = until = -1  # the last step that it had, and the first in which it decides again
    # Its own copies of these, where they keep state.
    function: Any
    teacher: Any
    goal: Any = None
    action: Any = None  # its own
    output: Any = None  # what that has been turned into
    memory: Any = 0
    judge: Judge | None = None  # of a selector's child

    def follow_goal(self, s: Readings) -> None:
        self.goal.update(s)
        if self.goal.reached or self.goal.failure:  # no policy has been trained past its goal's end
            self.goal = self.teacher.goal.start()


class Sight:
    """What a learned part's policy is given. Its shapes are those of the first readings that it is shown."""

    def __init__(self, design: Design, place: Place, width: int) -> None:
        self._place, self._shape = place, (width, len(place.agents) or 1)
        self._members = {agent: index for index, agent in enumerate(place.agents)}
        self._names, self._known = design.visible(place), design.sensor_spaces(place)
        self.action_space: Any = place.action_space
        teacher, above = place.part.teacher, place.parent if place.agents else None
        is_direct = teacher.transform is None and (above is None or bool(design.interface.agents))
        # The simulator's mask is about the simulator's actions.
        self._takes_mask = isinstance(place.part, Skill) and is_direct and self.action_space == place.wanted
        self._layout: Layout | None = None
        self.team: Any = None
        self.everyone = np.ones(self._shape, bool)

    @cached_property
    def _pick(self) -> Callable[[Readings], Sequence[Any]]:
        names = self._names
        if len(names) > 1 and not any("." in name for name in names):
            return attrgetter(*names)
        return lambda s: tuple(s[name] for name in names)

    def rows(self, subjects: Sequence[Subject]) -> Array:
        """In arrays whose first two axes are made one."""
        if (members := self._shape[1]) == 1:
            return np.array([subject.slot for subject in subjects], int)
        return np.array([subject.slot * members + self._members[subject.agent] for subject in subjects], int)

    def spread(self, values: Array, rows: Array, blank: bool = False) -> Array:
        """A full batch, so that a row's arithmetic does not depend on how many others there are."""
        whole = (np.ones if blank else np.zeros)((self.everyone.size, *values.shape[1:]), values.dtype)
        whole[rows] = values
        return whole.reshape(self._shape + values.shape[1:])

    def look(self, subjects: Sequence[Subject], turns: Sequence[Turn]) -> Arrays:
        """A row for each subject."""
        if self._place.part.teacher.observe is None:
            seen = list(map(self._pick, map(_READINGS, subjects)))
        else:
            seen = [_values(turn.teacher.observe(each.readings)) for each, turn in zip(subjects, turns, strict=True)]
        if turns[0].goal is not None:
            seen = [(*values, *turn.goal.progress()) for values, turn in zip(seen, turns, strict=True)]
        arrays = (self._layout or self._lay_out(seen[0], subjects[0])).arrays(seen)
        if self.team.masked:
            arrays[MASK] = self._masks(subjects, turns)
        return arrays

    def _lay_out(self, example: Sequence[Any], subject: Subject) -> Layout:
        teacher = self._place.part.teacher
        names = [] if teacher.observe is not None else self._names
        names = names + [f"value {index}" for index in range(len(names), len(example))]
        self._layout = Layout(names, example, self._known)
        self._takes_mask &= subject.readings.action_mask is not None
        masked = self._takes_mask or teacher.mask is not None
        self.team = Team(self._layout.space, self.action_space, self._place.agents, masked)
        check(not masked or self.team.choices.size > 0, f"A mask is for discrete actions, not {self.action_space}.")
        return self._layout

    def _masks(self, subjects: Sequence[Subject], turns: Sequence[Turn]) -> Array:
        choices = self.team.choices
        masks = np.ones((len(subjects), choices.sum()), bool)
        for row, subject, turn in zip(masks, subjects, turns, strict=True):
            if subject.live:
                given = [subject.readings.action_mask] if self._takes_mask else []
                for mask in given + ([] if turn.teacher.mask is None else [turn.teacher.mask(subject.readings)]):
                    if np.shape(mask) != row.shape:
                        raise ValueError(f"Its mask must be {len(row)} truth values, but is {mask!r:.200}.")
                    row &= np.asarray(mask, bool)
        is_free = np.logical_or.reduceat(masks, choices.cumsum() - choices, axis=1).all(1)
        if not is_free.all():
            raise ValueError(f"Its mask leaves no legal action, for {subjects[int(is_free.argmin())].readings!r:.400}.")
        return masks

    def observations(self, subjects: Sequence[Subject], turns: Sequence[Turn], rows: Array) -> Arrays:
        return {name: self.spread(each, rows, name == MASK) for name, each in self.look(subjects, turns).items()}

    def actions(self, arrays: Arrays, rows: Array) -> list[Any]:
        picked = {name: each.reshape(-1, *each.shape[2:]).take(rows, 0) for name, each in arrays.items()}
        return as_actions(self.action_space, picked)


def _values(observed: Any) -> Sequence[Any]:
    if isinstance(observed, dict):
        return tuple(observed.values())
    return observed if isinstance(observed, list | tuple) else (observed,)


def by_function(subjects: Sequence[Subject], turns: Sequence[Any]) -> list[Any]:
    return [turn.function(subject.readings) for subject, turn in zip(subjects, turns, strict=True)]


class ByPolicy:
    def __init__(self, sight: Sight, brain: Brain) -> None:
        self._sight, self._brain, self._is_checked = sight, brain, False
        self._memory = np.zeros((*sight.everyone.shape, brain.memory_size), np.float32)

    def __call__(self, subjects: Sequence[Subject], turns: Sequence[Turn]) -> list[Any]:
        sight, brain = self._sight, self._brain
        rows = sight.rows(subjects)
        observations = sight.observations(subjects, turns, rows)
        if not self._is_checked:
            check_same_team(sight.team, brain.team)
            self._is_checked = True
        live = sight.everyone if sight.everyone.shape[1] == 1 else sight.spread(np.ones(len(rows), bool), rows)
        for row, turn in zip(rows, turns, strict=True) if brain.memory_size else ():
            self._memory.reshape(live.size, -1)[row] = turn.memory
        actions, memory = brain(observations, live, self._memory)
        for row, turn in zip(rows, turns, strict=True) if brain.memory_size else ():
            turn.memory = memory.reshape(live.size, -1)[row]
        return sight.actions(actions, rows)


def check_same_team(team: Team, trained: Team) -> None:
    now, before = ((each.observation_space, each.action_space, each.masked, each.members) for each in (team, trained))
    described = "sees {}, acts in {}, has a mask: {}, and members: {}"
    if now != before:
        raise ValueError(f"Here it {described.format(*now)}. Its policy {described.format(*before)}.")


class AtRandom:
    """Stands in for a policy that is not trained yet. It keeps an action for a while, as a set-point would be kept."""

    def __init__(self, sight: Sight) -> None:
        self._sight, self._space = sight, copy.deepcopy(sight.action_space)

    def __call__(self, subjects: Sequence[Subject], turns: Sequence[Turn]) -> list[Any]:
        masks = self._sight.look(subjects, turns).get(MASK)
        for index, (subject, turn) in enumerate(zip(subjects, turns, strict=True)):
            if masks is not None:
                turn.memory = (self._legal(masks[index], subject.random),)
            elif not turn.memory or subject.random.random() < _REDRAWS:
                turn.memory = (self._sample(subject.random),)
        return [turn.memory[0] for turn in turns]

    def _sample(self, random: np.random.Generator) -> Any:
        self._space.seed(int(random.integers(2**31)))
        return self._space.sample()

    def _legal(self, mask: Array, random: np.random.Generator) -> Any:
        leaves, start = split(self._space, self._sample(random), ACTION), 0
        for name, leaf in self._sight.team.acted.items():
            sizes, firsts = categories(leaf)
            ends = start + sizes.cumsum()
            if len(sizes):
                drawn = [
                    random.choice(np.flatnonzero(mask[end - size : end])) for size, end in zip(sizes, ends, strict=True)
                ]
                leaves[name], start = (firsts + drawn).astype(leaf.dtype).reshape(leaf.shape)[()], ends[-1]
        return join(self._space, leaves, ACTION)
