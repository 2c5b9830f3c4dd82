"""A parallel PettingZoo environment as one Gymnasium environment, so that Gymnasium can vectorise it."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from burnish.control.spaces import (
    ACTION,
    MASK,
    OBSERVATION,
    OWN_MASK,
    STATE,
    Arrays,
    Space,
    Team,
    channel_axes,
    join,
    split,
)

# Each has a value for each member of a team.
LIVE, REWARD, TERMINATED = "live", "reward", "terminated"


def teams_of(env: Any) -> list[Team]:
    _, infos = env.reset(seed=0)
    groups: list[tuple[tuple[Space, Space], list[str]]] = []
    for agent in env.possible_agents:
        own = (env.observation_space(agent), env.action_space(agent))
        if (group := next((agents for others, agents in groups if others == own), None)) is None:
            groups.append((own, group := []))
        group.append(agent)
    state_space = env.state_space if _has_state(env) else _all_observations(env)
    return [
        Team(seen, acted, tuple(agents), has_mask(seen, *(infos.get(each, {}) for each in agents)), state_space)
        for (seen, acted), agents in groups
    ]


def has_mask(space: Space, *infos: Mapping[str, Any]) -> bool:
    return OWN_MASK in split(space, space, OBSERVATION) or any(MASK in info for info in infos)


def _has_state(env: Any) -> bool:
    return isinstance(getattr(env, "state_space", None), spaces.Box)


def _all_observations(env: Any) -> Space | None:
    """The state of an environment that has none of its own, unless it would hold flattened pictures."""
    joined = spaces.Tuple(map(env.observation_space, env.possible_agents))
    if any(channel_axes(leaf) is not None for leaf in split(joined, joined, "").values()):
        return None
    return spaces.Box(-np.inf, np.inf, (spaces.flatdim(joined),), np.float32)


def stacked(team: Team, observations: Mapping[str, Any], infos: Mapping[str, Any]) -> Arrays:
    """The members' observations and masks, `[members, ...]`, with zeros for those who are absent."""
    arrays = {name: np.zeros((team.members, *leaf.shape), leaf.dtype) for name, leaf in team.seen.items()}
    if team.masked:
        arrays[MASK] = np.zeros((team.members, team.choices.sum()), bool)
    for member, agent in enumerate(team.agents):
        if agent in observations:
            for name, leaf in team.read(observations[agent], infos.get(agent, {}).get(MASK, False)).items():
                arrays[name][member] = leaf
    return arrays


def unstacked(team: Team, actions: Arrays, agents: Any) -> dict[str, Any]:
    """The action of each member who is among `agents`."""
    return {
        agent: join(team.action_space, {name: leaf[member] for name, leaf in actions.items()}, ACTION)
        for member, agent in enumerate(team.agents)
        if agent in agents
    }


def _like(arrays: Arrays) -> Space:
    """Only shapes and types matter to a vector environment."""
    return spaces.Dict({name: spaces.Box(0, 1, array.shape, array.dtype.type) for name, array in arrays.items()})


class Joint(gymnasium.Env[Any, Any]):
    """Observations and actions are a tuple of each team's arrays. An episode is over when no agent is left."""

    def __init__(self, env: Any, teams: Sequence[Team], with_state: bool, statistics: Sequence[str] = ()) -> None:
        self._env, self._teams, self._statistics = env, teams, statistics
        self._state_space = teams[0].state_space if with_state else None
        self.metadata, self.render_mode = dict(getattr(env, "metadata", {})), getattr(env, "render_mode", None)
        state = None if self._state_space is None else np.zeros(self._state_space.shape, self._state_space.dtype)
        self.observation_space = spaces.Tuple(map(_like, self._observed({}, {}, {}, (), state)))
        self.action_space = spaces.Tuple(
            _like({name: np.zeros((team.members, *leaf.shape), leaf.dtype) for name, leaf in team.acted.items()})
            for team in teams
        )

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        observations, infos = self._env.reset(seed=seed, options=options)
        self._live = set(self._env.agents)
        return self._observed(observations, infos, {}, self._live, self._state(observations)), {}

    def step(self, action: Any) -> Any:
        actions: dict[str, Any] = {}
        for team, arrays in zip(self._teams, action, strict=True):
            actions |= unstacked(team, arrays, self._live)
        observations, rewards, terminations, truncations, infos = self._env.step(actions)
        cut_short = {agent for agent in actions if truncations.get(agent) and not terminations.get(agent)}
        self._live = {agent for agent in self._env.agents if not (terminations.get(agent) or truncations.get(agent))}
        observed = self._observed(observations, infos, rewards, self._live, self._state(observations))
        for team, arrays in zip(self._teams, observed, strict=True):
            arrays[TERMINATED][:] = [agent not in self._live and agent not in cut_short for agent in team.agents]
        return observed, 0.0, not self._live, False, {} if self._live else self._mean_statistics(infos)

    def _observed(self, observations: Any, infos: Any, rewards: Any, live: Any, state: Any) -> tuple[Arrays, ...]:
        return tuple(
            {
                **stacked(team, observations, infos),
                **({} if state is None else {STATE: state[None]}),
                LIVE: np.array([agent in live for agent in team.agents]),
                REWARD: np.array([rewards.get(agent, 0) for agent in team.agents], np.float64),
                TERMINATED: np.zeros(team.members, bool),
            }
            for team in self._teams
        )

    def _state(self, observations: Mapping[str, Any]) -> Any:
        if self._state_space is None:
            return None
        if _has_state(self._env):
            return np.asarray(self._env.state())
        own = {agent: self._env.observation_space(agent) for agent in self._env.possible_agents}
        parts: list[Any] = [
            spaces.flatten(space, observations[agent]) if agent in observations else np.zeros(spaces.flatdim(space))
            for agent, space in own.items()
        ]
        return np.concatenate(parts)

    def _mean_statistics(self, infos: Mapping[str, Any]) -> dict[str, float]:
        found = {
            name: [info[name] for info in infos.values() if isinstance(info.get(name), Real | np.bool_)]
            for name in self._statistics
        }
        return {name: float(np.mean(values)) for name, values in found.items() if values}

    def render(self) -> Any:
        return self._env.render()

    def close(self) -> None:
        self._env.close()
