"""The hierarchy around the skills in training, made to look like environments to `burnish.control`."""

import json
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from burnish.control.envs.batch import Envs, Episode, View
from burnish.control.envs.journal import Journal
from burnish.control.envs.recipe import Recipe
from burnish.control.spaces import MASK, STATE, Array, Arrays, Team, categories
from burnish.skills.deciders import Brain, check_same_team
from burnish.skills.design import Design
from burnish.skills.ledger import Source
from burnish.skills.nodes import Joint, seats_of
from burnish.skills.options import LessonOptions
from burnish.skills.records import Record
from burnish.skills.runner import TRAINING, Judged, Runner, Ticket
from burnish.skills.scenarios import Course, Curriculum
from burnish.skills.simulators.manager import Batch, Simulator
from burnish.skills.teachers import LOST, REACHED

_LONGEST_HORIZON = 1000  # steps, for when nothing is discounted
_REPORTED = 20  # the latest episodes of each scenario


@dataclass
class Lesson:
    """All that a process needs to train one part."""

    name: str
    design: Design
    simulator: Simulator
    curriculum: Curriculum
    options: LessonOptions
    algorithm_options: dict[str, Any]
    teams: dict[str, Team]  # of the skills that it trains
    frozen: dict[str, tuple[Source, Any]]
    folder: Path


