"""Hand tasks to the explorers as far ahead of the trainer as staleness allows, and store what comes back."""

import asyncio
import logging
import math
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count, takewhile
from statistics import fmean
from typing import Any

import numpy as np

from burnish.cluster.drawing import Drawing
from burnish.cluster.explorer import Job
from burnish.cluster.fleet import Fleet
from burnish.cluster.stage import OnlineStage, Pace
from burnish.cluster.task_log import TaskLog
from burnish.cluster.waiting import POLL_SECONDS, Changes, all_of, wait_or_poll
from burnish.data.prompts import PromptStream
from burnish.data.rows import decoded_row
from burnish.declare import check
from burnish.experience.buffer import Buffer, BufferFull, Group, Record
from burnish.trainers.online.config import GroupConfig
from burnish.trainers.online.seeds import EVALUATION, TRAINING, episode_seeds

logger = logging.getLogger(__name__)

_FAILURES_IN_A_ROW = 16  # tasks, or a step's if that is more
_DELAYED_REWARD = (
    "`{}_reward` cannot include a reward that comes later, as evaluation episodes are not stored. Return a number "
    "from the workflow if `task.is_evaluation`, or evaluate without `later` in `workflow_options`."
)


class TasksFailed(ValueError):
    """So many in a row that waiting for more is pointless."""


@dataclass(frozen=True)
class Tasks:
    train: Any
    evaluation: Mapping[str, Any]  # by the prefix of their metrics
    catalogue: Any  # a `Catalogue`, in a job that explores


def mean_metrics(records: Sequence[Record]) -> dict[str, float]:
    """Of the numbers that workflows and reward functions gave, and of failures."""
    values: dict[str, list[float]] = {"failed_episodes": [float("error" in each.info) for each in records]}
    for record in records:
        for name, value in record.info.get("metrics", {}).items():
            values.setdefault(name if "/" in name else f"workflow/{name}", []).append(value)
    return {name: fmean(each) for name, each in values.items()}


