"""Play policies without learning: on given observations, to score them, and to film them."""

import importlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch

from burnish.control.actors import Actor, actor_for
from burnish.control.envs.batch import Envs, Episode
from burnish.control.envs.joint import stacked, unstacked
from burnish.control.policy import Policy
from burnish.control.spaces import ACTION, MASK, Array, Arrays, Team, join
from burnish.declare import check, check_choice
from burnish.extras import require

_UNSEEN = 2**32  # keeps these episodes' seeds apart from those of training
_FILM_FORMATS = (".gif", ".mp4")
_SMALLEST_FRAME = 200


class Player:
    """Acts on observations as an environment gives them."""

    def __init__(self, policies: Sequence[Policy], seed: int) -> None:
        self._policies, self._random = policies, np.random.default_rng([_UNSEEN, seed])
        self._actors: dict[int, Actor] = {}

    def act(self, observation: Any, info: Mapping[str, Any], start: Any, deterministic: bool) -> Any:
        team = self._policies[0].team
        if team.agents:
            return self._act_together(observation, info, start, deterministic)
        leaves = {name: np.array(each) for name, each in team.read(observation, info.get(MASK)).items()}
        name, space = next(iter(team.seen.items()))
        batch = leaves[name].shape[: max(0, leaves[name].ndim - len(space.shape))][:1]
        for name, space in team.seen.items():
            if (shape := leaves[name].shape) != batch + space.shape:
                raise ValueError(f"`{name}` has the shape {shape}, but should have {space.shape}.")
        arrays = {name: (each if batch else each[None])[:, None] for name, each in leaves.items()}
        actions = self._step(0, arrays, np.ones((*(batch or (1,)), 1), bool), start, deterministic)
        return join(
            team.action_space, {name: each[:, 0] if batch else each[0, 0] for name, each in actions.items()}, ACTION
        )

    def _act_together(self, observations: Any, infos: Any, start: Any, deterministic: bool) -> dict[str, Any]:
        known = [agent for policy in self._policies for agent in policy.team.agents]
        fits = isinstance(observations, Mapping) and observations.keys() <= set(known)
        check(fits, f"Pass a dictionary of observations, for some of these agents: {known}.")
        actions: dict[str, Any] = {}
        for index, policy in enumerate(self._policies):
            team = policy.team
            arrays = {name: each[None] for name, each in stacked(team, observations, infos).items()}
            live = np.array([[agent in observations for agent in team.agents]])
            chosen = self._step(index, arrays, live, start, deterministic)
            actions |= unstacked(team, {name: each[0] for name, each in chosen.items()}, observations)
        return actions

    def _step(self, index: int, arrays: Arrays, live: Array, start: Any, deterministic: bool) -> Arrays:
        policy, count = self._policies[index], len(live)
        if index not in self._actors or len(self._actors[index].memory) != count:
            self._actors[index] = actor_for(policy, count)
        actor = self._actors[index]
        if actor.memory.numel():
            check(start is not None, "This agent has memory, so say whether an episode begins, with `start`.")
            actor.memory[torch.from_numpy(np.full(count, start, bool))] = 0
        if policy.team.masked:
            arrays[MASK] = policy.team.legal(arrays[MASK], live)
        return actor.act(arrays, live, None if deterministic else policy.noise(self._random, 1, count)[0])[1]


def play(
    policies: Sequence[Policy],
    envs: Envs,
    episodes: int,
    seed: int,
    deterministic: bool,
    max_steps: int,
    watch: Callable[[], None] = lambda: None,
) -> Iterator[Episode]:
    """In rounds of one episode in each environment, so that short episodes are not favoured."""
    check(episodes > 0 and max_steps > 0, "`episodes` and `max_steps` must be positive.")
    random = np.random.default_rng([_UNSEEN, seed])
    for played in range(0, episodes, envs.num_envs):
        views = envs.reset([_UNSEEN, seed, played])
        actors = [actor_for(policy, envs.num_envs) for policy in policies]
        running = set(range(min(envs.num_envs, episodes - played)))
        watch()
        for _ in range(max_steps):
            noises = [None if deterministic else each.noise(random, 1, envs.num_envs)[0] for each in policies]
            players = zip(actors, views, noises, strict=True)
            views = envs.step([actor.act(view.observations, view.live, noise)[1] for actor, view, noise in players])
            watch()
            yield from (episode for episode in envs.finished if episode.env in running)
            running -= {episode.env for episode in envs.finished}
            envs.finished.clear()
            if not running:
                break
        yield from (Episode(env, envs.returns[env].copy(), max_steps, {}, unfinished=True) for env in sorted(running))


def summary(episodes: Sequence[Episode], teams: Sequence[Team]) -> dict[str, Any]:
    """An episode's return is the mean of its agents' returns."""
    returns = np.array([episode.returns for episode in episodes])
    result = {
        "episodes": len(episodes),
        "mean_return": float(returns.mean()),
        "std_return": float(returns.mean(1).std()),
        "mean_length": float(np.mean([episode.length for episode in episodes])),
    }
    for agent, own in zip((agent for team in teams for agent in team.agents), returns.T, strict=False):
        result[f"mean_return/{agent}"] = float(own.mean())
    for name in sorted({name for episode in episodes for name in episode.statistics}):
        result[f"info/{name}"] = float(np.mean([each.statistics[name] for each in episodes if name in each.statistics]))
    return result


def film(policies: Sequence[Policy], envs: Envs, path: Path, **options: Any) -> list[Episode]:
    """Write every step of `play` to a GIF or a video."""
    check_choice("the file's suffix", path.suffix, _FILM_FORMATS)
    require("imageio", extra="control", feature="Recording")
    if path.suffix != ".gif":
        require("imageio_ffmpeg", extra="control", feature="Video")
    with closing(envs.copy(1, render=True)) as shown:
        renders = shown.vector.render_mode == "rgb_array"
        check(renders, f"{envs.recipe.name} does not render. It must take `render_mode='rgb_array'`.")
        rate = shown.vector.metadata.get("render_fps", 15)
        # Viewers slow a GIF down if its frames last less than 20 ms.
        timing = (
            {"duration": max(20, 1000 / rate), "loop": 0}
            if path.suffix == ".gif"
            else {"fps": rate, "macro_block_size": 2}
        )
        path.parent.mkdir(parents=True, exist_ok=True)
        with importlib.import_module("imageio.v2").get_writer(path, **timing) as writer:
            return list(play(policies, shown, watch=lambda: writer.append_data(_frame(shown)), **options))


def _frame(envs: Envs) -> Array:
    try:
        (frame,) = envs.vector.render()
    except gymnasium.error.DependencyNotInstalled as error:
        raise ImportError(str(error)) from error
    frame = np.array(frame * 255 if frame.dtype.kind == "f" else frame, np.uint8)
    zoom = max(1, _SMALLEST_FRAME // max(frame.shape[:2]))
    return frame.repeat(zoom, 0).repeat(zoom, 1) if zoom > 1 else frame
