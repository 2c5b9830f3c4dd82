"""A run's rows, within one transaction."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import lru_cache
from typing import Any

from sqlalchemy import Connection, CursorResult, Executable, Row, bindparam, select

from burnish.experience.buffer import Record, Rules
from burnish.experience.tables import SERIAL_BITS, given_name, groups, runs, stored_name

# Statements are built once, which takes longer than running them. Every one that names `RUN` is given it.
RUN, NUMBER = bindparam("this_run", type_=runs.c.number.type), bindparam("this", type_=runs.c.number.type)
CHANGE_GROUP = groups.update().where(groups.c.number == NUMBER)

_READ_RUN = select(*(column for column in runs.c if column.name not in ("number", "name"))).where(runs.c.number == RUN)
_LOCK_RUN = _READ_RUN.with_for_update()
_CHANGE_RUN = runs.update().where(runs.c.number == RUN)


@dataclass
class Run:
    """The columns of `tables.runs` that change."""

    rules: str
    serial: int
    held: int
    clock: float
    newest_version: int
    committed: int
    next_step: int


class Ledger:
    """One that `writes` locks its run, so a run's changes happen one after another."""

    def __init__(self, connection: Connection, number: int, writes: bool) -> None:
        self.number, self._connection = number, connection
        self._before = self.execute(_LOCK_RUN if writes else _READ_RUN).one()._asdict()
        self.run = Run(**self._before)
        self.too_old_count = 0  # the unread groups that this transaction has retired

    @property
    def rules(self) -> Rules:
        """Those that the groups are ranked by."""
        return decode_rules(self.run.rules)

    def execute(self, statement: Executable, **values: Any) -> CursorResult[Any]:
        return self._connection.execute(statement, {"this_run": self.number, **values})

    def execute_each(self, statement: Executable, rows: Sequence[Mapping[str, Any]]) -> None:
        if rows:
            self._connection.execute(statement, rows)

    def name(self, name: str) -> str:
        return stored_name(self.number, name)

    def next_serial(self) -> int:
        self.run.serial += 1
        return self.run.serial

    def next_number(self) -> int:
        return self.number << SERIAL_BITS | self.next_serial()

    def save(self) -> None:
        if vars(self.run) != self._before:
            self._connection.execute(_CHANGE_RUN, {"this_run": self.number, **vars(self.run)})


def encode_rules(rules: Rules) -> str:
    return json.dumps(asdict(rules))


@lru_cache
def decode_rules(text: str) -> Rules:
    return Rules(**json.loads(text))


def record_of(episode: Row[Any], data: bytes = b"") -> Record:
    reward = math.nan if episode.reward is None and episode.awaited_since is None else episode.reward
    return Record(given_name(episode.id), data, episode.version, reward, json.loads(episode.info))
