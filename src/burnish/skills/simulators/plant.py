"""One running environment, with the same three calls whether it is Gymnasium's or PettingZoo's."""

import importlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import gymnasium

from burnish.control.envs.recipe import Recipe
from burnish.control.envs.worker import Replayable
from burnish.control.spaces import Space, Team
from burnish.declare import check

ALONE = ""  # the name of a Gymnasium environment's only agent
_SPACES = ("observation_space", "action_space")


def space_to_json(space: Space) -> dict[str, Any]:
    return Team(space, space).to_json()["action_space"]


def space_from_json(record: Mapping[str, Any]) -> Space:
    return Team.from_json({**dict.fromkeys(_SPACES, record), "agents": (), "masked": False}).action_space


@dataclass(frozen=True)
class Interface:
    """A simulator's spaces, by agent."""

    teams: dict[str, Team]

    @property
    def agents(self) -> tuple[str, ...]:
        return () if ALONE in self.teams else tuple(self.teams)

    def to_json(self) -> dict[str, Any]:
        return {
            agent: {name: space_to_json(getattr(team, name)) for name in _SPACES} for agent, team in self.teams.items()
        }

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> "Interface":
        return cls({agent: Team(*(space_from_json(each[name]) for name in _SPACES)) for agent, each in record.items()})


class Blueprint:
    """Makes a `Plant`, in any process."""

    def __init__(self, source: Any, wrappers: Any = (), env_kwargs: Mapping[str, Any] | None = None) -> None:
        check(
            isinstance(source, str) or callable(source),
            "Copies are needed, so pass an id or a function that makes one.",
        )
        self.recipe = Recipe(source=source, wrappers=wrappers, env_kwargs=dict(env_kwargs or {}))
        self._spec = gymnasium.registry.get(source) if isinstance(source, str) else None

    def __call__(self) -> "Plant":
        if self._spec is not None:  # it may have been registered only in the first process
            gymnasium.registry.setdefault(self._spec.id, self._spec)
        env = self.recipe.build()
        if isinstance(env, gymnasium.Env):
            return Plant(Replayable(env) if env.has_wrapper_attr("action_masks") else env)
        name = self.recipe.name
        check(hasattr(env, "possible_agents"), f"{name} is neither a Gymnasium environment nor a PettingZoo one.")
        if hasattr(env, "agent_iter"):
            check(env.metadata.get("is_parallelizable"), f"The agents of {name} take turns, but must act at once.")
            env = importlib.import_module("pettingzoo.utils").aec_to_parallel(env)
        return SharedPlant(env)


class Plant:
    def __init__(self, env: Any) -> None:
        self._env = env

    def describe(self) -> dict[str, Any]:
        return Interface({ALONE: Team(self._env.observation_space, self._env.action_space)}).to_json()

    def reset(self, seed: int, scenario: dict[str, Any]) -> Any:
        """The observation and the info."""
        return self._env.reset(seed=seed, options=scenario or None)

    def step(self, action: Any) -> Any:
        """The observation, the reward, whether it has terminated or been truncated, and the info."""
        return self._env.step(action)

    def close(self) -> None:
        self._env.close()


class SharedPlant(Plant):
    """Each value is a dictionary by agent. An agent with an observation acts next, unless it has just ended."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self._ids = {str(agent): agent for agent in env.possible_agents}

    def describe(self) -> dict[str, Any]:
        env = self._env
        teams = {name: Team(env.observation_space(agent), env.action_space(agent)) for name, agent in self._ids.items()}
        return Interface(teams).to_json()

    def reset(self, seed: int, scenario: dict[str, Any]) -> Any:
        observations, infos = super().reset(seed, scenario)
        present = self._env.agents
        return {str(each): observations[each] for each in present}, {str(each): infos.get(each, {}) for each in present}

    def step(self, action: Any) -> Any:
        acted = {self._ids[name]: each for name, each in action.items()}
        observations, rewards, terminated, truncated, infos = self._env.step(acted)
        present = self._env.agents
        everyone = {str(agent): agent for agent in (*acted, *present)}
        return (
            {name: observations[agent] for name, agent in everyone.items() if agent in observations},
            {name: float(rewards.get(agent, 0)) for name, agent in everyone.items()},
            {
                name: bool(terminated.get(agent) or not (agent in present or truncated.get(agent)))
                for name, agent in everyone.items()
            },
            {name: bool(truncated.get(agent)) for name, agent in everyone.items()},
            {name: infos.get(agent, {}) for name, agent in everyone.items()},
        )
