"""What every experience buffer does.

Episodes are read in whole groups, for a numbered optimizer step. A read stands only once a checkpoint has learned
from it: a trainer that resumes calls `rewind`. Any call may be repeated after a failure, to the same effect.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from burnish.declare import check, check_choice

READ_ORDERS = ("fifo", "newest", "least_used", "random", "priority")
MAX_NAME_LENGTH = 256  # characters in an id, key or label


class BufferFull(RuntimeError):
    """Nothing more fits until the trainer has read some."""


class UnknownEpisode(LookupError):
    pass


class UnknownRun(LookupError):
    pass


class AlreadyRewarded(ValueError):
    """An episode that has its reward, or has expired, takes no other, and no more calls."""


@dataclass(frozen=True)
class Record:
    """An episode."""

    id: str  # unique in its run
    data: bytes  # its calls
    version: int  # of the oldest weights that took part in it
    reward: float | None  # None while it is awaited, and NaN if there is none
    info: Mapping[str, Any] = field(default_factory=dict)  # JSON: metrics, and text for whoever rewards it


@dataclass(frozen=True)
class Group:
    """Episodes that are each other's baseline. One with no episodes marks a task as given up, and is never read."""

    key: str
    episodes: Sequence[Record]
    priority: float | None = None  # by default, the standard deviation of its rewards

    @property
    def version(self) -> int:
        return min((episode.version for episode in self.episodes), default=0)


@dataclass(frozen=True)
class Rules:
    """All processes of a run must agree on `group_size`. Each has its own `capacity`. The rest are the reader's."""

    group_size: int  # of the groups that `reward` forms
    order: str = "fifo"
    max_uses: int = 1
    capacity: int = 100_000  # groups that are unread or await rewards; `group_size` ungrouped episodes count as one
    keeps_used: bool = True  # False drops a group's data once a checkpoint holds all its uses, or it is too old
    seed: int = 0
    keeps_stale: bool = False  # True exempts a group from `oldest_version` until a step has read it once

    def __post_init__(self) -> None:
        check_choice("order", self.order, READ_ORDERS)
        for name in ("group_size", "max_uses", "capacity"):
            check(getattr(self, name) >= 1, f"A buffer's `{name}` must be at least 1.")


class Backlog(NamedTuple):
    unread: int  # groups that can be read and never were
    waiting: int  # groups from `put` that lack a reward
    next_step: int  # the one after the last that has read, or the one that `rewind` went to


class Buffer(ABC):
    """Safe to call from several threads."""

    too_old_count = 0  # the unread groups that this object's `take` has found too old

    @abstractmethod
    def put(self, groups: Sequence[Group]) -> None:
        """All or none. A key that was ever put is passed over. A group can be read once it has all its rewards."""

    @abstractmethod
    def known(self, keys: Collection[str]) -> set[str]:
        """Those that were ever put."""

    @abstractmethod
    def append(self, episode_id: str, data: bytes, version: int, info: Mapping[str, Any]) -> None:
        """Add to an open episode, which its first call opens. `info` replaces what it had.

        Data that it already has is passed over. Only opening can raise `BufferFull`.
        """

    @abstractmethod
    def recall(self, episode_id: str) -> bytes:
        """The data of an open episode, or none for a new id. Raises what `append` would."""

    @abstractmethod
    def reward(self, episode_id: str, reward: float, label: str = "") -> None:
        """Give an episode the reward that it awaits. The same reward again changes nothing.

        An open episode closes. Each `group_size` closed ones with the same `label` become a group.
        """

    @abstractmethod
    def awaiting(self, limit: int) -> list[Record]:
        """The oldest episodes that have no reward yet, without their data."""

    @abstractmethod
    def expire(self, seconds: float) -> int:
        """Stop awaiting the rewards of episodes that are older than this, and return how many they were.

        In a group, they get NaN. Open episodes, which age from their last call, are dropped, and their ids stay taken.
        """

    @abstractmethod
    def take(self, step: int, count: int, oldest_version: int = 0) -> list[Group] | None:
        """`count` different groups for this step, or None if there are not so many. The same step gets the same ones.

        Groups from before `oldest_version` are too old from this step on, even if the answer is None.
        """

    @abstractmethod
    def backlog(self, oldest_version: int, limit: int) -> Backlog:
        """Of groups that are not too old. Counting stops at `limit`, so this is quick."""

    @abstractmethod
    def commit(self, steps: int) -> None:
        """A whole checkpoint holds the steps below this."""

    @abstractmethod
    def rewind(self, steps: int) -> None:
        """Only the steps below this were learned. Undo what the others read, and what they found too old.

        Groups whose data `commit` has dropped do not come back.
        """

    @abstractmethod
    def count_dropped(self, steps: int) -> int:
        """The groups that `rewind(steps)` would have to bring back, but whose data `commit` has dropped."""

    @abstractmethod
    def newest_version(self) -> int:
        """The highest `version` that any episode or call has had, or -1."""

    @abstractmethod
    def status(self) -> dict[str, int]:
        """Counts, for people. It may be slow.

        `unread`, `waiting`, `read` (and not yet in a checkpoint), `consumed`, `too_old` and `given_up` are groups.
        `open` and `ungrouped` (closed, but short of a group) are episodes.
        """

    @abstractmethod
    def close(self) -> None: ...
