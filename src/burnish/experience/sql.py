"""A buffer in SQLite or PostgreSQL, which several processes can share."""

from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from sqlalchemy import Connection, func, select

from burnish.declare import check
from burnish.experience import intake, reading, tables
from burnish.experience.buffer import Backlog, Buffer, Group, Record, Rules, UnknownRun
from burnish.experience.database import Database
from burnish.experience.ledger import Ledger, decode_rules, encode_rules
from burnish.experience.tables import runs

T = TypeVar("T")


class SQLBuffer(Buffer):
    """The run `run` in the database at `url`, or in the SQLite file at a `Path`. Each call is one transaction.

    With `rules=None`, the run must exist, and its stored rules apply. A database that goes away is waited for, and
    after `patience` seconds a call raises `ConnectionError`. Any other failure of the database is an `OSError`.
    """

    def __init__(self, url: str | Path, run: str, rules: Rules | None, patience: float = 300.0) -> None:
        self._database = Database(url, patience, creates=rules is not None)
        self._number, self.rules = self._database.start(lambda connection: self._open(connection, run, rules))

    def put(self, groups: Sequence[Group]) -> None:
        self._write(intake.put, groups, self.rules.capacity)

    def known(self, keys: Collection[str]) -> set[str]:
        return self._read(intake.known, keys)

    def append(self, episode_id: str, data: bytes, version: int, info: Mapping[str, Any]) -> None:
        self._write(intake.append, episode_id, data, version, info, self.rules.capacity)

    def recall(self, episode_id: str) -> bytes:
        return self._read(intake.recall, episode_id, self.rules.capacity)

    def reward(self, episode_id: str, reward: float, label: str = "") -> None:
        self._write(intake.reward, episode_id, reward, label)

    def awaiting(self, limit: int) -> list[Record]:
        return self._read(intake.awaiting, max(limit, 0))

    def latest(self, limit: int, offset: int = 0) -> list[Record]:
        """The newest episodes first, with their data, for people to read."""
        return self._read(reading.latest, max(limit, 0), max(offset, 0))

    def expire(self, seconds: float) -> int:
        return self._write(intake.expire, seconds)

    def take(self, step: int, count: int, oldest_version: int = 0) -> list[Group] | None:
        check(count >= 1, f"A step reads at least one group, not {count}.")
        groups, too_old_count = self._write(
            lambda ledger: (reading.take(ledger, step, count, oldest_version, self.rules), ledger.too_old_count)
        )
        self.too_old_count += too_old_count
        return groups

    def backlog(self, oldest_version: int, limit: int) -> Backlog:
        return self._read(reading.backlog, oldest_version, max(limit, 0), self.rules)

    def commit(self, steps: int) -> None:
        self._write(reading.commit, steps, self.rules.keeps_used)

    def rewind(self, steps: int) -> None:
        self._write(reading.rewind, steps)

    def count_dropped(self, steps: int) -> int:
        return self._read(reading.count_dropped, steps)

    def newest_version(self) -> int:
        return self._read(lambda ledger: ledger.run.newest_version)

    def status(self) -> dict[str, int]:
        return self._read(reading.status)

    def close(self) -> None:
        self._database.close()

    def _read(self, work: Callable[..., T], *arguments: Any) -> T:
        return self._database.transact(
            lambda connection: work(Ledger(connection, self._number, writes=False), *arguments), writes=False
        )

    def _write(self, work: Callable[..., T], *arguments: Any) -> T:
        def change(connection: Connection) -> T:
            ledger = Ledger(connection, self._number, writes=True)
            result = work(ledger, *arguments)
            ledger.save()
            return result

        return self._database.transact(change, writes=True)

    def _open(self, connection: Connection, run: str, rules: Rules | None) -> tuple[int, Rules]:
        name, has_schema = tables.escape(run), self._database.has_schema(connection)
        row = connection.execute(select(runs).where(runs.c.name == name)).first() if has_schema else None
        if row is not None:
            stored = decode_rules(row.rules)
            rules = rules or stored
            check(
                rules.group_size == stored.group_size,
                f"Run {run!r} has groups of {stored.group_size}, and cannot change to {rules.group_size}.",
            )
            return row.number, rules
        if rules is None:
            raise UnknownRun(f"The buffer at {self._database.name} has no run {run!r}.")
        if not has_schema:
            tables.metadata.create_all(connection, checkfirst=False)
            connection.execute(tables.schema.insert().values(version=tables.SCHEMA_VERSION))
        number = (connection.scalar(select(func.max(runs.c.number))) or 0) + 1
        connection.execute(runs.insert().values(number=number, name=name, rules=encode_rules(rules)))
        return number, rules
