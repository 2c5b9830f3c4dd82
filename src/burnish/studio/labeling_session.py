"""One tab's position in a dataset of pairs, and its undo history."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from weakref import WeakSet

from burnish.studio.labels import Labels
from burnish.studio.pairs import Batch, Pair

_BATCH_ROW_COUNT = 500
_SESSIONS: "WeakSet[LabelingSession]" = WeakSet()


class LabelingSession:
    """`read_batch(start, count)` returns the pairs of those rows. A pair is deferred while a connected tab has it."""

    def __init__(
        self, labels: Labels, read_batch: Callable[[int, int], Awaitable[Batch]], is_connected: Callable[[], bool]
    ) -> None:
        self.labels, self._read_batch, self._is_connected = labels, read_batch, is_connected
        _SESSIONS.add(self)
        self.pair: Pair | None = None
        self.row_index = self.row_count = 0
        self.row_errors: list[str] = []
        self._next_row_index = 0
        self._queued: deque[tuple[int, Pair]] = deque()
        self._deferred: deque[tuple[int, Pair]] = deque()
        self._history: list[str] = []  # pair ids, oldest decision first
        self._row_index_by_id: dict[str, int] = {}

    async def start_labeling(self) -> None:
        """The undo history includes earlier sessions, but not what other tabs decide from now on."""
        self._history = await asyncio.to_thread(self.labels.get_decided_ids)
        await self._load_next_pair()

    async def decide_pair(self, side: int | None) -> bool:
        """Label the current pair, or skip it if `side` is None. Return False if another tab was first."""
        assert self.pair is not None
        if is_accepted := await asyncio.to_thread(self.labels.decide, self.pair, side):
            self._history.append(self.pair.id)
        await self._load_next_pair()
        return is_accepted

    async def undo_decision(self) -> bool:
        """Revert the last label or skip, and make its pair current. Return False if there is none."""
        while self._history:
            pair = await asyncio.to_thread(self.labels.undo, self._history[-1])
            self._history.pop()
            if pair:
                if self.pair:
                    self._queued.appendleft((self.row_index, self.pair))
                self.row_index, self.pair = self._row_index_by_id.get(pair.id, self.row_index), pair
                return True
        return False

    async def _load_next_pair(self) -> None:
        while self._queued or not self._next_row_index or self._next_row_index < self.row_count:
            if not self._queued:
                batch = await self._read_batch(self._next_row_index, _BATCH_ROW_COUNT)
                self._queued += batch.pairs
                self._row_index_by_id |= {pair.id: row_index for row_index, pair in batch.pairs}
                self.row_errors += batch.faults
                self._next_row_index, self.row_count = self._next_row_index + _BATCH_ROW_COUNT, batch.total
                continue
            row_index, pair = self._queued.popleft()
            if pair.id in self.labels:
                continue
            if not self._is_displayed_elsewhere(pair):
                self.row_index, self.pair = row_index, pair
                return
            self._deferred.append((row_index, pair))
        self._deferred = deque((row_index, pair) for row_index, pair in self._deferred if pair.id not in self.labels)
        self.row_index, self.pair = self._deferred.popleft() if self._deferred else (self.row_count, None)

    def _is_displayed_elsewhere(self, pair: Pair) -> bool:
        other_sessions = (session for session in _SESSIONS if session is not self and session.labels is self.labels)
        return any(
            session.pair and session.pair.id == pair.id and session._is_connected() for session in other_sessions
        )
