"""Train one lesson with `burnish.control`, and play the policies that it has saved."""

import logging
import math
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import spaces

from burnish.control.catalogue import ALGORITHMS, load
from burnish.control.collector import Collector, Rollout
from burnish.control.spaces import Team
from burnish.control.storage import get_directory
from burnish.runs.outputs import REPORT_OUTPUTS
from burnish.skills import records
from burnish.skills.blame import Blame
from burnish.skills.brains import brains
from burnish.skills.lesson import Lesson, LessonEnvs
from burnish.skills.report import Report

logger = logging.getLogger(__name__)

_TRACES = 4


class LessonCollector(Collector):
    """Counts the simulator's steps, and discounts each decision by how many of them it stood for."""

    envs: LessonEnvs

    def collect(self, steps: int, random: np.random.Generator) -> list[Rollout]:
        self.envs.durations.clear()
        rollouts = super().collect(steps, random)
        durations = np.array(self.envs.durations)[..., None]
        self.steps += int(durations.sum())
        for rollout in rollouts:
            rollout.discounts = (rollout.discounts > 0) * (self.envs.gamma**durations).astype(np.float32)
            # The last observation before a simulator was lost then ends its episode, as at a time limit.
            rollout.live[:-1] &= durations > 0
        return rollouts


def with_state(teams: Mapping[str, Team]) -> dict[str, Team]:
    """A central critic sees all that the members in training do."""
    size = sum(team.members * math.prod(leaf.shape) for team in teams.values() for leaf in team.seen.values())
    return {name: replace(team, state_space=spaces.Box(-np.inf, np.inf, (size,))) for name, team in teams.items()}


def untrained(lesson: Lesson) -> Any:
    return ALGORITHMS[lesson.options.algorithm](
        LessonEnvs(lesson, {}), output_dir=lesson.folder, **lesson.algorithm_options
    )


def resumed(lesson: Lesson) -> Any:
    """The agent of `burnish.control` that is in the lesson's folder."""
    options = lesson.algorithm_options
    envs = LessonEnvs(lesson, brains(lesson.frozen, options.get("device", "auto")))
    trainer: Any = load(lesson.folder, envs, resume=True, **options | {"disable_tqdm": True})
    trainer.envs.gamma = trainer.options.gamma
    collector = LessonCollector(trainer.envs, trainer.policies, trainer.options.gamma, trainer.options.seed)
    collector.restore(trainer.collector.state())
    trainer.collector = collector
    return trainer


def teach(lesson: Lesson, log: Callable[[dict[str, Any]], None]) -> None:
    """Go on from the checkpoint to the end."""
    part, stages = lesson.design.places[lesson.name].part, lesson.curriculum.stages
    with Blame(str(part)):
        trainer = resumed(lesson)
    envs = trainer.envs

    def add_to_metrics(_: object, metrics: dict[str, Any]) -> None:
        metrics |= records.metrics(envs.records) | ({"stage": envs.course.stage} if len(stages) > 1 else {})
        envs.records.clear()
        log(metrics)

    try:
        with lesson.simulator, closing(trainer):
            trainer.train(lesson.options.steps - trainer.steps, [add_to_metrics])
    except FloatingPointError as error:
        raise Blame(str(part)).of(error) from error
    notes = ["These are the last episodes of training, in which the policy still explores."]
    if not envs.course.is_at_last_stage:
        notes.append(f"{part} ran out of `steps` in stage {envs.course.stage + 1} of {len(stages)} of its curriculum.")
        logger.warning("%s", notes[-1])
    summaries = {name: records.summary(list(latest), _TRACES) for name, latest in envs.latest.items()}
    get_directory(lesson.folder).reserve(*REPORT_OUTPUTS)
    Report(lesson.name, summaries, notes).save(lesson.folder, overwrite=True)
