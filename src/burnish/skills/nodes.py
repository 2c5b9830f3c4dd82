"""The parts at work. A node acts for a whole batch at once, so each policy is called once in a step."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from numbers import Integral
from typing import Any

from burnish.skills.arrays import fitted
from burnish.skills.blame import Blame, not_among
from burnish.skills.deciders import AtRandom, Brain, ByPolicy, Sight, Turn, by_function
from burnish.skills.design import Design, Place
from burnish.skills.episode import Episode, Subject
from burnish.skills.parts import Group, Selector, Together
from burnish.skills.sensors import Readings
from burnish.skills.teachers import ACTING, Judge, copied, fresh, has_state


class Node:
    def __init__(self, place: Place, cast: "Cast") -> None:
        self.place, self.name, self.blame = place, place.name, Blame(str(place.part))
        self.children: list[Any] = [cast.node(child) for child in place.children]
        self.path = (self.name,)
        goal, self._has_state = place.part.teacher.goal, has_state(place.part.teacher, ACTING)
        self._shows_progress = place.part.has_policy and goal is not None and bool(goal.progress())

    @property
    def lead(self) -> "Node":
        return self

    @cached_property
    def leader(self) -> str:
        """The name of the part before it in its group."""
        return self.place.neighbours()[0][-1].name

    @cached_property
    def family(self) -> list["Node"]:
        return [self, *(each for child in self.children for each in child.family)]

    def turns(self, subjects: Sequence[Subject]) -> list[Turn]:
        """A part that did not act in the step before starts afresh."""
        turns = []
        for subject in subjects:
            turn = subject.turns.get(self)
            if turn is None or turn.seen < subject.step - 1:
                turn = subject.turns[self] = self._begin()
            turn.seen = subject.step
            turns.append(turn)
        return turns

    def _begin(self) -> Turn:
        turn, part = Turn(), self.place.part
        turn.teacher = copied(part.teacher) if self._has_state else part.teacher
        if part.function is not None:
            turn.function = fresh(part.function)
        if self._shows_progress:
            turn.goal = turn.teacher.goal.start()
        return turn

    def act(self, subjects: Sequence[Any]) -> list[Any]:
        raise NotImplementedError


class Decider(Node):
    """A skill or a controller."""

    decide: Callable[[Sequence[Subject], Sequence[Turn]], list[Any]]

    def __init__(self, place: Place, cast: "Cast") -> None:
        super().__init__(place, cast)
        part = place.part
        self._hold: Any = part.hold or math.inf
        self._transforms = part.teacher.transform is not None
        self._fits = part.has_policy and not self._transforms and place.action_space == place.wanted
        if part.has_policy:
            self.sight, brain = Sight(cast.design, place, cast.width), cast.brains.get(part.name)
            self.decide = AtRandom(self.sight) if brain is None else ByPolicy(self.sight, brain)
        else:
            self.decide = by_function

    def act(self, subjects: Sequence[Any]) -> list[Any]:
        with self.blame:
            turns = self.turns(subjects)
            if due := [subject for subject, turn in zip(subjects, turns, strict=True) if subject.step >= turn.until]:
                own = turns if len(due) == len(turns) else [subject.turns[self] for subject in due]
                self.commit(due, own, self.decide(due, own))
            if self._shows_progress:
                for subject, turn in zip(subjects, turns, strict=True):
                    subject.watchers.append(turn.follow_goal)
            return self._carry_out(subjects, turns)

    def commit(self, subjects: Sequence[Subject], turns: Sequence[Turn], actions: Sequence[Any]) -> None:
        """Make these its decisions. In training, they come from the learner."""
        outputs = actions
        if self._transforms:
            rows = zip(subjects, turns, actions, strict=True)
            outputs = [turn.teacher.transform(subject.readings, action) for subject, turn, action in rows]
        if not self._fits:
            outputs = fitted(self.place.wanted, outputs)
        for subject, turn, action, output in zip(subjects, turns, actions, outputs, strict=True):
            turn.action, turn.output, turn.until = action, output, subject.step + self._hold

    def _carry_out(self, subjects: Sequence[Any], turns: Sequence[Turn]) -> list[Any]:
        return [turn.output for turn in turns]


class Selecting(Decider):
    """Its action is the chosen child's name, and its output that child's node."""

    def __init__(self, place: Place, cast: "Cast") -> None:
        super().__init__(place, cast)
        self._named: dict[Any, Node] = {child.name: child for child in self.children}
        self._choices = self._named | dict(enumerate(self.children))
        self._watches = self._hold != 1

    def commit(self, subjects: Sequence[Subject], turns: Sequence[Turn], actions: Sequence[Any]) -> None:
        for subject, turn, choice in zip(subjects, turns, actions, strict=True):
            child = self._choices.get(choice) if isinstance(choice, (str, int, Integral)) else None
            if child is None:
                raise ValueError(f"It has no child {not_among(choice, self._named)}")
            if self._watches and (child is not turn.output or turn.judge is None):
                turn.judge = Judge(child.lead.place.part.teacher, rewards=False)
                _forget(child, subject)
            turn.action, turn.output, turn.until = child.name, child, subject.step + self._hold

    def _carry_out(self, subjects: Sequence[Episode], turns: Sequence[Turn]) -> list[Any]:
        shares: dict[Node, list[Episode]] = {}
        for subject, turn in zip(subjects, turns, strict=True):
            shares.setdefault(turn.output, []).append(subject)
            subject.acting += turn.output.path
            if self._watches:
                subject.watchers.append(partial(_watch, subject, turn))
        outputs: dict[Episode, Any] = {}
        for child, share in shares.items():
            outputs.update(zip(share, child.act(share), strict=True))
        return [outputs[subject] for subject in subjects]


def _forget(node: Node, episode: Any) -> None:
    """A child that has finished starts afresh, even if it is chosen again at once."""
    for subject in (episode, *episode.seats.values()):
        for each in node.family:
            subject.turns.pop(each, None)


def _watch(subject: Subject, turn: Any, s: Readings) -> None:
    lead = turn.output.lead
    with lead.blame:
        turn.judge.step(s, subject.turns[lead].action)
    if turn.judge.ended:
        turn.judge, turn.until = None, -1


class Relay(Node):
    """A group."""

    @property
    def lead(self) -> Node:
        return self.children[0].lead

    def act(self, subjects: Sequence[Episode]) -> list[Any]:
        return _relayed(self.children[1:], subjects, self.children[0].act(subjects))


def _carry(name: str, episodes: Sequence[Episode], actions: Sequence[Any]) -> None:
    for episode, action in zip(episodes, actions, strict=True):
        episode.carry(name, action)


def _relayed(followers: Sequence[Node], episodes: Sequence[Episode], actions: list[Any]) -> list[Any]:
    for node in followers:
        _carry(node.leader, episodes, actions)
        actions = node.act(episodes)
    return actions


class Joint(Node):
    """A coordinated set or a population."""

    def __init__(self, place: Place, cast: "Cast") -> None:
        super().__init__(place, cast)
        self._by_agent = bool(cast.design.interface.agents)

    def act(self, subjects: Sequence[Episode]) -> list[Any]:
        actions: dict[int, dict[str, Any]] = {episode.slot: {} for episode in subjects}
        for member in self.children:
            if seats := [seat for seat in seats_of(member, subjects) if seat.live]:
                for seat, action in zip(seats, member.act(seats), strict=True):
                    actions[seat.slot][seat.agent] = action
        with self.blame:
            turns, joint = self.turns(subjects), list(actions.values())
            for turn, action in zip(turns, joint, strict=True):
                turn.action = action
            if self.place.part.teacher.transform is None:
                return joint
            rows = zip(subjects, turns, strict=True)
            edited = [turn.teacher.transform(episode.readings, copy.deepcopy(turn.action)) for episode, turn in rows]
            if self._by_agent and self.place.wanted is not None:
                return self._fitted_by_agent(self.place.wanted, joint, edited)
            return fitted(self.place.wanted, edited)

    @staticmethod
    def _fitted_by_agent(wanted: Any, asked: Sequence[Any], edited: Sequence[Any]) -> list[Any]:
        for before, after in zip(asked, edited, strict=True):
            if not (isinstance(after, Mapping) and after.keys() >= before.keys()):
                raise ValueError(
                    f"`transform` must give an action for each of {list(before)}, and gave {after!r:.200}."
                )
        joint: list[dict[str, Any]] = [{} for _ in asked]
        for agent, space in wanted.spaces.items():
            if present := [index for index, before in enumerate(asked) if agent in before]:
                for index, action in zip(present, fitted(space, [edited[at][agent] for at in present]), strict=True):
                    joint[index][agent] = action
        return joint


def seats_of(member: Node, episodes: Sequence[Episode]) -> list[Subject]:
    return [each.seats[agent] for each in episodes for agent in member.place.agents if agent in each.seats]


class Cast:
    """One part in the focus, with those before and after it in its groups. A skill with no brain acts at random."""

    def __init__(self, design: Design, focus: Place, brains: Mapping[str, Brain], width: int) -> None:
        self.design, self.brains, self.width = design, brains, width
        before, after = focus.lead.neighbours()
        self.focus = self.node(focus.lead)
        self._after = list(map(self.node, after))
        self.brains = {}  # what leads it is trained after it
        self._before = list(map(self.node, before))

    def node(self, place: Place) -> Any:
        part = place.part
        if isinstance(part, Group | Together):
            return (Relay if isinstance(part, Group) else Joint)(place, self)
        return (Selecting if isinstance(part, Selector) else Decider)(place, self)

    def prepare(self, episodes: Sequence[Episode]) -> None:
        """Call this once for each new set of readings that is to be acted on."""
        for node in self._before:
            _carry(node.name, episodes, node.act(episodes))

    def act(self, episodes: Sequence[Episode]) -> list[Any]:
        """The simulator's actions."""
        return _relayed(self._after, episodes, self.focus.act(episodes))
