"""What a job does in a stage that learns from episodes."""

import asyncio
import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from transformers import TrainerControl, TrainerState
from transformers.integrations import get_reporting_integration_callbacks

from burnish.cluster.drawing import Drawing
from burnish.cluster.exploring import Exploring, Tasks
from burnish.cluster.fleet import Fleet
from burnish.cluster.folder import RunFolder, weights_folder
from burnish.cluster.hosts import Host
from burnish.cluster.stage import OnlineStage, Pace
from burnish.cluster.task_log import TaskLog
from burnish.cluster.training import Training
from burnish.cluster.waiting import POLL_SECONDS, Changes, first_of
from burnish.cluster.weights import InFiles, InSavedModel, Source
from burnish.declare import check
from burnish.experience.buffer import Buffer, Rules
from burnish.experience.queue import QueueBuffer
from burnish.signals import Interruption
from burnish.trainers import checkpoints
from burnish.trainers.checkpoints import saved_steps

logger = logging.getLogger(__name__)


@contextmanager
def opened_buffer(stage: OnlineStage, config: Any, folder: RunFolder) -> Iterator[Buffer]:
    own = stage.exploring
    rules = Rules(
        config.num_generations,
        own.buffer_order,
        own.buffer_max_uses,
        own.buffer_capacity,
        own.buffer_keeps_used,
        config.seed,
        keeps_stale=own.max_staleness is None,
    )
    if own.buffer_url == "queue":
        check(
            stage.cluster.mode == "both", "Separate jobs cannot share a queue. Leave `buffer_url` out, or give a URL."
        )
        buffer: Buffer = QueueBuffer(rules)
    else:
        buffer = folder.make_buffer(stage.name, own.buffer_url, rules, own.buffer_timeout)
        folder.update(model=stage.model)  # its tokenizer reads the episodes
    with closing(buffer):
        yield buffer


