"""An agent: policies, what trains them, and the loop that runs both."""

import copy
import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any, ClassVar, TypeAlias

import numpy as np
import torch

from burnish.control import hardware, playing, storage
from burnish.control.algorithms.learner import Learner, Progress
from burnish.control.collector import Collector
from burnish.control.envs.batch import Envs, make
from burnish.control.export import export
from burnish.control.monitor import Log, check_installed, monitor
from burnish.control.options import ALGORITHM_OPTIONS
from burnish.control.policy import Policy
from burnish.control.spaces import STATE, Array, Team, channel_axes
from burnish.declare import check
from burnish.runs.outputs import BEST_AGENT
from burnish.signals import Interruption, holding_signals

Callback: TypeAlias = Callable[["Agent", dict[str, Any]], object]


class Agent:
    """Has a policy and a learner for each team. A subclass says which, and nothing else.

    `envs` is what `make` gives, or what it takes. `module` is a `torch.nn.Module`, or a function that makes one, to
    encode observations in place of the built-in encoder. `options` are those of the algorithm.
    """

    algorithm: ClassVar[str]
    learner_type: ClassVar[type[Learner]]

    def __init__(self, envs: Any, *, module: Any = None, **options: Any) -> None:
        # Its own, since another agent may have been given the same.
        self.envs = envs.copy() if isinstance(envs, Envs) else make(envs)
        teams = self.envs.teams
        pixels = any(channel_axes(leaf) is not None for team in teams for leaf in team.seen.values())
        self.options = ALGORITHM_OPTIONS[self.algorithm].of(options, bool(teams[0].agents), pixels)
        check_installed(self.options)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.options.seed)
            self.policies = [self.build_policy(team, module) for team in teams]
        self._large, self._has_module = any(map(hardware.is_large, self.policies)), module is not None
        self.device = hardware.choose_device(self.options.device, self._large)
        self.learners = [self.learner_type(policy.to(self.device), self.options) for policy in self.policies]
        self.envs.with_state = any(STATE in policy.leaves for policy in self.policies)
        self.collector = Collector(self.envs, self.policies, self.options.gamma, self.options.seed)
        self.history: list[dict[str, Any]] = []  # the metrics that this object has logged
        self.run, self.goal = secrets.token_hex(8), 0
        self._random, self._player = (
            np.random.default_rng(self.options.seed),
            playing.Player(self.policies, self.options.seed),
        )
        self._best_return: float | None = None
        self._reached_return: float | None = None  # the `stop_at_return` that ended the run
        self._stopping, self._interruption = False, Interruption()

    def build_policy(self, team: Team, module: Any) -> Policy:
        raise NotImplementedError

    @property
    def steps(self) -> int:
        """Transitions so far, over all environments. A step of several agents at once is one."""
        return self.collector.steps

    @property
    def is_finished(self) -> bool:
        """Whether the run has reached its goal of steps, or was ended by its `stop_at_return`."""
        has_reached_return = self._reached_return is not None and self._reached_return == self.options.stop_at_return
        return self.steps >= self.goal or has_reached_return

    # Training

    def train(self, steps: int | None = None, callbacks: Sequence[Callback] = ()) -> "Agent":
        """Train for `steps` more, up to the end of a rollout. With none, finish what a stopped run was to do.

        Each callback gets the agent and each line of metrics, before it is logged. It may add to them, or call `stop`.
        """
        check(self.goal > 0 if steps is None else steps >= 1, "Say for how many steps to train: 1 or more.")
        folder = Path(self.options.output_dir) if self.options.output_dir else None
        saves_best = bool(self.options.eval_steps)
        with storage.claimed(folder, self.run, self.steps, saves_best) if folder else nullcontext():
            self.goal, self._stopping = self.goal if steps is None else self.steps + int(steps), False
            if steps is not None:
                self._reached_return = None
            try:
                self._train_to_goal(callbacks, folder)
            except BaseException:
                self.collector.close(keep_episodes=False)  # they may have stopped in the middle of a step
                raise
        return self

    def _train_to_goal(self, callbacks: Sequence[Callback], folder: Path | None) -> None:
        self.collector.start()
        if folder and not (folder / storage.CHECKPOINT).exists():
            self.save(folder)
        with (
            hardware.tuned_for(self._large),
            monitor(self.options, self.run, self._progress) as log,
            holding_signals(bool(folder)) as self._interruption,
        ):
            self.envs.shield_workers(True)
            while not self._is_done:
                self._train_and_log(log, callbacks, folder)
            if folder:
                self.save(folder)
            self.envs.shield_workers(False)

    def stop(self) -> None:
        """End `train` after the current update, with a checkpoint."""
        self._stopping = True

    @property
    def _is_done(self) -> bool:
        return self.is_finished or self._stopping or bool(self._interruption)

    @property
    def _progress(self) -> Progress:
        return Progress(self.steps, self.goal)

    def _train_and_log(self, log: Log, callbacks: Sequence[Callback], folder: Path | None) -> None:
        options, first, start = self.options, self.steps, time.perf_counter()

        def passed(*intervals: int | None) -> bool:
            return any(each and self.steps // each > first // each for each in intervals)

        intervals = options.logging_steps, options.eval_steps, options.save_steps if folder else None
        self._update()
        while not (self._is_done or passed(*intervals)):
            self._update()
        metrics = {"step": self.steps, "steps_per_second": (self.steps - first) / (time.perf_counter() - start)}
        metrics |= self._metrics()
        if passed(options.eval_steps):
            metrics |= self._evaluate_in_training(folder)
        for callback in callbacks:
            callback(self, metrics)
        self.history.append(metrics)
        log(metrics)
        if folder and passed(options.save_steps) and not self._is_done:
            self.save(folder)

    def _update(self) -> None:
        for learner in self.learners:
            learner.prepare(self._progress)
        rollouts = self.collector.collect(self.learners[0].rollout_steps, self._random)
        for learner, rollout in zip(self.learners, rollouts, strict=True):
            learner.update(rollout, self._random)

    def _metrics(self) -> dict[str, Any]:
        metrics = playing.summary(self.envs.finished, self.envs.teams) if self.envs.finished else {}
        self.envs.finished.clear()
        for team, learner in zip(self.envs.teams, self.learners, strict=True):
            suffix = f"/{team.agents[0]}" if len(self.learners) > 1 else ""
            metrics |= {name + suffix: value for name, value in learner.metrics().items()}
        return metrics

    def _evaluate_in_training(self, folder: Path | None) -> dict[str, Any]:
        result = self.evaluate(self.options.eval_episodes, seed=self.options.seed + 1)
        if self._best_return is None or result["mean_return"] > self._best_return:
            self._best_return = result["mean_return"]
            if folder:
                self.save(folder / BEST_AGENT, replay=False)
        if self.options.stop_at_return is not None and result["mean_return"] >= self.options.stop_at_return:
            self._reached_return = self.options.stop_at_return
        return {f"eval/{name}": value for name, value in result.items() if name != "returns"}

    def close(self) -> None:
        """End the environments and their workers. Training can still go on, and starts them again."""
        self.collector.close()

    # Playing

    def act(
        self, observation: Any, info: Mapping[str, Any] | None = None, *, start: Any = None, deterministic: bool = True
    ) -> Any:
        """The action for an observation, for a batch of them, or for PettingZoo's dictionary of them.

        `info` is read for action masks. An agent with memory must be told, in `start`, where an episode begins.
        """
        return self._player.act(observation, info or {}, start, deterministic)

    def evaluate(
        self, episodes: int = 10, *, env: Any = None, seed: int = 0, deterministic: bool = True, max_steps: int = 30_000
    ) -> dict[str, Any]:
        """Play new episodes in other environments than those of training, which is not disturbed."""
        with hardware.tuned_for(self._large), closing(self._like(env).copy(max(1, min(episodes, 16)))) as envs:
            return self._summary(list(playing.play(self.policies, envs, episodes, seed, deterministic, max_steps)))

    def record(
        self,
        path: str | Path,
        episodes: int = 1,
        *,
        env: Any = None,
        seed: int = 0,
        deterministic: bool = True,
        max_steps: int = 1000,
    ) -> dict[str, Any]:
        """Like `evaluate`, and writes the episodes to a `.gif` or an `.mp4`."""
        options = {"episodes": episodes, "seed": seed, "deterministic": deterministic, "max_steps": max_steps}
        return self._summary(playing.film(self.policies, self._like(env), Path(path), **options))

    def _like(self, env: Any) -> Envs:
        if env is None:
            check(
                not self.envs.is_borrowed, "The agent trains on a vector environment that it cannot copy. Pass `env`."
            )
            return self.envs
        envs = env if isinstance(env, Envs) else make(env)
        envs.check_fit(self.envs.teams)
        return envs

    def _summary(self, episodes: Sequence[Any]) -> dict[str, Any]:
        return playing.summary(episodes, self.envs.teams) | {
            "unfinished": sum(episode.unfinished for episode in episodes),
            "returns": [float(episode.returns.mean()) for episode in episodes],
        }

    # Files

    def get_export_paths(self, path: str | Path) -> list[Path]:
        """The files that `export(path)` writes."""
        path, count = Path(path), len(self.policies)
        return [path.with_suffix(f".{index}{path.suffix}") for index in range(count)] if count > 1 else [path]

    def export(self, path: str | Path) -> list[Path]:
        """Write the policy as ONNX. Several teams get a file each, with the team's number before the suffix."""
        paths = self.get_export_paths(path)
        for policy, each in zip(self.policies, paths, strict=True):
            export(copy.deepcopy(policy).cpu(), each)
        return paths

    def save(self, folder: str | Path, *, overwrite: bool = False, replay: bool = True) -> None:
        """Save all that `load` needs, to act or to go on training. Without `replay`, DQN's buffer is left out."""
        if not overwrite:
            storage.check_free(Path(folder), self.run)
        record = {
            "run": self.run,
            "algorithm": self.algorithm,
            "steps": self.steps,
            "goal": self.goal,
            "best_return": self._best_return,
            "reached_return": self._reached_return,
            "options": asdict(self.options),
            "has_module": self._has_module,
            "envs": self.envs.to_json(),
            "random": self._random.bit_generator.state,
        }
        learners = {f"learner{index}": learner.state() for index, learner in enumerate(self.learners)}
        storage.write(Path(folder), record, storage.nested(collector=self.collector.state(), **learners), replay)

    def restore(self, record: Mapping[str, Any], arrays: Mapping[str, Array]) -> None:
        """Undoes `save`."""
        self.goal, self._best_return = record["goal"], record["best_return"]
        self._reached_return = record.get("reached_return")
        self._random.bit_generator.state = record["random"]
        self.collector.restore(storage.part_of(arrays, "collector"))
        for index, learner in enumerate(self.learners):
            learner.restore(storage.part_of(arrays, f"learner{index}"))