class LessonEnvs(Envs):
    """A step here is one decision of the part in training, however many steps of the simulator that stands for."""

    def __init__(self, lesson: Lesson, brains: Mapping[str, Brain]) -> None:
        super().__init__(Recipe(num_envs=lesson.options.num_envs), list(lesson.teams.values()))
        self._lesson, self._brains = lesson, brains
        self.gamma, self.course = 1.0, Course(lesson.curriculum)
        self.records: list[Record] = []  # for the caller to empty
        self.latest: dict[str, deque[Record]] = {}
        self.durations: list[list[int]] = []  # of each decision, and 0 for none or a lost one. For the caller to empty
        self._runner: Any = None
        self._begun = 0  # episodes, ever

    def copy(self, num_envs: int | None = None, render: bool = False) -> "LessonEnvs":
        return LessonEnvs(self._lesson, self._brains)

    @property
    def playing(self) -> int:
        return 0  # steps are counted from `durations`, once they are known

    def close(self) -> None:
        runner, self._runner = self._runner, None
        if runner is not None:
            runner.batch.close()

    def _open(self, **kwargs: Any) -> None:
        lesson = self._lesson
        if self._runner is None:
            place = lesson.design.places[lesson.name]
            self._runner = Runner(lesson.design, place, self._brains, Batch(lesson.simulator, self.num_envs))
        focus = self._runner.focus
        self._is_team = isinstance(focus, Joint)
        named = {node.name: node for node in (focus.children if self._is_team else [focus])}
        self._nodes = [named[name] for name in lesson.teams]
        self._episodes: dict[int, Judged] = {}
        self._starts: dict[int, tuple[int, int, int]] = {}  # each one's number, stage and time
        self._journal, self._clock = Journal(self.teams, self.num_envs), 0

    def reset(self, seed: Sequence[int]) -> list[View]:
        self._open()
        self._begin_new(range(self.num_envs))
        return self._look([[] for _ in self._nodes], [np.zeros(self.num_envs * team.members) for team in self.teams])

    def _begin_new(self, slots: Sequence[int]) -> None:
        for slot in slots:
            self._episodes.pop(slot, None)
        slots = self._runner.batch.available(slots)
        self._begin({slot: (number, self.course.stage) for number, slot in enumerate(slots, self._begun)})
        self._begun += len(slots)

    def _begin(self, wanted: Mapping[int, tuple[int, int]]) -> None:
        stages, seed = self._lesson.curriculum.stages, self._lesson.algorithm_options["seed"]
        tickets = [
            Ticket(stages[at][number % len(stages[at])], (TRAINING, seed, number)) for number, at in wanted.values()
        ]
        for slot, episode in zip(wanted, self._runner.begin(list(wanted), tickets), strict=True):
            if episode is not None:
                self._episodes[slot], self._starts[slot] = episode, (*wanted[slot], self._clock)

    def step(self, actions: Sequence[Arrays]) -> list[View]:
        playing = [episode for episode in self._episodes.values() if episode.live]
        idle = len(playing) < self.num_envs and sorted({*range(self.num_envs)} - {each.slot for each in playing})
        acted, rewards = self._play(playing, actions)
        for episode in playing:
            if not episode.live:
                self._finish(episode)
        if idle:
            self._begin_new(idle)
            self._journal.keep(max(self._ages().values(), default=0))
        return self._look(acted, rewards)

    def _ages(self) -> dict[int, int]:
        return {slot: self._clock - self._starts[slot][2] for slot in self._episodes}

    def _deciding(self, node: Any, episodes: Sequence[Judged]) -> list[Any]:
        return [each for each in (seats_of(node, episodes) if self._is_team else episodes) if each.live]

    def _play(self, episodes: list[Judged], actions: Sequence[Arrays]) -> tuple[list[list[Any]], list[Array]]:
        """Returns who has decided, and the discounted sum of the rewards for as long as each decision stood."""
        self._journal.add(actions)
        self._clock += 1
        acted = [self._deciding(node, episodes) for node in self._nodes]
        rows = [node.sight.rows(subjects) for node, subjects in zip(self._nodes, acted, strict=True)]
        for node, subjects, own, arrays in zip(self._nodes, acted, rows, actions, strict=True):
            if subjects:
                with node.blame:
                    node.commit(subjects, node.turns(subjects), node.sight.actions(arrays, own))
        durations, sums, discount, focus = [0] * self.num_envs, [0.0] * self.num_envs, 1.0, self._runner.focus
        while episodes:
            self._runner.advance(episodes)
            for episode in episodes:
                sums[episode.slot] += discount * episode.earned
                durations[episode.slot] = 0 if episode.ended is LOST else durations[episode.slot] + 1
            discount *= self.gamma
            episodes = [each for each in episodes if each.live and each.step < each.turns[focus].until]
        self.durations.append(durations)
        rewards = [np.zeros(self.num_envs * team.members) if self._is_team else np.array(sums) for team in self.teams]
        for subjects, own, earned in zip(acted, rows, rewards, strict=True):
            if self._is_team:
                earned[own] = [seat.earned if durations[seat.slot] else 0.0 for seat in subjects]
            for index, subject in enumerate(subjects):
                if subject.terminated:
                    earned[own[index]] += self.gamma ** durations[subject.slot] * self._prize(subject)
        return acted, rewards

    def _prize(self, subject: Any) -> float:
        """A goal that is reached goes on scoring 1 for ever, so that it never pays to put that off."""
        episode = self._episodes[subject.slot]
        goals = [each.judge.goal for each in {subject, episode} if each.judge.goal is not None]
        won = sum(goal.reached or episode.ended == REACHED for goal in goals)
        return won / max(1 - self.gamma, 1 / _LONGEST_HORIZON)

    def _finish(self, episode: Judged) -> None:
        record = episode.record
        self.records.append(record)
        if episode.ended != LOST:
            seats = [episode.seats.get(agent) for team in self.teams for agent in team.agents]
            returns = [seat.total if seat else 0.0 for seat in seats] or [record.total]
            self.finished.append(Episode(episode.slot, np.array(returns), record.length, {}))
            self.latest.setdefault(record.scenario, deque(maxlen=_REPORTED)).append(record)
            self.course.note(self._starts[episode.slot][1], record.success)

    def _look(self, acted: Sequence[Sequence[Any]], rewards: Sequence[Array]) -> list[View]:
        self.views, episodes = [], list(self._episodes.values())
        for node, team, before, earned in zip(self._nodes, self.teams, acted, rewards, strict=True):
            sight, shape = node.sight, (self.num_envs, team.members)
            live, terminated = np.zeros(len(earned), bool), np.zeros(len(earned), bool)
            subjects = self._deciding(node, episodes)
            live[rows := sight.rows(subjects)] = True
            if ended := [each for each in before if not each.live and self._episodes[each.slot].ended != LOST]:
                terminated[sight.rows(ended)] = [each.terminated for each in ended]
                subjects += [each for each in ended if not each.terminated]  # the value of what they see is needed
                rows = sight.rows(subjects)
            with node.blame:
                seen = sight.observations(subjects, node.turns(subjects), rows) if subjects else _blank(team, shape)
                if not self._clock and subjects:
                    check_same_team(sight.team, team)
            self.views.append(View(seen, live.reshape(shape), earned.reshape(shape), terminated.reshape(shape)))
        if self.with_state:
            parts = [
                view.observations[name] for view, team in zip(self.views, self.teams, strict=True) for name in team.seen
            ]
            state = np.concatenate([each.reshape(self.num_envs, 1, -1) for each in parts], -1, dtype=np.float32)
            for view in self.views:
                view.observations[STATE] = state
        return self.views

    # As in `Envs`, running episodes are not saved, but played again from their seeds.

    def state(self) -> Arrays:
        ages = {slot: age for slot, age in self._ages().items() if self._episodes[slot].ended != LOST}
        record = {
            "begun": self._begun,
            "course": [self.course.stage, list(self.course.results)],
            "episodes": [[slot, *self._starts[slot][:2], age] for slot, age in ages.items()],
            "num_envs": self.num_envs,
            "checksum": self._checksum(),
        }
        actions = self._journal.last(max(ages.values(), default=0))
        state = {"record": np.frombuffer(json.dumps(record).encode(), np.uint8)}
        return state | ({} if actions is None else {"actions": actions})

    def restore(self, state: Mapping[str, Array]) -> bool:
        if not state:
            return False
        record = json.loads(state["record"].tobytes())
        self._begun, self.course = record["begun"], Course(self._lesson.curriculum, *record["course"])
        known = all(stage < len(self._lesson.curriculum.stages) for _, _, stage, _ in record["episodes"])
        if not known or "actions" not in state or record["num_envs"] != self.num_envs:
            return False
        self._open()
        slots, steps = self._runner.batch.available(range(self.num_envs)), self._journal.read(state["actions"])
        acted, rewards = (
            [list[Any]() for _ in self.teams],
            [np.zeros(self.num_envs * each.members) for each in self.teams],
        )
        for time in range(len(steps) + 1):
            if time:
                acted, rewards = self._play([each for each in self._episodes.values() if each.live], steps[time - 1])
            due = (each for each in record["episodes"] if each[3] == len(steps) - time and each[0] in slots)
            self._begin({slot: (number, stage) for slot, number, stage, _ in due})
            views = self._look(acted, rewards)
            if time < len(steps) and not self._are_legal(views, steps[time]):
                return False
        return self._checksum() == record["checksum"]

    def _are_legal(self, views: Sequence[View], actions: Sequence[Arrays]) -> bool:
        """A simulator that has taken another course may not allow the old actions."""
        for team, view, arrays in zip(self.teams, views, actions, strict=True):
            if team.masked:
                parts = [(arrays[name], categories(leaf)[1]) for name, leaf in team.acted.items()]
                values = [each.reshape(*view.live.shape, -1) - starts for each, starts in parts if len(starts)]
                entries = np.concatenate(values, -1) + team.choices.cumsum() - team.choices
                if not np.take_along_axis(view.observations[MASK], entries, -1)[view.live].all():
                    return False
        return True


def _blank(team: Team, shape: tuple[int, int]) -> Arrays:
    arrays = {name: np.zeros(shape + leaf.shape, leaf.dtype) for name, leaf in team.seen.items()}
    return arrays | ({MASK: np.ones((*shape, team.choices.sum()), bool)} if team.masked else {})