class Modes:
    """Has a method for each."""

    def __init__(
        self, host: Host, stage: OnlineStage, tasks: Tasks, folder: RunFolder, interruption: Interruption
    ) -> None:
        self._interruption = interruption
        self._host, self._stage, self._tasks, self._folder = host, stage, tasks, folder
        self._config, self._changes = stage.coordinator_config(), Changes()
        self._fleet = Fleet(host, stage, self._changes)
        self._exploring = Exploring(stage, self._config, tasks, self._fleet, self._changes)
        self._source: Source | None = None  # of the weights, where no trainer of this job sends them
        self._reporters: list[Any] | None = None

    async def both(self) -> None:
        pace, stage = Pace.of(self._config, self._tasks.train), self._stage
        checkpoint_step, first, is_queue = saved_steps(stage.folder), 0, stage.exploring.buffer_url == "queue"
        # A database remembers which tasks were played. A queue is new, and continues from the checkpoint.
        self._draw_by_priority(pace, checkpoint_step if is_queue else math.inf)
        if is_queue and self._config.priority_sampling:
            first = checkpoint_step
        elif is_queue:
            self._exploring.task_log = TaskLog(
                stage.folder / f"tasks-{self._folder.state['id']}.jsonl", checkpoint_step
            )
            first = self._exploring.task_log.first_batch
        with opened_buffer(stage, self._config, self._folder) as buffer:
            read_steps = buffer.backlog(0, 0).next_step
            check(
                is_queue or read_steps >= checkpoint_step,
                f"Cannot resume from step {checkpoint_step}: the buffer has only the tasks of {read_steps} steps, so "
                "tasks would be repeated. Restore `buffer_url` and its database, or set `buffer_url` to `queue`.",
            )
            parts = (buffer, self._changes, self._fleet, self._exploring)
            training = Training(self._host, stage, pace, self._folder, *parts)
            await first_of(
                training.run(self._interruption), self._exploring.fill(buffer, pace, first), self._fleet.keep()
            )
            self._summarise(buffer, pace)

    def _draw_by_priority(self, pace: Pace, kept_batches: float = math.inf) -> None:
        if self._config.priority_sampling:
            journal = self._stage.folder / f"priorities-{self._folder.state['id']}.jsonl"
            self._exploring.drawing = Drawing(journal, self._tasks.train, self._config, pace.groups, kept_batches)

    async def train(self) -> None:
        pace = Pace.of(self._config, self._tasks.train)
        with opened_buffer(self._stage, self._config, self._folder) as buffer:
            await Training(self._host, self._stage, pace, self._folder, buffer, self._changes).run(self._interruption)
            self._summarise(buffer, pace)

    def _summarise(self, buffer: Buffer, pace: Pace) -> None:
        status = buffer.status()
        if status["unread"] or status["waiting"] or status["too_old"]:
            logger.warning(
                "Training ended after %d steps without using %d groups that are ready, %d that await rewards, and %d "
                "that exceeded `max_staleness`.",
                *(pace.steps, status["unread"], status["waiting"], status["too_old"]),
            )
        counts = {f"buffer/{name}": count for name, count in status.items()}
        self._folder.write_metrics(self._stage.name, [counts | {"step": pace.steps}])

    async def explore(self) -> None:
        """With no bound on staleness, it needs no trainer, and ends when it has played enough for every step."""
        pace = Pace.of(self._config, self._tasks.train)
        most_tasks = pace.steps * pace.groups if self._stage.exploring.staleness is None else math.inf
        self._draw_by_priority(pace)
        with opened_buffer(self._stage, self._config, self._folder) as buffer:
            filling = self._exploring.fill(buffer, pace, most_tasks=most_tasks)
            await first_of(self._follow(pace), filling, self._fleet.supply(self._load_published), self._fleet.keep())

    async def _load(self) -> None:
        self._fleet.load(list(self._fleet.members), lambda _: self._source)

    async def _load_published(self) -> None:
        self._source = InFiles.latest(weights_folder(self._stage.folder))
        await self._load()

    async def _follow(self, pace: Pace) -> None:
        """Until the trainer's job has finished."""
        evaluated = -1 if self._config.eval_on_start else 0
        while True:
            is_last = self._folder.is_finished(self._stage.name)
            if InFiles.latest(weights_folder(self._stage.folder)) != self._source:
                await self._load_published()
            version, interval = self._source.version if self._source else 0, pace.eval_steps or pace.steps + 1
            is_due = version // interval > evaluated // interval or (
                is_last and (pace.eval_steps or self._config.do_eval)
            )
            if is_due and version != evaluated:
                evaluated = version
                self._report(await self._exploring.evaluate(version) | {"step": version}, self._stage.name)
            if is_last:
                return
            await asyncio.sleep(POLL_SECONDS)

    async def benchmark(self) -> None:
        await first_of(self._evaluate_saved(), self._fleet.supply(self._load), self._fleet.keep())

    async def _evaluate_saved(self) -> None:
        for saved in _saved_models(self._stage):
            step = (saved and checkpoints.step_of(saved)) or 0
            self._source = InSavedModel(step, saved) if saved else None
            self._fleet.forget_weights()
            self._changes.announce()
            metrics = await self._exploring.evaluate(step, requires_rewards=True)
            name = str(saved or self._stage.model)
            rewards = (f"{key} {value:.4g}" for key, value in metrics.items() if key.endswith("_reward"))
            print(f"{name}: {', '.join(rewards)}")
            self._report(metrics | {"step": step, "checkpoint": name}, "benchmark")

    def _report(self, entry: dict[str, Any], stage: str) -> None:
        """As the trainer would, in a job that has none."""
        self._folder.write_metrics(stage, [entry])
        if self._reporters is None:
            self._reporters = [each() for each in get_reporting_integration_callbacks(self._config.report_to)]
        numbers = {name: value for name, value in entry.items() if isinstance(value, float)}
        for reporter in self._reporters:
            reporter.on_log(
                self._config, TrainerState(global_step=entry["step"]), TrainerControl(), model=None, logs=numbers
            )


def _saved_models(stage: OnlineStage) -> Sequence[Path | None]:
    """None stands for the model as the stage gets it."""
    choice = stage.exploring.benchmark_checkpoints
    if choice not in ("latest", "all"):
        check(Path(choice).is_dir(), f"`benchmark_checkpoints` must be latest, all or a folder, but is {choice}.")
        return [Path(choice).resolve()]
    saved = [each for each in checkpoints.in_order(stage.folder) if checkpoints.is_whole(each)]
    if not saved and any(stage.folder.glob("*.safetensors")):
        saved = [stage.folder]
    return [None, *saved] if choice == "all" else [None, *saved][-1:]