class Exploring:
    def __init__(self, stage: OnlineStage, config: GroupConfig, tasks: Tasks, fleet: Fleet, changes: Changes) -> None:
        self._options, self._config, self._tasks = stage.exploring, config, tasks
        self._fleet, self._changes = fleet, changes
        self._playing = self._uniform_in_a_row = 0
        self.given_up: set[int] = set()  # the numbers of those tasks
        self.drawing: Drawing | None = None  # with priority sampling
        self.task_log: TaskLog | None = None  # with a queue
        self._discarded_tasks: list[str] = []  # since the task log's last entry

    def note_rewards(self, name: str, records: Sequence[Record]) -> None:
        """Once when a task has been played, and again when a step reads it, as its rewards may have come later."""
        if self.drawing and name.startswith("task"):
            self.drawing.note(int(name.removeprefix("task")), records)

    def record_step(self, step: int, groups: Sequence[Group]) -> None:
        """Call it when a step has read its groups."""
        for group in groups:
            self.note_rewards(group.key, group.episodes)
        if self.task_log:
            self.task_log.append(step, [*(group.key for group in groups), *self._discarded_tasks])
        self._discarded_tasks.clear()

    async def fill(self, buffer: Buffer, pace: Pace, first_step: int = 0, most_tasks: float = math.inf) -> None:
        """Until `most_tasks` are played. Tasks are numbered, and those in the buffer are not played again."""
        options, size, next_step = self._options, self._config.num_generations, 0
        jobs = self._jobs(buffer, pace, first_step, most_tasks)
        while True:
            change, playing = self._changes.next(), self._playing  # a task that ends meanwhile counts twice, for now
            lead = options.buffer_capacity if options.staleness is None else (options.staleness + 2) * pace.groups
            backlog = await asyncio.to_thread(buffer.backlog, options.oldest_version(next_step), lead)
            if backlog.next_step != next_step:
                next_step = backlog.next_step
                continue
            for ahead in range(backlog.unread + backlog.waiting + playing, options.buffer_capacity):
                due = next_step + ahead // pace.groups
                oldest = options.oldest_version(due)
                if due >= pace.steps or self._fleet.free_member(size, oldest) is None:
                    break
                if (job := await anext(jobs, None)) is None:
                    while self._playing:
                        await self._changes.next().wait()
                    return
                self._playing += 1
                self._fleet.background.start(self._store(job, oldest, buffer, pace))
                await asyncio.sleep(0)  # it takes its explorer
            await wait_or_poll(change)

    async def _jobs(self, buffer: Buffer, pace: Pace, first_step: int, most: float) -> AsyncIterator[Job]:
        """With the rows and seeds that `GRPOTrainer` would use."""
        config, size = self._config, self._config.num_generations
        stream = PromptStream(self._tasks.train, pace.groups, config.order_seed, first_step)
        for batch in count(first_step):
            if batch * pace.groups >= most:
                return
            take = partial(self.drawing.rows, self.drawing.draw(batch)) if self.drawing else stream.take
            rows = await asyncio.to_thread(take)
            seeds = episode_seeds((config.seed, TRAINING, batch + 1), len(rows) * size)
            names = [f"task{batch * pace.groups + index:010}" for index in range(len(rows))]
            known = await asyncio.to_thread(buffer.known, names)
            known |= self.task_log.used_tasks.intersection(names) if self.task_log else set()
            for index, (name, row) in enumerate(zip(names, rows, strict=True)):
                if name not in known:
                    yield Job(name, row, seeds[index * size : (index + 1) * size])

    async def _store(self, job: Job, oldest_version: int, buffer: Buffer, pace: Pace) -> None:
        records = await self._fleet.play(job, oldest_version, self._tasks.catalogue.timeout_of(job.row))
        self.note_rewards(job.name, records)
        group = Group(job.name, records if self._is_usable(int(job.name.removeprefix("task")), records, pace) else ())
        if not group.episodes:
            self._discarded_tasks.append(job.name)
        while True:
            try:
                await asyncio.to_thread(buffer.put, [group])
                break
            except BufferFull:
                await asyncio.sleep(POLL_SECONDS)
        self._playing -= 1
        self._changes.announce()

    def _is_usable(self, number: int, records: Sequence[Record], pace: Pace) -> bool:
        errors = [record.info["error"] for record in records if "error" in record.info]
        if len(records) - len(errors) < 2:  # an episode alone has no baseline
            self.given_up.add(number)
            # Neighbours by number, and not by arrival: tasks that fail at once would all arrive first.
            sides = (takewhile(self.given_up.__contains__, count(number + way, way)) for way in (-1, 1))
            if 1 + sum(len(list(side)) for side in sides) >= (limit := max(_FAILURES_IN_A_ROW, pace.groups)):
                raise TasksFailed(f"{limit} tasks in a row have failed. {errors[-1]}")
            return False
        rewards = [record.reward for record in records if "error" not in record.info]
        is_uniform = None not in rewards and len(set(rewards)) == 1
        self._uniform_in_a_row = (self._uniform_in_a_row + 1) * is_uniform
        patience = self._config.dynamic_sampling_max_batches if self._config.dynamic_sampling else 1
        return self._uniform_in_a_row % patience == 0

    async def evaluate(self, version: int, requires_rewards: bool = False) -> dict[str, float]:
        """The seeds are the same each time, so that evaluations differ only by the weights."""
        config = self._config
        metrics: dict[str, float] = {}
        size = config.num_generations_eval or config.num_generations
        for prefix, dataset in self._tasks.evaluation.items():
            rows = (decoded_row(row, dataset.features) for row in dataset)
            jobs = (
                Job(f"eval{at}", row, episode_seeds((config.seed, EVALUATION, at), size), is_evaluation=True)
                for at, row in enumerate(rows)
            )
            records: list[Record] = []

            async def play_some(jobs: Any = jobs, records: list[Record] = records, prefix: str = prefix) -> None:
                for job in jobs:
                    played = await self._fleet.play(job, version, self._tasks.catalogue.timeout_of(job.row))
                    is_delayed = any(record.reward is None for record in played)
                    check(not (is_delayed and requires_rewards), _DELAYED_REWARD.format(prefix))
                    records.extend(Record(each.id, b"", each.version, each.reward, each.info) for each in played)

            at_once = self._options.num_explorers * math.ceil(self._options.max_concurrent_episodes / size)
            await all_of(*(play_some() for _ in range(at_once)))
            summary = _summarize_evaluation(records)
            if summary["unrewarded_episodes"]:
                message = _describe_missing_rewards(prefix, records)
                check("reward" in summary or not requires_rewards, message)
                logger.warning("%s", message)
            metrics |= {f"{prefix}_{name}": value for name, value in summary.items()}
        return metrics


def _summarize_evaluation(records: Sequence[Record]) -> dict[str, float]:
    rewards = np.array([record.reward for record in records], dtype=float)
    summary = {"unrewarded_episodes": np.isnan(rewards).mean()}
    if len(rewards := rewards[~np.isnan(rewards)]):
        summary |= {"reward": rewards.mean(), "reward_std": rewards.std(ddof=len(rewards) > 1)}
    return {name: float(value) for name, value in (summary | mean_metrics(records)).items()}


def _describe_missing_rewards(prefix: str, records: Sequence[Record]) -> str:
    unrewarded = [record for record in records if record.reward is None or math.isnan(record.reward)]
    if any(record.reward is None for record in unrewarded):
        cause = _DELAYED_REWARD.format(prefix)
    elif errors := [record.info["error"] for record in unrewarded if "error" in record.info]:
        cause = f"The last error was: {errors[-1]}"
    else:
        cause = "The reward functions returned None or NaN."
    return f"`{prefix}_reward` leaves out {len(unrewarded)} of {len(records)} episodes, which have no reward. {cause}"
