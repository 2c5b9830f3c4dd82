"""The explorers: kept alive, given weights, and given tasks."""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from itertools import count

from burnish.background import within
from burnish.cluster.explorer import Explorer, Job
from burnish.cluster.hosts import Host, Worker, WorkerDied
from burnish.cluster.stage import OnlineStage
from burnish.cluster.waiting import Background, Changes, all_of, first_of
from burnish.cluster.weights import Source
from burnish.experience.buffer import Record
from burnish.rollout.service import GeneratorFailed

logger = logging.getLogger(__name__)

_GRACE_SECONDS = 60.0  # beyond a task's own timeouts, and to close an explorer


@dataclass(eq=False)
class Member:
    worker: Worker
    version: int | None = None  # of its weights, once they are the trainer's
    needs_weights: bool = True
    episodes: int = 0  # that it is playing
    has_served: bool = False
    failed_loads: int = 0
    broken: asyncio.Future[None] = field(default_factory=asyncio.Future)

    def fail(self, error: Exception) -> None:
        self.version = None
        if not self.broken.done():
            self.broken.set_exception(WorkerDied(str(error) or "It stopped answering."))


class Fleet:
    def __init__(self, host: Host, stage: OnlineStage, changes: Changes) -> None:
        self.members: list[Member] = []
        self.background = Background()
        self._host, self._stage, self._changes = host, stage, changes
        self._loads = count()
        self._trusted_from = 0  # the number of the first load whose weights still count

    async def keep(self) -> None:
        """Run this for as long as the fleet is in use."""
        await first_of(
            all_of(*(self._keep_one() for _ in range(self._stage.exploring.num_explorers))), self.background.watch()
        )
        raise WorkerDied("Every explorer has died more than `max_restarts` times in a row. The reasons are above.")

    async def _keep_one(self) -> None:
        failures = 0
        while failures <= self._stage.cluster.max_restarts:
            member = None
            try:
                member = Member(await self._host.start("explorer", Explorer, self._stage))
                await self._serve(member)
            except WorkerDied as error:
                failures = 1 if member and member.has_served else failures + 1
                logger.warning("An explorer is lost, and its tasks go to another. %s", error)

    async def _serve(self, member: Member) -> None:
        self.members.append(member)
        self._changes.announce()
        try:
            await first_of(member.worker.watch(), member.broken)
        except asyncio.CancelledError:
            member.version = None
            await member.worker.stop(_GRACE_SECONDS)
            raise
        finally:
            self.members.remove(member)
            member.worker.kill()

    # Weights

    def load(self, members: Sequence[Member], source_of: Callable[[int], Source | None]) -> None:
        """Each takes the weights when it can. With no source, it keeps those that it started with."""
        number = next(self._loads)
        for index, member in enumerate(members):
            member.needs_weights = False
            self.background.start(self._load(member, source_of(index), number))

    async def _load(self, member: Member, source: Source | None, number: int) -> None:
        try:
            version = 0 if source is None else await member.worker.call("load", source, number)
            if number >= self._trusted_from:
                member.version, member.failed_loads = version, 0
        except (WorkerDied, GeneratorFailed) as error:
            if isinstance(error.__cause__, ValueError):  # they do not fit the model, and never will
                raise error.__cause__ from None
            member.fail(error)
        except OSError as error:  # they were lost on the way
            member.needs_weights, member.failed_loads = True, member.failed_loads + 1
            if member.failed_loads > self._stage.cluster.max_restarts:
                member.fail(error)
        self._changes.announce()

    def forget_weights(self) -> None:
        """None plays again before it has loaded new ones."""
        self._trusted_from = next(self._loads)
        for member in self.members:
            member.version, member.needs_weights = None, True

    async def supply(self, sync: Callable[[], Awaitable[None]]) -> None:
        """Await `sync()` whenever one lacks weights."""
        while True:
            change = self._changes.next()
            if any(member.needs_weights for member in self.members):
                await sync()
            else:
                await change.wait()

    # Tasks

    def free_member(self, episodes: int, oldest_version: int) -> Member | None:
        room = max(self._stage.exploring.max_concurrent_episodes - episodes, 0)
        able = (m for m in self.members if m.version is not None and m.version >= oldest_version and m.episodes <= room)
        return min(able, key=lambda member: member.episodes, default=None)

    async def play(self, job: Job, oldest_version: int, timeout: float) -> list[Record]:
        """On one explorer after another, if they die. A task that outlives too many of them may be the cause."""
        retries = self._stage.exploring.task_retries
        patience = 2 * (retries + 1) * timeout + _GRACE_SECONDS  # the workflow, and then its rewards
        for _ in range(retries + 1):
            while (member := self.free_member(len(job.seeds), oldest_version)) is None:
                await self._changes.next().wait()
            member.episodes += len(job.seeds)
            try:
                records = await within(patience, member.worker.call("play", job))
                member.has_served = True
                return records
            except (WorkerDied, GeneratorFailed, asyncio.TimeoutError) as error:
                member.fail(error)
            finally:
                member.episodes -= len(job.seeds)
                self._changes.announce()
        lost = {"error": "The explorers that played it died."}
        return [Record(f"{job.name}-lost-{index}", b"", 0, math.nan, lost) for index in range(len(job.seeds))]
