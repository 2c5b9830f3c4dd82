"""Durable transactions on SQLite or PostgreSQL, tried again while the database is busy or away."""

import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from sqlalchemy import URL, Connection, NullPool, create_engine, event, inspect, make_url, select
from sqlalchemy.exc import ArgumentError, DBAPIError, OperationalError
from tenacity import Retrying, retry_if_exception, stop_after_delay, wait_random_exponential

from burnish.declare import check
from burnish.experience import tables
from burnish.extras import require

T = TypeVar("T")

_LOCK_SECONDS = 5.0  # how long one attempt waits for another writer
_CREATION_LOCK = int.from_bytes(b"burnish", "big")
_DRIVERS = {"sqlite": "sqlite+pysqlite", "postgresql": "postgresql+psycopg", "postgres": "postgresql+psycopg"}
# Without these, a host that vanishes is waited for until the system gives up, which takes from minutes to hours.
_LIBPQ_TIMEOUTS = {"connect_timeout": "10", "keepalives_idle": "15", "tcp_user_timeout": "30000"}
_BUSY_STATES = ("55P03", "40001", "40P01")  # lock timeout, serialisation failure, deadlock


def parse_url(url: str | Path, title: str = "buffer") -> URL:
    """No message repeats the URL, which may hold a password."""
    if isinstance(url, Path):
        return URL.create(_DRIVERS["sqlite"], database=str(url))
    forms = f"A {title}'s URL is sqlite:///PATH or postgresql://USER:PASSWORD@HOST:PORT/DATABASE"
    try:
        parsed = make_url(url)
    except (ArgumentError, ValueError):
        raise ValueError(f"{forms}.") from None
    backend = parsed.get_backend_name()
    check(backend in _DRIVERS, f"{forms}.")
    check(backend == "sqlite" or url.count("@") <= 1, f"{forms}, with any other @ written as %40.")
    return parsed.set(drivername=_DRIVERS[backend])


class Database:
    """One connection, which threads take in turns. Unless `creates`, nothing is made that is not there."""

    def __init__(self, url: str | Path, patience: float, creates: bool, title: str = "buffer") -> None:
        parsed, self._title = parse_url(url, title), title
        self._is_sqlite = parsed.get_backend_name() == "sqlite"
        self._patience, self._lock = patience, threading.Lock()
        self._connection: Connection | None = None
        self._closed = self._started = False
        wait = max(0.01, min(_LOCK_SECONDS, patience))
        options: dict[str, Any]
        if self._is_sqlite:
            self.name = parsed.database or ":memory:"
            if self.name != ":memory:":
                if creates:
                    Path(self.name).parent.mkdir(parents=True, exist_ok=True)
                elif not Path(self.name).exists():
                    raise FileNotFoundError(f"There is no {title} at {self.name}.")
            # The driver would begin a transaction only at its first write, after what it had read could have changed.
            options = {"connect_args": {"isolation_level": None, "check_same_thread": False, "timeout": wait}}
            # macOS needs `fullfsync` to reach the disk. Some builds overwrite what is deleted, at twice the writing.
            settings = ["journal_mode = WAL", "synchronous = FULL", "fullfsync = ON", "secure_delete = FAST"]
            # Large pages fetch an episode from the disk in fewer reads. A file that exists keeps its own size.
            self._settings = [f"PRAGMA {setting}" for setting in ("page_size = 16384", *settings)]
        else:
            require("psycopg", extra="postgres", feature=f"A PostgreSQL {title}", package='"psycopg[binary]"')
            self.name = str(URL.create("postgresql", host=parsed.host, port=parsed.port, database=parsed.database))
            parsed = parsed.set(query={**_LIBPQ_TIMEOUTS, **parsed.query})
            # A prepared statement would keep the plan that suited a nearly empty table.
            connect_args = {"prepare_threshold": None, "client_encoding": "utf8"}
            options = {"connect_args": connect_args, "isolation_level": "READ COMMITTED"}
            self._settings = [
                "SET synchronous_commit = on",
                f"SET lock_timeout = {round(wait * 1000)}",
                "SET idle_in_transaction_session_timeout = '60s'",  # or a client that vanishes keeps its run locked
            ]
        self._engine = create_engine(parsed, poolclass=NullPool, hide_parameters=True, **options)
        event.listen(self._engine, "connect", self._configure)

    def start(self, work: Callable[[Connection], T]) -> T:
        """The first transaction, which no other process's first overlaps. It does not wait for a missing server."""

        def alone(connection: Connection) -> T:
            if not self._is_sqlite:
                connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_CREATION_LOCK})")
            return work(connection)

        try:
            result = self.transact(alone, writes=True)
        except BaseException:
            self.close()
            raise
        self._started = True
        return result

    def has_schema(self, connection: Connection) -> bool:
        if not inspect(connection).has_table(tables.schema.name):
            return False
        version = connection.scalar(select(tables.schema.c.version))
        check(
            version == tables.SCHEMA_VERSION,
            f"The buffer at {self.name} has schema version {version}, but this Burnish reads version "
            f"{tables.SCHEMA_VERSION}. Upgrade Burnish, or use another database.",
        )
        return True

    def transact(self, work: Callable[[Connection], T], writes: bool) -> T:
        """`work` may run again after it has taken effect, if the answer to its commit is lost."""
        retrying = Retrying(
            retry=retry_if_exception(lambda error: _is_busy(error) or (self._started and self._is_away(error))),
            stop=stop_after_delay(self._patience),
            wait=wait_random_exponential(multiplier=0.01, max=1.0),
            reraise=True,
        )
        try:
            return retrying(self._attempt, work, writes)
        except DBAPIError as error:
            cause = " ".join(str(error.orig).split())
            if _is_busy(error) or self._is_away(error):
                waited = f" for {self._patience:g} seconds" if self._started or _is_busy(error) else ""
                raise ConnectionError(f"Could not reach the {self._title} at {self.name}{waited}: {cause}") from None
            raise OSError(f"The {self._title} at {self.name} failed: {cause}") from None

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if self._connection is not None:
                self._connection.close()

    def _attempt(self, work: Callable[[Connection], T], writes: bool) -> T:
        with self._lock:
            check(not self._closed, "The buffer is closed.")
            # One that was lost connects again by itself.
            connection = self._connection = self._connection or self._engine.connect()
            with connection.begin():
                if self._is_sqlite:
                    connection.exec_driver_sql("BEGIN IMMEDIATE" if writes else "BEGIN")
                elif not writes:
                    connection.exec_driver_sql("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
                return work(connection)

    def _configure(self, driver_connection: Any, _: Any) -> None:
        for setting in self._settings:
            driver_connection.execute(setting)
        driver_connection.commit()

    def _is_away(self, error: BaseException) -> bool:
        if self._is_sqlite or not isinstance(error, DBAPIError):
            return False
        # An error that the server did not send is the connection's.
        unanswered = isinstance(error, OperationalError) and getattr(error.orig, "sqlstate", None) is None
        return error.connection_invalidated or unanswered


def _is_busy(error: BaseException) -> bool:
    return isinstance(error, OperationalError) and (
        getattr(error.orig, "sqlstate", None) in _BUSY_STATES or str(error.orig) == "database is locked"
    )
