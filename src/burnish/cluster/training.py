"""Feed the trainer from the buffer, a step at a time, and send its weights on."""

import asyncio
import hashlib
import logging
import math
import time
from collections.abc import Awaitable
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

from tqdm.auto import tqdm

from burnish.cluster.exploring import Exploring, mean_metrics
from burnish.cluster.fleet import Fleet, Member
from burnish.cluster.folder import RunFolder, weights_folder
from burnish.cluster.hosts import Host, Shared
from burnish.cluster.learner import Learner, Lesson, Report
from burnish.cluster.stage import OnlineStage, Pace
from burnish.cluster.team import Team
from burnish.cluster.waiting import Changes, first_of, wait_or_poll
from burnish.cluster.weights import InBroadcast, InFiles, InObjectStore, Parcel
from burnish.declare import check
from burnish.experience.buffer import Buffer, Group
from burnish.signals import Interrupted, Interruption
from burnish.trainers.callbacks.stopping import SAVED_NOTICE
from burnish.trainers.checkpoints import saved_steps, step_of

logger = logging.getLogger(__name__)

_REMINDER_SECONDS = 60.0  # between messages about a step that waits
_EXTERNAL_WAIT_SECONDS = 3.0  # before the first, if the episodes come from another job
_EXPIRY_SECONDS = 1.0  # between looks for overdue rewards


