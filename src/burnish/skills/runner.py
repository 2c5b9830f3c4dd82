"""Play and judge a batch of episodes. Training, validation and evaluation all go through this."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from burnish.skills.blame import Blame
from burnish.skills.deciders import Brain
from burnish.skills.design import Design, Place
from burnish.skills.episode import Episode
from burnish.skills.nodes import Cast, Joint
from burnish.skills.records import Record, Recorder
from burnish.skills.scenarios import Scenario
from burnish.skills.simulators.manager import Batch
from burnish.skills.teachers import BY_SIMULATOR, LOST, REACHED, TIME_LIMIT, Judge, Teacher

TRAINING, EVALUATION, VALIDATION = range(3)  # each has seeds of its own


class Ticket(NamedTuple):
    """All that an episode depends on, besides the actions."""

    scenario: Scenario
    entropy: tuple[int, ...]


class Judged(Episode):
    ticket: Ticket
    record: Record


class Runner:
    """`teacher` judges in place of the part's own."""

    def __init__(
        self, design: Design, focus: Place, brains: Mapping[str, Brain], batch: Batch, teacher: Teacher | None = None
    ) -> None:
        self.design, self.batch, self.cast = design, batch, Cast(design, focus, brains, batch.width)
        self.focus, self._recorder = self.cast.focus, Recorder(design, focus)
        self._teacher = self.focus.place.part.teacher if teacher is None else teacher
        self._members = {agent: node for node in self.focus.children for agent in node.place.agents}
        self._is_team, self._by_agent = isinstance(self.focus, Joint), bool(design.interface.agents)
        self._blame = Blame(f"{self.focus.place.part}: its simulator failed")

    def begin(self, slots: Sequence[int], tickets: Sequence[Ticket]) -> list[Judged | None]:
        """None where the simulator is lost."""
        randoms = [np.random.default_rng(ticket.entropy) for ticket in tickets]
        starts = [
            (int(each.integers(2**31)), ticket.scenario.draw(each))
            for ticket, each in zip(tickets, randoms, strict=True)
        ]
        with self._blame:
            results = self.batch.reset(slots, starts)
        episodes: list[Judged | None] = []
        with self.focus.blame:
            for slot, ticket, random, start, result in zip(slots, tickets, randoms, starts, results, strict=True):
                if result is None:
                    episodes.append(None)
                    continue
                episodes.append(episode := Judged(self.design, slot, random))
                episode.ticket, episode.judge = ticket, Judge(self._teacher)
                episode.sense(*result)
                episode.record = self._recorder.begin(episode, ticket.scenario.name, *start)
            if begun := [episode for episode in episodes if episode]:
                self.cast.prepare(begun)
        return episodes

    def advance(self, episodes: Sequence[Judged]) -> None:
        """One step of the simulator. An episode that ends has the reason in `ended`, and is no longer `live`."""
        actions, focus, note = self.cast.act(episodes), self.focus, self._recorder.note
        with self._blame:
            results = self.batch.step([episode.slot for episode in episodes], actions)
        with focus.blame:
            for episode, action, result in zip(episodes, actions, results, strict=True):
                if result is None:
                    self.end(episode, LOST)
                    continue
                observation, reward, terminated, truncated, info = result
                acting = episode.acting
                acted = [seat for seat in episode.seats.values() if seat.live] if self._is_team else ()
                episode.sense(observation, info, reward)
                episode.earned = episode.judge.step(episode.readings, episode.turns[focus].action)
                if self._by_agent:
                    terminated, truncated = _retire(episode, terminated, truncated)
                why = self._judge_members(episode, acted) if self._is_team else episode.judge.ended
                note(episode, acting, action)
                if terminated and why in (None, TIME_LIMIT):
                    self.end(episode, BY_SIMULATOR)
                elif why or truncated:
                    self.end(episode, why or TIME_LIMIT)
        if going := [episode for episode in episodes if episode.live]:
            self.cast.prepare(going)

    def _judge_members(self, episode: Episode, acted: Sequence[Any]) -> str | None:
        """Each gets its own reward and the coach's. One who has reached its goal waits for the others."""
        for seat in acted:
            node = self._members[seat.agent]
            with node.blame:
                if not hasattr(seat, "judge"):
                    seat.judge = Judge(node.place.part.teacher)
                seat.earned = seat.judge.step(seat.readings, seat.turns[node].action) + episode.earned
            seat.total += seat.earned
        episode.earned = sum(seat.earned for seat in acted) / len(self._members)
        judges = [seat.judge for seat in acted]
        reasons = [episode.judge.ended, *(judge.ended for judge in judges if judge.ended != REACHED)]
        goals = [judge.goal.reached for judge in judges if judge.goal is not None and judge.goal.can_be_reached]
        reasons += [REACHED] if goals and all(goals) else []
        return min(filter(None, reasons), key=TIME_LIMIT.__eq__, default=None)

    def end(self, episode: Judged, why: str) -> None:
        episode.ended = why
        for subject in (episode, *episode.seats.values()):
            if subject.live:
                subject.live, subject.terminated = False, why not in (TIME_LIMIT, LOST)
        episode.record.ended = why
        if why != LOST:
            with self.focus.blame:
                episode.record.success = self._succeeded(episode)

    def _succeeded(self, episode: Episode) -> bool | None:
        """A coach has the last word. Otherwise every member must succeed."""
        if (own := episode.judge.succeeded(episode.readings)) is not None:
            return own
        judged = [seat.judge.succeeded(seat.readings) for seat in episode.seats.values() if hasattr(seat, "judge")]
        verdicts = [each for each in judged if each is not None]
        return all(verdicts) if verdicts else None

    def play(self, tickets: Sequence[Ticket], max_steps: int) -> Iterator[Judged]:
        """Each episode, as it ends. One whose simulator is lost is played again."""
        waiting, running = deque(tickets), dict[int, Judged]()
        while waiting or running:
            if free := [slot for slot in range(self.batch.width) if slot not in running and waiting]:
                slots = self.batch.available(free)[: len(waiting)]
                taken = [waiting.popleft() for _ in slots]
                for slot, ticket, episode in zip(slots, taken, self.begin(slots, taken), strict=True):
                    if episode is None:
                        waiting.append(ticket)
                    else:
                        running[slot] = episode
            if running:
                self.advance(list(running.values()))
            for episode in list(running.values()):
                if episode.live and episode.step >= max_steps:
                    self.end(episode, TIME_LIMIT)
                if episode.ended == LOST:
                    waiting.append(running.pop(episode.slot).ticket)
                elif episode.ended:
                    yield running.pop(episode.slot)


def _retire(episode: Episode, terminated: Mapping[str, Any], truncated: Mapping[str, Any]) -> tuple[bool, bool]:
    """Note which agents are still there. Returns whether the whole episode has terminated, or been truncated."""
    for agent, seat in episode.seats.items():
        if agent in terminated:
            seat.live, seat.terminated = not (terminated[agent] or truncated.get(agent)), bool(terminated[agent])
    if any(seat.live for seat in episode.seats.values()):
        return False, False
    return all(terminated.values()), True
