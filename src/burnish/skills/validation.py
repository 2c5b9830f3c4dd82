"""Try every part for a few steps, with random actions in place of policies, before any is trained."""

import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from burnish.control.spaces import OBSERVATION, Team, split
from burnish.declare import check
from burnish.skills.blame import Blame, SkillError
from burnish.skills.deciders import check_same_team
from burnish.skills.design import Design, Place
from burnish.skills.parts import Group, Together
from burnish.skills.records import Record, sensor_columns
from burnish.skills.runner import VALIDATION, Runner, Ticket
from burnish.skills.scenarios import Curriculum
from burnish.skills.simulators.manager import Batch, Simulator
from burnish.skills.simulators.plant import ALONE, Interface
from burnish.skills.teachers import written

_STEPS, _EPISODES = 32, 2  # for each scenario


def check_observation(interface: Interface, observation: Any) -> None:
    by_agent = observation if interface.agents else {ALONE: observation}
    known = isinstance(by_agent, dict) and by_agent.keys() <= interface.teams.keys()
    check(known, f"Expected a dictionary of observations, for some of these agents: {list(interface.agents)}.")
    for agent, own in by_agent.items():
        team = interface.teams[agent]
        try:
            leaves = split(team.observation_space, own, OBSERVATION)
        except (KeyError, IndexError, TypeError):
            raise ValueError(f"The observation {own!r:.200} does not fit {team.observation_space}.") from None
        for name, leaf in team.seen.items():
            if (shape := np.shape(leaves[name])) != leaf.shape:
                raise ValueError(f"`{name}` has the shape {shape}, but the simulator's space has {leaf.shape}.")


def validate(design: Design, simulator: Simulator, default: Curriculum) -> dict[str, Team]:
    """Returns what each policy sees and does. All faults that are found go into one error."""
    teams: dict[str, Team] = {}
    faults: dict[str, SkillError] = {}
    with Batch(simulator, 1) as batch:
        with Blame("The simulator"):
            scenario = (design.root.lead.part.curriculum or default).scenarios[0].draw(np.random.default_rng(0))
            for result in filter(None, batch.reset(batch.available([0]), [(0, scenario)])):
                check_observation(design.interface, result[0])
        for place in design.everywhere:
            if not (place.agents or isinstance(place.part, Group)):
                try:
                    for name, team in _rehearse(design, place, batch, place.part.curriculum or default):
                        with Blame(f"`{name}` is used in two places"):
                            check_same_team(team, teams.setdefault(name, team))
                except SkillError as error:
                    faults.setdefault(str(error).partition(": ")[0], error)  # a child's fault shows in its parents too
    if faults:
        raise SkillError("\n".join(map(str, faults.values()))) from next(iter(faults.values())).__cause__
    return teams


def _rehearse(design: Design, place: Place, batch: Batch, curriculum: Curriculum) -> Iterator[tuple[str, Team]]:
    runner, scenarios = Runner(design, place, {}, batch), curriculum.scenarios * _EPISODES
    tickets = [Ticket(scenario, (VALIDATION, index)) for index, scenario in enumerate(scenarios)]
    nodes = runner.focus.children if isinstance(place.part, Together) else [runner.focus]
    learned = [node for node in nodes if node.place.part.has_policy]
    with runner.focus.blame:
        judges = any(written(each.place.part.teacher, ("success", "goal")) for each in (runner.focus, *nodes))
        can_advance = judges or not learned or len(curriculum.stages) == 1
        check(can_advance, "Its curriculum advances on success, so its teacher needs `success` or a goal.")
        for episode in runner.play(tickets, _STEPS):
            if not design.interface.agents:  # there, NaN marks an agent's absence
                _check_finite(episode.record)
        for node in learned:
            check(node.sight.team is not None, f"`{node.name}` never got to act in the first {_STEPS} steps.")
    return ((node.name, node.sight.team) for node in learned)


def _check_finite(record: Record) -> None:
    for name, column in sensor_columns([record]).items():
        step = np.isfinite(column).argmin()
        check(np.isfinite(column[step]), f"`{name}` is not finite at step {step} of the scenario `{record.scenario}`.")


def try_out(simulator: Simulator, steps: int = 100) -> dict[str, Any]:
    """Play random actions in a simulator alone, as `burnish sim check` does."""
    with simulator, Batch(simulator, 1) as batch:
        interface, acting, seconds, episodes = simulator.interface, list[str](), 0.0, 0
        for _ in range(steps):
            if not acting:
                (result,), episodes = batch.reset(batch.available([0]), [(episodes, {})]), episodes + 1
                check(result is not None, simulator.last_loss)
                acting = list(result[0]) if interface.agents else [ALONE]
            actions = {agent: interface.teams[agent].action_space.sample() for agent in acting}
            start = time.perf_counter()
            (result,) = batch.step([0], [actions if interface.agents else actions[ALONE]])
            seconds += time.perf_counter() - start
            check(result is not None, simulator.last_loss)
            check_observation(interface, result[0])
            terminated, truncated = (each if interface.agents else {ALONE: each} for each in result[2:4])
            acting = [agent for agent in terminated if not (terminated[agent] or truncated.get(agent))]
    return {"spaces": interface.to_json(), "episodes": episodes, "milliseconds_per_step": 1000 * seconds / steps}