class Training:
    """Without a `fleet`, the explorers are another job's, and read the weights from files."""

    def __init__(
        self,
        host: Host,
        stage: OnlineStage,
        pace: Pace,
        folder: RunFolder,
        buffer: Buffer,
        changes: Changes,
        fleet: Fleet | None = None,
        exploring: Exploring | None = None,
    ) -> None:
        self._host, self._stage, self._pace, self._folder, self._buffer = host, stage, pace, folder, buffer
        self._changes, self._fleet, self._exploring, self._options = changes, fleet, exploring, stage.exploring
        self._team = Team(host, stage, Learner, stage, pace)
        self._turn = asyncio.Lock()  # to give the ranks an order
        self._step = 0
        self._lost_version = -1  # episodes up to this version may come from steps that no checkpoint kept
        self._broadcast: tuple[list[Member], Path] | None = None
        self._rendezvous_files: list[Path] = []
        self._expired_at = 0.0
        self._reminded_at = -math.inf
        self._reported_too_old_count = 0

    async def run(self, interruption: Interruption) -> None:
        self._interruption = interruption
        try:
            await self._team.carry_out(self._attempt, lambda: self._step, interruption)
        finally:
            for path in self._rendezvous_files:
                path.unlink(missing_ok=True)

    async def _attempt(self) -> None:
        self._note_lost_steps(await asyncio.to_thread(self._buffer.newest_version))
        checkpoint = self._stage.find_checkpoint()
        await self._check_buffer_can_rewind((checkpoint and step_of(checkpoint)) or 0)
        self._step = await self._team.call("begin", checkpoint)
        self._broadcast = None
        if self._fleet:
            self._fleet.forget_weights()
        await asyncio.to_thread(self._buffer.rewind, self._step)
        await asyncio.to_thread(self._buffer.commit, self._step)
        entries = self._folder.rewind_metrics(self._stage.name, checkpoint)
        is_evaluated = any(name.startswith("eval_") for entry in entries for name in entry)
        if self._fleet:
            await first_of(self._steps(is_evaluated), self._fleet.supply(self._sync))
        else:
            await self._sync()
            await self._steps(is_evaluated)

    async def _check_buffer_can_rewind(self, step: int) -> None:
        dropped_count = await asyncio.to_thread(self._buffer.count_dropped, step)
        check(
            not dropped_count or self._stage.trainer_options["ignore_data_skip"],
            f"Cannot resume from step {step}, the last checkpoint: {dropped_count} groups that later steps read "
            "were dropped, as `buffer_keeps_used` is false. Set `ignore_data_skip` to continue without them.",
        )

    def _note_lost_steps(self, newest_version: int) -> None:
        """None is lost in lock-step under unchanged options, where they come to the same weights again."""
        own, noted = self._options, self._folder.state.get("lost", {})
        options = ({**self._stage.trainer_options, "output_dir": None}, self._stage.cluster.num_trainers, own.staleness)
        digest = hashlib.sha256(repr(options).encode()).hexdigest()
        if own.staleness == 0 and own.buffer_order == "fifo" and noted.get("options") == digest:
            self._lost_version = noted["version"]
        else:
            self._lost_version = max(self._lost_version, self._step, newest_version)
            self._folder.update(lost={"options": digest, "version": self._lost_version})

    @property
    def _evaluates(self) -> bool:
        """After the steps so far."""
        every, options = self._pace.eval_steps, self._stage.trainer_options
        if self._step == 0:
            return options["eval_on_start"]
        if self._step == self._pace.steps:
            return bool(every or options["do_eval"])
        return bool(every and self._step % every == 0)

    async def _steps(self, is_evaluated: bool) -> None:
        """A step's checkpoint is saved before its evaluation, which a resumed run may so have to make up for."""
        pace, options = self._pace, self._stage.trainer_options
        if self._evaluates and not is_evaluated:
            await self._evaluate()
        with tqdm(desc=self._stage.name, initial=self._step, total=pace.steps, disable=options["disable_tqdm"]) as bar:
            while self._step < pace.steps:
                lesson = self._lesson(await self._take())
                self._changes.announce()
                async with self._turn:
                    report: Report = await self._team.call("step", lesson)
                    self._step += 1
                if self._step % self._options.sync_interval == 0 or self._evaluates or self._step == pace.steps:
                    await self._sync()
                self._folder.write_metrics(self._stage.name, report.entries)
                if self._step == 1:
                    self._folder.update(trained=True)
                if report.saved:
                    await asyncio.to_thread(self._buffer.commit, self._step)
                for entry in (each for each in report.entries if "reward" in each):
                    bar.set_postfix(reward=entry["reward"], refresh=False)
                bar.update()
                if self._evaluates:
                    await self._evaluate()
        await self._order("save")
        await asyncio.to_thread(self._buffer.commit, self._step)

    async def _order(self, method: str, *arguments: Any) -> Any:
        async with self._turn:
            return await self._team.call(method, *arguments)

    async def _take(self) -> list[Group]:
        oldest = self._options.oldest_version(self._step)
        remind_at = time.monotonic() + (_REMINDER_SECONDS if self._fleet else _EXTERNAL_WAIT_SECONDS)
        while True:
            change = self._changes.next()
            if self._interruption:
                await self._save_and_stop()
            if self._options.reward_timeout and time.monotonic() > self._expired_at + _EXPIRY_SECONDS:
                self._expired_at = time.monotonic()
                await asyncio.to_thread(self._buffer.expire, self._options.reward_timeout)
            groups = await asyncio.to_thread(self._buffer.take, self._step, self._pace.groups, oldest)
            self._report_too_old_groups()
            if groups:
                return sorted(groups, key=lambda group: group.key)
            if time.monotonic() >= max(remind_at, self._reminded_at + _REMINDER_SECONDS):
                self._reminded_at = time.monotonic()
                await self._report_wait()
            await wait_or_poll(change)

    def _report_too_old_groups(self) -> None:
        """At the first, and then each time that their count has doubled."""
        if (count := self._buffer.too_old_count) and count >= 2 * self._reported_too_old_count:
            self._reported_too_old_count = count
            logger.warning(
                "%d groups have been discarded unread, as they exceeded `max_staleness`, which is %s. "
                "Leave it out to train on every group.",
                *(count, self._options.max_staleness),
            )

    async def _report_wait(self) -> None:
        status = await asyncio.to_thread(self._buffer.status)
        logger.warning(
            "Step %d waits for %d groups: %d are ready, %d await rewards, and %d were discarded as too old. "
            "Of served episodes, %d await rewards and %d are short of a group.",
            *(self._step + 1, self._pace.groups),
            *(status[name] for name in ("unread", "waiting", "too_old", "open", "ungrouped")),
        )

    async def _save_and_stop(self) -> None:
        if self._step > saved_steps(self._stage.folder):
            await self._order("checkpoint")
            await asyncio.to_thread(self._buffer.commit, self._step)
        logger.warning(SAVED_NOTICE, self._step)
        raise Interrupted

    def _lesson(self, groups: list[Group]) -> Lesson:
        step, records = self._step, [record for group in groups for record in group.episodes]
        ages = [max(step - record.version, 0) for record in records]
        metrics = mean_metrics(records) | {"staleness/mean": fmean(ages), "staleness/max": max(ages)}
        metrics["groups_too_old"] = self._buffer.too_old_count
        if self._exploring:
            metrics["tasks_given_up"] = len(self._exploring.given_up)
            self._exploring.record_step(step + 1, groups)
        is_trusted = step == 0 or step > self._lost_version
        return Lesson(Shared(records), [is_trusted and record.version == step for record in records], metrics)

    async def _evaluate(self) -> None:
        if self._exploring:
            report = await self._order("log", await self._exploring.evaluate(self._step))
            self._folder.write_metrics(self._stage.name, report.entries)

    async def _sync(self) -> None:
        """Explorers take the weights in their own time. Only a broadcast waits for them to be received."""
        fleet, transport = self._fleet, self._options.weight_transport
        async with self._turn:
            members = list(fleet.members) if fleet else []
            if fleet is None or transport == "checkpoint":
                sent = await self._team.call("send", InFiles(self._step, weights_folder(self._stage.folder)))
            elif transport == "object_store":
                sent = await self._team.call("send", InObjectStore(self._step))
            else:
                return await self._send_to_all(fleet, members) if members else None
            if fleet:
                fleet.load(members, lambda _: sent)

    async def _send_to_all(self, fleet: Fleet, members: list[Member]) -> None:
        if self._broadcast is None or self._broadcast[0] != members or any(each.failed_loads for each in members):
            self._broadcast = members, self._stage.new_meeting()
            self._rendezvous_files.append(self._broadcast[1])
        parcel = InBroadcast(self._step, self._broadcast[1], len(members) + 1, self._host.has_own_gpus)
        fleet.load(members, lambda index: replace(parcel, rank=index + 1))
        sending: Awaitable[Parcel | None] = self._team.call("send", parcel)
        if await sending is None:
            self._broadcast = None
