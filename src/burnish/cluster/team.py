"""The trainer's ranks, which live and die together."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from burnish.background import within
from burnish.cluster.hosts import Host, Worker, WorkerDied
from burnish.cluster.learner import Rank
from burnish.cluster.stage import Stage
from burnish.cluster.waiting import all_of, first_of
from burnish.signals import Interrupted, Interruption

logger = logging.getLogger(__name__)

_DEATH_NOTICE_SECONDS = 10.0  # a rank may fail for want of another, before the cluster knows that one to be dead
_CLOSING_SECONDS = 60.0


class Team:
    def __init__(self, host: Host, stage: Stage, factory: Callable[..., Any], *arguments: Any) -> None:
        """`factory(*arguments, rank)` makes a rank."""
        self._host, self._stage, self._recipe = host, stage, (factory, *arguments)
        self._workers: dict[int, Worker] = {}

    async def call(self, method: str, *arguments: Any) -> Any:
        """On every rank. Returns the first's answer."""
        return (await all_of(*(self._workers[rank].call(method, *arguments) for rank in sorted(self._workers))))[0]

    async def carry_out(
        self, work: Callable[[], Awaitable[None]], progress: Callable[[], int], interruption: Interruption
    ) -> None:
        """Start the ranks and await `work()`. If one dies, do both again, unless `progress()` no longer grows."""
        failures, furthest = 0, -1
        while True:
            try:
                return await self._attempt(work)
            except WorkerDied as error:
                if interruption:  # a scheduler may signal every process
                    logger.warning("The trainer ended before it could save. Its last checkpoint stands.")
                    raise Interrupted from error
                failures, furthest = 1 if progress() > furthest else failures + 1, max(furthest, progress())
                if failures > self._stage.cluster.max_restarts:
                    raise WorkerDied(f"The trainer has died {failures} times in a row. {error}") from error
                logger.warning("The trainer is lost, and starts again from its last checkpoint. %s", error)

    async def _attempt(self, work: Callable[[], Awaitable[None]]) -> None:
        count, meeting = self._stage.cluster.num_trainers, self._stage.new_meeting()

        async def start(index: int) -> None:
            self._workers[index] = await self._host.start("trainer", *self._recipe, Rank(index, count, meeting))

        try:
            await all_of(*map(start, range(count)))
            await first_of(work(), self._watch())
        except RuntimeError:
            if len(self._workers) > 1:
                with suppress(asyncio.TimeoutError):
                    await within(_DEATH_NOTICE_SECONDS, self._watch())
            raise
        finally:
            workers, self._workers = self._workers.values(), {}
            await asyncio.gather(*(each.stop(_CLOSING_SECONDS if count == 1 else 0) for each in workers))
            meeting.unlink(missing_ok=True)

    async def _watch(self) -> None:
        await first_of(*(worker.watch() for worker in self._workers.values()))
