"""The schema of a SQL buffer.

Numbers and stored names include their run's number, so each is unique alone. A planner without statistics then has one
index to choose, and cannot take "all rows of this run" for a small set.
"""

from enum import IntEnum

from sqlalchemy import BigInteger, Column, Double, Index, Integer, LargeBinary, MetaData, Table, Text, text

from burnish.declare import check
from burnish.experience.buffer import MAX_NAME_LENGTH

# Also covers the format of an episode's bytes, in `rollout.calls`.
SCHEMA_VERSION = 1
SERIAL_BITS = 40


class State(IntEnum):
    GIVEN_UP = 0
    WAITING = 1
    UNREAD = 2
    USED = 3  # and can be read again
    SPENT = 4
    TOO_OLD = 5
    DROPPED = 6  # spent or too old, and without its data


def escape(name: str) -> str:
    """As ASCII, since PostgreSQL's text holds no NUL. The longest result still fits in one of its index entries."""
    check(isinstance(name, str), f"An id, key or label must be text, not {type(name).__name__}.")
    check(len(name) <= MAX_NAME_LENGTH, f"An id, key or label has at most {MAX_NAME_LENGTH} characters: {name[:40]!r}.")
    return name.encode("unicode_escape").decode()


def stored_name(run: int, name: str) -> str:
    return f"{run}:{escape(name)}"


def given_name(stored: str) -> str:
    return stored.partition(":")[2].encode().decode("unicode_escape")


def _number() -> Column[int]:
    # SQLite keeps rows in the order of their key only if its type is spelled INTEGER.
    return Column("number", BigInteger().with_variant(Integer, "sqlite"), primary_key=True, autoincrement=False)


def _partial_index(name: str, *columns: str, where: str) -> Index:
    return Index(name, *columns, sqlite_where=text(where), postgresql_where=text(where))


metadata = MetaData()

schema = Table("burnish_schema", metadata, Column("version", Integer, nullable=False))

runs = Table(
    "burnish_runs",
    metadata,
    _number(),
    Column("name", Text, nullable=False, unique=True),
    Column("rules", Text, nullable=False),  # JSON
    Column("serial", BigInteger, nullable=False, default=0),  # the last number given out
    Column("held", BigInteger, nullable=False, default=0),  # what counts against the capacity, in episodes
    Column("clock", Double, nullable=False, default=0.0),  # of the random order
    Column("newest_version", BigInteger, nullable=False, default=-1),
    Column("committed", BigInteger, nullable=False, default=0),
    Column("next_step", BigInteger, nullable=False, default=0),
)

groups = Table(
    "burnish_groups",
    metadata,
    _number(),
    Column("run", Integer, nullable=False),
    Column("key", Text, unique=True),  # null if `reward` formed it
    Column("state", Integer, nullable=False),
    Column("version", BigInteger, nullable=False),
    Column("given_priority", Double),
    Column("too_old_at", BigInteger),  # a step
    # These are its `Place`, once it has all its rewards.
    Column("arrival", BigInteger),
    Column("priority", Double),
    Column("uses", Integer),
    Column("since", Double),
    Column("rank", Double),  # the lowest is read first; null unless it can be read
    Index("burnish_groups_by_state", "run", "state", "version"),
    _partial_index("burnish_groups_in_line", "run", "rank", "arrival", where="rank IS NOT NULL"),
)

episodes = Table(
    "burnish_episodes",
    metadata,
    _number(),
    Column("run", Integer, nullable=False),
    Column("id", Text, nullable=False, unique=True),
    Column("group_number", BigInteger, index=True),
    Column("version", BigInteger, nullable=False),
    Column("reward", Double),  # null for NaN, which SQLite cannot hold
    Column("awaited_since", Double),  # Unix time; null once it has its reward
    Column("label", Text),  # only while it is closed and short of a group
    Column("info", Text, nullable=False),  # JSON
    _partial_index("burnish_episodes_awaited", "run", "awaited_since", "number", where="awaited_since IS NOT NULL"),
    _partial_index("burnish_episodes_ungrouped", "label", where="label IS NOT NULL"),
)

# An episode's data is its pieces, joined in the order of their numbers.
pieces = Table(
    "burnish_pieces",
    metadata,
    _number(),
    Column("episode", BigInteger, nullable=False),
    Column("digest", LargeBinary),  # by which a repeated `append` is known
    Column("data", LargeBinary, nullable=False),
    Index("burnish_pieces_by_episode", "episode", "digest"),
)

reads = Table(
    "burnish_reads",
    metadata,
    Column("run", Integer, primary_key=True),
    Column("step", BigInteger, primary_key=True),
    Column("position", Integer, primary_key=True),
    Column("group_number", BigInteger, nullable=False),
    Column("since", Double, nullable=False),  # the group's before this read, for undoing it
    sqlite_with_rowid=False,
)
