"""Many copies of an environment, stepped as one."""

import logging
import os
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from burnish.control.envs import pixels
from burnish.control.envs.joint import LIVE, REWARD, TERMINATED, Joint, has_mask, teams_of
from burnish.control.envs.journal import Journal
from burnish.control.envs.recipe import Recipe
from burnish.control.envs.worker import InWorker, Replayable, WorkerError
from burnish.control.options import EnvOptions, taken
from burnish.control.spaces import ACTION, MASK, Array, Arrays, Team, join
from burnish.declare import check

logger = logging.getLogger(__name__)


class View(NamedTuple):
    """What a team sees after a step. Arrays are `[envs, members, ...]`.

    An agent's last step is always followed by a view in which it is not `live`, and which holds its final observation.
    The action taken there is ignored, so that step is no transition.
    """

    observations: Arrays
    live: Array
    rewards: Array  # for the step that led here
    terminated: Array  # by that step, with no future to bootstrap from


class Episode(NamedTuple):
    env: int
    returns: Array  # of each agent, team by team
    length: int
    statistics: dict[str, float]
    unfinished: bool = False


def make(env: Any, **options: Any) -> "Envs":
    """Environments from an id, a `module:factory` path, a factory, or a Gymnasium vector environment.

    `options` are those of `EnvOptions`. Any others go to the environment.
    """
    own = taken(EnvOptions, options)
    if isinstance(env, VectorEnv):
        check(not (own or options), "A vector environment is used as it is, and takes no options.")
        mode = AutoresetMode(env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        check(mode is AutoresetMode.NEXT_STEP, "A vector environment must reset in the next step, as is the default.")
        seen = env.single_observation_space
        team = Team(seen, env.single_action_space, masked=has_mask(seen, env.reset(seed=0)[1]))
        return Envs(Recipe(num_envs=env.num_envs, vector="native", source=env), [team])
    check(isinstance(env, str) or callable(env), "Copies are needed, so pass an id or a function that makes one.")
    own["env_kwargs"] = {**(own.get("env_kwargs") or {}), **options} or None
    recipe = Recipe(source=env, **own)
    probe = recipe.build()
    try:
        if isinstance(probe, gymnasium.Env):
            masked = has_mask(probe.observation_space, Replayable(probe).reset(seed=0)[1])
            teams = [Team(probe.observation_space, probe.action_space, masked=masked)]
        else:
            parallel = hasattr(probe, "possible_agents") and not hasattr(probe, "agent_iter")
            check(parallel, f"{recipe.name} is neither a Gymnasium environment nor a parallel PettingZoo one.")
            teams = teams_of(probe)
        vector = "native" if recipe.is_native(probe) else recipe.vector.replace("auto", "sync")
        return Envs(replace(recipe, vector=vector), teams, reward_limit=1.0 if pixels.is_atari(probe) else None)
    finally:
        if hasattr(probe, "close"):
            probe.close()


def _one_copy(recipe: Recipe, teams: Sequence[Team], with_state: bool, **kwargs: Any) -> Any:
    env = recipe.build(**kwargs)
    return Replayable(Joint(env, teams, with_state, recipe.statistics) if teams[0].agents else env)


class Envs:
    """The copies start with the first `reset`. Actions and views are lists, with an item for each team."""

    def __init__(self, recipe: Recipe, teams: Sequence[Team], reward_limit: float | None = None) -> None:
        self.recipe, self.teams, self.num_envs = recipe, list(teams), recipe.num_envs
        self.reward_limit = reward_limit  # clips the rewards that are learned from, and not the reported returns
        self.with_state = False
        self.finished: list[Episode] = []  # for the caller to empty
        self.vector: Any = None
        self._settled = True  # whether every worker has answered

    @property
    def is_borrowed(self) -> bool:
        """Whether these are a vector environment that was passed in, of which there is only the one."""
        return isinstance(self.recipe.source, VectorEnv)

    def copy(self, num_envs: int | None = None, render: bool = False) -> "Envs":
        """Others like these, not yet started."""
        check(not (render and self.is_borrowed), "To record, pass an id or a factory, and not a vector environment.")
        count = self.num_envs if self.is_borrowed else num_envs or self.num_envs
        recipe = replace(self.recipe, num_envs=count, vector="sync" if render else self.recipe.vector)
        envs = Envs(recipe, self.teams, self.reward_limit)
        if render:
            envs.vector = envs._open(render_mode="rgb_array")
        return envs

    def check_fit(self, teams: Sequence[Team]) -> None:
        """Refuse environments in which an agent for `teams` cannot play."""
        own, wanted = ([replace(team, state_space=None) for team in each] for each in (self.teams, teams))
        same = [team.to_json() for team in own] == [team.to_json() for team in wanted]
        check(same, f"{self.recipe.name} has {own}, but the agent is for {wanted}.")

    def to_json(self) -> dict[str, Any]:
        teams = [team.to_json() for team in self.teams]
        return {"recipe": self.recipe.to_json(), "reward_limit": self.reward_limit, "teams": teams}

    @classmethod
    def from_json(
        cls, record: Mapping[str, Any], env: Any = None, trust_code: bool = False, resume: bool = False
    ) -> "Envs":
        """`env` takes the place of the recorded environment. An id or a factory gets the recorded `num_envs`.

        With `resume`, the recorded id or factory itself gets all the recorded options.
        """
        recipe, teams = Recipe(**record["recipe"], trusted=trust_code), list(map(Team.from_json, record["teams"]))
        if env is None:
            return cls(recipe, teams, record["reward_limit"])
        if resume and recipe.has_source(env):
            check(
                trust_code or not recipe.wrappers,
                f"The run has the `wrappers` {recipe.wrappers}, which `env` lacks. Allow them with `trust_code`.",
            )
            return cls(replace(recipe, source=env, trusted=True), teams, record["reward_limit"])
        if not isinstance(env, Envs):
            env = make(env) if isinstance(env, VectorEnv) else make(env, num_envs=recipe.num_envs)
        env.check_fit(teams)
        return env

    def _open(self, **kwargs: Any) -> Any:
        recipe = self.recipe
        if self.is_borrowed:
            return recipe.source
        recipe.check_usable()
        if recipe.vector == "native":
            return gymnasium.make_vec(recipe.source, self.num_envs, "vector_entry_point", **recipe.env_kwargs or {})
        build = partial(_one_copy, recipe, self.teams, self.with_state, **kwargs)
        if recipe.vector == "sync":
            return SyncVectorEnv([build] * self.num_envs, copy=False)
        return self._guarded(AsyncVectorEnv, [partial(InWorker, build, os.getpid())] * self.num_envs, copy=False)

    def _guarded(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        try:
            return function(*arguments, **options)
        except (EOFError, ConnectionError) as error:
            if self.recipe.vector != "subprocess":
                raise
            self.close()
            raise WorkerError("An environment's worker has died. Any traceback of its own is above.") from error

    def shield_workers(self, shielded: bool) -> None:
        """From SIGTERM, while there is work to save. Not for longer, since Python ends them with it as it exits."""
        if self.vector is not None and self.recipe.vector == "subprocess":
            self._settled = False
            self._guarded(self.vector.call, "shield", shielded)
            self._settled = True

    def close(self) -> None:
        """They start again with the next `reset`. A vector environment that was passed in is left to its owner."""
        vector, self.vector = self.vector, None
        if vector is None or self.is_borrowed:
            return
        if isinstance(vector, AsyncVectorEnv) and not self._settled:  # a worker may never answer
            vector.closed = True
            for process in vector.processes:
                process.kill()
                process.join()
        vector.close()

    def reset(self, seed: Sequence[int]) -> list[View]:
        """Start new episodes. `seed` is the entropy from which each environment's seed is drawn."""
        seeds = np.random.SeedSequence(list(seed)).generate_state(self.num_envs) >> 1
        return self._start(seeds.tolist(), np.zeros(self.num_envs, int))

    def _start(self, seeds: list[int], idle_steps: Array) -> list[View]:
        self.vector, self._seeds = self.vector or self._open(), seeds
        native = self.recipe.vector == "native"
        self._settled = False
        observations, infos = self._guarded(self.vector.reset, seed=seeds[0] if native else seeds)
        if not native:
            self.vector.set_attr("idle_steps", idle_steps.tolist())
        self._settled = True
        self._journal = Journal(self.teams, self.num_envs)
        self._clock, self._began = 0, idle_steps.copy()
        self.returns = np.zeros((self.num_envs, sum(team.members for team in self.teams)))  # of running episodes
        self._ended: Sequence[int] = ()
        nowhere = np.zeros(self.num_envs, bool)
        return self._see(observations, np.zeros(self.num_envs), nowhere, nowhere, infos)

    @property
    def playing(self) -> int:
        """The environments in which the next step is a transition, and not a reset."""
        return self.num_envs - len(self._ended)

    def step(self, actions: Sequence[Arrays]) -> list[View]:
        self._journal.add(actions)
        if self.teams[0].agents:
            joined: Any = tuple(actions)
        else:
            joined = join(self.teams[0].action_space, {name: leaf[:, 0] for name, leaf in actions[0].items()}, ACTION)
        self._settled = False
        observations, rewards, terminated, truncated, infos = self._guarded(self.vector.step, joined)
        self._settled = True
        self._clock += 1
        over = np.logical_or(terminated, truncated)
        views = self._see(observations, rewards, terminated, over, infos)
        if len(self._ended):
            self._began[self._ended], self.returns[self._ended] = self._clock, 0
            if self.recipe.vector != "native":
                self._journal.keep(self._clock - self._began.min())
        (self._ended,) = over.nonzero()
        for env in self._ended:
            found = {name: float(infos[name][env]) for name in self.recipe.statistics if _has(infos, name, env)}
            self.finished.append(Episode(env, self.returns[env].copy(), int(self._clock - self._began[env]), found))
        return views

    def _see(self, observations: Any, rewards: Array, terminated: Array, over: Array, infos: Any) -> list[View]:
        """Copies, since a vector environment may write into its arrays again."""
        if self.teams[0].agents:
            copies = ({name: array.copy() for name, array in arrays.items()} for arrays in observations)
            views = [View(each, each.pop(LIVE), each.pop(REWARD), each.pop(TERMINATED)) for each in copies]
            self.returns += np.concatenate([view.rewards for view in views], axis=1)
        else:
            leaves = self.teams[0].read(observations, infos.get(MASK))
            if self.teams[0].masked and leaves[MASK].dtype == object:  # masks that were given as lists
                leaves[MASK] = np.array([each or [0] * self.teams[0].choices.sum() for each in leaves[MASK]])
            arrays = {name: leaf[:, None].copy() for name, leaf in leaves.items()}
            views = [View(arrays, ~over[:, None], rewards[:, None].copy(), terminated[:, None].astype(bool))]
            self.returns += views[0].rewards
        for team, view in zip(self.teams, views, strict=True):
            if team.masked:
                view.observations[MASK] = team.legal(view.observations[MASK], view.live)
        self.views = views
        return views

    # An environment cannot be saved without pickling it. It is rebuilt by playing its actions again.

    def state(self) -> Arrays:
        """Empty if the running episodes are too long to have been kept."""
        native = self.recipe.vector == "native"
        ages = np.full(self.num_envs, self._clock) if native else self._clock - self._began
        if (actions := self._journal.last(int(ages.max()))) is None:
            return {}
        seeds = self._seeds if native else self.vector.get_attr("episode_seed")
        checksum = np.array(self._checksum(self.returns))
        return {"seeds": np.array(seeds), "ages": ages, "actions": actions, "checksum": checksum}

    def restore(self, state: Mapping[str, Array]) -> bool:
        """Whether the environments are now just as they were."""
        if not state or len(state["ages"]) != self.num_envs:
            return False
        self._start(state["seeds"].tolist(), state["ages"].max() - state["ages"])
        try:
            for actions in self._journal.read(state["actions"]):
                self.step(actions)
                self.finished.clear()
        except Exception:  # an environment that has taken another course may refuse the old actions
            logger.warning("An environment failed while its episode was played again.", exc_info=True)
            self.close()
            return False
        return bool(self._checksum(self.returns) == state["checksum"])

    def _checksum(self, *more: Array) -> int:
        arrays = [array for view in self.views for array in (*view.observations.values(), view.live)]
        return zlib.crc32(b"".join(array.tobytes() for array in (*arrays, *more)))


def _has(infos: Mapping[str, Any], name: str, env: int) -> bool:
    return name in infos and (f"_{name}" not in infos or infos[f"_{name}"][env])
